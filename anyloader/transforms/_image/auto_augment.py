"""RandAugment and TrivialAugmentWide, with torchvision's operations, arguments and defaults."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anyloader._core.errors import check_integer
from anyloader._core.randomness import Rng
from anyloader._media import kernels
from anyloader.transforms._image.geometric import Interpolation
from anyloader.transforms._image.warps import Fill, Matrix, Warping

_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
OPERATIONS = ("Identity", *_WARPS, *_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")


class Operation(NamedTuple):
    """`amount` is a slope, pixels, degrees, a factor, bits or a level, as `name` requires."""

    name: str
    amount: float = 0.0
    radius: int | None = None  # Of a warp's filter, if the draw chose one.


class _Limits(NamedTuple):
    """The strength of the operations at the top magnitude."""

    shear: float
    across: float
    down: float
    degrees: float
    blend: float
    lost_bits: int

    def operation(self, rng: Rng, level: int, top: int) -> Operation:
        """One of the operations, at `level` of `top`, in either direction."""
        name, signed = OPERATIONS[rng.below(len(OPERATIONS))], level * (2 * rng.below(2) - 1)
        if name in _BLENDS:
            return Operation(name, 1 + self.blend * signed / top)
        match name:
            case "ShearX" | "ShearY":
                return Operation(name, self.shear * signed / top)
            case "TranslateX" | "TranslateY":
                most = self.across if name == "TranslateX" else self.down
                return Operation(name, float(math.trunc(most * signed / top)))
            case "Rotate":
                return Operation(name, self.degrees * signed / top)
            case "Posterize":
                return Operation(name, float(round(8 - self.lost_bits * level / top)))
            case "Solarize":
                return Operation(name, 255 * (top - level) / top)
        return Operation(name)


class Policy(Warping):
    """Applies a list of operations. Annotations get only those that move pixels."""

    def _edit(self, frames: np.ndarray, drawn: list[Operation]) -> np.ndarray:
        for name, amount, radius in drawn:
            if name not in _WARPS:
                frames = recolor(frames, name, amount)
            elif amount:
                if radius is None:
                    radius = 0 if name.startswith("Translate") else self._radius
                frames = self._warp(frames, _matrix(name, amount, *frames.shape[1:3]), radius)
        return frames

    def _matrices(self, drawn: list[Operation], size: tuple[int, int]) -> list[Matrix]:
        return [_matrix(name, by, *size) for name, by, _ in drawn if name in _WARPS and by]


def recolor(frames: np.ndarray, name: str, amount: float) -> np.ndarray:
    """Apply an operation that moves no pixel. `frames` may be changed in place."""
    match name:
        case "GaussianBlur":
            return kernels.filters.gaussian_blur(frames, *_pillows_blur(amount))
        case "Sharpness":
            return kernels.filters.sharpness(frames, amount)
        case "SolarizeAdd":
            frames += (frames < 128).view(np.uint8) * np.uint8(amount)
        case "AutoContrast":
            kernels.color.autocontrast(frames)
        case "Equalize":
            kernels.color.equalize(frames)
        case "Color":
            kernels.color.saturation(frames, amount)
        case "Brightness" | "Contrast" | "Posterize" | "Solarize":
            kernels.color.ADJUSTMENTS[name.lower()](frames, amount)
    return frames


def _pillows_blur(sigma: float) -> tuple[int, int, float]:
    """The taps across and down, and the sigma, that spread a pixel as far as Pillow's blur."""
    if sigma < 0.6:  # So few samples of a Gaussian have too little variance.
        return 3, 3, math.sqrt(0.5 / math.log(2 / sigma**2 - 2))
    taps = 2 * math.ceil(2.5 * sigma) + 1
    return taps, taps, sigma


def _matrix(name: str, amount: float, height: int, width: int) -> Matrix:
    """The map from the result back to the source, for one of the operations that move pixels."""
    if name == "Rotate":  # Anticlockwise, about the centre.
        x, y = width / 2, height / 2
        # Rounded, because the last bit differs between maths libraries.
        cos, sin = (round(f(math.radians(amount)), 12) for f in (math.cos, math.sin))
        return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    return {
        "ShearX": (1.0, amount, 0.0, 0.0, 1.0, 0.0),
        "ShearY": (1.0, 0.0, 0.0, amount, 1.0, 0.0),
        "TranslateX": (1.0, 0.0, -amount, 0.0, 1.0, 0.0),
        "TranslateY": (1.0, 0.0, 0.0, 0.0, 1.0, -amount),
    }[name]


@dataclass(frozen=True)
class RandAugment(Policy):
    """Apply a few random operations, such as rotation and contrast, as torchvision's does.

    It takes uint8 images and clips, and keeps their shape. Masks and boxes move with them.

    Args:
        num_ops: How many of the 14 operations to apply. They are drawn with replacement.
        magnitude: The strength of all of them, from 0 to `num_magnitude_bins` - 1.
        num_magnitude_bins: The number of strengths.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: One level or three for the pixels that a move uncovers. By default they are black.
        mask_fill: The value of such pixels in a mask.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandAugment(num_ops=2, magnitude=9)(image).shape
        (48, 64, 3)
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None
    mask_fill: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.num_ops, str):
            raise TypeError(f"For timm's policy, write T.TimmRandAugment({self.num_ops!r}).")
        check_integer("num_ops", self.num_ops)
        bins = check_integer("num_magnitude_bins", self.num_magnitude_bins, 2)
        if check_integer("magnitude", self.magnitude) >= bins:
            raise ValueError(f"magnitude must be from 0 to {bins - 1}, not {self.magnitude}.")
        _ = self._radius, self._fill

    def draw(self, rng: Rng, height: int, width: int) -> list[Operation]:
        limits = _Limits(0.3, 150 * width / 331, 150 * height / 331, 30, 0.9, 4)
        top = self.num_magnitude_bins - 1
        return [limits.operation(rng, self.magnitude, top) for _ in range(self.num_ops)]


@dataclass(frozen=True)
class TrivialAugmentWide(Policy):
    """Apply one of RandAugment's operations, at a random strength from a wider range.

    It takes uint8 images and clips, and keeps their shape. Masks and boxes move with them.

    Args:
        num_magnitude_bins: The number of strengths to draw from.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: One level or three for the pixels that a move uncovers. By default they are black.
        mask_fill: The value of such pixels in a mask.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.TrivialAugmentWide()(image).shape
        (48, 64, 3)
    """

    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None
    mask_fill: int = 0

    def __post_init__(self) -> None:
        check_integer("num_magnitude_bins", self.num_magnitude_bins, 2)
        _ = self._radius, self._fill

    def draw(self, rng: Rng, height: int, width: int) -> list[Operation]:
        bins = self.num_magnitude_bins
        return [_Limits(0.99, 32, 32, 135, 0.99, 6).operation(rng, rng.below(bins), bins - 1)]
