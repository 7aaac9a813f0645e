"""The compiled loops of `PackedSequences`. Saved positions depend on their exact results."""

import numpy as np
from numba import int32, int64

from anyloader._core.jit import contiguous, helper, kernel

_NUMBERS = contiguous(int64, 1)
# How many samples to try for the gap at a row's end, if the best ones have too many images.
_TRIES = 64


@helper()
def _unused(below: np.ndarray, rank: int) -> int:
    """The highest rank, from `rank` down, whose sample is in no row yet, or 0 if there is none.

    A sample's rank is its place in the order of size, from 1. `below` links a used rank to a lower
    one, and this shortens the links that it follows.
    """
    while below[rank] != rank:
        below[rank] = below[below[rank]]
        rank = below[rank]
    return rank


@kernel((_NUMBERS, _NUMBERS, _NUMBERS, int64, int64, int64))
def pack_rows(
    sizes: np.ndarray, images: np.ndarray, ascending: np.ndarray, length: int, slots: int, most: int
) -> np.ndarray:
    """Assign each sample to a row, and return the row of each.

    A row has room for `length` tokens, `slots` samples and `most` images. It starts with the
    longest sample that is left, and takes more in their given order while they fit. The remaining
    gap is filled with the longest samples that fit in it. `ascending` is the argsort of `sizes`.
    """
    count = len(sizes)
    rows, ranks = np.full(count, -1, np.int64), np.empty(count, np.int64)
    below, fitting = np.arange(count + 1), np.zeros(length + 1, np.int64)
    # `fitting[n]` becomes the highest rank whose sample has at most n tokens.
    for place in range(count):
        ranks[ascending[place]] = fitting[sizes[ascending[place]]] = place + 1
    for size in range(length):
        fitting[size + 1] = max(fitting[size], fitting[size + 1])
    row = cursor = placed = 0
    while placed < count:
        room, free = length, most
        for slot in range(slots):
            if placed == count:
                break
            sample = -1
            if 0 < slot < slots - 1 and room:
                cursor = (cursor + 1) % count
                while rows[cursor] >= 0:
                    cursor = (cursor + 1) % count
                sample = cursor
            if sample < 0 or sizes[sample] > room or images[sample] > free:
                rank, tries = _unused(below, fitting[room]), _TRIES
                while rank and tries and images[ascending[rank - 1]] > free:
                    rank, tries = _unused(below, rank - 1), tries - 1
                if not rank or not tries:
                    break
                sample = ascending[rank - 1]
            rows[sample], below[ranks[sample]] = row, ranks[sample] - 1
            room, free, placed = room - sizes[sample], free - images[sample], placed + 1
        row += 1
    return rows


@kernel((contiguous(int32, 1),))
def counting_sort(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The uint32 argsort of `keys`, and where each key starts in it. It needs little memory."""
    starts = np.zeros(keys.max() + 2, np.int64)
    for key in keys:
        starts[key + 1] += 1
    starts = np.cumsum(starts)
    ends, order = starts.copy(), np.empty(len(keys), np.uint32)
    for number in range(len(keys)):
        order[ends[keys[number]]] = number
        ends[keys[number]] += 1
    return order, starts
