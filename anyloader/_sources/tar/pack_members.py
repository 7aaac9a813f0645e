"""How a sample's fields are stored as tar members, and come back with their types.

`image`, `video`, `text` and `label` get WebDataset's usual extensions. Other files, arrays and
bytes are `<field>.<kind>`, and all the rest shares one `json` member. In it, a value that JSON
lacks is {"$": its type, "value": ...}, and a nested array is the name of a `part-<n>` member.
"""

import datetime
import io
import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.trees import Record, Sample
from anyloader._media.decoding import Decoding

IMAGE_KINDS = frozenset({"jpg", "png", "webp", "gif", "bmp", "tiff", "ppm", "avif", "jp2", "heic"})
VIDEO_KINDS = frozenset({"mp4", "webm", "avi", "mkv"})
_USUAL_FIELDS = {
    "cls": "label",
    "txt": "text",
    **dict.fromkeys(IMAGE_KINDS, "image"),
    **dict.fromkeys(VIDEO_KINDS, "video"),
}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "Decimal": Decimal,
}


class File(NamedTuple):
    """A value that is a member of its own."""

    kind: str
    data: bytes


class Frames(NamedTuple):
    """A clip that is one image file for each frame, or some frames of one video file."""

    files: list[Any]  # A `File` or an array for each different frame number, or the video.
    details: dict[str, Any]


def to_members(sample: Sample, as_file: Callable[[str, Any], Any]) -> dict[str, bytes]:
    """Bytes by extension. `as_file(field, value)` turns pixels into a `File`, `Frames` or array."""
    members: dict[str, bytes] = {}
    rest = {}

    def plain(name: str, value: Any) -> Any:
        value = _file(as_file(name, value))
        if isinstance(value, File):
            members[extension := f"part-{len(members)}.{value.kind}"] = value.data
            return {"$": "member", "value": extension}
        if isinstance(value, Frames):
            return {"$": "frames", "value": [plain(name, each) for each in value]}
        if isinstance(value, np.generic) and value.dtype.kind in "iuf" and value.itemsize < 16:
            return {"$": value.dtype.name, "value": value.item()}
        if isinstance(value, np.generic | np.ndarray):
            return plain(name, value.tolist())
        if isinstance(value, Record):
            return {"$": "record", "value": plain(name, dict(value))}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and key != "$" for key in value):
                return {key: plain(name, each) for key, each in value.items()}
            return {"$": "dict", "value": plain(name, [list(item) for item in value.items()])}
        if isinstance(value, list | tuple):
            items = [plain(name, each) for each in value]
            return items if isinstance(value, list) else {"$": "tuple", "value": items}
        if type(value).__name__ in _FROM_TEXT:
            return {"$": type(value).__name__, "value": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        raise PipelineError(
            f"The field {name!r} holds a {type(value).__name__}, which cannot be packed. Turn it "
            "into arrays, numbers or strings with map(), or leave it out with select()."
        )

    for name, value in sample.items():
        value = _file(as_file(name, value))
        if name == "label" and type(value) in (int, np.int64):
            value = File("cls", b"%d" % value)
        elif name == "text" and isinstance(value, str):
            value = File("txt", value.encode(errors="surrogatepass"))
        if isinstance(value, File):
            usual = _USUAL_FIELDS.get(value.kind) == name
            members[value.kind if usual else f"{_stem(name)}.{value.kind}"] = value.data
        else:
            rest[name] = value
    if rest or not members:
        members["json"] = json.dumps({n: plain(n, value) for n, value in rest.items()}).encode()
    return members


def _file(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return File("bin", bytes(value))
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
        np.save(stream := io.BytesIO(), np.asarray(value, order="C"), allow_pickle=False)
        return File("npy", stream.getvalue())
    return value


def _stem(name: str) -> str:
    """A field's name in the characters that survive any reader's lowercasing and splitting."""
    return re.sub("[^a-z0-9_]", lambda odd: "%" + odd[0].encode().hex("%"), name)


@lru_cache(maxsize=4096)
def parse_extension(extension: str) -> tuple[str | None, str, Decoding]:
    """A member's field (None for `json` and its parts), its kind, and how to decode an image.

    The words between the field and the kind are the choices that the image's source was given.
    """
    *before, kind = extension.split(".")
    decoding = Decoding.from_words(before[1:])
    if extension == "json" or extension.startswith("part-"):
        return None, kind, decoding
    return unquote(before[0]) if before else _USUAL_FIELDS[kind], kind, decoding


def from_json(data: bytes, member: Callable[[str], Any], clip: Callable[..., Any]) -> Sample:
    """The fields of the `json` member. `member` opens another, and `clip` joins `Frames`."""

    def restore(found: dict[str, Any]) -> Any:
        if "$" not in found or found.keys() != {"$", "value"}:
            return found
        kind, value = found["$"], found["value"]
        special: dict[str, Callable[[Any], Any]] = {
            "member": member,
            "frames": lambda parts: clip(*parts),
            "dict": dict,
            "record": Record,
            "tuple": tuple,
        }
        return (special.get(kind) or _FROM_TEXT.get(kind) or _number_type(kind))(value)

    return json.loads(data, object_hook=restore)


def _number_type(name: str) -> Any:
    if not re.fullmatch(r"(u?int|float)\d+", name):
        raise ValueError(f"{name!r} is not a type that packs hold")
    return np.dtype(name).type


def from_npy(data: bytes | memoryview) -> np.ndarray:
    """A read-only array on the memory of a .npy file."""
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, dtype = _npy_header(bytes(data[:start]))
    return np.frombuffer(data, dtype, offset=start).reshape(shape)


@lru_cache(maxsize=4096)  # Parsing one takes a fifth as long as the rest of a raw sample.
def _npy_header(header: bytes) -> tuple[tuple[int, ...], np.dtype]:
    np.lib.format.read_magic(stream := io.BytesIO(header))
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    return shape, dtype
