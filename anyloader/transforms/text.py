"""Transforms of captions."""

from anyloader.transforms.captions import (
    CleanText,
    FirstCaption,
    RandomCaption,
    RandomHorizontalFlipWithText,
)
from anyloader.transforms.tokens import Tokenize

__all__ = [
    "CleanText",
    "FirstCaption",
    "RandomCaption",
    "RandomHorizontalFlipWithText",
    "Tokenize",
]
