"""Whole pipelines of well-known systems, with their defaults and their batch field names."""

from anyloader.recipes._albef import retrieval
from anyloader.recipes._chat import conversations
from anyloader.recipes._classification import imagenet
from anyloader.recipes._nemo import clip
from anyloader.recipes._recipe import Recipe
from anyloader.recipes._video import ava, kinetics, something_something
from anyloader.recipes._virtex import captioning

__all__ = [
    "Recipe",
    "ava",
    "captioning",
    "clip",
    "conversations",
    "imagenet",
    "kinetics",
    "retrieval",
    "something_something",
]
