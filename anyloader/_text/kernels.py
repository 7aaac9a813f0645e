"""Rows of ids as padded arrays."""

import numpy as np
from numba import boolean, int64

from anyloader._core.jit import contiguous, kernel

_IDS = contiguous(int64, 1)


@kernel((_IDS, _IDS, _IDS, _IDS, int64, int64, boolean))
def lay_out(
    ids: np.ndarray,
    counts: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    pad: int,
    width: int,
    backwards: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, mask, lengths and (if `backwards`) reversed tokens, from rows of `counts` ids."""
    rows = len(counts)
    tokens = np.full((rows, width), pad, np.int64)
    mask = np.zeros((rows, width), np.int64)
    lengths = np.empty(rows, np.int64)
    reverse = np.full((rows if backwards else 0, width), pad, np.int64)
    first = 0
    for row in range(rows):
        kept = min(counts[row], width - len(start) - len(end))
        length = 0
        for part in (start, ids[first : first + kept], end):
            for token in part:
                tokens[row, length], mask[row, length] = token, 1
                length += 1
        if backwards:
            for place in range(length):
                reverse[row, place] = tokens[row, length - 1 - place]
        lengths[row] = length
        first += counts[row]
    return tokens, mask, lengths, reverse
