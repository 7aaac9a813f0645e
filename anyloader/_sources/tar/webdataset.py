"""WebDataset tar shards as a dataset."""

import copy
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Unpack

from anyloader import _storage as storage
from anyloader._core.errors import Origin, bad_sample, suggest
from anyloader._core.kinds import implied_kind
from anyloader._core.trees import Sample, Several
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import DEFAULT, Decoding, ImageOptions
from anyloader._media.image import EncodedImage
from anyloader._media.video.file import open_video
from anyloader._sources.splits import expand_one_split
from anyloader._sources.tar.fields import (
    DECODING_ERRORS,
    LISTS,
    NAMED,
    Decoder,
    decoder,
    field_kinds,
    field_names,
    is_image,
    listed_members,
)
from anyloader._sources.tar.pack_manifest import MANIFEST
from anyloader._sources.tar.pack_reader import open_pack
from anyloader._sources.tar.scan import KeyRule
from anyloader._sources.tar.shards import TarShards
from anyloader._sources.unpickle import loads_plain
from anyloader._storage import Locations
from anyloader._storage.locations import bare, each_of

KEY = "__key__"
# Compressed, split and half-downloaded shards are found too, so that they get an error and are
# not passed over.
_AFTER_TAR = ("gz", "gzip", "bz2", "xz", "lzma", "lz", "lz4", "zst", "zstd", "z", "br", "zip")
_UNFINISHED = ("part", "partial", "crdownload", "incomplete", "aa", "00", "000", "001")
_SUFFIXES = (
    *(".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
    *(f".tar.{each}" for each in (*_AFTER_TAR, *_UNFINISHED)),
)


class _Field(NamedTuple):
    name: str
    extension: str
    decode: Decoder | None  # None for an image.


class WebDataset(BuiltInSource):
    is_stamped = True

    def __init__(
        self,
        tars: TarShards,
        fields: Sequence[str] | None,
        decoders: Mapping[str, Decoder],
        decoding: Decoding,
    ) -> None:
        self.tars, self.decoding, self.nbytes = tars, decoding, tars.nbytes
        self.is_remote = tars.is_remote
        self._decoders, self.runs_user_code = decoders, bool(decoders)
        if not len(tars):
            raise ValueError(
                f"{self!r} has no samples. Members must be named <key>.<extension>, as in "
                "0001.jpg and 0001.txt."
            )
        self._held = [field_names(layout.extensions) for layout in tars.layouts]
        counts: Counter[str] = Counter()
        for held, layout in zip(self._held, tars.layouts, strict=True):
            counts.update(dict.fromkeys(held, layout.samples))
        for name in (*(fields or ()), *decoders):
            if name not in counts and name != KEY and name not in LISTS:
                raise ValueError(
                    f"{self!r} has no field {name!r}. {suggest(name, [*counts, KEY])}"
                    + self._dots_hint()
                )
        self.kinds = field_kinds(counts)
        self._choose(self._usual_fields(counts) if fields is None else fields)
        self._check_complete()

    def _choose(self, fields: Sequence[str]) -> None:
        self._with_key = KEY in fields
        self.fields = [name for name in fields if name != KEY]
        self._lists = [n for n in self.fields if n in LISTS and not any(n in h for h in self._held)]
        single = [name for name in self.fields if name not in self._lists]
        # For each layout, what to decode, or None if it lacks a field.
        self._plans = [
            [_field(name, held[name], self._decoders) for name in single]
            + [_Field(n, e, None) for n in self._lists for e in listed_members(n, held.values())]
            if held.keys() >= set(single)
            else None
            for held in self._held
        ]
        wanted = frozenset(field.extension for plan in self._plans for field in plan or ())
        everything = all(wanted.issuperset(layout.extensions) for layout in self.tars.layouts)
        self._wanted = None if everything else wanted

    def __len__(self) -> int:
        return len(self.tars)

    def __repr__(self) -> str:
        first, *others = self.tars.locations
        return f"webdataset({first!r}{f' and {len(others):,} more' if others else ''})"

    def __getitem__(self, index: int) -> Sample:
        tars = self.tars
        if (plan := self._plans[tars.layout(index)]) is None:
            raise bad_sample(*self._lack(index))
        members = tars.members(index, self._wanted)
        sample: Sample = {KEY: tars.key(index)} if self._with_key else {}
        for name in self._lists:
            sample[name] = Several((), LISTS[name])
        for name, extension, decode in plan:
            data = members[extension]
            if name in self._lists:
                origin = Origin(tars.locate, index, extension)
                sample[name].append(
                    open_video(data, origin)
                    if name == "videos"
                    else EncodedImage(data, origin, self.decoding, "image").pixels()
                )
                continue
            if decode is None:
                origin = Origin(tars.locate, index, extension)
                kind = self.kinds.get(name, implied_kind(name))
                sample[name] = EncodedImage(data, origin, self.decoding, kind).pixels()
                continue
            try:
                sample[name] = decode(data)
            except DECODING_ERRORS as error:
                problem = f"it cannot be read as the field {name!r} ({error!s:.200})"
                raise bad_sample(tars.locate(index, extension), problem) from error
        return sample

    def locate(self, index: int) -> str:
        return self.tars.locate(index)

    def identity(self) -> str:
        return f"webdataset:{self.tars.digest}"

    def narrow(self, fields: Sequence[str]) -> "WebDataset":
        if not all(name == KEY or any(name in held for held in self._held) for name in fields):
            return self  # `select` then names the fields that there are.
        narrowed = copy.copy(self)
        narrowed._choose(fields)
        return narrowed

    def prefetch(self, indices: Iterable[int]) -> None:
        self.tars.prefetch(indices, self._wanted)

    def _usual_fields(self, counts: Counter[str]) -> list[str]:
        """Every field, with image, text and label first. Leaving one out is the user's choice."""
        size = len(self.tars)
        if any(re.fullmatch(r"\d+\.\w+", n) and is_image(n) and counts[n] < size for n in counts):
            # Numbered images, as in 0001.0.jpg and 0001.1.jpg, of which samples have more or fewer.
            others = {
                n: c
                for n, c in counts.items()
                if n != "image" and not listed_members("images", [n])
            }
            if size in others.values():
                return ["images", *self._usual_fields(Counter(others))]
        usual = [name for name in NAMED if name in counts]
        usual += sorted(name for name, n in counts.items() if 2 * n >= size and name not in NAMED)
        rare = [name for name in counts if name not in usual]
        if not usual or any("." in name and n < size for name, n in counts.items()):
            odd = min(counts, key=lambda name: ("." not in name, counts[name]))
            raise ValueError(
                f"{self._first_member(odd)}: only {counts[odd]:,} of {size:,} samples have the "
                f"field {odd!r}. Name the fields to read with fields=[...].{self._dots_hint()}"
            )
        if rare:
            raise ValueError(
                f"Few samples have {rare[:10]} (the first: {self._first_member(rare[0])}), and a "
                f"batch needs each field in every sample. Pass fields={usual} to read the rest."
            )
        if self.tars.unnamed:
            raise ValueError(
                f"{self.tars.unnamed}: it has no extension, so it belongs to no field. Name "
                f"members <key>.<extension>, or pass fields={usual} to leave such members out."
            )
        return usual

    def _check_complete(self) -> None:
        layouts = zip(self.tars.layouts, self._plans, strict=True)
        if not (short := [layout for layout, plan in layouts if plan is None]):
            return
        count = sum(layout.samples for layout in short)
        where, problem = self._lack(short[0].first)
        message = f"{count:,} of {len(self):,} samples are incomplete. {where}: {problem}."
        if count == len(self):
            raise ValueError(f"{message} A sample's members must be in one shard, under one key.")
        warnings.warn(f"{message} Loading one raises, unless on_error is set.", stacklevel=4)

    def _lack(self, index: int) -> tuple[str, str]:
        """The first member of an incomplete sample, and what it lacks."""
        held = self._held[self.tars.layout(index)]
        name = next(each for each in self.fields if each not in held and each not in self._lists)
        partner = next(other[name] for other in self._held if name in other)
        having = [each for each in self.fields if each in held]
        return self.tars.locate(index, next(iter(held.values()))), (
            f"it has no partner '{self.tars.key(index)}.{partner}' for the field {name!r}"
            + (f" (fields={having} would read it without)" if having else "")
        )

    def _first_member(self, field: str) -> str:
        number = next(number for number, held in enumerate(self._held) if field in held)
        return self.tars.locate(self.tars.layouts[number].first, self._held[number][field])

    def _dots_hint(self) -> str:
        if not any("." in name for held in self._held for name in held):
            return ""
        return (
            " A member's name is split into key and extension at its first dot. If the keys "
            'hold dots, pass key="last_dot".'
        )


def _field(name: str, extension: str, decoders: Mapping[str, Decoder]) -> _Field:
    usual = None if is_image(extension) else decoder(extension)
    return _Field(name, extension, decoders.get(name, usual))


def find_shards(
    shards: Locations, root: str | os.PathLike[str] | None = None, splits: bool = False
) -> list[str]:
    """The tar files that `webdataset` would read. With `splits`, a folder may hold several."""
    found = []
    expand = storage.expand if splits else expand_one_split
    for given in each_of(shards):
        is_manifest = os.fspath(given).lower().endswith(".pkl")
        for each in expand(given if is_manifest else _under(root, given), _SUFFIXES):
            found += _read_manifest(each, root) if bare(each).lower().endswith(".pkl") else [each]
    return found


def _under(root: str | os.PathLike[str] | None, name: str | os.PathLike[str]) -> str:
    name = os.fspath(name)
    if root is None or os.path.isabs(name) or storage.is_remote(name):
        return name
    return storage.join(storage.resolve(root), name)


def _read_manifest(location: str, root: str | os.PathLike[str] | None) -> list[str]:
    """The shards of a NeMo manifest. Its counts are estimates, and the index has the true ones."""
    manifest = loads_plain(storage.read_file(location), location)
    names = manifest.get("tar_files") if isinstance(manifest, dict) else None
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise ValueError(
            f"{location} is no manifest of shards: expected a pickled dict with a list of paths "
            "under 'tar_files'."
        )
    folder = storage.parent(location) if root is None else root
    try:
        return storage.expand([_under(folder, name) for name in names], _SUFFIXES)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} It is listed in {location}. Pass root= with the folder that its names "
            "start from."
        ) from None


