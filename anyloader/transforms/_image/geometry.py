"""Crops, resizes and flips, with torchvision's names, arguments and defaults."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import check_choice, check_probability, check_range
from anyloader._core.kinds import FieldKinds, Pairs
from anyloader._core.randomness import Rng
from anyloader._media.derived import upside_down
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels
from anyloader.transforms._image.base import ImageTransform
from anyloader.transforms._image.coordinates import as_boxes, as_keypoints
from anyloader.transforms._image.geometric import (
    ROUNDINGS,
    Geometric,
    Geometry,
    Interpolation,
    PadValue,
    Size,
    Sized,
    as_sides,
    filter_names,
    short_side_to,
)


@dataclass(frozen=True)
class Resize(Sized):
    """Resize an image (H, W, C) or a clip (T, H, W, C), with its masks and boxes. The dtype stays.

    Args:
        size: The (height, width) of the result, or one number for its short side.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        max_size: With one number as `size`, the most that the long side may become.
        antialias: Whether to smooth an image that is made smaller, as Pillow does.
        rounding: How the long side becomes a whole number: "floor" as in torchvision, "round" or
            "ceil".
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.Resize(24)(image).shape, T.Resize((16, 16))(image).shape
        ((24, 32, 3), (16, 16, 3))
    """

    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True
    _: KW_ONLY
    rounding: str = "floor"
    _batches_images, _is_random = "uint8", False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.max_size is not None and (self._exact or self.max_size <= self._size[0]):
            raise ValueError(
                f"max_size={self.max_size} needs size to be one number, and smaller than max_size."
            )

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
    """Cut out the centre of an image or a clip. A smaller image is first padded with zeros.

    Args:
        size: The (height, width) of the result, or one number for a square.
        rounding: Where the box goes when the margin is odd: "round" as in torchvision, "floor" or
            "ceil".
        mask_fill: The value with which a mask is padded, 0 by default.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.CenterCrop(32)(image).shape
        (32, 32, 3)
    """

    _: KW_ONLY
    rounding: str = "round"
    mask_fill: int | None = None
    _batches_images, _is_random = "uint8", False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rounding", self.rounding, ROUNDINGS)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        rows, columns = self._size
        down, across = max(rows - height, 0), max(columns - width, 0)
        pad = (across // 2, down // 2, (across + 1) // 2, (down + 1) // 2)
        whole = ROUNDINGS[self.rounding]
        top, left = whole((height + down - rows) / 2), whole((width + across - columns) / 2)
        return Geometry(pad if down or across else None, Box(top, left, rows, columns))


@dataclass(frozen=True)
class RandomCrop(Sized):
    """Cut a box of one size out of an image or a clip, at a random place.

    Args:
        size: The (height, width) of the result, or one number for a square.
        padding: Pixels to add first: one number for all sides, two for left and right then top and
            bottom, or four for left, top, right and bottom.
        pad_if_needed: Whether to pad an image that is smaller than `size`. Otherwise it is an
            error.
        fill: The new pixels' value, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".
        mask_fill: A mask's new pixels. By default that is `fill` if it is one integer, and else 0.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomCrop(32, padding=4)(image).shape
        (32, 32, 3)
    """

    padding: Size | None = None
    pad_if_needed: bool = False
    fill: PadValue = 0
    padding_mode: str = "constant"
    _: KW_ONLY
    mask_fill: int | None = None
    _batches_images, _follows = "uint8", frozenset({"crop_scale"})

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._sides

    @cached_property
    def _sides(self) -> tuple[int, int, int, int]:
        return as_sides(self.padding)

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
    """Cut out a box of random area and aspect ratio, and resize it, as ImageNet models are trained.

    An image (H, W, C) or a clip (T, H, W, C) keeps its dtype, and its masks and boxes move with it.
    As little of the file as possible is decoded, so put this first in a pipeline.

    Args:
        size: The (height, width) of the result, or one number for a square.
        scale: The least and the most of the box's area, as a share of the image's.
        ratio: The least and the most of the box's width over its height.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
            With a list of them, or "random" for the last two, each image draws one.
        antialias: Whether to smooth an image that is made smaller, as Pillow does.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomResizedCrop(32, scale=(0.5, 1.0))(image).shape
        (32, 32, 3)
    """

    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    _batches_images, _follows = "uint8", frozenset({"crop_scale"})

    def __post_init__(self) -> None:
        _ = self._size
        check_range("scale", self.scale)
        check_range("ratio", self.ratio, 1e-6)
        if len(self._filters) > 1:  # A whole batch of images can be resized with only one filter.
            object.__setattr__(self, "_batches_images", None)

    @cached_property
    def _filters(self) -> list[str]:
        return filter_names(self.interpolation)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        draw_box = self._draw_boxes if rng.context.is_batch else self._draw_box
        box, filters = draw_box(rng, height, width), self._filters
        filter_ = filters[rng.below(len(filters)) if len(filters) > 1 else 0]
        return Geometry(None, box, self._step_size(rng), False, filter_)

    def _draw_box(self, rng: Rng, height: int, width: int) -> Box:
        narrowest, widest = self.ratio
        for _ in range(10):
            area = height * width * rng.uniform(*self.scale)
            aspect = narrowest * (widest / narrowest) ** rng.random()
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = rng.below(height - rows + 1), rng.below(width - columns + 1)
                return Box(top, left, rows, columns)
        # The largest centred box of an allowed shape.
        rows = min(height, max(round(width / narrowest), 1))
        columns = min(width, max(round(height * widest), 1))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

    def _draw_boxes(self, rng: Any, height: int, width: int) -> Box:
        """Each row's box, as arrays. A row whose first try fails is drawn again alone."""
        narrowest, widest = self.ratio
        area = height * width * rng.uniform(*self.scale)
        # Python's power, since NumPy's may differ from it in the last bit.
        aspect = narrowest * np.array([(widest / narrowest) ** x for x in rng.random().tolist()])
        rows, columns = np.rint(np.sqrt([area / aspect, area * aspect])).astype(np.uint64)
        places = rng.below(height - rows + 1), rng.below(width - columns + 1)
        boxes = np.array([*places, rows, columns], np.int64)
        for row in np.flatnonzero((rows * columns == 0) | (rows > height) | (columns > width)):
            boxes[:, row] = self._draw_box(Rng(int(rng.key[row]), rng.context), height, width)
        return Box(*boxes)


