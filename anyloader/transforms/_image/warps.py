"""Affine warps of an image and its annotations: rotations, shears, shifts and zooms."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import PipelineError, check_choice, check_range
from anyloader._core.randomness import Rng
from anyloader._media import kernels
from anyloader._media.derived import edited
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import FILTER_RADIUS, Pixels
from anyloader.transforms._image.color import ByteTransform
from anyloader.transforms._image.coordinates import as_boxes, as_keypoints, hide_outside
from anyloader.transforms._image.geometric import Interpolation, check_padding, filter_name
from anyloader.transforms._image.targets import HeightWidth, check_fill

Fill = float | Sequence[float] | None
# (a, b, c, d, e, f): the point (x, y) of the result shows (ax + by + c, dx + ey + f) of the source.
Matrix = tuple[float, ...]


class Warping(ByteTransform):
    """Moves the annotations by the `matrices` of a draw. A subclass has these three as fields."""

    interpolation: Interpolation
    fill: Fill
    mask_fill: int

    @abstractmethod
    def _matrices(self, drawn: Any, size: HeightWidth) -> list[Matrix]:
        """The warps that a draw makes of an image of this size, in order."""

    def _size_after(self, drawn: Any, size: HeightWidth) -> HeightWidth:
        return size

    def _adds_pixels(self, drawn: Any) -> bool:
        return bool(drawn)

    def apply_to_mask(self, mask: Pixels, drawn: Any) -> Pixels:
        return self._warp_map(mask, drawn, check_fill(self, self.mask_fill, mask))

    def apply_to_values(self, values: Pixels, drawn: Any) -> Pixels:
        return self._warp_map(values, drawn, 0)

    def apply_to_boxes(self, boxes: ArrayLike, drawn: Any, size: HeightWidth) -> np.ndarray:
        boxes, (height, width) = as_boxes(boxes), self._size_after(drawn, size)
        for matrix in self._matrices(drawn, size):
            x, y = _moved(boxes[:, [0, 2, 0, 2]], boxes[:, [1, 1, 3, 3]], matrix)
            x, y = x.clip(0, width), y.clip(0, height)
            boxes = np.stack([x.min(1), y.min(1), x.max(1), y.max(1)], axis=1)
        return boxes

    def apply_to_keypoints(self, keypoints: ArrayLike, drawn: Any, size: HeightWidth) -> np.ndarray:
        points = as_keypoints(keypoints)
        for matrix in self._matrices(drawn, size):
            # A keypoint numbers a pixel, whose centre is half a pixel further.
            x, y = _moved(points[..., 0] + 0.5, points[..., 1] + 0.5, matrix)
            points[..., 0], points[..., 1] = x - 0.5, y - 0.5
            hide_outside(points, *self._size_after(drawn, size))
        return points

    def _warp(self, frames: np.ndarray, matrix: Matrix, radius: int) -> np.ndarray:
        if frames.shape[3] == 1 and np.ptp(self._fill):
            raise PipelineError(
                f"fill={self.fill} is a colour, but the image is grey. Give one number as the fill."
            )
        return kernels.warp.warp(frames, matrix, radius, self._fill)

    def _warp_map(self, mask: Pixels, drawn: Any, level: int) -> Pixels:
        matrices = self._matrices(drawn, mask.size)

        def move(frames: np.ndarray) -> np.ndarray:
            fill = np.full(mask.channels, level, mask.dtype).view(np.uint8)
            frames = frames.view(np.uint8)  # Nearest neighbour only copies, so any dtype will do.
            for matrix in matrices:
                frames = kernels.warp.warp(frames, matrix, 0, fill)
            return frames.view(mask.dtype)

        size = self._size_after(drawn, mask.size)
        return _cut_to(edited(_grown_to(mask, size, level), move), size) if matrices else mask

    @cached_property
    def _radius(self) -> int:
        return warp_radius(self.interpolation)

    @cached_property
    def _fill(self) -> np.ndarray:
        check_padding(self.fill)
        levels = np.ravel(0 if self.fill is None else self.fill)
        numbers = levels.dtype.kind in "iuf" and len(levels) in (1, 3)
        if not numbers or not all(0 <= level <= 255 for level in levels):
            raise ValueError(f"fill must be one or three levels from 0 to 255, not {self.fill!r}.")
        return np.resize(levels.astype(np.uint8), 3)


def warp_radius(interpolation: Interpolation) -> int:
    name = filter_name(interpolation)
    check_choice("A warp's interpolation", name, ("nearest", "bilinear", "bicubic"))
    return FILTER_RADIUS[name]


def _moved(x: np.ndarray, y: np.ndarray, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Where the points of the source appear in the result."""
    a, b, c, d, e, f = matrix
    x, y, area = x - c, y - f, round(a * e - b * d, 9)
    return (e * x - b * y) / area, (a * y - d * x) / area


def _grown_to(image: Pixels, size: HeightWidth, fill: Any) -> Pixels:
    """Pad an image to at least `size`, because the warp kernel cannot make it larger."""
    down, across = (max(new - old, 0) for new, old in zip(size, image.size, strict=True))
    return image.pad((0, 0, across, down), fill) if down or across else image


def _cut_to(image: Pixels, size: HeightWidth) -> Pixels:
    return image if image.size == size else image.crop(Box(0, 0, *size))


class Warp(NamedTuple):
    matrix: Matrix
    size: HeightWidth


