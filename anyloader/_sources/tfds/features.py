"""TFDS's features: read from features.json as data, and decoded from tf.train.Example records."""

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from PIL import Image

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import Kind
from anyloader._media.decoding import Decoding
from anyloader._media.image import EncodedImage
from anyloader._storage import MAX_RECORD_BYTES

# The older layout of features.json names only a feature's class.
_KINDS_BY_CLASS = {
    **dict.fromkeys(("Tensor", "Scalar"), "tensor"),
    **dict.fromkeys(("Image", "LabeledImage"), "image"),
    **dict.fromkeys(("Sequence", "Dataset"), "sequence"),
    **dict.fromkeys(("Translation", "TranslationVariableLanguages"), "translation"),
    "FeaturesDict": "featuresDict",
    "ClassLabel": "classLabel",
    "BBoxFeature": "boundingBox",
    **{name: name.lower() for name in ("Text", "Video", "Audio")},
}
_FIELD_KINDS: dict[str, Kind] = {"LabeledImage": "mask", "Video": "video"}


@dataclass(frozen=True)
class Leaf:
    """A feature that holds values, not other features."""

    path: tuple[str, ...]
    sequences: int = 0  # How many it is inside.
    kind: str = "tensor"  # Or "image", "video", "bytes", or the class of one that is not read.
    dtype: str = "string"
    shape: tuple[int, ...] = ()  # -1 where it varies.
    encoding: str = "none"
    optional: bool = False
    field_kind: Kind | None = None  # Where the feature's class says what the field holds.
    keep_grey: bool = False

    @cached_property
    def key(self) -> str:
        return "/".join(self.path)

    def decode(self, stored: Mapping[str, Any], origin: object, decoding: Decoding) -> Any:
        """Its value, from the features of one Example."""
        if self.kind not in ("tensor", "image", "video", "bytes"):
            raise PipelineError(
                f"The feature {self.key!r} is a {self.kind}, which only its own code can read. "
                "Leave it out with select()."
            )
        if self.dtype != "string" and self.kind == "tensor" and self.encoding == "none":
            items: Any = self._numbers(stored)
        elif self.kind == "tensor" and self.encoding != "none":
            items = self._packed_arrays(stored)
        else:
            items = self._from_bytes(self._values(stored, "", "bytes_list"), origin, decoding)
        for level in reversed(range(self.sequences - 1)):
            lengths = stored[f"{self.key}/ragged_row_lengths_{level}"].int64_list.value
            ends = [0, *accumulate(lengths)]
            if ends[-1] != len(items) or min(lengths, default=0) < 0:
                raise ValueError("the lengths of its rows do not add up")
            items = [items[start:stop] for start, stop in pairwise(ends)]
        if self.kind == "video":
            return _stack_frames(items, self.sequences - 1)
        if self.sequences:
            return items
        if len(items) != 1:
            raise ValueError(f"it has {len(items)} values, not one")
        return items[0]

    def _values(self, stored: Mapping[str, Any], suffix: str, kind: str) -> Any:
        key = self.key + suffix + ("/ragged_flat_values" if self.sequences > 1 else "")
        if key not in stored:
            if self.optional:
                return None
            raise ValueError("the record does not have it")
        if (feature := stored[key]).WhichOneof("kind") not in (kind, None):
            raise ValueError(f"it is stored as {feature.WhichOneof('kind')}, not as {kind}")
        return getattr(feature, kind).value

    def _numbers(self, stored: Mapping[str, Any]) -> np.ndarray:
        dtype = np.dtype(self.dtype)
        is_float = dtype.kind == "f"
        values = self._values(stored, "", "float_list" if is_float else "int64_list")
        if values is None:  # What TFDS gives for an optional feature that is absent.
            least = 0 if dtype.kind == "b" else (np.finfo if is_float else np.iinfo)(dtype).min
            return np.full((1, *self.shape), least, dtype)
        flat = np.array(values[:], np.float32 if is_float else np.int64).astype(dtype, copy=False)
        return self._shaped(flat)

    def _shaped(self, flat: np.ndarray) -> np.ndarray:
        """The items along a first axis. Outside a sequence there is one."""
        shape = (-1 if self.sequences else 1, *self.shape)
        return flat.reshape([max(size, 0) for size in shape] if not flat.size else shape)

    def _packed_arrays(self, stored: Mapping[str, Any]) -> Any:
        varies = self.shape.count(-1) > 1
        blobs = self._values(stored, "/value" if varies else "", "bytes_list")
        if blobs is None:
            raise ValueError("the record does not have it")
        shapes: Any = [self.shape] * len(blobs)
        if varies:
            shapes = np.reshape(self._values(stored, "/shape", "int64_list"), (-1, len(self.shape)))
        arrays = [
            np.frombuffer(_inflate(blob) if self.encoding == "zlib" else blob, self.dtype).reshape(
                s
            )
            for blob, s in zip(blobs, shapes, strict=True)
        ]
        if -1 in self.shape or not self.sequences:
            return arrays
        return np.array(arrays, self.dtype).reshape(len(arrays), *self.shape)

    def _from_bytes(self, blobs: Any, origin: object, decoding: Decoding) -> list[Any]:
        if self.kind in ("image", "video"):
            return [self._image(blob, origin, decoding) for blob in blobs]
        if self.kind == "bytes":
            return list(blobs)
        # TFDS has one type for text and for bytes. This gives text, and loses no byte.
        texts = [""] if blobs is None else [b.decode(errors="surrogateescape") for b in blobs]
        return self._shaped(np.array(texts, object)).tolist() if self.shape else texts

    def _image(self, blob: bytes, origin: object, decoding: Decoding) -> Any:
        is_picture = self.kind == "video" or self.path[-1] == "image"
        keeps_values = self.shape[-1:] == (1,) and (self.keep_grey or not is_picture)
        if not keeps_values and self.dtype != "float32":
            return EncodedImage(blob, origin, decoding).pixels()
        # Decoded at once, since an undecoded image would become RGB in a picture's field.
        kind: Kind = "image" if is_picture and self.dtype == "uint8" else "plain"
        values = EncodedImage(blob, origin, decoding, kind).pixels().render()
        if self.dtype == "float32":
            return values.view("<f4")  # TFDS stores a float as the four bytes of RGBA.
        if values.ndim == 3 or values.dtype == bool:
            values = np.asarray(Image.fromarray(values).convert("L"))
        if values.max() > np.iinfo(self.dtype).max:
            raise ValueError(f"it has values up to {values.max()}, which {self.dtype} cannot hold")
        return values.astype(self.dtype)[..., None]


