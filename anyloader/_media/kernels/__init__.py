"""The Numba kernels that resize, colour, filter and warp pixels."""
