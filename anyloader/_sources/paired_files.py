"""Files in several folders, or with several extensions, that belong together by their names."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from anyloader._core.digest import digest
from anyloader._core.errors import bad_sample
from anyloader._core.kinds import PIXEL_MAPS, implied_kind
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._media.image import EncodedImage, open_image_file
from anyloader._media.image_cache import ImageCache
from anyloader._media.video.file import open_video
from anyloader._sources.file_names import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, is_hidden, same_form
from anyloader._sources.tar.fields import DECODING_ERRORS, decoder
from anyloader._storage import read_file
from anyloader._storage.index import DependOn, Index, Strings, cached_index
from anyloader._storage.locations import local_path

PathLike = str | os.PathLike[str]

# What a folder's files must end in, to be taken for these fields. Any other field takes all.
_EXTENSIONS = {
    **dict.fromkeys(PIXEL_MAPS, (*IMAGE_EXTENSIONS, ".npy")),
    "image": IMAGE_EXTENSIONS,
    "video": VIDEO_EXTENSIONS,
    "text": (".txt", ".text", ".caption"),
}


class PairedFiles(BuiltInSource):
    def __init__(
        self, places: Mapping[str, str], stems: list[str] | None, decoding: Decoding
    ) -> None:
        self.places, self.decoding = dict(places), decoding
        key = sorted(places.items()), stems and digest(stems)
        index = cached_index("paired1", key, partial(_scan, self.places, stems))
        self._files = {name: Strings(index, f"files of {name}") for name in places}
        self._first = next(iter(places))
        self._paths, self._digest = self._files[self._first], index.notes["digest"]

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"paired_files({', '.join(f'{n}={place!r}' for n, place in self.places.items())})"

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        return {name: self._open(name, files[index], cache) for name, files in self._files.items()}

    def narrow(self, fields: Sequence[str]) -> "PairedFiles":
        narrowed = copy.copy(self)
        if set(fields) <= self._files.keys():  # Otherwise `select` names the fields that there are.
            narrowed._files = {name: self._files[name] for name in fields}
        return narrowed

    def locate(self, index: int) -> str:
        return self._paths[index]

    def identity(self) -> str:
        return f"paired_files:{self._digest}"

    def _open(self, name: str, path: str, cache: ImageCache | None) -> Any:
        extension, kind = os.path.splitext(path)[1].lower(), implied_kind(name)
        if kind == "image":
            return open_image_file(path, self.decoding, cache)
        if kind == "video":
            return open_video(path)
        if extension in IMAGE_EXTENSIONS:
            return EncodedImage(read_file(path), path, self.decoding, kind).pixels()
        try:
            return decoder(extension[1:])(read_file(path))
        except DECODING_ERRORS as error:
            raise bad_sample(path, f"it cannot be read as {name!r} ({error!s:.200})") from error


def _scan(places: Mapping[str, str], stems: list[str] | None, depend_on: DependOn) -> Index:
    found = {name: _by_stem(name, place, depend_on) for name, place in places.items()}
    wanted = sorted(set().union(*found.values())) if stems is None else stems
    for name, files in found.items():
        if lacking := [stem for stem in wanted if stem not in files]:
            if stems and (bare := os.path.splitext(lacking[0])[0]) in files:
                raise ValueError(
                    f"stems= has {lacking[0]!r}, but a stem is a file's name without its "
                    f"extension. Write {bare!r}."
                )
            own = next((each[lacking[0]] for each in found.values() if lacking[0] in each), None)
            others = f", and {len(lacking) - 1:,} others lack one too" * (len(lacking) > 1)
            raise ValueError(
                f"{own or repr(lacking[0])} has no partner in {name}={places[name]!r}{others}. Add "
                "what is missing, or give stems= only the samples to read. If names differ by an "
                'ending, give a pattern: "folder/*_label.png".'
            )
    arrays: dict[str, Any] = {}
    for name, files in found.items():
        arrays |= Strings.pack(f"files of {name}", (files[stem] for stem in wanted))
    return Index(arrays, {"digest": digest(wanted)})


def _by_stem(name: str, place: str, depend_on: DependOn) -> dict[str, str]:
    """A field's files by their stem: the path from its folder, or what a pattern's stars match."""
    pattern = None
    if "*" in place:
        folder = os.path.dirname(place[: place.index("*")])
        wild = {"**/": "((?:[^/]+/)*)", "*": "([^/]*)"}
        pieces = re.split(r"(\*\*/|\*)", same_form(place[len(folder) + 1 :]))
        pattern = re.compile("".join(wild.get(each) or re.escape(each) for each in pieces), re.I)
    elif not os.path.isdir(folder := place):
        raise FileNotFoundError(f"{name}={place!r} is not a folder.")
    files: dict[str, str] = {}
    for path in _walk(folder, depend_on, ()):
        inner = same_form(path[len(folder) + 1 :])
        if pattern and (match := pattern.fullmatch(inner)):
            stem = "/".join(each.strip("/") for each in match.groups() if each)
        elif not pattern and inner.lower().endswith(_EXTENSIONS.get(name, "")):
            stem = os.path.splitext(inner)[0]
        else:
            continue
        if files.setdefault(stem, path) != path:
            raise ValueError(
                f"{files[stem]} and {path} could both be the {name!r} of one sample. Choose with "
                f'a pattern that ends in its extension, as in {name}="{folder}/**/*.jpg".'
            )
    if not files:
        raise ValueError(f"{name}={place!r} has no files for that field.")
    return files


def _walk(folder: str, depend_on: DependOn, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link that leads back up.
        return
    depend_on(folder)
    with os.scandir(folder) as listed:
        entries = sorted((e.path, e.is_dir()) for e in listed if not is_hidden(e.name))
    for path, is_folder in entries:
        yield from _walk(path, depend_on, (*above, real)) if is_folder else [path]


def paired_files(*, stems: PathLike | Iterable[str] | None = None, **fields: Any) -> Dataset:
    """A sample for each stem, with one file for each field: `paired_files(image=a, mask=b)`.

    A file's stem is its path from the field's folder, without its extension. Images, `.txt`,
    `.json` and `.npy` files are decoded, and a `mask` or `depth` keeps its stored values. A file
    with no partner is an error that names it.

    Args:
        stems: The only samples to read, in order: a list of stems, or a file with one on each
            line, as VOC's ImageSets has them.
        **fields: For each field, its folder. One folder may serve `image` and `text`. Or give a
            pattern such as "gtFine/train/**/*_gtFine_labelIds.png", whose stars match the stem.
            `exif`, `background`, `color` and `value_range` are as `open_image` describes them.

    Examples:
        >>> sample = al.paired_files(image="VOC/JPEGImages", mask="VOC/SegmentationClass")[0]
        >>> sample["image"].shape, sample["mask"].shape
        ((40, 70, 3), (40, 70))
    """
    options = {name: fields.pop(name) for name in ImageOptions.__annotations__ if name in fields}
    if not fields:
        raise TypeError('paired_files takes a folder for each field: image="a", mask="b".')
    if isinstance(stems, str | os.PathLike):
        stems = Path(stems).expanduser().read_text("utf-8-sig").splitlines()
    chosen = None if stems is None else [same_form(each.strip()) for each in stems if each.strip()]
    if chosen is not None and not 0 < len(set(chosen)) == len(chosen):
        raise ValueError("stems must name at least one sample, and each only once.")
    places = {name: local_path(place, "paired_files") for name, place in fields.items()}
    return Dataset(PairedFiles(places, chosen, Decoding.of(options)))