class _OneWarp(Warping):
    center: Sequence[float] | None

    def _matrices(self, drawn: Warp, size: HeightWidth) -> list[Matrix]:
        return [drawn.matrix]

    def _size_after(self, drawn: Warp, size: HeightWidth) -> HeightWidth:
        return drawn.size

    def apply(self, image: Pixels, drawn: Warp) -> Pixels:
        grown = _grown_to(image, drawn.size, self._fill[: image.channels])
        return _cut_to(super().apply(grown, drawn), drawn.size)

    def _edit(self, frames: np.ndarray, drawn: Warp) -> np.ndarray:
        return self._warp(frames, drawn.matrix, self._radius)

    def _about_centre(
        self,
        size: HeightWidth,
        clockwise: float,
        shift: Sequence[float] = (0, 0),
        scale: float = 1,
        shear: Sequence[float] = (0, 0),
    ) -> Matrix:
        """Shear along x and then y, rotate, scale and shift. Angles are in degrees."""
        turn, along_x, along_y = map(math.radians, (clockwise, *shear))
        rotation = np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
        slant_x = np.array([[1, -math.tan(along_x)], [0, 1]])
        slant_y = np.array([[1, 0], [-math.tan(along_y), 1]])
        # Rounded, because the last bits differ between maths libraries.
        (a, b), (d, e) = np.linalg.inv(scale * rotation @ slant_y @ slant_x).round(10).tolist()
        x, y = self.center or (size[1] / 2, size[0] / 2)
        u, v = x + shift[0], y + shift[1]
        return a, b, x - a * u - b * v, d, e, y - d * u - e * v


def _as_range(name: str, given: float | Sequence[float]) -> list[float]:
    bounds = list(given) if isinstance(given, Sequence) else [-given, given]
    check_range(name, bounds, -math.inf)
    return bounds


@dataclass(frozen=True)
class RandomRotation(_OneWarp):
    """Rotate a uint8 image anticlockwise by a random angle.

    Args:
        degrees: The least and the most angle, or one number for as much in either direction.
        interpolation: "nearest", "bilinear" or "bicubic".
        expand: Whether the result grows to hold the whole image.
        center: The x and y to turn about. By default it is the image's centre.
        fill: One level or three, for the pixels that the turn uncovers.
        mask_fill: The same for a mask.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomRotation((90, 90), expand=True)(image).shape
        (64, 48, 3)
    """

    degrees: float | Sequence[float]
    interpolation: Interpolation = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0
    _: KW_ONLY
    mask_fill: int = 0

    def __post_init__(self) -> None:
        _ = _as_range("degrees", self.degrees), self._radius, self._fill

    def draw(self, rng: Rng, height: int, width: int) -> Warp:
        angle = rng.uniform(*_as_range("degrees", self.degrees))
        matrix = self._about_centre((height, width), -angle)
        if not self.expand:
            return Warp(matrix, (height, width))
        x, y = _moved(np.array([0, width, 0, width]), np.array([0, 0, height, height]), matrix)
        rows, columns = (
            math.ceil(round(z.max(), 6)) - math.floor(round(z.min(), 6)) for z in (y, x)
        )
        a, b, c, d, e, f = matrix
        left, top = float(x.mean() - columns / 2), float(y.mean() - rows / 2)
        return Warp((a, b, c + a * left + b * top, d, e, f + d * left + e * top), (rows, columns))


@dataclass(frozen=True)
class RandomAffine(_OneWarp):
    """Shear, rotate clockwise, scale and shift a uint8 image, each by a random amount.

    Args:
        degrees: The least and the most angle, or one number for as much in either direction.
        translate: The largest shifts across and down, as shares of the width and the height.
        scale: The least and the most factor.
        shear: Angles as for `degrees`, along x. With four numbers, the last two are along y.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: One level or three, for the pixels that the move uncovers.
        center: The x and y that stays in place. By default it is the image's centre.
        mask_fill: The same as `fill`, for a mask.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1))(image).shape
        (48, 64, 3)
    """

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Interpolation = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None
    _: KW_ONLY
    mask_fill: int = 0

    def __post_init__(self) -> None:
        shares = self.translate or (0, 0)
        if len(shares) != 2 or not all(0 <= each <= 1 for each in shares):
            raise ValueError(f"translate must be two shares from 0 to 1, not {self.translate}.")
        check_range("scale", self.scale or (1, 1), 1e-3)
        if max(abs(angle) for bounds in self._shears for angle in bounds) > 89:
            raise ValueError(f"shear must be under 90 degrees, not {self.shear}.")
        _ = _as_range("degrees", self.degrees), self._radius, self._fill

    @cached_property
    def _shears(self) -> list[list[float]]:
        shear = self.shear or 0
        if isinstance(shear, Sequence) and len(shear) == 4:
            return [_as_range("shear", shear[:2]), _as_range("shear", shear[2:])]
        return [_as_range("shear", shear), [0, 0]]

    def draw(self, rng: Rng, height: int, width: int) -> Warp:
        angle = rng.uniform(*_as_range("degrees", self.degrees))
        reaches = zip(self.translate or (0, 0), (width, height), strict=True)
        shift = [round(rng.uniform(-share * side, share * side)) for share, side in reaches]
        scale = rng.uniform(*(self.scale or (1, 1)))
        shear = [rng.uniform(*bounds) for bounds in self._shears]
        size = height, width
        return Warp(self._about_centre(size, angle, shift, scale, shear), size)
