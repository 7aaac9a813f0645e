"""Kernels for masks and depth maps, whose values are only ever copied."""

import numpy as np
from numba import int64, types, uint8, uint16, uint32, uint64

from anyloader._core.jit import contiguous, kernel

_LINE = contiguous(int64, 1)


@kernel(
    [
        (contiguous(each, 3), _LINE, _LINE, each, types.Array(each, 3, "C"))
        for each in (uint8, uint16, uint32, uint64)
    ]
)
def gather(
    maps: np.ndarray, rows: np.ndarray, columns: np.ndarray, fill: int, out: np.ndarray
) -> None:
    """out[n, y, x] = maps[n, rows[y], columns[x]], or `fill` where either is negative."""
    for n in range(len(maps)):
        for y in range(len(rows)):
            line = out[n, y]
            if rows[y] < 0:
                line[:] = fill
                continue
            source = maps[n, rows[y]]
            # Most rows of a mask are like the one above, and copying is far quicker than gathering.
            differences = 1
            if y and rows[y - 1] >= 0:
                differences, above = 0, maps[n, rows[y - 1]]
                for x in range(len(source)):
                    differences |= source[x] != above[x]
            if differences:
                for x in range(len(columns)):
                    at = columns[x]
                    line[x] = source[np.uint64(at)] if at >= 0 else fill
            else:
                above = out[n, y - 1]
                for x in range(len(line)):
                    line[x] = above[x]


@kernel((contiguous(uint8, 1), types.Array(uint8, 2, "C")))
def paint_runs(code: np.ndarray, out: np.ndarray) -> bool:
    """Write a mask in COCO's compressed run-length code into zeros. False if it does not fit.

    Runs go down the columns, which is slow to write directly. So only the two ends of each run are
    marked, and each row is then combined with the one above it by exclusive or.
    """
    height, width = out.shape
    at = position = number = earlier = last = 0
    top, bottom = height, 0
    while at < len(code):
        length = shift = 0
        has_more = True
        while has_more:  # Five bits to a character, the lowest first, with a sign in the last.
            if at == len(code) or shift > 50:
                return False
            bits = int64(code[at]) - 48
            length |= (bits & 31) << shift
            at, shift, has_more = at + 1, shift + 5, bits & 32 != 0
            if not has_more and bits & 16:
                length |= -1 << shift
        length += earlier if number > 2 else 0
        earlier, last, end = last, length, position + length
        if length < 0 or end > height * width:
            return False
        while number % 2 and position < end:
            x, y = divmod(position, height)
            stop = min(y + end - position, height)
            out[y, x] ^= 1
            if stop < height:
                out[stop, x] ^= 1
            position, top, bottom = position + stop - y, min(top, y), max(bottom, stop)
        position, number = end, number + 1
    for y in range(top + 1, min(bottom + 1, height)):
        line, above = out[y], out[y - 1]
        for x in range(width):
            line[x] ^= above[x]
    return position == height * width
