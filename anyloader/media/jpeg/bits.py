"""Kernels for the bits of a baseline JPEG: byte stuffing, Huffman tables, stepping over blocks.

Nothing here makes a pixel. Stepping over a block needs only the lengths of its codes, several at
a table look-up, which is about three times as fast as decoding it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint8, uint64
from numba.extending import intrinsic

from anyloader.core.jit import kernel
from anyloader.media.kernels import simd

BYTES = types.Array(uint8, 1, "C", readonly=True)
# A block is at most 64 codes of 31 bits, and bounds are checked once for each block.
PADDING = 320

# One Huffman table is a row of uint16 with these parts.
_WINDOW = 12
_RUNS = 0  # By the next _WINDOW bits: bits to skip + 64 * coefficients passed.
_SHORT = 1 << _WINDOW  # By the next 9 bits: 256 * length + symbol, or 0 for a longer code.
_LAST = _SHORT + 512  # By length: the last 16 bits that start with a code so long or shorter.
_FIRST = _LAST + 17  # By length: the place of its first symbol, minus its first code.
_SYMBOLS = _FIRST + 17
_CODES = _SYMBOLS + 256  # By DC category: code, then length.
TABLE_SIZE = _CODES + 32
_END_OF_BLOCK = 512  # As coefficients passed. No run without it comes near.
_UNKNOWN = 256

_memchr = types.ExternalFunction("memchr", int64(int64, types.int32, int64))


@intrinsic
def _load(typing: Any, address: Any) -> Any:
    """Eight bytes, the first one highest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.bswap(builder.load(pointer, align=1))

    return uint64(int64), generate


