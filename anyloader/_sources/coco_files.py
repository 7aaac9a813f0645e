"""The entries of COCO's JSON files, and its captions in its own layout and in Karpathy's."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anyloader._core.errors import suggest
from anyloader._sources.json_files import read_json

_FLAGS = {"0": False, "false": False, "1": True, "1.0": True, "true": True}
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")


@dataclass
class Captioned:
    """An image's id, its path from the image root, and its captions."""

    id: int | str
    file: str
    captions: list[str] = field(default_factory=list)


@dataclass
class Entry:
    """One object of a list in the file. Its members are checked as they are taken."""

    location: str
    section: str
    number: int
    content: Any

    def __str__(self) -> str:
        return f"{self.location}, {self.section}[{self.number}]"

    def get(self, name: str) -> Any:
        return self.content.get(name) if isinstance(self.content, dict) else None

    def text(self, name: str) -> str:
        if not isinstance(value := self.get(name), str):
            raise self._expected("text", name)
        return value

    def id(self, name: str) -> int | str:
        """The same id whether it is written as 1, "1" or 1.0. Other text stays as written."""
        value = self.get(name)
        if type(value) is float and value.is_integer() and abs(value) < 2**53:
            return int(value)
        if type(value) is str and _PLAIN_NUMBER.fullmatch(value):
            value = int(value)
        if type(value) is int:
            return str(value) if abs(value) >> 63 else value
        if type(value) is not str or not value:
            raise self._expected("an integer or text", name)
        return value

    def flag(self, name: str) -> bool:
        """Whether it is 1 or true, even as text. One that is left out is false."""
        if (word := str(self.get(name) or 0).lower()) not in _FLAGS:
            raise self._expected("0 or 1", name)
        return _FLAGS[word]

    def numbers(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """One finite number, or a list of them of this length."""
        with suppress(TypeError, ValueError, OverflowError):
            values = np.array(self.get(name), np.float64)
            if values.shape == shape and np.isfinite(values).all():
                return values
        raise self._expected(f"{shape[0]} numbers" if shape else "a number", name)

    def entries(self, name: str) -> Iterator["Entry"]:
        if not isinstance(items := self.get(name), list):
            raise self._expected("a list", name)
        return entries(self.location, f"{self.section}[{self.number}].{name}", items)

    def _expected(self, what: str, name: str) -> ValueError:
        return ValueError(
            f"{self}: expected {what} in {name!r}, and found {self.content!r:.200}. Correct that "
            "entry, or check that this is the right file."
        )


def entries(location: str, section: str, items: list[Any]) -> Iterator[Entry]:
    return (Entry(location, section, number, each) for number, each in enumerate(items))


def read_object(location: str) -> dict[str, Any]:
    """The JSON object that a file of annotations holds."""
    remedy = "Correct it. A list of rows, or a row on each line, is opened with table()."
    return read_json(location, dict, remedy)


def read_captions(location: str, splits: list[str]) -> list[Captioned]:
    """The images in the order of their ids. Those are all integers, or else all text."""
    content = read_object(location)
    if not isinstance(listed := content.get("images") or [], list):
        raise ValueError(
            f'{location}: "images" must be a list, with an id and a file_name in each.'
        )
    images = list(entries(location, "images", listed))
    if isinstance(annotations := content.get("annotations"), list):
        if splits:
            raise ValueError(
                f"{location} has no splits, as COCO has a file for each. Leave out `split`."
            )
        found = _from_coco(images, entries(location, "annotations", annotations))
    elif any(each.get("sentences") is not None for each in images):
        found = _from_karpathy(_of_splits(location, images, splits))
    else:
        raise ValueError(
            f'{location} has no "annotations" list, as COCO\'s captions_train2017.json has, and no '
            f'"images" with "sentences", as Karpathy\'s dataset_coco.json has. Its keys are '
            f"{list(content)!r:.200}. If one of them holds a list of rows, load the file with "
            "json.load and pass that list to wrap()."
        )
    if not found:
        raise ValueError(f"{location} has no images and no captions.")
    if any(isinstance(each.id, str) for each in found):
        for each in found:
            each.id = str(each.id)
    return sorted(found, key=lambda each: each.id)


def _add(found: dict[int | str, Captioned], entry: Entry, id: int | str, file: str) -> Captioned:
    if (image := found.setdefault(id, Captioned(id, file))).file != file:
        raise ValueError(
            f"{entry}: {file} has the id {id!r}, and so has {image.file}. Give each its own."
        )
    return image


def _from_coco(images: list[Entry], annotations: Iterator[Entry]) -> list[Captioned]:
    found: dict[int | str, Captioned] = {}
    for entry in images:
        _add(found, entry, entry.id("id"), entry.text("file_name"))
    for entry in annotations:
        if (image_id := entry.id("image_id")) not in found:
            if images or isinstance(image_id, str):
                raise ValueError(
                    f"{entry}: there is no image with the id {image_id!r}. "
                    'Add it to "images", or remove this caption.'
                )
            _add(found, entry, image_id, f"{image_id:012}.jpg")  # As COCO 2017 names its files.
        if entry.get("caption") is None and entry.get("category_id") is not None:
            raise ValueError(f"{entry} is an object, not a caption. Use coco_detection().")
        found[image_id].captions.append(entry.text("caption"))
    return list(found.values())


def _from_karpathy(images: list[Entry]) -> list[Captioned]:
    # COCO's evaluation needs its own ids, which the files for Flickr lack.
    id_name = "cocoid" if any(each.get("cocoid") is not None for each in images) else "imgid"
    found: dict[int | str, Captioned] = {}
    for entry in images:
        folder = "" if entry.get("filepath") is None else entry.text("filepath")
        image = _add(
            found, entry, entry.id(id_name), posixpath.join(folder, entry.text("filename"))
        )
        image.captions += [each.text("raw") for each in entry.entries("sentences")]
    return list(found.values())


def _of_splits(location: str, images: list[Entry], splits: list[str]) -> list[Entry]:
    """The entries of the chosen splits. Training on them all would spoil the evaluation."""
    splits = list(map(_split_name, splits))
    if splits == ["all"] or (not splits and all(each.get("split") is None for each in images)):
        return images
    names = [_split_name(each.text("split")) for each in images]
    counts = Counter(names)
    if not splits and len(counts) > 1:
        held = ", ".join(f"{name!r} ({count:,} images)" for name, count in counts.items())
        usual = "train+restval" if "restval" in counts else "train"
        raise ValueError(
            f"{location} holds the splits {held}. Choose with split=..., as in split={usual!r} for "
            "the usual training set, or split='all'."
        )
    for name in splits:
        if name not in counts:
            raise ValueError(f"{location} has no split {name!r}. {suggest(name, counts)}")
    return [each for each, name in zip(images, names, strict=True) if not splits or name in splits]


def _split_name(written: str) -> str:
    return unicodedata.normalize("NFKC", written).lower().strip(" .")
