"""Datasets by name: builders, processors and the configs that put them together."""
