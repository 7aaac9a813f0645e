"""What the reader of any image format offers."""

from abc import ABC, abstractmethod

import numpy as np

from anyloader._core.limits import MAX_PIXELS
from anyloader._media.pixel_source import Box

UINT8, UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)
# An image that keeps no more than this many of 256 levels has probably been scaled wrongly. It is
# what remains of 14-bit values that are taken for 16-bit ones.
FEW_LEVELS = 64
TRUNCATED = "the image is truncated: it has no end marker"


class BadImageError(ValueError):
    """An image cannot be read. The message is the problem alone, and the caller adds the file."""


class ImageReader(ABC):
    """One image whose header has been read. Sizes and boxes are those of the stored pixels."""

    extension: str  # The format's usual one, without the dot.
    height: int
    width: int
    channels: int  # This and `dtype` describe what `values` returns.
    dtype: np.dtype = UINT8
    orientation = 1  # As EXIF numbers them.
    has_palette = False
    is_cmyk = False
    is_negative = False  # Whether it has more than 8 bits, and its lowest value is the white one.
    white: int | None = None  # The highest value, if the file states one below its dtype's.

    @abstractmethod
    def values(self, box: Box) -> np.ndarray:
        """(H, W, C) as the file holds it, with any strides. A palette gives its ids."""

    @abstractmethod
    def colours(self, box: Box) -> np.ndarray:
        """(H, W, C) of grey, grey and alpha, RGB or RGBA. Values above 8 bits are kept."""

    def inks(self, box: Box) -> np.ndarray:
        """uint8 (H, W, 4) of an image that `is_cmyk`."""
        return self.values(box)


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise BadImageError(f"it has {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")


def damaged(cause: object) -> BadImageError:
    return BadImageError(f"the image is truncated or damaged ({str(cause).strip()})")


def with_alpha(values: np.ndarray, transparent: object) -> np.ndarray:
    """Add an alpha channel to integers (H, W, C). It is 0 where a pixel equals `transparent`."""
    is_shown = (values != np.asarray(transparent)).any(axis=2, keepdims=True)
    return np.dstack([values, is_shown * values.dtype.type(np.iinfo(values.dtype).max)])
