from .base import ImageTransform, Transform
from .batch.boxes import ClipBoxes, JoinBoxes, PadBoxes
from .batch.mixup import CutMix, MixUp
from .choice import RandomApply, RandomChoice, RandomVerticalFlip
from .compose import Compose
from .image.auto_augment import RandAugment, TrivialAugmentWide
from .image.blur import GaussianBlur
from .image.buckets import ResizeToBucket
from .image.color import ColorJitter, RandomGrayscale, RandomSolarize
from .image.erasing import RandomErasing
from .image.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from .image.output import (
    CLIP_MEAN,
    CLIP_STD,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ChannelsFirst,
    Normalize,
)
from .image.spatial import RandomShortSide, ReverseChannels, ViewCrop
from .text.captions import (
    CleanText,
    FirstCaption,
    RandomCaption,
    RandomHorizontalFlipWithText,
)
from .text.tokens import Tokenize
from .video.temporal import (
    KeyframeClip,
    Pathways,
    SampleClip,
    SampleSegments,
    SelectFrames,
)
from .views import Views

__all__ = [
    "CLIP_MEAN",
    "CLIP_STD",
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "CenterCrop",
    "ChannelsFirst",
    "CleanText",
    "ClipBoxes",
    "ColorJitter",
    "Compose",
    "CutMix",
    "FirstCaption",
    "GaussianBlur",
    "ImageTransform",
    "JoinBoxes",
    "KeyframeClip",
    "MixUp",
    "Normalize",
    "PadBoxes",
    "Pathways",
    "RandAugment",
    "RandomApply",
    "RandomCaption",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomHorizontalFlipWithText",
    "RandomResizedCrop",
    "RandomShortSide",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ResizeToBucket",
    "ReverseChannels",
    "SampleClip",
    "SampleSegments",
    "SelectFrames",
    "Tokenize",
    "Transform",
    "TrivialAugmentWide",
    "ViewCrop",
    "Views",
]
