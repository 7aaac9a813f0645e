"""Whole pipelines of well-known systems, with their defaults and their batch field names."""

from anyloader.exports import from_modules
from anyloader.recipes.recipe import Recipe

__all__ = ["Recipe"]
__getattr__ = from_modules(__name__, "albef", "nemo", "virtex", "video")
