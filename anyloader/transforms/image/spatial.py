"""The resizes and crops of video models. Like the others, they serve images too."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader.core.errors import PipelineError, check_integer
from anyloader.core.kinds import Kind
from anyloader.core.randomness import Rng
from anyloader.media.pixels import Box, Pixels
from anyloader.transforms.image.base import ImageTransform
from anyloader.transforms.image.geometric import (
    Geometric,
    Geometry,
    Sized,
    filter_name,
    short_side_to,
)


@dataclass(frozen=True)
class RandomShortSide(Geometric):
    """Resize the short side to a size that is uniform in a range, or whose `inverse` is."""

    min_size: int
    max_size: int
    inverse: bool = False
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        check_integer("max_size", self.max_size, check_integer("min_size", self.min_size, 1))
        filter_name(self.interpolation)

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        # A multigrid step with a smaller crop lowers only the minimum.
        low, high = max(round(self.min_size * (rng.context.step.crop_scale or 1)), 1), self.max_size
        short = 1 / rng.uniform(1 / high, 1 / low) if self.inverse else rng.uniform(low, high)
        return Geometry(size=short_side_to(round(short), height, width))


@dataclass(frozen=True)
class ViewCrop(Sized):
    """The crop that `al.video_views` asks for: from the start to the end of the long axis.

    A single crop is the centre. Offsets are rounded up.
    """

    is_random, follows = False, frozenset({"crop"})

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        if rng.context.crop is None:
            raise PipelineError(
                f"{self} does not know its crop. Map it first, and then wrap the dataset: "
                "al.video_views(data.map(...), crops=3)."
            )
        crop, crops = rng.context.crop
        rows, columns = self._size
        spare = [height - rows, width - columns]
        if min(spare) < 0:
            raise PipelineError(f"{self} cannot crop a {height}x{width} image. Resize first.")
        corner = [-(-each // 2) for each in spare]
        if crops > 1:
            axis = int(width >= height)
            corner[axis] = -(-spare[axis] * crop // (crops - 1))
        return Geometry(crop=Box(corner[0], corner[1], rows, columns))


@dataclass(frozen=True)
class ReverseChannels(ImageTransform):
    """RGB to BGR, for a model that was trained so. It is quickest before `Normalize`."""

    is_random = False

    def apply(self, image: Pixels, drawn: None) -> Pixels:
        return image if image.channels == 1 else Pixels.from_array(image.render()[..., ::-1])

    def undo(self, name: str, kind: Kind | None, values: np.ndarray) -> np.ndarray:
        return values[..., ::-1] if self.acts_on(name, kind) else values