def _stack_frames(items: Any, depth: int) -> Any:
    if depth:
        return [_stack_frames(each, depth - 1) for each in items]
    return np.stack([frame if isinstance(frame, np.ndarray) else frame.render() for frame in items])


def _inflate(blob: bytes) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(blob, MAX_RECORD_BYTES)
    if not inflater.eof:
        raise ValueError(f"it is cut short, or over the limit of {MAX_RECORD_BYTES:,} bytes")
    return data


def find_leaves(feature: Mapping[str, Any], at: Leaf) -> Iterator[Leaf]:
    """The leaves of a feature of features.json, which lies at the path of `at`."""
    name = str(feature.get("pythonClassName") or feature.get("type")).rpartition(".")[2]
    kind = next((key for key in feature if key in _KINDS_BY_CLASS.values()), None)
    content = feature[kind] if kind else feature.get("content") or feature.get("jsonFeature", {})
    content = json.loads(content) if isinstance(content, str) else content
    if "jsonFeature" in feature or (kind := kind or _KINDS_BY_CLASS.get(name)) is None:
        yield replace(at, kind=name)
    elif kind == "featuresDict":
        is_proto = "content" not in feature or feature.get("proto_cls")
        for key, member in sorted((content.get("features", {}) if is_proto else content).items()):
            yield from find_leaves(member, replace(at, path=(*at.path, key)))
    elif kind == "sequence":
        yield from find_leaves(content["feature"], replace(at, sequences=at.sequences + 1))
    elif kind == "translation":
        varies = name == "TranslationVariableLanguages"
        for key in ("language", "translation") if varies else sorted(content["languages"]):
            yield replace(at, path=(*at.path, key), sequences=at.sequences + varies)
    elif kind == "classLabel" or (kind == "text" and content.get("use_encoder")):
        yield replace(at, dtype="int64", shape=() if kind == "classLabel" else (-1,))
    elif kind == "boundingBox":
        # These are shares of the sides, with y first, so they must not be moved as pixels are.
        yield replace(at, dtype="float32", shape=(4,), field_kind="plain")
    elif kind == "text" or content.get("lazyDecode"):
        yield replace(at, kind="tensor" if kind == "text" else "bytes")
    else:
        shape = content.get("shape") or ()
        sizes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
        dtype = content.get("dtype", "int64" if kind == "audio" else "uint8")
        if dtype in ("string", "object", "str"):
            dtype = "string"
        elif dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biuf":
            kind = f"tensor of {dtype}"
        yield replace(
            at,
            sequences=at.sequences + (kind == "video"),
            kind="tensor" if kind == "audio" else kind,
            dtype=dtype,
            shape=tuple(-1 if size is None else int(size) for size in sizes),
            encoding=content.get("encoding", "none").lower() or "none",
            optional=bool(content.get("optional")),
            field_kind=None if at.sequences else _FIELD_KINDS.get(name),
        )
