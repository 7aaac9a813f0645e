"""The last steps of an image pipeline: the model's value range and layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from anyloader.core.errors import PipelineError
from anyloader.media.pixels import Pixels
from anyloader.transforms.base import ImageTransform

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Normalize(ImageTransform):
    """(x - mean) / std for each channel, as float32. uint8 is first divided by 255; floats never.

    `inplace` is accepted because torchvision has it. Nothing is ever changed in place.
    """

    mean: Sequence[float] | float
    std: Sequence[float] | float
    inplace: bool = False
    takes_channels_first = stackable = True

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            values = np.asarray(getattr(self, name), np.float64).ravel().tolist()
            object.__setattr__(self, name, tuple(values))
        if not np.all(self.std):
            raise ValueError(f"std must have no zero, but is {self.std}.")

    def apply(self, image: Pixels, drawn: None) -> Pixels:
        if image.dtype == np.uint8:
            return image.normalize(_affine(self.mean, self.std, image.channels, 255))
        if image.dtype.kind != "f":
            raise PipelineError(f"{self} takes uint8 or floats, not {image.dtype}.")
        scale, shift = _affine(self.mean, self.std, image.channels, 1)
        values = image.render().astype(np.float32, copy=False)
        values = (np.moveaxis(values, 0, -1) if image.planar else values) * scale + shift
        return (
            Pixels.from_array(values).channels_first()
            if image.planar
            else Pixels.from_array(values)
        )


@lru_cache(maxsize=64)
def _affine(mean: tuple[float, ...], std: tuple[float, ...], channels: int, top: int) -> np.ndarray:
    if not {len(mean), len(std)} <= {1, channels}:
        raise PipelineError(
            f"Normalize({mean}, {std}) does not fit an image of {channels} channels."
        )
    affine = np.empty((2, channels), np.float32)
    affine[0], affine[1] = 1 / (top * np.array(std)), -np.array(mean) / std
    return affine


@dataclass(frozen=True)
class ChannelsFirst(ImageTransform):
    """(H, W, C) to (C, H, W), (T, H, W, C) to (C, T, H, W), and grey (H, W) to (1, H, W)."""

    stackable = True

    def apply(self, image: Pixels, drawn: None) -> Pixels:
        return image.channels_first()
