"""Boxes and keypoints as arrays, and keeping keypoints' visibility true."""

from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import Pairs
from anyloader._core.trees import OtherBoxes


def as_boxes(value: Any) -> np.ndarray:
    """A new float32 (N, 4) array."""
    boxes = _as_floats(value)
    if boxes is None or not (boxes.shape[1:] == (4,) or boxes.shape == (0,)):
        raise _refusal("Boxes must be rows of x1, y1, x2, y2 in pixels", value, "boxes")
    return boxes.reshape(-1, 4)


def check_corners(name: str, value: Any) -> None:
    """Refuse to move boxes that cannot be corners, such as COCO's x, y, width, height."""
    boxes = as_boxes(value)
    is_reversed = (boxes[:, 2:] < boxes[:, :2]) | isinstance(value, OtherBoxes)
    if np.count_nonzero(is_reversed):
        wrong = boxes[is_reversed.any(1)]
        raise ValueError(
            f"{name!r} has the box {wrong[0].tolist()}, which is not x1, y1, x2, y2. Convert "
            "x, y, width, height or any other format to those corners, in pixels, before the "
            "image is moved."
        )


def as_keypoints(value: Any) -> np.ndarray:
    """A new float32 array whose last axis is x, y and perhaps visibility."""
    points = _as_floats(value)
    if points is not None and points.shape == (0,):
        return points.reshape(0, 2)
    if points is None or points.shape[-1:] not in ((2,), (3,)):
        rule = "Keypoints must have x, y in pixels, or x, y, visibility, on their last axis"
        raise _refusal(rule, value, "keypoints")
    return points


def hide_outside(points: np.ndarray, height: int, width: int) -> None:
    """Give the visibility 0, in place, to the keypoints that have left an image of this size."""
    if points.shape[-1] == 3:
        inside = (points[..., :2] > -1) & (points[..., :2] < (width, height))
        points[..., 2] *= inside.all(-1)


def swap_sides(user: str, points: np.ndarray, pairs: Pairs | None) -> np.ndarray:
    """Mirrored keypoints (..., K, C), with each left one in the place of its right one."""
    count = points.shape[-2] if points.ndim > 1 else 1
    if pairs is None and count > 1 and points.size:
        raise PipelineError(
            f"{user} does not know which of the {count} keypoints are left and right, which must "
            "swap. Give it keypoint_pairs=[(1, 2), (3, 4), ...] with their numbers, or "
            "keypoint_pairs=[] if none has a side."
        )
    if not pairs or not points.size:
        return points
    order = list(range(count))
    for left, right in pairs:
        if not (0 <= left < count and 0 <= right < count):
            raise PipelineError(
                f"{user} has the pair {left, right}, for {count} keypoints. Each number in "
                "keypoint_pairs must be that of a keypoint, counted from 0."
            )
        order[left], order[right] = order[right], order[left]
    return points[..., order, :]


def _as_floats(value: Any) -> np.ndarray | None:
    try:
        return np.array(value, np.float32)
    except (TypeError, ValueError):
        return None


def _refusal(rule: str, value: Any, name: str) -> PipelineError:
    return PipelineError(
        f"{rule}, not {value!r:.80}. If this field should not move with the image, declare it "
        f'plain, as in data.with_kinds({name}="plain").'
    )
