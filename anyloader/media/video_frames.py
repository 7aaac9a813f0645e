"""A video that is stored as one image file for each frame."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from anyloader.errors import bad_sample
from anyloader.media.image import open_image_file
from anyloader.media.pixels import Box, Pixels
from anyloader.media.video import check_clip_size
from anyloader.media.video_timing import Timing


class FrameFiles:
    """Image files as a `PixelSource`. `locate` gives the file of each of `numbers`."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self,
        locate: Callable[[int], str],
        numbers: np.ndarray,
        size: tuple[int, ...],
        fps: Fraction,
    ) -> None:
        self._locate, self.numbers, self._fps = locate, numbers, fps
        self.shape: tuple[int, ...] = (len(numbers), *size, 3)

    def locations(self) -> list[str]:
        return list(map(self._locate, self.numbers.tolist()))

    def read(self, box: Box) -> np.ndarray:
        check_clip_size(self._locate(0), len(self.numbers), box.height, box.width)
        out = np.empty((len(self.numbers), box.height, box.width, 3), np.uint8)
        locations = self.locations()
        for place, location in enumerate(locations):
            if place and location == locations[place - 1]:
                out[place] = out[place - 1]
                continue
            image = open_image_file(location).source
            if image.shape != self.shape[1:]:
                sizes = ("{1}x{0}".format(*shape) for shape in (image.shape, self.shape[1:]))
                problem = "this frame is {}, and its video's first is {}".format(*sizes)
                raise bad_sample(location, problem)
            out[place] = image.read(box)
        return out

    def take(self, frames: list[int], upcoming: list[int]) -> "FrameFiles":
        return FrameFiles(self._locate, self.numbers[frames], self.shape[1:3], self._fps)

    def timing(self) -> Timing | None:
        return Timing.of(self.numbers, 1 / self._fps, self._fps)

    def times(self) -> np.ndarray:
        return self.numbers / float(self._fps)


def open_frames(locate: Callable[[int], str], count: int, fps: Fraction) -> Pixels:
    """What a source puts in a sample for `count` frames. Only the first is read now."""
    size = open_image_file(locate(0)).size
    return Pixels.of(FrameFiles(locate, np.arange(count), size, fps))
