"""The Numba kernels that resize, colour, filter and warp pixels.

Each module is imported when it is first used, as in `kernels.resize.resize_down(...)`, because
importing one loads Numba, which is slow.
"""

from lazy_loader import attach

_MODULES = ["alpha", "boxes", "color", "filters", "maps", "png", "resize", "warp", "write"]
__getattr__, __dir__, __all__ = attach(__name__, _MODULES)
