"""The search for a crop that overlaps an object, which NumPy would need forty calls for."""

import numpy as np
from numba import float32, float64, int64, types

from anyloader._core.jit import contiguous, kernel

_PAIR = types.UniTuple(float64, 2)


@kernel((contiguous(float64, 3), contiguous(float32, 2), int64, int64, _PAIR, _PAIR, float64))
def first_overlapping_crop(
    draws: np.ndarray,
    boxes: np.ndarray,
    height: int,
    width: int,
    scales: tuple[float, float],
    ratios: tuple[float, float],
    least: float,
) -> tuple[int, int, int, int]:
    """The top, left, height and width of the first crop that passes, or zeros if none does.

    Args:
        draws: (2, trials, 2) numbers from 0 to 1, for each crop's size and then for its place.
        boxes: (N, 4) rows of x1, y1, x2, y2.
        height: That of the image.
        width: That of the image.
        scales: The least and the most of each side of the crop, as a share of the image's.
        ratios: The least and the most of the crop's width over its height.
        least: The crop must hold the centre of a box, and overlap that box by at least this
            intersection over union.
    """
    spread = scales[1] - scales[0]
    for trial in range(draws.shape[1]):
        columns = max(int(width * (scales[0] + spread * draws[0, trial, 0])), 1)
        rows = max(int(height * (scales[0] + spread * draws[0, trial, 1])), 1)
        if not ratios[0] <= columns / rows <= ratios[1]:
            continue
        left = int((width - columns) * draws[1, trial, 0])
        top = int((height - rows) * draws[1, trial, 1])
        right, bottom = left + columns, top + rows
        for x1, y1, x2, y2 in boxes:
            if left < (x1 + x2) / 2 < right and top < (y1 + y2) / 2 < bottom:
                across = max(min(right, x2) - max(left, x1), 0)
                shared = across * max(min(bottom, y2) - max(top, y1), 0)
                if shared / (columns * rows + (x2 - x1) * (y2 - y1) - shared) >= least:
                    return top, left, rows, columns
    return 0, 0, 0, 0
