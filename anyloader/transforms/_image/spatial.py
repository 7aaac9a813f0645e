"""The resizes and crops of video models. Like the others, they serve images too."""

from dataclasses import dataclass

import numpy as np

from anyloader._core.errors import PipelineError, check_integer
from anyloader._core.kinds import Kind
from anyloader._core.randomness import Rng
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels
from anyloader.transforms._image.base import ImageTransform
from anyloader.transforms._image.geometric import (
    Geometric,
    Geometry,
    Interpolation,
    Sized,
    short_side_to,
)


@dataclass(frozen=True)
class RandomShortSide(Geometric):
    """Resize the short side of an image or a clip to a random size, and keep its aspect ratio.

    Args:
        min_size: The smallest size of the short side.
        max_size: The largest.
        inverse: Whether to draw 1 / size uniformly in place of the size, which favours small sizes.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        antialias: Whether to smooth an image that is made smaller, as Pillow does.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> 24 <= T.RandomShortSide(24, 32)(video).shape[1] <= 32
        True
    """

    min_size: int
    max_size: int
    inverse: bool = False
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        check_integer("max_size", self.max_size, check_integer("min_size", self.min_size, 1))
        super().__post_init__()

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        # A multigrid step with a smaller crop lowers only the minimum.
        low, high = max(round(self.min_size * (rng.context.step.crop_scale or 1)), 1), self.max_size
        short = 1 / rng.uniform(1 / high, 1 / low) if self.inverse else rng.uniform(low, high)
        return Geometry(size=short_side_to(round(short), height, width))


@dataclass(frozen=True)
class ViewCrop(Sized):
    """Cut out the test crop that `al.video_views` asks for.

    The crops of a video are spread from the start to the end of its long side, and a single crop is
    the centre. Offsets are rounded up.

    Args:
        size: The (height, width) of the result, or one number for a square.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> videos = al.wrap([{"video": video}]).map(T.ViewCrop(48))
        >>> [sample["video"].shape for sample in al.video_views(videos, views=1, crops=2)]
        [(32, 48, 48, 3), (32, 48, 48, 3)]
    """

    _is_random, _follows = False, frozenset({"crop"})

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
    """Turn RGB into BGR, for a model that was trained on BGR. It is quickest before `Normalize`.

    Args:
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.ReverseChannels()(image)[0, 0].tolist()
        [0, 100, 200]
    """

    _is_random = False

    def apply(self, image: Pixels, drawn: None) -> Pixels:
        return image if image.channels == 1 else Pixels.from_array(image.render()[..., ::-1])

    def _undo(self, name: str, kind: Kind | None, values: np.ndarray) -> np.ndarray:
        return values[..., ::-1] if self._acts_on(name, kind) else values
