"""RandAugment and TrivialAugmentWide, with torchvision's operations, arguments and defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anyloader.core.errors import PipelineError, check_integer
from anyloader.core.randomness import Rng
from anyloader.media.derived import edited
from anyloader.media.pixels import FILTER_RADIUS, Pixels
from anyloader.transforms.image.color import ByteTransform
from anyloader.transforms.image.coordinates import as_boxes, as_keypoints, hide_outside
from anyloader.transforms.image.geometric import filter_name

Fill = float | Sequence[float] | None

_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
OPERATIONS = ("Identity", *_WARPS, *_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")


class Operation(NamedTuple):
    """`amount` is a slope, pixels, degrees, a factor, bits or a level, as `name` requires."""

    name: str
    amount: float = 0.0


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


class _Policy(ByteTransform):
    """Applies a list of operations. Annotations get only those that move pixels."""

    interpolation: Any
    fill: Fill
    mask_fill: int

    def edit(self, frames: np.ndarray, drawn: list[Operation]) -> np.ndarray:
        from anyloader.media.kernels import color as color_kernels
        from anyloader.media.kernels import filters as filter_kernels

        for name, amount in drawn:
            if name in _WARPS:
                radius = 0 if name.startswith("Translate") else self._radius
                frames = _warp(frames, name, amount, radius, self._fill_for(frames.shape[3]))
            elif name == "Sharpness":
                frames = filter_kernels.sharpness(frames, amount)
            elif name in ("AutoContrast", "Equalize"):
                getattr(color_kernels, name.lower())(frames)
            elif name != "Identity":
                kernel = "saturation" if name == "Color" else name.lower()
                getattr(color_kernels, kernel)(frames, amount)
        return frames

    def apply_to_mask(self, mask: Pixels, drawn: list[Operation]) -> Pixels:
        return self._warp_map(mask, drawn, self.mask_fill)

    def apply_to_values(self, values: Pixels, drawn: list[Operation]) -> Pixels:
        return self._warp_map(values, drawn, 0)

    def _warp_map(self, mask: Pixels, drawn: list[Operation], level: int) -> Pixels:
        warps = [each for each in drawn if each.name in _WARPS]

        def move(frames: np.ndarray) -> np.ndarray:
            fill = np.full(mask.channels, level, mask.dtype).view(np.uint8)
            frames = frames.view(np.uint8)  # Nearest neighbour only copies, so any dtype will do.
            for name, amount in warps:
                frames = _warp(frames, name, amount, 0, fill)
            return frames.view(mask.dtype)

        return edited(mask, move) if warps else mask

    def apply_to_boxes(self, boxes: Any, drawn: list[Operation], size: tuple[int, int]) -> Any:
        boxes = as_boxes(boxes)
        for name, amount in drawn:
            if name in _WARPS:
                x, y = _moved(boxes[:, [0, 2, 0, 2]], boxes[:, [1, 1, 3, 3]], name, amount, size)
                x, y = x.clip(0, size[1]), y.clip(0, size[0])
                boxes = np.stack([x.min(1), y.min(1), x.max(1), y.max(1)], axis=1)
        return boxes

    def apply_to_keypoints(
        self, keypoints: Any, drawn: list[Operation], size: tuple[int, int]
    ) -> np.ndarray:
        points = as_keypoints(keypoints)
        for name, amount in drawn:
            if name in _WARPS:  # A keypoint numbers a pixel, whose centre is half a pixel further.
                x, y = _moved(points[..., 0] + 0.5, points[..., 1] + 0.5, name, amount, size)
                points[..., 0], points[..., 1] = x - 0.5, y - 0.5
                hide_outside(points, *size)
        return points

    @cached_property
    def _radius(self) -> int:
        return FILTER_RADIUS[filter_name(self.interpolation)]

    @cached_property
    def _fill(self) -> np.ndarray:
        levels = np.ravel(0 if self.fill is None else self.fill)
        numbers = levels.dtype.kind in "iuf" and len(levels) in (1, 3)
        if not numbers or not all(0 <= level <= 255 for level in levels):
            raise ValueError(f"fill must be one or three levels from 0 to 255, not {self.fill!r}.")
        return np.resize(levels.astype(np.uint8), 3)

    def _fill_for(self, channels: int) -> np.ndarray:
        if channels == 1 and np.ptp(self._fill):
            raise PipelineError(f"fill={self.fill} is a colour, but the image is grey.")
        return self._fill


def _matrix(name: str, amount: float, height: int, width: int) -> tuple[float, ...]:
    """The map from the result back to the source, as `warp_kernels` takes it."""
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


def _moved(
    x: np.ndarray, y: np.ndarray, name: str, amount: float, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Where a warp takes some points. None changes areas, so the inverse needs no division."""
    a, b, c, d, e, f = _matrix(name, amount, *size)
    x, y = x - c, y - f
    return e * x - b * y, a * y - d * x


def _warp(frames: np.ndarray, name: str, amount: float, radius: int, fill: Any) -> np.ndarray:
    from anyloader.media.kernels.warp import warp

    _, height, width, _ = frames.shape
    return warp(frames, _matrix(name, amount, height, width), radius, fill) if amount else frames


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Apply `num_ops` of 14 operations, drawn with replacement, all at one `magnitude`."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Fill = None
    mask_fill: int = 0

    def __post_init__(self) -> None:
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
class TrivialAugmentWide(_Policy):
    """Apply one of RandAugment's operations, at a random magnitude from a wider range."""

    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Fill = None
    mask_fill: int = 0

    def __post_init__(self) -> None:
        check_integer("num_magnitude_bins", self.num_magnitude_bins, 2)
        _ = self._radius, self._fill

    def draw(self, rng: Rng, height: int, width: int) -> list[Operation]:
        bins = self.num_magnitude_bins
        return [_Limits(0.99, 32, 32, 135, 0.99, 6).operation(rng, rng.below(bins), bins - 1)]
