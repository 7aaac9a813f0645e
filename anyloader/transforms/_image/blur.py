"""Gaussian blur, with torchvision's name, arguments and defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anyloader._core.errors import check_integer, check_range
from anyloader._core.randomness import Rng
from anyloader._media import kernels
from anyloader.transforms._base import Effects
from anyloader.transforms._image.color import ByteTransform
from anyloader.transforms._image.geometric import Size

MAX_KERNEL_SIZE = 4095


@dataclass(frozen=True)
class GaussianBlur(ByteTransform):
    """Blur a uint8 image or clip by a random amount. Its shape and dtype stay.

    Args:
        kernel_size: The kernel's size in pixels: one odd number up to 4095, or (width, height).
        sigma: The standard deviation in pixels, or the (low, high) to draw it from uniformly.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.GaussianBlur(5, sigma=(0.1, 2.0))(image).shape
        (48, 64, 3)
    """

    kernel_size: Size
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        check_range("sigma", self._sigmas, 1e-6)
        if len(self._taps) != 2 or any(n % 2 == 0 or n > MAX_KERNEL_SIZE for n in self._taps):
            raise ValueError(
                f"kernel_size must be one or two odd numbers up to {MAX_KERNEL_SIZE}, "
                f"not {self.kernel_size!r}."
            )

    @cached_property
    def _taps(self) -> list[int]:
        return [check_integer("kernel_size", size, 1) for size in _pair(self.kernel_size)]

    @cached_property
    def _sigmas(self) -> list[float]:
        return _pair(self.sigma)

    def effects(self) -> Effects:
        return replace(super().effects(), draws=self._sigmas[0] != self._sigmas[1])

    def draw(self, rng: Rng, height: int, width: int) -> float:
        return rng.uniform(*self._sigmas)

    def _edit(self, frames: np.ndarray, drawn: float) -> np.ndarray:
        return kernels.filters.gaussian_blur(frames, *self._taps, drawn)


def _pair(value: float | Sequence[float]) -> list[float]:
    values = np.ravel(value).tolist()
    return values * 2 if len(values) == 1 else values
