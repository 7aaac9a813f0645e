"""Transforms that choose the frames of a clip."""
