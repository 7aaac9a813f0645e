from .base import Effects, Transform
from .batch.boxes import ClipBoxes, JoinBoxes, PadBoxes
from .batch.labels import OneHot
from .batch.lists import AsList, ListTargets
from .batch.mixup import CutMix, MixUp
from .choice import RandomApply, RandomChoice
from .compose import Compose
from .image.auto_augment import RandAugment, TrivialAugmentWide
from .image.base import ImageTransform
from .image.blur import GaussianBlur
from .image.buckets import ResizeToBucket
from .image.color import ColorJitter, RandomGrayscale, RandomPhotometricDistort, RandomSolarize
from .image.conditioning import SizeConditioning
from .image.detection import (
    Pad,
    PadToSize,
    RandomIoUCrop,
    RandomShortestSize,
    RandomZoomOut,
    ScaleJitter,
)
from .image.erasing import RandomErasing
from .image.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomResizedCropAndInterpolation,
    RandomVerticalFlip,
    Resize,
)
from .image.lists import ListImages
from .image.output import (
    CLIP_MEAN,
    CLIP_STD,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ChannelsFirst,
    Normalize,
)
from .image.patches import Patchify
from .image.spatial import RandomShortSide, ReverseChannels, ViewCrop
from .image.timm_augment import ThreeAugment, TimmRandAugment, rand_augment_transform
from .image.warps import RandomAffine, RandomRotation
from .text.captions import (
    CaptionDropout,
    CleanText,
    FirstCaption,
    RandomCaption,
    RandomHorizontalFlipWithText,
)
from .text.chat import Chat
from .text.masking import MaskTokens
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
    "AsList",
    "CaptionDropout",
    "CenterCrop",
    "ChannelsFirst",
    "Chat",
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
    "ListImages",
    "ListTargets",
    "MaskTokens",
    "MixUp",
    "Normalize",
    "OneHot",
    "Pad",
    "PadBoxes",
    "PadToSize",
    "Patchify",
    "Pathways",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomCaption",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomHorizontalFlipWithText",
    "RandomIoUCrop",
    "RandomPhotometricDistort",
    "RandomResizedCrop",
    "RandomResizedCropAndInterpolation",
    "RandomRotation",
    "RandomShortSide",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "ResizeToBucket",
    "ReverseChannels",
    "SampleClip",
    "SampleSegments",
    "ScaleJitter",
    "SelectFrames",
    "SizeConditioning",
    "ThreeAugment",
    "TimmRandAugment",
    "Tokenize",
    "Transform",
    "TrivialAugmentWide",
    "ViewCrop",
    "Views",
    "rand_augment_transform",
]
