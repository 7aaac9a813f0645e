"""RandomErasing, with torchvision's name, arguments and defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from anyloader._core.errors import PipelineError, check_probability, check_range
from anyloader._core.randomness import Rng
from anyloader._media import unnormalized
from anyloader._media.derived import Patched
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels, is_float
from anyloader.transforms._image.base import ImageTransform


class Erasure(NamedTuple):
    box: Box
    noise_key: int


@dataclass(frozen=True)
class RandomErasing(ImageTransform):
    """Overwrite a box of random area and shape. Masks are left alone.

    It takes uint8 or float images with their channels first or last, and keeps shape and dtype.

    Args:
        p: The probability of erasing.
        scale: The least and the most of the box's area, as a share of the image's.
        ratio: The least and the most of the box's height over its width.
        value: What to write, in the units that the image has at this place in the pipeline: one
            number, one for each channel, or "random" for noise. Noise is standard normal in floats,
            and uniform in uint8.
        inplace: Accepted because torchvision has it. Nothing is ever changed in place.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> erased = T.RandomErasing(p=1, value=255)(image, 0)
        >>> int(image.max()), int(erased.max())
        (200, 255)
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0
    inplace: bool = False
    _takes_channels_first = True

    def __post_init__(self) -> None:
        check_probability(self.p)
        check_range("scale", self.scale)
        check_range("ratio", self.ratio, 1e-6)
        if self.scale[1] > 1:
            raise ValueError(f"scale is a share of the image, at most 1, not {self.scale}.")
        _ = self._values

    @cached_property
    def _values(self) -> list[float] | None:
        if not isinstance(self.value, str):
            return np.asarray(self.value, np.float64).ravel().tolist()
        if self.value != "random":
            raise ValueError(f'value must be numbers or "random", not {self.value!r}.')
        return None

    def draw(self, rng: Rng, height: int, width: int) -> Erasure | None:
        flattest, tallest = self.ratio
        for _ in range(10 if rng.random() < self.p else 0):
            area = height * width * rng.uniform(*self.scale)
            tallness = flattest * (tallest / flattest) ** rng.random()
            rows, columns = round(math.sqrt(area * tallness)), round(math.sqrt(area / tallness))
            if rows < height and columns < width:
                top, left = rng.below(height - rows + 1), rng.below(width - columns + 1)
                return Erasure(Box(top, left, rows, columns), rng.bits())
        return None

    def apply(self, image: Pixels, drawn: Erasure | None) -> Pixels:
        self._check_fits(image)
        if drawn is None:
            return image
        shape, dtype = (drawn.box.height, drawn.box.width, image.channels), image.dtype
        if self._values is not None:  # A whole row, since NumPy is slow to repeat one pixel.
            values = np.full((1, *shape[1:]), self._values, dtype)
        elif dtype == np.uint8:
            values = Rng(drawn.noise_key).generator().integers(0, 256, shape, np.uint8)
        else:
            values = Rng(drawn.noise_key).generator().standard_normal(shape, np.float32)
        patch = unnormalized.Patch(drawn.box, values.astype(dtype, copy=False))
        return Patched(image, patch).pixels()

    def _check_fits(self, image: Pixels) -> None:
        values = self._values or [0]
        if len(values) not in (1, image.channels):
            problem = f"an image of {image.channels} channels"
        elif is_float(image.dtype):
            return
        elif image.dtype != np.uint8:
            problem = f"{image.dtype} images: it takes uint8 or floats"
        elif any(not 0 <= value <= 255 or value % 1 for value in values):
            problem = "uint8 images. Give whole levels from 0 to 255, or put it after Normalize"
        else:
            return
        raise PipelineError(f"RandomErasing(value={self.value!r}) does not fit {problem}.")
