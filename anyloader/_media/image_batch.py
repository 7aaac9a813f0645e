"""A batch of small images as one `Pixels`, so that each transform runs once for all of them."""

from typing import Any, cast

import numpy as np

from anyloader._core.stopwatch import RESIZE
from anyloader._media import kernels
from anyloader._media.pixel_source import Box, Decoded
from anyloader._media.pixels import FILTER_RADIUS, Pixels, look_up

# A batch of larger images does not stay in the processor's cache from one step to the next, so
# those are faster one at a time.
MAX_STACKED_PIXELS = 64 * 64


class ImageBatch(Pixels):
    """uint8 (B, H, W, C). Its rows are treated as a clip's frames, but each has its own draws."""

    __slots__ = ()

    @staticmethod
    def can_hold(column: Any) -> bool:
        """Whether a column holds uint8 images that are small enough."""
        if not isinstance(column, np.ndarray) or column.dtype != np.uint8 or column.ndim != 4:
            return False
        return column.shape[3] <= 4 and 0 < column.shape[1] * column.shape[2] <= MAX_STACKED_PIXELS

    def crop(self, box: tuple[int, int, int, int]) -> Pixels:
        """The box's top and left may be arrays. If its size is too, `resize` must come next."""
        box = Box(*box)
        if np.ndim(box.height):
            return ImageBatch(Decoded(self._frames()), None, box, _stopwatch=self._stopwatch)
        return self._moved(box, False) if np.ndim(box.top) else super().crop(box)

    def resize(self, height: int, width: int, filter_: str, antialias: bool = True) -> Pixels:
        if not np.ndim(self._window.height):
            return super().resize(height, width, filter_, antialias)
        stage = self._stopwatch.enter(RESIZE)
        frames, boxes = (
            self._source.read(Box(0, 0, *self._source.shape[1:3])),
            np.array(self._window),
        )
        if (radius := FILTER_RADIUS[filter_]) and self.channels == 3:
            resized = kernels.resize.resize_each(frames, boxes, height, width, radius, antialias)
        else:
            cuts = map(Pixels.crop, map(Pixels.from_array, frames), map(Box, *boxes.tolist()))
            resized = np.stack(
                [cut.resize(height, width, filter_, antialias).render() for cut in cuts]
            )
        self._stopwatch.enter(stage)
        return self._holding(resized)

    def flip(self, chosen: Any = True) -> Pixels:
        """`chosen` may be an array."""
        return (
            self._moved(Box(0, 0, *self.size), chosen) if np.ndim(chosen) else super().flip(chosen)
        )

    def render_rows(self, allocate: Any) -> np.ndarray:
        """(B, H, W, C), or (B, C, H, W) if it is `planar`."""
        if not self._planar:
            return self.render(allocate(self.shape, self.dtype))
        out = allocate((self._source.shape[0], self.channels, *self.size), self.dtype)
        if self._affine is not None and self.dtype != np.float32:
            values = cast(ImageBatch, self._normalize(None)).render_rows(np.empty)
            return look_up(values, self._affine, 1, out)
        stage = self._stopwatch.enter(RESIZE)
        frames = self._frames()
        kernels.write.write_planes(frames, self._factors, out.reshape(-1), False)
        self._stopwatch.enter(stage)
        return out

    def _moved(self, box: Box, flips: Any) -> Pixels:
        """Crop each image at its own place, and mirror those that `flips` names."""
        frames = self._frames()
        moves = np.empty((3, len(frames)), np.int64)
        moves[0], moves[1], moves[2] = box.top, box.left, flips
        new = self._holding(kernels.resize.cut_each(frames, moves, box.height, box.width))
        new._affine = self._affine
        return new
