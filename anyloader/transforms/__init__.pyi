from .base import Effects, Transform
from .batch.boxes import ClipBoxes, JoinBoxes, PadBoxes
from .batch.mixup import CutMix, MixUp
from .choice import RandomApply, RandomChoice
from .compose import Compose
from .image.auto_augment import RandAugment, TrivialAugmentWide
from .image.base import ImageTransform
from .image.blur import GaussianBlur
from .image.buckets import ResizeToBucket
from .image.color import ColorJitter, RandomGrayscale, RandomSolarize
from .image.erasing import RandomErasing
from .image.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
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
    "Effects",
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
