"""Colour augmentation, with torchvision's names, arguments and defaults."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, check_probability
from anyloader._core.randomness import Rng
from anyloader._media import kernels
from anyloader._media.derived import edited
from anyloader._media.pixels import Pixels
from anyloader.transforms._image.base import ImageTransform

Spread = float | Sequence[float] | None
# Operations in order: the name of a kernel in `kernels.color.ADJUSTMENTS`, and its amount.
Adjustments = list[tuple[str, float]]


class ByteTransform(ImageTransform):
    """Changes the values of a uint8 RGB or grey image. An empty draw leaves it as it is."""

    @abstractmethod
    def _edit(self, frames: np.ndarray, drawn: Any) -> np.ndarray:
        """The new (T, H, W, C). `frames` is contiguous, and may be changed in place."""

    def apply(self, image: Pixels, drawn: Any) -> Pixels:
        if image.dtype != np.uint8 or image.channels not in (1, 3):
            raise PipelineError(
                f"{type(self).__name__} takes uint8 RGB or grey images, not {image.dtype} of "
                f"shape {image.shape}. Put it before Normalize, or convert the images first."
            )
        return edited(image, lambda frames: self._edit(frames, drawn)) if drawn else image


class _Adjusting(ByteTransform):
    def _edit(self, frames: np.ndarray, drawn: Adjustments) -> np.ndarray:
        for name, amount in drawn:
            kernels.color.ADJUSTMENTS[name](frames, amount)
        return frames


@dataclass(frozen=True)
class ColorJitter(_Adjusting):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    It takes uint8 RGB or grey images and clips, so it goes before `Normalize`.

    Args:
        brightness: The (low, high) of the factor. One number x means 1 - x to 1 + x, and None means
            no change.
        contrast: The same for the contrast.
        saturation: The same for the saturation.
        hue: The (low, high) of the shift, as a share of a full turn from -0.5 to 0.5. One number x
            means -x to x.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.ColorJitter(brightness=(0.5, 0.5))(image)[0, 0].tolist()
        [100, 50, 0]
    """

    brightness: Spread = None
    contrast: Spread = None
    saturation: Spread = None
    hue: Spread = None

    def __post_init__(self) -> None:
        _ = self._ranges

    @cached_property
    def _ranges(self) -> list[tuple[str, float, float]]:
        ranges = []
        given = self.brightness, self.contrast, self.saturation, self.hue
        for name, spread in zip(
            ("brightness", "contrast", "saturation", "hue"), given, strict=True
        ):
            neutral, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, 1e6)
            bounds = np.asarray(0 if spread is None else spread, np.float64).tolist()
            if isinstance(bounds, float):
                bounds = [
                    max(neutral - bounds, -math.inf if name == "hue" else 0),
                    neutral + bounds,
                ]
            if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
                raise ValueError(
                    f"{name} must be a number from 0 to {most:g}, or (low, high) with "
                    f"{least} <= low <= high <= {most:g}, not {spread!r}."
                )
            if bounds != [neutral, neutral]:
                ranges.append((name, bounds[0], bounds[1]))
        return ranges

    def draw(self, rng: Rng, height: int, width: int) -> Adjustments:
        drawn: Adjustments = []
        for name, low, high in self._ranges:
            drawn.insert(rng.below(len(drawn) + 1), (name, rng.uniform(low, high)))
        return drawn


@dataclass(frozen=True)
class RandomGrayscale(_Adjusting):
    """Make some uint8 images grey, by setting all three channels to .299 R + .587 G + .114 B.

    Args:
        p: The probability that an image becomes grey.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomGrayscale(p=1)(image)[0, 0].tolist()
        [118, 118, 118]
    """

    p: float = 0.1

    def __post_init__(self) -> None:
        check_probability(self.p)

    def draw(self, rng: Rng, height: int, width: int) -> Adjustments:
        return [("saturation", 0.0)] if rng.random() < self.p else []


@dataclass(frozen=True)
class RandomSolarize(_Adjusting):
    """Invert the bright values of some uint8 images: v becomes 255 - v.

    Args:
        threshold: The level, from 0 to 255, from which values are inverted.
        p: The probability that an image is changed.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomSolarize(128, p=1)(image)[0, 0].tolist()
        [55, 100, 0]
    """

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability(self.p)
        if not 0 <= self.threshold <= 255 or 0 < self.threshold < 1:
            raise ValueError(
                f"threshold is a level from 0 to 255, not {self.threshold!r}. Multiply one that "
                "was meant for float images by 255."
            )

    def draw(self, rng: Rng, height: int, width: int) -> Adjustments:
        return [("solarize", float(self.threshold))] if rng.random() < self.p else []


@dataclass(frozen=True)
class RandomPhotometricDistort(_Adjusting):
    """SSD's colour augmentation: four changes and a shuffle of the channels, each by chance.

    Args:
        brightness: The least and the most factor.
        contrast: The same. It comes before or after the next two, by a fair coin.
        saturation: The same.
        hue: The least and the most shift, as a share of a full turn.
        p: The probability of each of the five.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.RandomPhotometricDistort()(image).shape
        (48, 64, 3)
    """

    brightness: Sequence[float] = (0.875, 1.125)
    contrast: Sequence[float] = (0.5, 1.5)
    saturation: Sequence[float] = (0.5, 1.5)
    hue: Sequence[float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability(self.p)
        _ = self._ranges

    @cached_property
    def _ranges(self) -> list[tuple[str, float, float]]:
        return ColorJitter(self.brightness, self.contrast, self.saturation, self.hue)._ranges

    def draw(self, rng: Rng, height: int, width: int) -> Adjustments:
        ranges = self._ranges
        if rng.random() < 0.5:
            ranges = sorted(ranges, key=lambda each: each[0] == "contrast")
        drawn = [(name, rng.uniform(*bounds)) for name, *bounds in ranges if rng.random() < self.p]
        return drawn + [("channels", rng.below(6))] * (rng.random() < self.p)

    def _edit(self, frames: np.ndarray, drawn: Adjustments) -> np.ndarray:
        *changes, (last, number) = drawn
        if last != "channels":
            return super()._edit(frames, drawn)
        frames = super()._edit(frames, changes)
        if frames.shape[3] == 3:
            kernels.color.reorder(frames, *list(permutations(range(3)))[int(number)])
        return frames
