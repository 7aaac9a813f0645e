"""Kernels that build the entropy decoder's tables: Huffman codes, and a machine of states.

An entry of a Huffman table has four bytes. The first is the number of bits that the symbol and its
value take. The second is how many slots to advance. The last two are an int16 which, added to those
bits as a number, gives the coefficient.

The decoder keeps its place within a unit as a state, so that it needs no branch at the end of a
block. Each block of a unit has a row of 256 slots, and a state is the address of a slot. Slot k
stands for "after coefficient k", in zigzag order, and slot `_BETWEEN` for "after the whole block".
To take a symbol, the decoder advances by the entry's number of slots and reads the next state from
the slot that it reaches. The low 16 bits of a state are called its tag.
"""

import numpy as np

from anyloader._core.jit import helper
from anyloader._media.jpeg import workspace as ws
from anyloader._media.kernels.memory import compare_bytes, copy_bytes, get8, get64, put32, put64
from anyloader._media.kernels.vectors import WIDEST, Code, Value, operation

# The most bits of a symbol and its value in the first table. Three of them fit in one load.
MAX_SHORT_BITS = 19
_BETWEEN = 224
_BLOCK_END = 8 * _BETWEEN
# How far the special symbols advance. An ordinary coefficient advances by 1 to 16 slots.
_END_OF_BLOCK, _BAD_AC, _BAD_DC, _RESTART = 80, 160, 2, 3

# Where each coefficient of the zigzag lies in its block: 8 * row + column.
ZIGZAG = np.array(
    sorted(range(64), key=lambda i: (i // 8 + i % 8, i if (i // 8 + i % 8) % 2 else -i)), np.uint8
)


@operation
def _fill(code: Code, start: Value, count: Value, entry: Value) -> None:
    """Write `count` entries, and up to a vector more. So a table must be filled in order."""
    entries = code.constant(0, 32, code.width // 4).like(entry)
    with code.loop(count * 4, code.width) as at:
        (start + at).store(entries)


@helper()
def build_huffman(table: int, specification: int, is_ac: int) -> bool:
    """Fill `table` from 16 counts and their 1 to 256 symbols. False if they are no Huffman code."""
    count = space = 0
    for length in range(1, 17):
        count += get8(specification + length - 1)
        space += get8(specification + length - 1) << (16 - length)
    if space >= 1 << 16:  # No code may be all ones.
        return False
    for i in range(0 if is_ac else count):
        if get8(specification + 16 + i) > 15:
            return False
    built_from = table + ws.SPECIFICATION + WIDEST
    if not compare_bytes(built_from, specification, 16 + count):  # A camera's photos share tables.
        return True
    copy_bytes(built_from, specification, 16 + count)

    long_entries, shift = table + ws.LONG_ENTRIES, ws.LONG_WINDOW - ws.WINDOW
    bad = 1 | (_BAD_AC if is_ac else _BAD_DC) << 8
    at, symbols = 0, specification + 16  # `at` is the next code, with zeros up to LONG_WINDOW bits.
    for length in range(1, 17):
        share = 1 << (ws.LONG_WINDOW - length)
        for _ in range(get8(specification + length - 1)):
            run, size = get8(symbols) >> 4, get8(symbols) & 15
            advance = _END_OF_BLOCK if is_ac and size == 0 and run < 15 else run + 1
            offset = -(at >> (ws.LONG_WINDOW - length) << size)
            positive = (length + size) | advance << 8 | offset << 16
            if size > 11 - is_ac:
                positive, size = bad, 0
            negative = positive - (((1 << size) - 1) << 16)  # A value that starts with a zero bit.
            if length < ws.WINDOW and length + size <= MAX_SHORT_BITS:
                half = share >> (shift + 1)
                _fill(table + 4 * (at >> shift), half, negative)
                _fill(table + 4 * ((at >> shift) + half), half, positive)
            else:
                _fill(table + 4 * (at >> shift), (share >> shift) + 1, 0)
                _fill(long_entries + 4 * at, share >> 1, negative)
                _fill(long_entries + 4 * at + 2 * share, share >> 1, positive)
            at, symbols = at + share, symbols + 1
    _fill(long_entries + 4 * at, -at & ((1 << shift) - 1), bad)
    # What is left is no code, except that sixteen ones stand for a restart marker.
    unused, last = -(-at >> shift), (1 << ws.WINDOW) - 1
    _fill(table + 4 * unused, last - unused, bad)
    put32(table + 4 * last, 0)
    rest = max(at, last << shift)
    _fill(long_entries + 4 * rest, (1 << ws.LONG_WINDOW) - rest, bad)
    _fill(long_entries + (4 << ws.LONG_WINDOW) - 8, 2, bad if is_ac else 1 | _RESTART << 8)
    return True


@helper()
def _link(slot: int, count: int, state: int, table: int) -> None:
    """Make `count` slots lead to `state`, which reads its next symbol with `table`."""
    for at in range(slot, slot + 8 * count, 8):
        put64(at, state)
        put64(at + ws.TABLE_OF, table)


@helper()
def _link_block_start(work: int, state: int, block: int, is_unit_start: bool) -> None:
    """Make `state` one that expects the DC coefficient of `block`."""
    part = ws.component(work, get8(work + ws.BLOCKS + block))
    first_table = ws.component(work).dc_table
    error, restart = work + ws.ERROR_ROW * ws.ROW_BYTES, work + ws.RESTART_ROW * ws.ROW_BYTES
    _link(state, 1, state, part.dc_table)
    _link(state + 8, 1, work + block * ws.ROW_BYTES, part.ac_table)
    _link(state + 8 * _BAD_DC, 1, error, first_table)
    _link(state + 8 * _RESTART, 1, restart if is_unit_start else error, first_table)


@helper()
def build_states(work: int) -> None:
    """Link the states of the job's blocks, and note where each one's coefficient goes.

    A place is two int32. The first is the coefficient's offset within its unit. The second is added
    to the unit's address beforehand, and is zero except at the start of a unit.
    """
    blocks, error = ws.job(work).blocks, work + ws.ERROR_ROW * ws.ROW_BYTES
    for block in range(blocks):
        row, plane = work + block * ws.ROW_BYTES, block * ws.GROUP_PLANE
        table = ws.component(work, get8(work + ws.BLOCKS + block)).ac_table
        for k in range(64):
            state = row + (8 * k if k < 63 else _BLOCK_END)
            place = plane + (ZIGZAG[k] >> 3) * ws.GROUP_PITCH + 2 * (ZIGZAG[k] & 7)
            _link(row + 8 * k, 1, state, table)
            put64(state + ws.PLACE_OF, place | (16 << 32 if block == 0 and k == 0 else 0))
        following = (block + 1) % blocks
        _link_block_start(work, row + _BLOCK_END, following, following == 0)
        table = get64(row + _BLOCK_END + ws.TABLE_OF)
        _link(row + 8 * 63, 1, row + _BLOCK_END, table)
        _link(row + 8 * _END_OF_BLOCK, 63, row + _BLOCK_END, table)
        # A run of zeros that goes past the end of the block is damage.
        _link(row + 8 * 64, 16, error, ws.component(work).dc_table)
        _link(row + 8 * _BAD_AC, 63, error, ws.component(work).dc_table)
    for special in range(ws.RESTART_ROW, ws.ERROR_ROW + 1):
        _link_block_start(work, work + special * ws.ROW_BYTES, 0, special < 0)
        put64(work + special * ws.ROW_BYTES + ws.PLACE_OF, ws.MAX_BLOCKS * ws.GROUP_PLANE)
