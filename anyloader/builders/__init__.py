"""Datasets by name: builders, processors and the configs that put them together."""

from anyloader.builders.builder import Builder
from anyloader.builders.config import from_builder, from_config, loaders
from anyloader.builders.processors import register_processor
from anyloader.builders.standard import register_builder

__all__ = [
    "Builder",
    "from_builder",
    "from_config",
    "loaders",
    "register_builder",
    "register_processor",
]
