"""A video that is stored as one image for each frame."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import groupby

import numpy as np

from anyloader._core.errors import bad_sample
from anyloader._media.image import EncodedImage
from anyloader._media.pixel_source import Box, PixelSource
from anyloader._media.pixels import Pixels
from anyloader._media.video.file import check_clip_size
from anyloader._media.video.timing import Timing

OpenFrame = Callable[[int], EncodedImage]
# Told which frames are about to be opened, so that remote ones can be downloaded together.
Prefetch = Callable[[Iterable[int]], None] | None


class FrameFiles(PixelSource):
    """Images of one `size` as a `PixelSource`. `open_frame` reads each of `numbers`."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self,
        open_frame: OpenFrame,
        numbers: np.ndarray,
        size: tuple[int, ...],
        fps: Fraction,
        prefetch: Prefetch = None,
    ) -> None:
        self.open_frame, self.numbers, self.fps = open_frame, numbers, fps
        self._prefetch = prefetch
        self.shape: tuple[int, ...] = (len(numbers), *size, 3)

    def read(self, box: Box) -> np.ndarray:
        check_clip_size("A folder of frames", len(self.numbers), box.height, box.width)
        numbers = self.numbers.tolist()
        if self._prefetch:
            self._prefetch(number for number, _ in groupby(numbers))
        out = np.empty((len(numbers), box.height, box.width, 3), np.uint8)
        for place, number in enumerate(numbers):
            if place and number == numbers[place - 1]:
                out[place] = out[place - 1]
                continue
            out[place] = self.frame(number).read(box)
        return out

    def frame(self, number: int) -> EncodedImage:
        image = self.open_frame(number)
        if image.shape != self.shape[1:]:
            found, first = (f"{shape[1]}x{shape[0]}" for shape in (image.shape, self.shape[1:]))
            raise bad_sample(image.origin, f"this frame is {found}, and the first is {first}")
        return image

    def take(self, frames: list[int], upcoming: list[int]) -> "FrameFiles":
        numbers, size = self.numbers[frames], self.shape[1:3]
        return FrameFiles(self.open_frame, numbers, size, self.fps, self._prefetch)

    def timing(self) -> Timing | None:
        return Timing.of(self.numbers, 1 / self.fps, self.fps)

    def times(self) -> np.ndarray:
        return self.numbers / float(self.fps)


def open_frames(
    open_frame: OpenFrame, count: int, fps: Fraction, prefetch: Prefetch = None
) -> Pixels:
    """What a source puts in a sample for `count` frames. Only the first is read now."""
    return Pixels._of(
        FrameFiles(open_frame, np.arange(count), open_frame(0).shape[:2], fps, prefetch)
    )
