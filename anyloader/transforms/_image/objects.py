"""The objects of a sample: its boxes, and the fields that have a row for each of them."""

from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import FieldKinds
from anyloader._core.trees import Sample, read_field, write_field
from anyloader._media.pixels import Pixels
from anyloader.transforms._image.coordinates import as_boxes
from anyloader.transforms._image.targets import Targets, array_fields

# What torchvision's and COCO's targets call the fields that have a row for each box.
USUAL_PER_BOX = ("labels", "iscrowd", "area")


def per_box_fields(sample: Sample, kinds: FieldKinds, targets: Targets) -> list[str]:
    """The fields that are known to have a row for each of the first boxes among `targets`."""
    boxes = next(name for name, kind in targets.items() if kind == "boxes")
    count, owner = len(read_field(sample, boxes)), kinds.owners.get(boxes)
    found = []
    for name, kind, value in array_fields(sample, kinds):
        if kinds.owners.get(name) != owner:
            continue
        if kind == "per_box" and _rows(value) != count:
            raise ValueError(
                f"{name!r} has {_rows(value)} rows, and {boxes!r} has {count}. "
                "A field whose kind is per_box must have one row for each box."
            )
        is_usual = kind is None and name.rpartition(".")[2] in USUAL_PER_BOX
        is_shape = kind == "masks" or (kind == "keypoints" and np.ndim(value) == 3)
        if kind == "per_box" or ((is_usual or is_shape) and _rows(value) == count):
            found.append(name)
    return found


def drop_emptied(sample: Sample, kinds: FieldKinds, targets: Targets, before: Any) -> None:
    """Remove the objects whose boxes had an area `before` a move, and have none now.

    If no field is known to have a row for each box, all boxes stay, since some other field may
    refer to them by number.
    """
    name = next(name for name, kind in targets.items() if kind == "boxes")
    kept = _have_area(read_field(sample, name))
    if kept.all() or (kept := kept | ~_have_area(before)).all():
        return
    if not (known := per_box_fields(sample, kinds, targets)):
        return
    for other, kind, value in array_fields(sample, kinds):
        if kind is None and other not in known and _rows(value) == len(kept):
            raise PipelineError(
                f"A box has left the image, and {other!r} may have a row for it. Declare "
                f'data.with_kinds({{"{other}": "per_box"}}) to drop that row too, or "plain".'
            )
    rows = np.flatnonzero(kept).tolist()
    for other in (name, *known):
        value = read_field(sample, other)
        if isinstance(value, Pixels):
            write_field(sample, other, value.take(rows))
        else:
            is_array = isinstance(value, np.ndarray)
            write_field(sample, other, value[rows] if is_array else [value[row] for row in rows])


def _have_area(boxes: Any) -> np.ndarray:
    corners = as_boxes(boxes)
    return np.asarray((corners[:, 2:] > corners[:, :2]).all(1))


def _rows(value: Any) -> int | None:
    if isinstance(value, np.ndarray | Pixels):
        return value.shape[0] if value.shape else None
    return len(value) if isinstance(value, list | tuple) else None
