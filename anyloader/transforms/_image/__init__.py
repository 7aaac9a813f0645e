"""Transforms of images. They treat each frame of a clip alike."""
