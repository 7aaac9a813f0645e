"""Crops, resizes and flips, with torchvision's names, arguments and defaults."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anyloader.core.errors import PipelineError, check_choice, check_integer
from anyloader.core.randomness import Rng
from anyloader.media.pixels import FILTER_RADIUS, Box, Pixels
from anyloader.transforms.base import CROP_SCALE, ImageTransform

Size = int | Sequence[int]
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
# With "round", halves go to even.
_ROUNDINGS: dict[str, Any] = {"floor": math.floor, "round": round, "ceil": math.ceil}


class Geometry(NamedTuple):
    """What one draw does to an image, in this order. Parts left out do nothing."""

    pad: tuple[int, int, int, int] | None = None  # Left, top, right, bottom.
    crop: Box | None = None
    size: tuple[int, int] | None = None
    flip: bool = False


class Geometric(ImageTransform):
    """Moves pixels. A subclass draws a `Geometry`, and may have these as fields."""

    interpolation: Any = "bilinear"
    antialias: bool | None = True
    fill: Any = 0
    padding_mode: str = "constant"
    inclusive_boxes: bool = False

    @abstractmethod
    def draw(self, rng: Rng, height: int, width: int) -> Geometry: ...

    def apply(self, image: Pixels, drawn: Geometry) -> Pixels:
        return self._move(image, drawn, self._filter, self.fill)

    def apply_to_mask(self, mask: Pixels, drawn: Geometry) -> Pixels:
        return self._move(mask, drawn, "nearest", self.fill if isinstance(self.fill, int) else 0)

    def apply_to_boxes(self, boxes: Any, drawn: Geometry, size: tuple[int, int]) -> np.ndarray:
        corners = as_boxes(boxes).reshape(-1, 2, 2)  # Box, corner, (x, y).
        extent = np.array(size[::-1])
        if drawn.pad:
            corners += drawn.pad[:2]
            extent = extent + drawn.pad[:2] + drawn.pad[2:]
        if drawn.crop:
            extent = np.array([drawn.crop.width, drawn.crop.height])
            corners[:] = (corners - (drawn.crop.left, drawn.crop.top)).clip(0, extent)
        if drawn.size:
            corners[:] = corners * drawn.size[::-1] / extent
            extent = np.array(drawn.size[::-1])
        if drawn.flip:
            corners[..., 0] = extent[0] - self.inclusive_boxes - corners[:, ::-1, 0]
        return corners.reshape(-1, 4)

    def _move(self, image: Pixels, drawn: Geometry, filter_: str, fill: Any) -> Pixels:
        if drawn.pad:
            image = image.pad(drawn.pad, fill, self.padding_mode)
        if drawn.crop:
            image = image.crop(drawn.crop)
        if drawn.size:
            image = image.resize(*drawn.size, filter_, self.antialias is not False)
        return image.flip(drawn.flip)

    @cached_property
    def _filter(self) -> str:
        return filter_name(self.interpolation)


def filter_name(interpolation: Any) -> str:
    """The name of a filter given as a string, or as torchvision's or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    name = str(_PILLOW_FILTERS.get(value, value)).lower().removesuffix("-exact")
    check_choice("interpolation", name, FILTER_RADIUS)
    return name


def as_size(size: Size) -> tuple[int, int]:
    """(height, width), from one number or two."""
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise ValueError(f"size must be one number or (height, width), not {size!r}.")
    return check_integer("size", sides[0], 1), check_integer("size", sides[-1], 1)


def as_boxes(value: Any) -> np.ndarray:
    """A new float32 (N, 4) array."""
    try:
        boxes = np.array(value, np.float32)
        if boxes.shape[1:] == (4,) or boxes.shape == (0,):
            return boxes.reshape(-1, 4)
    except (TypeError, ValueError):
        pass
    raise PipelineError(
        f"Boxes must be rows of x1, y1, x2, y2 in pixels, not {value!r:.80}. If this field should "
        'not move with the image, give it another name: data.rename(boxes="regions").'
    )


def short_side_to(short: int, height: int, width: int, rounding: str = "floor") -> tuple[int, int]:
    """The (height, width) of the same shape whose short side is `short`."""
    long = _ROUNDINGS[rounding](short * max(height, width) / min(height, width))
    return (long, short) if width <= height else (short, long)


def check_range(name: str, bounds: Sequence[float], least: float = 0) -> None:
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1]:
        raise ValueError(f"{name} must be (low, high) with {least} <= low <= high, not {bounds}.")


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p!r}.")


