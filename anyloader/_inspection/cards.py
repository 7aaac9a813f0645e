"""A batch as cards: each row's pictures as a person can see them, and its other fields as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from anyloader._core.context import Context
from anyloader._core.kinds import COORDINATES, PICTURES, PIXEL_MAPS, FieldKinds, Kind
from anyloader._core.trees import Sample, leaves
from anyloader._dataset.dataset import Dataset
from anyloader._media.pixels import Pixels, as_pixels, is_float
from anyloader.transforms._base import TokenFields, Transform
from anyloader.transforms._image.lists import LIST_FIELDS
from anyloader.transforms._image.targets import as_map

MAX_FRAMES_SHOWN = 16
# A row's pictures are scaled alike, if the longest side among them is outside this range.
_SMALLEST, _LARGEST = 128, 512
_LONGEST_TEXT = 400
_BOX_COLOUR = (255, 40, 160)
_MASK_COLOURS = (np.arange(256)[:, None] * (97, 57, 181) % 256).astype(np.uint8)


class Strip(NamedTuple):
    """One field's image, or frames of its clip."""

    title: str
    frames: list[Image.Image]


class Card(NamedTuple):
    title: str
    strips: list[Strip]
    lines: list[str]


def split_rows(batch: Mapping[str, Any]) -> list[Sample]:
    """Each row of a batch as a sample. A joined box goes to the row in its first column."""
    count = len(batch["index"])
    boxes: Any = batch.get("boxes")
    owners = boxes[:, 0] if isinstance(boxes, np.ndarray) and boxes.shape[1:] == (5,) else None

    def part(name: str, value: Any, row: int) -> Any:
        if isinstance(value, Mapping):
            return {key: part(key, each, row) for key, each in value.items()}
        if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
            return [part(name, each, row) for each in value]  # A clip's pathways.
        if isinstance(value, str):
            return value
        is_per_box = owners is not None and isinstance(value, np.ndarray) and value.ndim == 2
        if is_per_box and len(value) == len(owners):  # type: ignore[arg-type]
            return value[owners == row, name.endswith("boxes") :]
        return value[row] if len(value) == count else value

    return [{name: part(name, value, row) for name, value in batch.items()} for row in range(count)]