def _pack_folder(shards: Locations) -> str | None:
    """The location of `shards`, if that is one folder that `pack` wrote."""
    if isinstance(shards, list | tuple) and len(shards) == 1:
        shards = shards[0]
    if not isinstance(shards, str | os.PathLike):
        return None
    folder = storage.resolve(shards)
    if storage.is_remote(folder) and bare(folder).lower().endswith((*_SUFFIXES, ".pkl", "*", "}")):
        return None
    return folder if storage.exists(storage.join(folder, MANIFEST)) else None


def webdataset(
    shards: Locations,
    fields: Sequence[str] | None = None,
    *,
    root: str | os.PathLike[str] | None = None,
    key: KeyRule = "first_dot",
    decoders: Mapping[str, Decoder] | None = None,
    index: str | os.PathLike[str] | None = None,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """Samples from uncompressed WebDataset tar shards, or from a pack, read by random access.

    The members of a shard that share a key are one sample, and each becomes a field by its
    extension: `image` (uint8, (H, W, 3)), `text` (str), `label` (int), `json`, `npy` and so on.

    Args:
        shards: Paths or URLs, braces, globs, a folder, or NeMo's .pkl manifests.
        fields: The fields to read, which may include "__key__". By default, all of them. "images"
            is the list of a sample's images, such as 0001.0.jpg and 0001.1.jpg, and "videos" that
            of its clips. Either may be empty.
        root: Where relative shard names start. For a manifest, by default its folder.
        key: Where a member's name splits into key and extension. Use "last_dot" if keys hold dots.
        decoders: For some fields, your own function of the member's bytes.
        index: A file from `anyloader index`, if it does not lie with the shards.
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Examples:
        >>> data = al.webdataset("shards/{000..001}.tar", ["image", "text"])
        >>> len(data), data[0]["text"]
        (20, 'a dog')
    """
    choices = Decoding.of(decoding)
    if isinstance(fields, str):
        raise TypeError(f"fields takes a list of names, such as [{fields!r}].")
    if root is None and (pack := _pack_folder(shards)):
        if (key, decoders, index, choices) != ("first_dot", None, None, DEFAULT):
            raise ValueError(
                f"{pack} is a pack, which says itself how it is read: give only fields."
            )
        return open_pack(pack) if fields is None else open_pack(pack).select(fields)
    tars = TarShards(find_shards(shards, root), key, index)
    return Dataset(WebDataset(tars, fields, decoders or {}, choices))
