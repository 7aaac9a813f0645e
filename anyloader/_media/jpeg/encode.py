"""Rewriting a JPEG's scan with other restart markers, from its tokens. No pixel changes."""

import numpy as np
from numba import int64, types, uint8

from anyloader._core.jit import contiguous, helper, kernel
from anyloader._media.jpeg import workspace as ws
from anyloader._media.jpeg.entropy import next_tokens, start_tokens
from anyloader._media.jpeg.layout import read_layout
from anyloader._media.jpeg.stream import END_OF_IMAGE, RESTART, prepare_stream
from anyloader._media.kernels.memory import get8, get16, get32, get_signed16, put8, put16
from anyloader._media.kernels.vectors import Code, Value, operation


def recode_scan(data: bytes, tables: dict[int, bytes], interval: int) -> bytes | None:
    """The scan of a sound file, up to its end marker, with a restart every `interval` units.

    `tables` has the counts and symbols of the Huffman tables to write with, by their names in the
    header. The result is None if they lack a code that is needed.
    """
    codes = np.zeros((8, 256), np.uint32)
    for name, table in tables.items():
        lengths = np.repeat(np.arange(1, 17), np.frombuffer(table[:16], np.uint8))
        shares = 1 << (16 - lengths)
        if shares.sum() >= 1 << 16 or len(lengths) != len(table) - 16:
            return None
        symbols = np.frombuffer(table[16:], np.uint8)
        codes[4 * (name >> 4) + (name & 3), symbols] = (
            shares.cumsum() // shares - 1
        ) << 8 | lengths
    out, plain = np.empty((2, 2 * len(data) + 4096), np.uint8)
    file = np.frombuffer(data, np.uint8)
    size = _recode(file, codes, interval, out, plain, *ws.scratch(len(data)))
    return out[:size].tobytes() if size else None


@operation
def _bit_length(code: Code, number: Value) -> Value:
    return code.constant(64) - number.call("ctlz", code.constant(0, 1))


@operation
def _put_highest_first(code: Code, address: Value, word: Value) -> None:
    address.store(word.call("bswap"))


@helper()
def _close_interval(start: int, stop: int, marker: int, out: int) -> int:
    """Copy bytes to `out` with a zero after each 0xFF, and add a marker. Returns the new end."""
    for at in range(start, stop):
        put16(out, get8(at))
        out += 1 + (get8(at) == 0xFF)
    put8(out, 0xFF)
    put8(out + 1, marker)
    return out + 2


@helper()
def _append(entry: int, value: int, size: int, bit: int, word: int) -> tuple[int, int]:
    """Write a code and its value at the address `bit`. `word` ends with the bits before that."""
    count = (entry & 255) + size
    word = word << count | entry >> 8 << size | (value + (value >> 63)) & ((1 << size) - 1)
    _put_highest_first(bit >> 3, word << (64 - count - (bit & 7)))
    return bit + count, word


@helper()
def _write_tokens(work: int, codes: int, interval: int, out: int, plain: int, room: int) -> int:
    """Encode all the tokens to `out`. Returns the address after the scan, or 0 on failure.

    Each restart interval is first written to `plain`, without escapes. Both have `room` bytes.
    """
    job, out_end = ws.job(work), out + room
    units = before = table = word = 0
    bit, (token, stop) = 8 * plain, next_tokens(work, 1.0)
    while bit + 64 * 32 + 128 < 8 * (plain + room):  # There is room for a block.
        while token < stop and get16(token) % ws.ROW_BYTES:
            value, k = get_signed16(token + 2), min(get16(token) % ws.ROW_BYTES >> 3, 63)
            size = _bit_length(abs(value))
            is_end_of_block = (k == 63) & (value == 0)
            entry = get32(table + 4 * (16 * (k - before - 1) + size) * (1 - is_end_of_block))
            if not entry:
                return 0
            (bit, word), before, token = _append(entry, value, size, bit, word), k, token + 4
        if token == stop:
            token, stop = next_tokens(work, 1.0)
            continue
        block, value = get16(token) // ws.ROW_BYTES, get_signed16(token + 2)
        before, token, is_end = 0, token + 4, units == job.across * job.down
        if block == ws.ERROR_ROW or out + 2 * ((bit >> 3) - plain) + 8 > out_end:
            return 0
        if is_end or (block == 0 and units and units % interval == 0):
            put8(bit >> 3, word << (8 - (bit & 7)) | 0xFF >> (bit & 7))
            marker = END_OF_IMAGE if is_end else RESTART + (units // interval - 1) % 8
            out, bit = _close_interval(plain, (bit + 7) >> 3, marker, out), 8 * plain
            if is_end:
                return out
        for i in range(3 if bit == 8 * plain else 0):
            ws.component(work, i).written = 0
        if block == ws.RESTART_ROW:
            for i in range(3):
                ws.component(work, i).prediction = 0
            continue
        units += block == job.blocks - 1
        part = ws.component(work, get8(work + ws.BLOCKS + block))
        part.prediction += value
        value, part.written = part.prediction - part.written, part.prediction
        size, first_table = _bit_length(abs(value)), work + ws.TABLES
        dc_codes = codes + 1024 * ((part.dc_table - first_table) // ws.TABLE_BYTES)
        table = codes + 1024 * ((part.ac_table - first_table) // ws.TABLE_BYTES)
        if size > 11 or not get32(dc_codes + 4 * size):
            return 0
        bit, word = _append(get32(dc_codes + 4 * size), value, size, bit, word)
    return 0


@kernel((contiguous(uint8, 1), types.uint32[:, ::1], int64, *[uint8[::1]] * 4, int64))
def _recode(
    data: np.ndarray,
    codes: np.ndarray,
    interval: int,
    out: np.ndarray,
    plain: np.ndarray,
    stream: np.ndarray,
    interval_ends: np.ndarray,
    work: int,
) -> int:
    """The size of the scan in `out`, or 0. `codes` has 256 * code + length for each symbol."""
    job, start = ws.job(work), int64(data.ctypes.data)
    if not read_layout(work, start, start + len(data)):
        return 0
    job.top, job.left, job.bottom, job.right = 0, 0, job.down, job.across
    scratch = int64(stream.ctypes.data), int64(interval_ends.ctypes.data)
    if not prepare_stream(work, start + len(data), *scratch):
        return 0
    start_tokens(work)
    target, buffers = int64(out.ctypes.data), (int64(plain.ctypes.data), len(plain))
    stop = _write_tokens(work, int64(codes.ctypes.data), interval, target, *buffers)
    return stop - target if stop else 0
