from .auto_augment import RandAugment, TrivialAugmentWide
from .base import ImageTransform, Transform
from .blur import GaussianBlur
from .boxes import ClipBoxes, JoinBoxes, PadBoxes
from .buckets import ResizeToBucket
from .captions import (
    CleanText,
    FirstCaption,
    RandomCaption,
    RandomHorizontalFlipWithText,
)
from .choice import RandomApply, RandomChoice, RandomVerticalFlip
from .color import ColorJitter, RandomGrayscale, RandomSolarize
from .compose import Compose
from .erasing import RandomErasing
from .geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from .mixup import CutMix, MixUp
from .output import (
    CLIP_MEAN,
    CLIP_STD,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ChannelsFirst,
    Normalize,
)
from .spatial import RandomShortSide, ReverseChannels, ViewCrop
from .temporal import (
    KeyframeClip,
    Pathways,
    SampleClip,
    SampleSegments,
    SelectFrames,
)
from .tokens import Tokenize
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
