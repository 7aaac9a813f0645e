"""Readers of the image formats other than plain JPEG."""
