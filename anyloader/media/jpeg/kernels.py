"""Kernels that make a new scan from a rectangle of a baseline JPEG's units.

A unit is what JPEG calls an MCU: the blocks of all components under one rectangle of 8 to 32
pixels. `blocks` has a row for each block of a unit: its component, then its DC and AC rows of
`tables`. A `state` is a bit position and the three DC values that are current there. An `area`
is (units in a row of the image, top, left, bottom, right). The kernels return `head` followed by
the new scan, or nothing if the data is damaged.
"""

import numpy as np
from numba import int64, types, uint16

from anyloader.core.jit import kernel
from anyloader.media.jpeg import bits
from anyloader.media.kernels import simd

_TABLES = uint16[:, ::1]
_ROWS = types.Array(int64, 2, "C", readonly=True)
_AREA = types.UniTuple(int64, 5)


@kernel(inline="always")
def _table(tables: np.ndarray, row: int) -> int:
    return int64(tables.ctypes.data) + 2 * bits.TABLE_SIZE * row


@kernel()
def _skip(
    stream: int, end: int, tables: np.ndarray, blocks: np.ndarray, state: np.ndarray, units: int
) -> bool:
    """Move `state` on by some units. False if the data is damaged."""
    bit = state[0]
    for _ in range(units):
        for block in range(len(blocks)):
            if not 0 <= bit <= end:
                return False
            bit, difference = bits.read_dc(stream, bit, _table(tables, blocks[block, 1]))
            if bit < 0:
                return False
            state[1 + blocks[block, 0]] += difference
            bit = bits.skip_ac(stream, bit, _table(tables, blocks[block, 2]))
    state[0] = bit
    return 0 <= bit <= end


@kernel()
def _first_unit(
    out: int,
    written: int,
    room: int,
    stream: int,
    end: int,
    tables: np.ndarray,
    blocks: np.ndarray,
    state: np.ndarray,
    out_dc: np.ndarray,
) -> int:
    """Copy one unit, with its DC values coded anew. Returns the bits written so far, or -1."""
    for block in range(len(blocks)):
        component, dc_table = blocks[block, 0], _table(tables, blocks[block, 1])
        start, difference = bits.read_dc(stream, state[0], dc_table)
        if start < 0:
            return -1
        state[0] = bits.skip_ac(stream, start, _table(tables, blocks[block, 2]))
        state[1 + component] += difference
        written = bits.write_dc(out, written, dc_table, state[1 + component] - out_dc[component])
        if not 0 <= state[0] <= end or not 0 <= written <= room - (state[0] - start):
            return -1
        out_dc[component] = state[1 + component]
        written = bits.copy_bits(out, written, stream, start, state[0])
    return written


@kernel((bits.BYTES, bits.BYTES, _AREA, int64, int64, _TABLES, _ROWS))
def cut_scan(
    head: np.ndarray,
    scan: np.ndarray,
    area: tuple[int, ...],
    interval: int,
    new_interval: int,
    tables: np.ndarray,
    blocks: np.ndarray,
) -> np.ndarray:
    """Any area of any scan. It has a restart every `interval` units, the new one `new_interval`."""
    clean, end, restarts = bits.unstuff(scan)
    stream = int64(clean.ctypes.data)
    across, top, left, bottom, right = area
    runs = (bottom - top) * (3 + (right - left) // interval + (right - left) // new_interval)
    room = end + 128 * runs
    kept = np.empty((room >> 3) + bits.PADDING, np.uint8)
    result = np.empty(len(head) + (room >> 2) + 4 * runs + 16, np.uint8)
    simd.copy_bytes(int64(result.ctypes.data), int64(head.ctypes.data), len(head))
    out, written, size = int64(kept.ctypes.data), 0, len(head)
    state, out_dc = np.zeros(4, np.int64), np.zeros(3, np.int64)
    at = done = 0  # The unit that `state` stands before, and how many have been copied.
    for row in range(top, bottom):
        first, row_end = row * across + left, row * across + right
        while first < row_end:
            # A run of units is copied as it is, but for the DC values that start it: they are
            # coded as differences from the unit before, which is now another one.
            restart = first // interval
            stop = min(
                row_end, (restart + 1) * interval, first + new_interval - done % new_interval
            )
            if restart * interval >= at:
                if restart >= len(restarts):
                    return result[:0]
                at, state[0], state[1], state[2], state[3] = (
                    restart * interval,
                    restarts[restart],
                    0,
                    0,
                    0,
                )
            if not _skip(stream, end, tables, blocks, state, first - at):
                return result[:0]
            written = _first_unit(out, written, room, stream, end, tables, blocks, state, out_dc)
            start = state[0]
            whole = written >= 0 and _skip(stream, end, tables, blocks, state, stop - first - 1)
            if not whole or state[0] - start > room - written:
                return result[:0]
            written = bits.copy_bits(out, written, stream, start, state[0])
            done, first, at = done + stop - first, stop, stop
            is_last = row == bottom - 1 and stop == row_end
            restarts_here = done % new_interval == 0
            for i in range(3):
                out_dc[i] = 0 if restarts_here else state[1 + i]
            if restarts_here or is_last:
                marker = 0xD9 if is_last else 0xD0 + (done // new_interval - 1) % 8
                size += bits.stuff(out, written, int64(result.ctypes.data) + size, marker)
                room, written = room - written, 0
    simd.keep_alive((clean, kept))
    return result[:size]


@kernel((bits.BYTES, bits.BYTES, _AREA))
def splice_tiles(head: np.ndarray, scan: np.ndarray, area: tuple[int, ...]) -> np.ndarray:
    """An area, counted in tiles, of a scan whose restart intervals divide its rows into tiles."""
    across, top, left, bottom, right = area
    result = np.empty(len(head) + len(scan), np.uint8)
    target, source = int64(result.ctypes.data), int64(scan.ctypes.data)
    simd.copy_bytes(target, int64(head.ctypes.data), len(head))
    size, start, copied, last = len(head), 0, 0, (bottom - 1) * across + right - 1
    column = 0
    for tile in range(last + 1):
        stop = bits.next_marker(source, start, len(scan))
        if stop < 0 or (scan[stop - 1] != 0xD0 + (tile & 7) and tile < last):
            return result[:0]
        if tile >= top * across and left <= column < right:
            simd.copy_bytes(target + size, source + start, stop - start)
            size += stop - start
            result[size - 1] = 0xD9 if tile == last else 0xD0 + (copied & 7)
            copied += 1
        start, column = stop, column + 1 if column + 1 < across else 0
    return result[:size]
