"""Datasets that TensorFlow Datasets prepared."""
