"""COCO's caption annotations, and the folder of images that they describe."""

import copy
import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from anyloader.core.digest import digest
from anyloader.core.errors import check_choice
from anyloader.core.trees import Sample
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.source import Source
from anyloader.media.image_cache import ImageCache
from anyloader.sources.image_paths import as_root, open_image_at
from anyloader.storage import MAX_RECORD_BYTES, expand, open_file, stamp
from anyloader.storage.index import DependOn, Index, Strings, cached_index

_FIELDS = ("image", "image_id", "captions")


class CocoCaptions(Source):
    def __init__(self, annotations: str, image_root: str, exif: bool) -> None:
        self.annotations, self.image_root, self.exif = annotations, image_root, exif
        index = cached_index("coco1", annotations, partial(_scan, annotations))
        self._files, self._captions = Strings(index, "files"), Strings(index, "captions")
        self._ids, self._starts = index.arrays["ids"], index.arrays["starts"]
        self._digest = index.notes["digest"]
        self._with_images = True

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"coco_captions({self.annotations!r})"

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        sample: Sample = {}
        if self._with_images:
            path, origin = self._files[index], self.locate(index)
            sample["image"] = open_image_at(self.image_root, path, origin, self.exif, cache)
        return sample | {"image_id": int(self._ids[index]), "captions": self._texts(index)}

    def narrow(self, fields: Sequence[str]) -> "CocoCaptions":
        narrowed = copy.copy(self)
        narrowed._with_images = "image" in fields
        return narrowed

    def column(self, name: str) -> Any:
        """One field of every sample. Images give their paths."""
        check_choice("name", name, _FIELDS)
        if name == "image_id":
            return self._ids.copy()
        return list(self._files if name == "image" else map(self._texts, range(len(self))))

    def locate(self, index: int) -> str:
        return f"{self.annotations}, image {self._ids[index]}"

    def identity(self) -> str:
        return f"coco_captions:{self._digest}"

    def _texts(self, index: int) -> list[str]:
        return [self._captions[n] for n in range(*self._starts[index : index + 2].tolist())]


def _parse(location: str) -> dict[str, Any]:
    if stamp(location).size > MAX_RECORD_BYTES:
        raise ValueError(
            f"{location} is over the limit of {MAX_RECORD_BYTES:,} bytes. Split it, or save it as "
            "JSON Lines and open that with table()."
        )
    with open_file(location) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{location} is not valid JSON: {error}. Correct it.") from None
    if not isinstance(content, dict) or not isinstance(content.get("annotations"), list):
        raise ValueError(
            f'{location} has no "annotations" list, as COCO\'s captions_train2017.json has. For a '
            "plain list of rows, use table()."
        )
    if not isinstance(content.get("images") or [], list):
        raise ValueError(
            f'{location}: "images" must be a list, with an id and a file_name in each.'
        )
    return content


def _member(location: str, section: str, number: int, entry: Any, name: str, kind: type) -> Any:
    value = entry.get(name) if isinstance(entry, dict) else None
    if type(value) is kind and not (isinstance(value, int) and abs(value) >> 63):
        return value
    raise ValueError(
        f"{location}, {section}[{number}]: expected {'text' if kind is str else 'an integer'} in "
        f"{name!r}, and found {entry!r:.200}. Correct that entry, or check that these are captions."
    )


def _scan(location: str, depend_on: DependOn) -> Index:
    depend_on(location)
    content = _parse(location)
    files: dict[int, str] = {}
    for number, entry in enumerate(content.get("images") or ()):
        member = partial(_member, location, "images", number, entry)
        image_id, name = member("id", int), member("file_name", str)
        if files.setdefault(image_id, name) != name:
            raise ValueError(
                f"{location}, images[{number}]: {name} has the id {image_id}, and so has "
                f"{files[image_id]}. Give each its own."
            )
    captions: dict[int, list[str]] = {image_id: [] for image_id in files}
    for number, entry in enumerate(content["annotations"]):
        member = partial(_member, location, "annotations", number, entry)
        if (image_id := member("image_id", int)) not in files and files:
            raise ValueError(
                f"{location}, annotations[{number}]: there is no image with the id {image_id}. "
                'Add it to "images", or remove this caption.'
            )
        captions.setdefault(image_id, []).append(member("caption", str))
    if not (ids := sorted(captions)):
        raise ValueError(f"{location} has no images and no captions.")
    arrays = {
        "ids": np.array(ids, np.int64),
        "starts": np.cumsum([0, *(len(captions[each]) for each in ids)]),
        **Strings.pack("files", (files.get(each) or f"{each:012}.jpg" for each in ids)),
        **Strings.pack("captions", (caption for each in ids for caption in captions[each])),
    }
    return Index(arrays, {"digest": digest(*arrays.values())})


def coco_captions(
    annotations: str | os.PathLike[str], image_root: str | os.PathLike[str], *, exif: bool = True
) -> Dataset:
    """`image`, `image_id` and the list of `captions` for each image, in the order of the ids."""
    location, *others = expand(annotations, (".json",))
    if others:
        raise ValueError(f"{annotations} names several files. Open each, and concat() them.")
    return Dataset(CocoCaptions(location, as_root(image_root), exif))
