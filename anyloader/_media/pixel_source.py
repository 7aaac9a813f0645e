"""`PixelSource`: what a decoder offers, so that `Pixels` can read only the part that it needs."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from anyloader._core.kinds import Kind
from anyloader._media.video.timing import Timing

if TYPE_CHECKING:
    from anyloader._media.image_cache import ImageCache
    from anyloader._media.pixels import Pixels

# A change of width, as the arguments that `resize_across` takes after the frames.
Across = tuple[tuple[int, ...], int, bool, bool]


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, array: np.ndarray) -> np.ndarray:
        """This box of (..., H, W, C), as a view."""
        top, left, height, width = self
        return array[..., top : top + height, left : left + width, :]


class PixelSource(ABC):
    """An upright image (H, W, C) or clip (T, H, W, C) whose shape is known before decoding."""

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def read(self, box: Box) -> np.ndarray:
        """The pixels under `box`, with any strides. The caller does not write to them."""

    def read_resized(self, box: Box, across: Across) -> np.ndarray | None:
        """The RGB pixels under `box` with their width changed, or None to leave that to `read`.

        A source defines this if it can resize as it reads, and so save work.
        """
        return None

    def through(self, cache: "ImageCache") -> "PixelSource":
        """The same pixels, from the cache's tiled copy if there can be one."""
        return self

    def as_kind(self, kind: Kind) -> "Pixels | None":
        """The same file decoded as a field of this kind, or None if that would change nothing."""
        return None

    def take(self, frames: list[int], upcoming: list[int]) -> "PixelSource":
        """These frames of a clip. `upcoming` are those that the next samples are likely to take."""
        return Decoded(self.read(Box(0, 0, *self.shape[-3:-1]))[frames])

    def timing(self) -> Timing | None:
        """The frame rate of a clip that knows it."""
        return None

    def times(self) -> np.ndarray | None:
        """When each frame is shown, in seconds after the video's first, if the clip knows."""
        return None

    def name(self) -> object:
        """What to call it in an error."""
        return "The clip" if len(self.shape) == 4 else "The image"


class Decoded(PixelSource):
    """An array as a `PixelSource`."""

    __slots__ = ("array", "dtype", "shape")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype

    def read(self, box: Box) -> np.ndarray:
        return box.cut(self.array)