class RandomResizedCropAndInterpolation(RandomResizedCrop):
    """timm's name for `RandomResizedCrop`.

    Args:
        size: The (height, width) of the result, or one number for a square.
        scale: The least and the most of the box's area, as a share of the image's.
        ratio: The least and the most of the box's width over its height.
        interpolation: As for `RandomResizedCrop`. "random" draws bilinear or bicubic for each
            image.
        antialias: Whether to smooth an image that is made smaller, as Pillow does.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomResizedCropAndInterpolation(32, interpolation="random")(image).shape
        (32, 32, 3)
    """


@dataclass(frozen=True)
class _Flip(ImageTransform):
    p: float = 0.5
    _: KW_ONLY
    keypoint_pairs: Pairs | None = None

    def __post_init__(self) -> None:
        check_probability(self.p)

    def _keypoint_sides(self, kinds: FieldKinds) -> Pairs | None:
        return kinds.keypoint_pairs if self.keypoint_pairs is None else self.keypoint_pairs


@dataclass(frozen=True)
class RandomHorizontalFlip(_Flip, Geometric):
    """Mirror some images left to right, with their masks, boxes and keypoints.

    A box's x becomes width - x. A keypoint's becomes width - 1 - x, as in torchvision.

    Args:
        p: The probability that an image is mirrored.
        inclusive_boxes: Whether a box's x becomes width - 1 - x instead, as in AVA's code.
        keypoint_pairs: The numbers of each left keypoint and its right one, which change places. By
            default these come from the source.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomHorizontalFlip(p=1)({"image": image, "boxes": [[0, 0, 4, 4]]})["boxes"].tolist()
        [[60.0, 0.0, 64.0, 4.0]]
    """

    _: KW_ONLY
    inclusive_boxes: bool = False
    _batches_images = "uint8"

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        return Geometry(None, None, None, rng.random() < self.p)


@dataclass(frozen=True)
class RandomVerticalFlip(_Flip):
    """Mirror some images top to bottom, with their masks, boxes and keypoints.

    Args:
        p: The probability that an image is mirrored.
        keypoint_pairs: The numbers of each left keypoint and its right one, which change places in
            any mirror. By default these come from the source.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomVerticalFlip(p=1)({"image": image, "boxes": [[0, 0, 4, 4]]})["boxes"].tolist()
        [[0.0, 44.0, 4.0, 48.0]]
    """

    def draw(self, rng: Rng, height: int, width: int) -> bool:
        return rng.random() < self.p

    def apply(self, image: Pixels, drawn: bool) -> Pixels:
        return upside_down(image) if drawn else image

    def apply_to_mask(self, mask: Pixels, drawn: bool) -> Pixels:
        return self.apply(mask, drawn)

    def apply_to_boxes(self, boxes: ArrayLike, drawn: bool, size: tuple[int, int]) -> np.ndarray:
        boxes = as_boxes(boxes)
        if drawn:
            boxes[:, [1, 3]] = size[0] - boxes[:, [3, 1]]
        return boxes

    def apply_to_keypoints(
        self, keypoints: ArrayLike, drawn: bool, size: tuple[int, int]
    ) -> np.ndarray:
        points = as_keypoints(keypoints)
        if drawn:
            points[..., 1] = size[0] - 1 - points[..., 1]
        return points

    def _mirrors(self, drawn: bool) -> bool:
        return drawn
