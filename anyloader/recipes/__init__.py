"""Whole pipelines of well-known systems, with their defaults and their batch field names."""

from anyloader.recipes.albef import retrieval
from anyloader.recipes.chat import conversations
from anyloader.recipes.classification import imagenet
from anyloader.recipes.nemo import clip
from anyloader.recipes.recipe import Recipe
from anyloader.recipes.video import ava, kinetics, something_something
from anyloader.recipes.virtex import captioning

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
