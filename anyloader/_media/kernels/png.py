"""Undoing the filters of a PNG's rows. Importing this loads Numba.

The file's bytes choose only which filter runs and the values that it adds. Every index comes from
the arguments, which `unfilter` checks against its arrays.
"""

import numpy as np
from numba import int64, uint8, uint64

from anyloader._core.jit import contiguous, kernel

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


@kernel()
def _paeth(left: int, above: int, corner: int) -> int:
    """The neighbour that is nearest to left + above - corner, in a form that needs no branch."""
    threshold = 3 * corner - above - left
    low, high = min(left, above), max(left, above)
    nearest = low if high <= threshold else corner
    return high if threshold <= low else nearest


@kernel()
def _undo_paeth(source: np.ndarray, above: np.ndarray, row: np.ndarray, step: int) -> None:
    """Undo the Paeth filter of one row.

    Each byte depends on the one to its left, so three channels are done side by side for speed.
    """
    one, two, count = uint64(1), uint64(2), len(row)
    for first in range(0, step - 2, 3):
        red = green = blue = red_corner = green_corner = blue_corner = 0
        for place in range(first, count - 2, step):
            x = uint64(place)
            red_up, green_up, blue_up = (
                int64(above[x]),
                int64(above[x + one]),
                int64(above[x + two]),
            )
            red = (_paeth(red, red_up, red_corner) + source[x]) & 255
            green = (_paeth(green, green_up, green_corner) + source[x + one]) & 255
            blue = (_paeth(blue, blue_up, blue_corner) + source[x + two]) & 255
            row[x], row[x + one], row[x + two] = red, green, blue
            red_corner, green_corner, blue_corner = red_up, green_up, blue_up
    for first in range(step - step % 3, step):
        left = corner = 0
        for place in range(first, count, step):
            x = uint64(place)
            up = int64(above[x])
            left = (_paeth(left, up, corner) + source[x]) & 255
            row[x], corner = left, up


@kernel((contiguous(uint8, 1), int64, int64, int64, int64, uint8[:, ::1]))
def unfilter(rows: np.ndarray, at: int, pitch: int, top: int, step: int, out: np.ndarray) -> bool:
    """Put the starts of the rows from `top` on into `out[1:]`. False if a filter is unknown.

    Args:
        rows: The inflated bytes. Each row is the number of its filter, and then its bytes.
        at: Where the first row begins.
        pitch: The length of a row.
        top: The first row that is wanted.
        step: The bytes in a pixel, and at least 1.
        out: (1 + rows wanted, bytes wanted of each). Its first row is working space.
    """
    stop, count = top + len(out) - 1, out.shape[1]
    if min(at, top, len(out) - 2, step - 1, pitch - 1 - count) < 0 or at + stop * pitch > len(rows):
        raise IndexError("The rows that are wanted do not lie within those given.")
    start = top
    while start and rows[at + start * pitch] > _SUB:  # These filters refer to the row above.
        start -= 1
    # Rows above the wanted ones alternate between the first two rows of `out`. They start so that
    # the last of them lands in the first.
    above = out[(top - start) % 2]
    for x in range(count):
        above[x] = 0
    for y in range(start, stop):
        row = out[y - top + 1 if y >= top else (top - y + 1) % 2]
        kind, source = rows[at + y * pitch], rows[at + y * pitch + 1 :]
        if kind == _PAETH:
            _undo_paeth(source, above, row, step)
        elif kind == _UP:
            for x in range(count):
                row[x] = source[x] + above[x]
        elif kind == _NONE:
            for x in range(count):
                row[x] = source[x]
        elif kind == _SUB:
            for first in range(step):
                left = 0
                for x in range(first, count, step):
                    left += source[uint64(x)]
                    row[uint64(x)] = left
        elif kind == _AVERAGE:
            for first in range(step):
                left = 0
                for x in range(first, count, step):
                    left = (((left + above[uint64(x)]) >> 1) + source[uint64(x)]) & 255
                    row[uint64(x)] = left
        else:
            return False
        above = row
    return True