@dataclass(frozen=True)
class Sized(Geometric):
    size: Size

    def __post_init__(self) -> None:
        _ = self._size, self._filter  # Refuse bad arguments now, not in a worker.

    @cached_property
    def _size(self) -> tuple[int, int]:
        return as_size(self.size)

    def _step_size(self, rng: Rng) -> tuple[int, int]:
        """The size at this step, which multigrid training may shrink."""
        if (scale := rng.params.get(CROP_SCALE)) is None:
            return self._size
        return max(round(self._size[0] * scale), 1), max(round(self._size[1] * scale), 1)


@dataclass(frozen=True)
class Resize(Sized):
    """Resize to (height, width), or the short side to one number.

    `rounding` makes the long side whole: "floor" as in torchvision, "round" or "ceil".
    """

    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True
    _: KW_ONLY
    rounding: str = "floor"
    stackable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rounding", self.rounding, _ROUNDINGS)
        if self.max_size is not None and (self._exact or self.max_size <= self._size[0]):
            raise ValueError(f"max_size={self.max_size} needs a single, smaller size.")

    @cached_property
    def _exact(self) -> bool:
        return isinstance(self.size, Sequence) and len(self.size) == 2

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        if self._exact:
            return Geometry(size=self._size)
        short, long = sorted(short_side_to(self._size[0], height, width, self.rounding))
        if self.max_size is not None and long > self.max_size:
            short, long = max(self.max_size * short // long, 1), self.max_size
        return Geometry(size=(long, short) if width <= height else (short, long))


@dataclass(frozen=True)
class CenterCrop(Sized):
    """Cut out the centre. A smaller image is first padded with zeros.

    `rounding` places the box when the margin is odd: "round" as in torchvision, "floor" or "ceil".
    """

    _: KW_ONLY
    rounding: str = "round"
    stackable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rounding", self.rounding, _ROUNDINGS)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        rows, columns = self._size
        down, across = max(rows - height, 0), max(columns - width, 0)
        pad = (across // 2, down // 2, (across + 1) // 2, (down + 1) // 2)
        whole = _ROUNDINGS[self.rounding]
        top, left = whole((height + down - rows) / 2), whole((width + across - columns) / 2)
        return Geometry(pad if down or across else None, Box(top, left, rows, columns))


@dataclass(frozen=True)
class RandomCrop(Sized):
    """Cut out a uniformly placed box, after any padding."""

    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"
    stackable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(
            "padding_mode", self.padding_mode, ("constant", "edge", "reflect", "symmetric")
        )
        _ = self._sides

    @cached_property
    def _sides(self) -> list[int]:
        sides = list(self.padding) if isinstance(self.padding, Sequence) else [self.padding or 0]
        if len(sides) not in (1, 2, 4):
            raise ValueError(f"padding must be 1, 2 or 4 numbers, not {self.padding!r}.")
        return [check_integer("padding", side) for side in sides] * (4 // len(sides))

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        rows, columns = self._step_size(rng)
        left, top, right, bottom = self._sides
        spare_rows, spare_columns = top + height + bottom - rows, left + width + right - columns
        if min(spare_rows, spare_columns) < 0:
            if not self.pad_if_needed:
                raise ValueError(
                    f"{self} cannot crop a {height}x{width} image. Resize first, or pass "
                    "pad_if_needed=True."
                )
            down, across = max(-spare_rows, 0), max(-spare_columns, 0)
            left, top, right, bottom = left + across, top + down, right + across, bottom + down
        box = Box(rng.below(abs(spare_rows) + 1), rng.below(abs(spare_columns) + 1), rows, columns)
        return Geometry((left, top, right, bottom) if left + top + right + bottom else None, box)


@dataclass(frozen=True)
class RandomResizedCrop(Sized):
    """Cut out a box of random area and aspect ratio, and resize it."""

    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("scale", self.scale)
        check_range("ratio", self.ratio, 1e-6)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        narrowest, widest = self.ratio
        for _ in range(10):
            area = height * width * rng.uniform(*self.scale)
            aspect = narrowest * (widest / narrowest) ** rng.random()
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = rng.below(height - rows + 1), rng.below(width - columns + 1)
                break
        else:  # The largest centred box of an allowed shape.
            rows = min(height, max(round(width / narrowest), 1))
            columns = min(width, max(round(height * widest), 1))
            top, left = (height - rows) // 2, (width - columns) // 2
        return Geometry(None, Box(top, left, rows, columns), self._step_size(rng))


@dataclass(frozen=True)
class RandomHorizontalFlip(Geometric):
    """Mirror left and right with probability `p`.

    A box's x becomes width - x, or with `inclusive_boxes` width - 1 - x.
    """

    p: float = 0.5
    _: KW_ONLY
    inclusive_boxes: bool = False
    stackable = True

    def __post_init__(self) -> None:
        check_probability(self.p)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        return Geometry(None, None, None, rng.random() < self.p)
