"""The paddings, resizes and crops of detection and segmentation, as torchvision names them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import PipelineError, check_integer, check_probability, check_range
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader._media import kernels
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels, as_pixels
from anyloader.transforms._base import Effects, as_names, require_field
from anyloader.transforms._image.coordinates import as_boxes
from anyloader.transforms._image.geometric import (
    Geometric,
    Geometry,
    Interpolation,
    PadValue,
    Size,
    Sized,
    as_sides,
    as_size,
)
from anyloader.transforms._image.targets import main_picture

# RandomIoUCrop gives up after this many rounds of trials, and leaves the image as it is.
_ROUNDS = 100


@dataclass(frozen=True)
class Pad(Geometric):
    """Add pixels around the image.

    Args:
        padding: One number for all sides, two for left and right then top and bottom, or four for
            left, top, right and bottom.
        fill: The new pixels' value, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".
        mask_fill: A mask's new pixels. By default that is `fill` if it is one integer, and else 0.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.Pad((1, 2))(image).shape
        (52, 66, 3)
    """

    padding: Size
    fill: PadValue = 0
    padding_mode: str = "constant"
    _: KW_ONLY
    mask_fill: int | None = None
    _batches_images, _is_random = "uint8", False

    def __post_init__(self) -> None:
        super().__post_init__()
        as_sides(self.padding)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        return Geometry(as_sides(self.padding))


@dataclass(frozen=True)
class PadToSize(Sized):
    """Pad the bottom and the right to one size, so that images of any shape can be stacked.

    Args:
        size: One number, or (height, width). A larger image is an error.
        fill: The new pixels' value, or one for each channel.
        mask_fill: A mask's new pixels. By default that is `fill` if it is one integer, and else 0.
        valid: The name of a new boolean (H, W) field that is true on the image's own pixels, as
            DETR's `pixel_mask` is. It is also false where an earlier transform has padded the
            image, unless a function has replaced the image since. None adds no field.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> padded = T.PadToSize(64, valid="pixel_mask")({"image": image})
        >>> padded["image"].shape, int(padded["pixel_mask"].sum()) == 48 * 64
        ((64, 64, 3), True)
    """

    fill: PadValue = 0
    _: KW_ONLY
    mask_fill: int | None = None
    valid: str | None = "pixel_mask"
    _is_random = False

    def effects(self) -> Effects:
        effects = super().effects()
        return replace(effects, writes=(*(effects.writes or ()), *(as_names(self.valid) or ())))

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        rows, columns = self._size
        if height > rows or width > columns:
            raise PipelineError(
                f"{self} met a {height}x{width} image. Resize it to fit first, as with "
                f"Resize({min(self._size) - 1}, max_size={min(self._size)}), or pad to more."
            )
        return Geometry((0, 0, columns - width, rows - height))

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        context = rng.context
        if self.valid and self.valid not in sample and not context.skips_pixels:
            name = (as_names(self.field) or [main_picture(sample, context.kinds) or "image"])[0]
            image = as_pixels(require_field(sample, name, "PadToSize"), "PadToSize")
            # It is declared as depth, which is padded with 0 and follows any later move of the
            # image.
            sample[self.valid] = _own_pixels(image)
            context.kinds = context.kinds.declare({self.valid: "depth"}, owner=name)
        return super().transform(sample, rng)


def _own_pixels(image: Pixels) -> Pixels:
    """A boolean map that is false where an earlier transform has added pixels to `image`."""
    own = Pixels.from_array(np.ones(image._moves[0][2] if image._moves else image.size, bool))
    for step, drawn, _ in image._moves:
        own = as_pixels(step.apply_to_values(own, drawn), "PadToSize")
    return own


@dataclass(frozen=True)
class ScaleJitter(Geometric):
    """Resize to fit in a target, and then by a random factor: large-scale jittering.

    Args:
        target_size: The (width, height) to fit in, in the order that torchvision uses it.
        scale_range: The least and the most of the factor.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.ScaleJitter((64, 64), scale_range=(0.5, 0.5))(image).shape
        (24, 32, 3)
    """

    target_size: Size
    scale_range: Sequence[float] = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        as_size(self.target_size)
        check_range("scale_range", self.scale_range, 1e-6)
        super().__post_init__()

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        columns, rows = as_size(self.target_size)
        factor = min(rows / height, columns / width) * rng.uniform(*self.scale_range)
        return _scaled(height, width, factor)


@dataclass(frozen=True)
class RandomShortestSize(Geometric):
    """Resize the short side to one of some sizes, as DETR and Mask R-CNN are trained.

    Args:
        min_size: A size, or a list to draw one from.
        max_size: The most that the long side may become.
        interpolation: As for `Resize`.
        antialias: As for `Resize`.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomShortestSize([24, 36])(image).shape in [(24, 32, 3), (36, 48, 3)]
        True
    """

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        sizes = np.ravel(self.min_size).tolist() or [None]
        object.__setattr__(self, "min_size", tuple(check_integer("min_size", n, 1) for n in sizes))
        if self.max_size is not None:
            check_integer("max_size", self.max_size, 1)
        super().__post_init__()

    def effects(self) -> Effects:
        return replace(super().effects(), draws=np.size(self.min_size) > 1)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        sizes: Any = self.min_size
        factor = sizes[rng.below(len(sizes))] / min(height, width)
        if self.max_size is not None:
            factor = min(factor, self.max_size / max(height, width))
        return _scaled(height, width, factor)


def _scaled(height: int, width: int, factor: float) -> Geometry:
    return Geometry(size=(max(int(height * factor), 1), max(int(width * factor), 1)))


@dataclass(frozen=True)
class RandomZoomOut(Geometric):
    """Lay the image at a random place on a larger canvas, as SSD is trained.

    Args:
        fill: The canvas's value, or one for each channel.
        side_range: The least and the most of the factor by which both sides grow.
        p: The probability that it does so.
        mask_fill: A mask's new pixels. By default that is `fill` if it is one integer, and else 0.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomZoomOut(side_range=(2, 2), p=1)(image).shape
        (96, 128, 3)
    """

    fill: PadValue = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5
    _: KW_ONLY
    mask_fill: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("side_range", self.side_range, 1)
        check_probability(self.p)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        if rng.random() >= self.p:
            return Geometry()
        factor = rng.uniform(*self.side_range)
        across, down = int(width * factor) - width, int(height * factor) - height
        left, top = int(across * rng.random()), int(down * rng.random())
        return Geometry((left, top, across - left, down - top))


@dataclass(frozen=True)
class RandomIoUCrop(Geometric):
    """Cut out a box that overlaps some object well enough, as SSD is trained.

    Objects whose centre it leaves out are dropped. An image with no objects stays whole.

    Args:
        min_scale: The least share of each side that the crop has.
        max_scale: The most.
        min_aspect_ratio: The least width of the crop, over its height.
        max_aspect_ratio: The most.
        sampler_options: The least overlaps, as intersection over union, to draw one from. One of 1
            or more leaves the image whole. The default is 0, 0.1, 0.3, 0.5, 0.7, 0.9 and 1.
        trials: How many crops it tries before it draws another overlap.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomIoUCrop()({"image": image, "boxes": [[8, 8, 56, 40]]})["boxes"].shape
        (1, 4)
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    def __post_init__(self) -> None:
        check_range("(min_scale, max_scale, 1)", (self.min_scale, min(self.max_scale, 1)), 1e-6)
        check_range("The aspect ratios", (self.min_aspect_ratio, self.max_aspect_ratio))
        check_integer("trials", self.trials, 1)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        raise PipelineError(
            f"{self} chooses its crop by the sample's boxes, and finds none. If a field holds "
            'them, declare it, as in data.with_kinds(bbox="boxes").'
        )

    def _draw_beside(self, rng: Rng, size: tuple[int, int], boxes: Any) -> Geometry:
        if boxes is None:
            return self.draw(rng, *size)
        boxes = np.ascontiguousarray(as_boxes(boxes))
        options = self.sampler_options or (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
        scales = float(self.min_scale), float(min(self.max_scale, 1))
        ratios = float(self.min_aspect_ratio), float(self.max_aspect_ratio)
        for _ in range(_ROUNDS if len(boxes) else 0):
            if (least := options[rng.below(len(options))]) >= 1:
                break
            draws = rng.randoms(4 * self.trials).reshape(2, -1, 2)
            crop = kernels.boxes.first_overlapping_crop(draws, boxes, *size, scales, ratios, least)
            if any(crop):
                return Geometry(crop=Box(*crop))
        return Geometry()

    def apply_to_boxes(
        self, boxes: ArrayLike, drawn: Geometry, size: tuple[int, int]
    ) -> np.ndarray:
        moved = super().apply_to_boxes(boxes, drawn, size)
        if drawn.crop:
            top, left, height, width = drawn.crop
            corners = as_boxes(boxes)
            x, y = (corners[:, :2] + corners[:, 2:]).T / 2
            moved[(x <= left) | (x >= left + width) | (y <= top) | (y >= top + height)] = 0
        return moved