@intrinsic
def _store(typing: Any, address: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        builder.store(builder.bswap(arguments[1]), pointer, align=1)

    return types.none(int64, uint64), generate


@intrinsic
def _entry(typing: Any, table: Any, number: Any) -> Any:
    """One value of the table at an address. Indexing an array would test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(16).as_pointer())
        return builder.zext(builder.load(builder.gep(pointer, [arguments[1]])), ir.IntType(64))

    return int64(int64, int64), generate


@kernel(inline="always")
def _peek(stream: int, bit: int) -> int:
    """At least 57 bits from position `bit`, highest first."""
    return _load(stream + (bit >> 3)) << uint64(bit & 7)


@kernel()
def _fill_runs(spec: np.ndarray, table: np.ndarray) -> None:
    # runs[2**n : 2**(n + 1)] is for a window of n bits, and is made from the narrower ones.
    runs = np.zeros(2 << _WINDOW, np.uint16)
    for window in range(1, _WINDOW + 1):
        at, place = 1 << window, 16
        for length in range(1, window + 1):
            size = 1 << (window - length)
            for _ in range(spec[length - 1]):
                symbol = int64(spec[place])
                ends = symbol & 15 == 0 and symbol != 0xF0
                taken = length + (symbol & 15)
                if taken > 22:  # Only in damaged files. `skip_ac` counts on it.
                    taken, ends = 0, True
                own = taken + 64 * (_END_OF_BLOCK if ends else (symbol >> 4) + 1) if taken else 0
                rest = 0 if ends or taken >= window else 1 << (window - taken)
                for j in range(size):
                    follows = runs[uint64(rest + (j & (rest - 1)))] if rest else 0
                    runs[uint64(at + j)] = own + follows
                at, place = at + size, place + 1
    for i in range(1 << _WINDOW):
        run = runs[(1 << _WINDOW) + i]
        table[_RUNS + i] = run if run else 64 * _UNKNOWN


@kernel((BYTES, types.uint16[::1], types.boolean))
def build_table(spec: np.ndarray, table: np.ndarray, is_ac: bool) -> bool:
    """Fill a zeroed row from 16 counts and their symbols. False if they are no Huffman code."""
    if len(spec) < 16 or not 0 < spec[:16].sum() == len(spec) - 16 <= 256:
        return False
    code = place = 0
    for length in range(1, 17):
        count = int64(spec[length - 1])
        if code + count >= 1 << length:
            return False
        table[_LAST + length] = max(((code + count) << (16 - length)) - 1, 0)
        table[_FIRST + length] = (place - code) & 255
        for _ in range(count):
            symbol = table[_SYMBOLS + place] = int64(spec[16 + place])
            if symbol < 16:
                table[_CODES + 2 * symbol], table[_CODES + 2 * symbol + 1] = code, length
            for i in range(1 << (9 - length) if length <= 9 else 0):
                table[_SHORT + (code << (9 - length)) + i] = 256 * length + symbol
            code, place = code + 1, place + 1
        code *= 2
    if is_ac:
        _fill_runs(spec, table)
    return True


@kernel(inline="always")
def _symbol(table: int, word: int) -> int:
    """256 * length + symbol of the code that `word` starts with, or 0 if there is none."""
    found = _entry(table, _SHORT + int64(word >> uint64(55)))
    if found:
        return found
    top = int64(word >> uint64(48))
    for length in range(10, 17):
        if top <= _entry(table, _LAST + length):
            place = ((top >> (16 - length)) + _entry(table, _FIRST + length)) & 255
            return 256 * length + _entry(table, _SYMBOLS + place)
    return 0


@kernel(inline="always")
def read_dc(stream: int, bit: int, table: int) -> tuple[int, int]:
    """The position after a block's DC difference (-1 if it is damaged), and that difference."""
    word = _peek(stream, bit)
    found = _symbol(table, word)
    length, size = found >> 8, found & 255
    if not found or size > 11:
        return -1, 0
    raw = int64((word << uint64(length)) >> uint64(1) >> uint64(63 - size))
    return bit + length + size, raw - ((1 << size) - 1) * (2 * raw < 1 << size)


@kernel(inline="always")
def skip_ac(stream: int, bit: int, table: int) -> int:
    """The position after a block's other coefficients, or -1 if they are damaged."""
    passed, word = 1, _peek(stream, bit)
    while passed < 64:
        fresh = _peek(stream, bit)  # Loaded beside the look-up, and not before it.
        run = _entry(table, _RUNS + int64(word >> uint64(64 - _WINDOW)))
        ahead = passed + (run >> 6)
        if ahead < 64:
            word, bit, passed = fresh << uint64(run & 63), bit + (run & 63), ahead
            # Two runs take at most 44 bits, which leaves a window for the next look-up.
            run = _entry(table, _RUNS + int64(word >> uint64(64 - _WINDOW)))
            ahead = passed + (run >> 6)
            if ahead < 64:
                word, bit, passed = word << uint64(run & 63), bit + (run & 63), ahead
                continue
        if _END_OF_BLOCK <= ahead < _END_OF_BLOCK + 64:
            return bit + (run & 63)
        # A long code, or a block whose last coefficient is coded and so needs no end mark.
        while passed < 64:
            found = _symbol(table, _peek(stream, bit))
            if not found:
                return -1
            bit += (found >> 8) + (found & 15)
            if found & 15 == 0 and found & 255 != 0xF0:
                return bit
            passed += ((found >> 4) & 15) + 1
            if run == 64 * _UNKNOWN:
                break
        word = _peek(stream, bit)
    return bit


@kernel(inline="always")
def _write(out: int, at: int, word: int) -> None:
    """Put the top 56 bits of `word` at bit position `at`, keeping the bits before it."""
    kept = _load(out + (at >> 3)) & ~(~uint64(0) >> uint64(at & 7))
    _store(out + (at >> 3), kept | (word >> uint64(at & 7)))


@kernel()
def write_dc(out: int, at: int, table: int, difference: int) -> int:
    """Append a DC difference. Returns the position after it, or -1 if it has no code."""
    size = 0
    while abs(difference) >> size:
        size += 1
    length = _entry(table, _CODES + 2 * size + 1) if size <= 11 else 0
    if not length:
        return -1
    raw = difference if difference >= 0 else difference + (1 << size) - 1
    bits = (_entry(table, _CODES + 2 * size) << size) | raw
    _write(out, at, uint64(bits) << uint64(64 - length - size))
    return at + length + size


@kernel()
def copy_bits(out: int, at: int, stream: int, start: int, stop: int) -> int:
    """Append bits start..stop-1, and some that mean nothing. Returns the position after them."""
    _write(out, at, _peek(stream, start))
    head = 8 - (at & 7)  # From here on, the output is at a whole byte.
    target, bit = out + (at >> 3) + 1, start + head
    while bit < stop:
        _store(target, _peek(stream, bit))
        target, bit = target + 7, bit + 56
    return at + stop - start


@kernel()
def unstuff(scan: np.ndarray) -> tuple[np.ndarray, int, list[int]]:
    """A scan's bits without their escapes (padded), their count, and where each restart lands."""
    clean = np.empty(len(scan) + PADDING, np.uint8)
    source, target = int64(scan.ctypes.data), int64(clean.ctypes.data)
    read = size = 0
    restarts = [0]
    while read < len(scan) - 1:
        found = _memchr(source + read, 0xFF, len(scan) - 1 - read)
        if not found:
            break
        count = found - source - read
        simd.copy_bytes(target + size, source + read, count + 1)
        read, size = read + count + 2, size + count
        if scan[read - 1] == 0:
            size += 1
        elif scan[read - 1] == 0xD0 + (len(restarts) - 1) % 8:
            restarts.append(8 * size)
        else:
            break
    clean[size : size + PADDING] = 0
    return clean, 8 * size, restarts


@kernel()
def stuff(source: int, bits: int, target: int, marker: int) -> int:
    """Write `bits` as whole, escaped bytes and then a marker. Returns how many bytes that is."""
    _write(source, bits, ~uint64(0))
    read, size, total = 0, 0, (bits + 7) >> 3
    while read < total:
        found = _memchr(source + read, 0xFF, total - read)
        count = found + 1 - source - read if found else total - read
        simd.copy_bytes(target + size, source + read, count)
        _store(target + size + count, uint64(0))
        read, size = read + count, size + count + (found != 0)
    _store(target + size, uint64(0xFF00 + marker) << uint64(48))
    return size + 2


@kernel(inline="always")
def next_marker(scan: int, start: int, size: int) -> int:
    """The offset just after the first marker from `start` on, or -1."""
    while start < size - 1:
        found = _memchr(scan + start, 0xFF, size - 1 - start)
        if not found:
            break
        start = found + 2 - scan
        if _entry(found, 0) != 0x00FF:  # Not 0xFF and its escape, as a little-endian pair.
            return start
    return -1
