"""One data pipeline, the same batches in PyTorch and JAX."""

from lazy_loader import attach_stub

# The names in __init__.pyi, each imported on first use, so that a worker loads only what it needs.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
