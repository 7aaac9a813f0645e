"""What the crops, resizes and flips share: one drawn `Geometry`, applied to any field."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import check_choice, check_integer
from anyloader._core.randomness import Rng
from anyloader._media.derived import Padded
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import FILTER_RADIUS, Pixels
from anyloader._media.regrid import Regridded
from anyloader.transforms._image.base import ImageTransform
from anyloader.transforms._image.coordinates import as_boxes, as_keypoints, hide_outside
from anyloader.transforms._image.targets import check_fill

Size = int | Sequence[int]
# A filter's name, or Pillow's or torchvision's constant. Some transforms draw from several.
Interpolation = str | int | Enum | Sequence[str | int | Enum]
PadValue = float | Sequence[float]
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
# With "round", halves go to even.
ROUNDINGS: dict[str, Any] = {"floor": math.floor, "round": round, "ceil": math.ceil}


class Geometry(NamedTuple):
    """What one draw does to an image, in this order. Parts left out do nothing."""

    pad: tuple[int, int, int, int] | None = None  # Left, top, right, bottom.
    crop: Box | None = None
    size: tuple[int, int] | None = None
    flip: bool = False
    filter_: str | None = None  # For the resize, if the draw chose one.


class Style(NamedTuple):
    """How a `Geometry` is carried out. A `Geometric` may have any of these as its arguments."""

    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    fill: PadValue = 0
    mask_fill: int | None = None
    padding_mode: str = "constant"
    inclusive_boxes: bool = False


class Geometric(ImageTransform):
    """Moves pixels. A subclass draws a `Geometry`, and this class applies it to each field."""

    def __post_init__(self) -> None:
        check_padding(self._style.fill, self._style.padding_mode)
        _ = self._filter  # Refuse a bad one now, and not in a worker.

    @abstractmethod
    def draw(self, rng: Rng, height: int, width: int) -> Geometry: ...

    def apply(self, image: Pixels, drawn: Geometry) -> Pixels:
        style = self._style
        if drawn.pad and style.padding_mode == "constant" and len(image._source.shape) == 3:
            image = Pixels._of(Padded(image, drawn.pad, style.fill), image._flat, image._stopwatch)
        elif drawn.pad:
            image = image.pad(drawn.pad, style.fill, style.padding_mode)
        if drawn.crop:
            image = image.crop(drawn.crop)
        if drawn.size:
            filter_ = drawn.filter_ or self._filter
            image = image.resize(*drawn.size, filter_, style.antialias is not False)
        return image.flip(drawn.flip)

    def apply_to_mask(self, mask: Pixels, drawn: Geometry) -> Pixels:
        fill, mask_fill = self._style.fill, self._style.mask_fill
        if mask_fill is None:
            mask_fill = fill if isinstance(fill, int) else 0
        return self._regrid(mask, drawn, mask_fill)

    def apply_to_values(self, values: Pixels, drawn: Geometry) -> Pixels:
        return self._regrid(values, drawn, 0)

    def _adds_pixels(self, drawn: Geometry) -> bool:
        return drawn.pad is not None

    def _mirrors(self, drawn: Geometry) -> bool:
        return drawn.flip

    def apply_to_boxes(
        self, boxes: ArrayLike, drawn: Geometry, size: tuple[int, int]
    ) -> np.ndarray:
        corners = as_boxes(boxes).reshape(-1, 2, 2)  # Box, corner, (x, y).
        width, _ = move_points(corners, drawn, size, clips=True)
        if drawn.flip:
            corners[..., 0] = width - self._style.inclusive_boxes - corners[:, ::-1, 0]
        return corners.reshape(-1, 4)

    def apply_to_keypoints(
        self, keypoints: ArrayLike, drawn: Geometry, size: tuple[int, int]
    ) -> np.ndarray:
        points = as_keypoints(keypoints)
        width, height = move_points(points[..., :2], drawn, size, clips=False)
        if drawn.crop:
            hide_outside(points, height, width)
        if drawn.flip:
            points[..., 0] = width - 1 - points[..., 0]
        return points

    def _regrid(self, values: Pixels, drawn: Geometry, fill: int) -> Pixels:
        grid = Regridded.of(values, check_fill(self, fill, values) if drawn.pad else None)
        axes = [grid.rows, grid.columns]
        for axis, places in enumerate(axes):
            if drawn.pad and self._style.padding_mode == "constant":
                before, after = (np.full(count, -1) for count in drawn.pad[1 - axis :: 2])
                places = np.concatenate([before, places, after])
            elif drawn.pad:
                places = np.pad(
                    places, drawn.pad[1 - axis :: 2], cast(Any, self._style.padding_mode)
                )
            if drawn.crop:
                places = places[drawn.crop[axis] : drawn.crop[axis] + drawn.crop[axis + 2]]
            if drawn.size:  # Take the pixel under the centre of each new one.
                count = drawn.size[axis]
                places = places[np.arange(1, 2 * count, 2) * len(places) // (2 * count)]
            axes[axis] = places
        return grid.showing(axes[0], axes[1][::-1] if drawn.flip else axes[1])

    @cached_property
    def _style(self) -> Style:
        return Style(**{name: value for name, value in vars(self).items() if name in Style._fields})

    @cached_property
    def _filter(self) -> str:
        return filter_name(self._style.interpolation)


def move_points(xy: np.ndarray, drawn: Geometry, size: tuple[int, int], clips: bool) -> np.ndarray:
    """Pad, crop and resize (..., 2) points in place. Returns the image's new width and height."""
    extent = np.array(size[::-1])
    if drawn.pad:
        xy += drawn.pad[:2]
        extent = extent + drawn.pad[:2] + drawn.pad[2:]
    if drawn.crop:
        extent = np.array([drawn.crop.width, drawn.crop.height])
        moved = xy - (drawn.crop.left, drawn.crop.top)
        xy[:] = moved.clip(0, extent) if clips else moved
    if drawn.size:
        xy[:] = xy * drawn.size[::-1] / extent
        extent = np.array(drawn.size[::-1])
    return extent


