"""The masks of an image's objects, kept as COCO's polygons or run lengths until they are needed."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyloader._core.errors import bad_sample, needs_extra
from anyloader._media import kernels
from anyloader._media.pixel_source import Box, PixelSource


class InstanceMasks(PixelSource):
    """uint8 (N, H, W, 1) of 0 and 1, from the JSON text of each object's "segmentation"."""

    dtype = np.dtype(np.uint8)

    def __init__(self, shapes: Sequence[str], size: tuple[int, int], origin: object) -> None:
        self._shapes, self._size, self._origin = shapes, size, origin
        self.shape = (len(shapes), *size, 1)

    def take(self, frames: list[int], upcoming: list[int]) -> "InstanceMasks":
        return InstanceMasks([self._shapes[n] for n in frames], self._size, self._origin)

    def read(self, box: Box) -> np.ndarray:
        masks = np.zeros(self.shape[:3], np.uint8)
        for mask, text in zip(masks, self._shapes, strict=True):
            code = _run_lengths(json.loads(text), *self._size)
            if code is None:
                continue
            if not kernels.maps.paint_runs(np.frombuffer(code, np.uint8), mask):
                raise bad_sample(self._origin, "the run lengths of a mask do not fit its image")
        return box.cut(masks[..., None])


def _run_lengths(shape: Any, height: int, width: int) -> bytes | None:
    """A mask in COCO's compressed code, or None if it is empty."""
    if isinstance(shape, dict) and isinstance(shape["counts"], str):
        return shape["counts"].encode()
    if not shape:
        return None
    with needs_extra("detection"):
        from pycocotools import mask
    code = mask.frPyObjects(shape, height, width)
    return (code if isinstance(shape, dict) else mask.merge(code))["counts"]
