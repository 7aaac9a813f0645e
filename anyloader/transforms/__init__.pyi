from ._base import Effects, Transform
from ._batch.boxes import ClipBoxes, JoinBoxes, PadBoxes
from ._batch.labels import OneHot
from ._batch.lists import AsList, ListTargets
from ._batch.mixup import CutMix, MixUp
from ._choice import RandomApply, RandomChoice
from ._compose import Compose
from ._image.auto_augment import RandAugment, TrivialAugmentWide
from ._image.base import ImageTransform
from ._image.blur import GaussianBlur
from ._image.buckets import ResizeToBucket
from ._image.color import ColorJitter, RandomGrayscale, RandomPhotometricDistort, RandomSolarize
from ._image.conditioning import SizeConditioning
from ._image.detection import (
    Pad,
    PadToSize,
    RandomIoUCrop,
    RandomShortestSize,
    RandomZoomOut,
    ScaleJitter,
)
from ._image.erasing import RandomErasing
from ._image.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomResizedCropAndInterpolation,
    RandomVerticalFlip,
    Resize,
)
from ._image.lists import ListImages
from ._image.output import (
    CLIP_MEAN,
    CLIP_STD,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ChannelsFirst,
    Normalize,
)
from ._image.patches import Patchify
from ._image.spatial import RandomShortSide, ReverseChannels, ViewCrop
from ._image.timm_augment import ThreeAugment, TimmRandAugment, rand_augment_transform
from ._image.warps import RandomAffine, RandomRotation
from ._text.captions import (
    CaptionDropout,
    CleanText,
    FirstCaption,
    RandomCaption,
    RandomHorizontalFlipWithText,
)
from ._text.chat import Chat
from ._text.masking import MaskTokens
from ._text.tokens import Tokenize
from ._video.temporal import (
    KeyframeClip,
    Pathways,
    SampleClip,
    SampleSegments,
    SelectFrames,
)
from ._views import Views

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