def make_card(data: Dataset, row: int, sample: Sample) -> Card:
    index = int(sample["index"])
    if index == len(data):
        return Card(f"Row {row}: filler", [], ["Not valid."])
    title = f"Row {row}: {data._reader.describe(index)}"
    if not sample.get("valid", True):
        return Card(title, [], ["Not valid: it could not be loaded."])
    steps = list(_steps(data, index))
    with data._reader.keep_globals():
        data._reader.load(index, 0, context := Context())
    tokenizers = [made for step in steps if (made := step._token_fields())]
    hidden = {"index", "valid", "box_mask"}
    for step in steps:
        if made := step._token_fields():
            hidden |= set(step.effects().writes or ()) - {made.tokens, *LIST_FIELDS}
        sample = step._restore(sample)
    strips, lines = [], []
    fields = {".".join(map(str, path)): value for path, value in leaves(sample)}
    kinds = {name: _kind_of(name, context.kinds) for name in fields}
    pictures = {n: p for n, value in fields.items() if (p := _as_picture(n, kinds[n], value))}
    side = max((max(pixels.size) for pixels in pictures.values()), default=1)
    scale = min(_LARGEST / side, max(_SMALLEST // side, 1))
    for name, value in fields.items():
        if pixels := pictures.get(name):
            frames = _visible(name, kinds[name], pixels, steps)
            shape = "x".join(map(str, value.shape))
            shown = _drawn(frames, _boxes(name, fields, kinds, context.kinds), scale)
            note = f", {len(shown)} frames shown" if len(shown) < len(frames) else ""
            strips.append(Strip(f"{name}: {value.dtype} {shape}{note}", shown))
        elif name not in hidden:
            text = _as_text(name, value, sample, tokenizers, data.source.classes)
            lines.append(f"{name}: {text[:_LONGEST_TEXT]}{'...' * (len(text) > _LONGEST_TEXT)}")
    return Card(title, strips, lines)


def _steps(data: Dataset, index: int) -> Iterator[Transform]:
    """The transforms that one sample goes through."""
    if data._reader.view is not None:
        yield from _steps(*data._reader.view.find(index))
    yield from data._reader.pipeline._walk()


def _kind_of(name: str, kinds: FieldKinds) -> Kind | None:
    """The kind of a field, of an entry of one, or of a pathway of a clip."""
    parent, _, key = name.rpartition(".")
    inner = kinds.of(parent) if key.isdigit() else kinds.inside(parent, key) if parent else None
    return kinds.of(name) or inner


def _as_picture(name: str, kind: Kind | None, value: Any) -> Pixels | None:
    if not isinstance(value, np.ndarray) or not value.size:
        return None
    if value.dtype.kind not in "bui" and not is_float(value.dtype):
        return None
    if kind in PIXEL_MAPS and 2 <= value.ndim <= 4:
        pixels = as_map("preview", name, value, kind, None)
    elif (kind in PICTURES and value.ndim == 2) or (
        kind not in COORDINATES and value.ndim in (3, 4)
    ):
        pixels = as_pixels(value, name)
    else:
        return None
    return pixels if pixels.channels in (1, 3, 4) and min(pixels.size) > 1 else None


def _visible(
    name: str, kind: Kind | None, pixels: Pixels, steps: Sequence[Transform]
) -> np.ndarray:
    """uint8 RGB (T, H, W, 3), with the pipeline's normalisation undone."""
    values = pixels._source.read(pixels._window)[..., :3]
    values = values.reshape(-1, *values.shape[-3:])
    if values.shape[-1] == 1 and values.dtype.kind != "f" and kind in ("mask", "masks"):
        return _MASK_COLOURS[values[..., 0].astype(np.uint8)]
    shown, is_undone = values, False
    for step in reversed(steps):
        # Inside a view, the field is called "image". Views usually end in the same Normalize.
        if not (is_undone and step._makes_floats):
            earlier = step._undo(name, kind or "image", shown)
            is_undone |= step._makes_floats and earlier is not shown
            shown = earlier
        name = step.effects()._name_before(name)
    if shown.dtype != np.uint8:
        shown = np.nan_to_num(shown.astype(np.float32), posinf=0, neginf=0)
        if not is_undone and (shown.min() < 0 or shown.max() > 1):  # A user's code scaled it.
            shown = (shown - shown.min()) / (np.ptp(shown) or 1)
        shown = np.rint(shown.clip(0, 1) * 255).astype(np.uint8)
    return np.broadcast_to(shown, (*shown.shape[:-1], 3))


def _boxes(
    picture: str, fields: Sample, kinds: Mapping[str, Kind | None], known: FieldKinds
) -> np.ndarray:
    """The boxes that go with a picture."""
    owner = known.owners.get(picture)
    names = (name for name in fields if kinds[name] == "boxes" and known.owners.get(name) == owner)
    boxes: Any = fields.get(next(names, ""))
    if np.shape(boxes)[1:] != (4,):
        return np.empty((0, 4))
    corners = np.asarray(boxes, float)
    return corners[np.isfinite(corners).all(1) & fields.get("box_mask", True)]


def _drawn(frames: np.ndarray, boxes: np.ndarray, scale: float) -> list[Image.Image]:
    height, width = frames.shape[1:3]
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    how = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    chosen = np.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAMES_SHOWN)).round()
    images = [Image.fromarray(frames[int(n)].copy()).resize(size, how) for n in chosen]
    for image in images:
        for corners in np.sort(boxes.reshape(-1, 2, 2), axis=1) * scale:
            ImageDraw.Draw(image).rectangle(corners.ravel().tolist(), outline=_BOX_COLOUR, width=2)
    return images


def _as_text(
    name: str,
    value: Any,
    sample: Sample,
    tokenizers: list[TokenFields],
    classes: Sequence[str] | None,
) -> str:
    if not isinstance(value, np.ndarray | np.generic | int):
        return str(value)
    array = np.asarray(value)
    for step in tokenizers:
        if name == step.tokens and array.ndim:
            rows = array.reshape(-1, array.shape[-1])
            kept = np.reshape(sample.get(step.mask or "", np.ones_like(rows)), rows.shape) > 0
            texts = (step.tokenizer.decode(ids[on]) for ids, on in zip(rows, kept, strict=True))
            return " | ".join(texts)
    if "box_mask" in sample and array.ndim > 1 and len(array) == len(sample["box_mask"]):
        array = array[sample["box_mask"]]
    if name in ("label", "labels") and (text := _labels(array, dict(enumerate(classes or ())))):
        return text
    return " ".join(np.array2string(array, precision=3, threshold=24, suppress_small=True).split())


def _labels(array: np.ndarray, names: dict[int, str]) -> str | None:
    """A class by its name, or the shares of mixed labels, or each box's actions."""

    def called(label: int) -> str:
        return f"{label} ({names[label]})" if label in names else str(label)

    if not array.ndim:
        return called(int(array)) if array.dtype.kind in "iu" else None
    if array.dtype.kind != "f" or not array.size or array.min() < 0 or array.max() > 1:
        return None
    return " | ".join(
        ", ".join(f"{called(n)} {row[n]:.2g}" for n in np.flatnonzero(row).tolist())
        for row in array.reshape(-1, array.shape[-1])
    )
