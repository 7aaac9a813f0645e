"""Writing a scan again with other restart markers, from the decoder's tokens. No pixel changes."""

import numpy as np
from numba import int64, types, uint8

from anyloader.core.jit import contiguous, helper, kernel
from anyloader.media.jpeg import workspace as ws
from anyloader.media.jpeg.entropy import next_tokens, start_tokens
from anyloader.media.jpeg.layout import read_layout
from anyloader.media.jpeg.stream import END_OF_IMAGE, RESTART, prepare_stream
from anyloader.media.kernels.memory import get8, get16, get32, get_signed16, put8, put16
from anyloader.media.kernels.vectors import Code, Value, operation

_SIXTEEN_ZEROS = 0xF0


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
    """Copy the bytes between two addresses with their escapes, then a marker. Returns the end."""
    for at in range(start, stop):
        put16(out, get8(at))
        out += 1 + (get8(at) == 0xFF)
    put8(out, 0xFF)
    put8(out + 1, marker)
    return out + 2


@helper()
def _write_tokens(work: int, codes: int, interval: int, out: int, plain: int, room: int) -> int:
    """Returns the address after the scan, or 0. Both `out` and `plain` have `room` bytes."""
    job, out_end = ws.job(work), out + room
    units = before = table = 0
    target, word, bits = plain, 0, 0  # The low `bits` of `word` are not yet a whole byte.
    while True:
        first, stop = next_tokens(work, 1.0)
        for token in range(first, stop, 4):
            block, slot = divmod(get16(token), ws.ROW_BYTES)
            value, k = get_signed16(token + 2), min(slot >> 3, 63)
            if block == ws.ERROR_ROW or target + 16 > plain + room:
                return 0
            if k:
                size = _bit_length(abs(value))
                symbol = 16 * (k - before - 1) + size if value else _SIXTEEN_ZEROS * (k < 63)
                entry = get32(table + 4 * symbol)
            else:
                is_end = units == job.across * job.down
                if is_end or (block == 0 and units and units % interval == 0):
                    if out + 2 * (target - plain) + 8 > out_end:
                        return 0
                    put8(target, word << (8 - bits) | 0xFF >> bits)
                    marker = END_OF_IMAGE if is_end else RESTART + (units // interval - 1) % 8
                    out = _close_interval(plain, target + (bits > 0), marker, out)
                    target, bits = plain, 0
                    if is_end:
                        return out
                for i in range(job.components if block in (0, ws.RESTART_ROW) else 0):
                    part = ws.component(work, i)
                    part.prediction *= block == 0
                    part.written *= units % interval != 0
                if block == ws.RESTART_ROW:
                    continue
                units += block == job.blocks - 1
                part = ws.component(work, get8(work + ws.BLOCKS + block))
                part.prediction += value
                value, part.written = part.prediction - part.written, part.prediction
                size, first_table = _bit_length(abs(value)), work + ws.TABLES
                dc_codes = codes + 1024 * ((part.dc_table - first_table) // ws.TABLE_BYTES)
                table = codes + 1024 * ((part.ac_table - first_table) // ws.TABLE_BYTES)
                entry = get32(dc_codes + 4 * size) if size <= 11 else 0
            if not entry:
                return 0
            before, bits = k, bits + (entry & 255) + size
            word = (word << (entry & 255) | entry >> 8) << size
            word |= (value - (value < 0)) & ((1 << size) - 1)
            _put_highest_first(target, word << (64 - bits))
            target, bits = target + (bits >> 3), bits & 7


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
