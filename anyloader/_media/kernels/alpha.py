"""Laying a transparent image on a colour. Importing this loads Numba."""

import numpy as np
from numba import int64, types, uint8, uint32

from anyloader._core.jit import kernel, strided


@kernel()
def _over(value: int, alpha: int, ground: int) -> int:
    """The weighted mean, rounded to the nearest level as in Pillow's `alpha_composite`."""
    total = uint32(uint32(value * alpha) + uint32(ground * (255 - alpha)) + uint32(127))
    return uint8(total // uint32(255))


@kernel((strided(uint8, 3), strided(uint8, 2), types.UniTuple(int64, 3)))
def lay_on(image: np.ndarray, alphas: np.ndarray, background: tuple[int, ...]) -> np.ndarray:
    """The RGB `image` (H, W, 3), whose opacity is `alphas` (H, W), over an RGB colour."""
    height, width, _ = image.shape
    out = np.empty((height, width, 3), np.uint8)
    red, green, blue = background
    for y in range(height):
        for x in range(width):
            alpha = int64(alphas[y, x])
            out[y, x, 0] = _over(image[y, x, 0], alpha, red)
            out[y, x, 1] = _over(image[y, x, 1], alpha, green)
            out[y, x, 2] = _over(image[y, x, 2], alpha, blue)
    return out
