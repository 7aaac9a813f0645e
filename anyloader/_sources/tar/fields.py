"""Which field each member of a tar sample becomes, and how its bytes are decoded."""

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from anyloader._core.kinds import Kind, implied_kind
from anyloader._core.trees import Record
from anyloader._sources.file_names import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS
from anyloader._storage import MAX_RECORD_BYTES

Decoder = Callable[[bytes], Any]

IMAGES = tuple(each[1:] for each in IMAGE_EXTENSIONS)
# The first of these extensions that a sample has becomes the field.
NAMED = {"image": IMAGES, "text": ("txt", "text"), "label": ("cls", "class")}
# Fields that hold all of a sample's pictures, however many, and what those are.
LISTS = {"images": "image", "videos": "video"}
# What Python's parsers raise for a damaged member.
DECODING_ERRORS = (ValueError, OverflowError, RecursionError, EOFError, SyntaxError, TokenError)


def field_names(extensions: Sequence[str]) -> dict[str, str]:
    """The extension that holds each field, in a sample with these members."""
    named = {}
    for field, choices in NAMED.items():
        if chosen := next((each for each in (*choices, field) if each in extensions), None):
            named[field] = chosen
    # The loader writes `index` and `valid` itself, and 0001.txt takes the name of 0001.text.
    taken = {"index", "valid", *named}
    return named | {f"{e}_" if e in taken else e: e for e in extensions if e not in named.values()}


def listed_members(field: str, extensions: Iterable[str]) -> list[str]:
    """The members that make up the list "images" or "videos", with 2.jpg before 10.jpg."""
    endings = IMAGES if field == "images" else [each[1:] for each in VIDEO_EXTENSIONS]
    found = (e for e in extensions if e.rpartition(".")[2] in endings and not field_kinds([e]))
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def field_kinds(names: Iterable[str]) -> dict[str, Kind]:
    """The kinds that members declare by their names, as 0001.mask.png and 0001.boxes.npy do.

    A JSON member's keys declare nothing, since every dataset has its own form of boxes there.
    """
    kinds: dict[str, Kind] = {}
    for name in names:
        stem, _, extension = name.rpartition(".")
        kind = implied_kind(stem)
        if kind and (is_image(extension) or extension in ("npy", "json")):
            kinds[name] = kind
        elif decoder(name) is _json:
            kinds[f"{name}.*"] = "plain"
    return kinds


def is_image(extension: str) -> bool:
    return extension.rpartition(".")[2] in (*IMAGES, "image")


def decoder(extension: str) -> Decoder:
    """Anything unknown stays bytes. So do pickles, which may hold code."""
    return _DECODERS.get(extension.rpartition(".")[2], bytes)


def _text(data: bytes) -> str:
    """Without the byte-order mark and the last line end that an editor or `echo` adds."""
    return data.decode().removeprefix("\ufeff").rstrip("\r\n")


def _json(data: bytes) -> Any:
    value = json.loads(data)
    return Record(value) if isinstance(value, dict) else value


def _integer(data: bytes) -> int:
    if abs(value := int(_text(data))) >> 63:
        raise OverflowError("it does not fit in int64")
    return value


def _array(data: bytes) -> np.ndarray:
    """NumPy reserves the memory that a header claims before it reads, so that is checked first."""
    version = npy.read_magic(stream := io.BytesIO(data))
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError(f"it is too short for its shape {shape}")
    return npy.read_array(io.BytesIO(data), allow_pickle=False)


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_RECORD_BYTES:
                raise ValueError(f"its arrays are over the limit of {MAX_RECORD_BYTES:,} bytes")
            return {n.removesuffix(".npy"): _array(archive.read(n)) for n in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError) as error:
        raise ValueError(error) from None


_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), _text),
    **dict.fromkeys(("cls", "cls2", "class", "label", "index", "inx"), _integer),
    **dict.fromkeys(("json", "jsn"), _json),
    "npy": _array,
    "npz": _arrays,
}
