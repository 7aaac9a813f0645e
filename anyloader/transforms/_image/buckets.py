"""`ResizeToBucket`: the shape that the sampler chose for the whole step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anyloader._core.errors import check_choice
from anyloader._core.randomness import Rng
from anyloader._media.pixel_source import Box
from anyloader.transforms._base import Effects
from anyloader.transforms._image.geometric import Geometric, Geometry, Interpolation, as_size

Shape = tuple[int, int]


def sorted_shapes(given: Sequence[Sequence[int]]) -> tuple[Shape, ...]:
    """(height, width) pairs, from the tallest to the widest."""
    if not given or not all(isinstance(each, Sequence) and len(each) == 2 for each in given):
        raise ValueError(f"shapes must be a list of (height, width), not {given!r}.")
    shapes = sorted(map(as_size, given), key=lambda shape: shape[1] / shape[0])
    if len({width / height for height, width in shapes}) < len(shapes):
        raise ValueError(f"The shapes {given} must differ in aspect ratio.")
    return tuple(shapes)


def nearest_shape(shapes: Sequence[Shape], height: Any, width: Any) -> Any:
    """The number of the sorted shape that crops least off an image, or off each of many."""
    ratios = np.array([columns / rows for rows, columns in shapes])
    return np.sqrt(ratios[1:] * ratios[:-1]).searchsorted(width / height)


@dataclass(frozen=True)
class ResizeToBucket(Geometric):
    """Crop and resize an image to one of a few shapes, so that it keeps nearly all of its content.

    With `order=al.AspectBuckets()`, the loader chooses one shape for each step. Otherwise an image
    takes the shape whose aspect ratio is nearest its own.

    Args:
        shapes: The (height, width) of each bucket. They must differ in aspect ratio.
        crop: Where to place the largest box of that aspect ratio: "center" or "random".
        interpolation: Any that `Resize` takes, such as "bicubic" or "lanczos".
        antialias: Whether to smooth an image that is made smaller, as Pillow does.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.ResizeToBucket([(32, 24), (24, 32)])(image).shape
        (24, 32, 3)
    """

    shapes: Sequence[Sequence[int]]
    crop: str = "center"
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    _follows = frozenset({"shape"})

    def __post_init__(self) -> None:
        object.__setattr__(self, "shapes", sorted_shapes(self.shapes))
        check_choice("crop", self.crop, ("center", "random"))
        super().__post_init__()

    def effects(self) -> Effects:
        return replace(super().effects(), draws=self.crop == "random")

    def _bucket_shapes(self) -> Sequence[Sequence[int]]:
        return self.shapes

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        shapes: Any = self.shapes
        shape = rng.context.step.shape or shapes[nearest_shape(shapes, height, width)]
        rows = min(height, max(round(width * shape[0] / shape[1]), 1))
        columns = min(width, max(round(height * shape[1] / shape[0]), 1))
        if self.crop == "random":
            top, left = rng.below(height - rows + 1), rng.below(width - columns + 1)
        else:
            top, left = (height - rows) // 2, (width - columns) // 2
        return Geometry(None, Box(top, left, rows, columns), shape)
