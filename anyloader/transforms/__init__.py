"""Transforms, for `data.map(...)` or to call on one image. Usually imported as `T`."""

from anyloader.exports import from_modules
from anyloader.transforms.base import ImageTransform, Transform
from anyloader.transforms.compose import Compose
from anyloader.transforms.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from anyloader.transforms.output import (
    CLIP_MEAN,
    CLIP_STD,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ChannelsFirst,
    Normalize,
)

__all__ = [
    "CLIP_MEAN",
    "CLIP_STD",
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "CenterCrop",
    "ChannelsFirst",
    "Compose",
    "ImageTransform",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "Transform",
]
__getattr__ = from_modules(
    __name__,
    *("color", "auto_augment", "blur", "erasing", "choice", "views", "mixup"),
    *("text", "temporal", "spatial", "boxes", "buckets"),
)