def filter_name(interpolation: Interpolation) -> str:
    """The name of a filter given as a string, or as torchvision's or Pillow's constant."""
    value: Any = getattr(interpolation, "value", interpolation)
    name = str(_PILLOW_FILTERS.get(value, value)).lower().removesuffix("-exact")
    check_choice("interpolation", name, FILTER_RADIUS)
    return name


def filter_names(interpolation: Interpolation) -> list[str]:
    """The filters to draw from: one, a list, or timm's "random"."""
    if interpolation == "random":
        return ["bilinear", "bicubic"]
    if isinstance(interpolation, list | tuple) and interpolation:
        return list(map(filter_name, interpolation))
    return [filter_name(interpolation)]


def as_size(size: Size) -> tuple[int, int]:
    """(height, width), from one number or two."""
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise ValueError(f"size must be one number or (height, width), not {size!r}.")
    return check_integer("size", sides[0], 1), check_integer("size", sides[-1], 1)


def as_sides(padding: Size | None) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, from one number, two or four."""
    sides = list(padding) if isinstance(padding, Sequence) else [padding or 0]
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"padding must be 1, 2 or 4 numbers, not {padding!r}.")
    left, top, right, bottom = [check_integer("padding", n) for n in sides] * (4 // len(sides))
    return left, top, right, bottom


def check_padding(fill: Any, mode: str = "constant") -> None:
    check_choice("padding_mode", mode, ("constant", "edge", "reflect", "symmetric"))
    if isinstance(fill, dict):
        raise TypeError(
            "fill is only for the image, and cannot be a dict. For a mask, write mask_fill=255."
        )


def short_side_to(short: int, height: int, width: int, rounding: str = "floor") -> tuple[int, int]:
    """The (height, width) of the same shape whose short side is `short`."""
    long = ROUNDINGS[rounding](short * max(height, width) / min(height, width))
    return (long, short) if width <= height else (short, long)


@dataclass(frozen=True)
class Sized(Geometric):
    size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._size

    @cached_property
    def _size(self) -> tuple[int, int]:
        return as_size(self.size)

    def _step_size(self, rng: Rng) -> tuple[int, int]:
        """The size at this step, which multigrid training may shrink."""
        if (scale := rng.context.step.crop_scale) is None:
            return self._size
        return max(round(self._size[0] * scale), 1), max(round(self._size[1] * scale), 1)
