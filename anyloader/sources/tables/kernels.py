"""Kernels that find, sort and copy the cells of text tables. A span is a (start, stop) in bytes."""

import numba
import numpy as np

from anyloader.core.jit import kernel

_BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)
_SPANS = numba.types.Array(numba.int64, 2, "A", readonly=True)
_TAB, _LF, _CR, _SPACE, _QUOTE, _COMMA, _COLON, _BACKSLASH = b'\t\n\r ",:\\'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _E, _UPPER_E = b"+-.09eE"

# What `classify` returns.
MISSING, NULL, BOOL, INT, WIDE, HUGE, FLOAT, TEXT, NESTED = range(9)


def _words(*words: bytes) -> np.ndarray:
    """Words of up to 8 bytes, each as one number."""
    return np.array([int.from_bytes(word, "big") for word in words], np.uint64)


_BOOLEANS = _words(b"true", b"false", b"True", b"False", b"TRUE", b"FALSE")
_NOT_FINITE = _words(b"nan", b"NaN", b"inf", b"-inf")
_JSON_LETTERS = np.full(256, FLOAT, np.uint8)  # NaN and Infinity are left.
_JSON_LETTERS[list(b'"[{ntf')] = TEXT, NESTED, NESTED, NULL, BOOL, BOOL


@kernel((_BYTES, numba.int64, numba.boolean, numba.boolean), boundscheck=True)
def split_csv(
    data: np.ndarray, delimiter: int, quoted: bool, skip_spaces: bool
) -> tuple[np.ndarray, np.ndarray, int, bool]:
    """The spans of the cells (quotes included) of the whole rows, and each row's last cell + 1.

    Then the bytes used, and whether the next row has text after a closing quote. Rows with
    nothing but spaces and delimiters are passed over.
    """
    size = len(data)
    cells, ends = np.empty((size, 2), np.int64), np.empty(size, np.int64)
    count = kept = rows = used = at = 0
    blank, stray = True, False
    while at < size:
        while skip_spaces and at < size and data[at] == _SPACE:
            at += 1
        start, closed = at, -1
        if quoted and at < size and data[at] == _QUOTE:
            blank = False
            while at < size and data[at] == _QUOTE:  # A doubled quote opens it again.
                at += 1
                while at < size and data[at] != _QUOTE:
                    at += 1
                at += 1
            closed = at
        while at < size and data[at] != delimiter and data[at] != _LF and data[at] != _CR:
            blank &= data[at] == _SPACE or data[at] == _TAB
            stray |= closed >= 0 and data[at] != _SPACE
            at += 1
        if at >= size or stray:
            break
        cells[count, 0], cells[count, 1] = start, at if closed < 0 else closed
        count += 1
        at += 1
        if data[at - 1] != delimiter:
            if not blank:
                ends[rows] = kept = count
                rows += 1
            count, used, blank = kept, at, True
    return cells[:kept], ends[:rows], used, stray


@kernel((_BYTES, numba.int64), boundscheck=True)
def split_json(data: np.ndarray, max_depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The spans of the whole objects, those of their values, and each object's last value + 1.

    Then where it stopped: at the end, or at what is no whole object within `max_depth`. This
    follows only the brackets and the quotes. A JSON parser has to check the rest.
    """
    size = len(data)
    rows, ends = np.empty((size, 2), np.int64), np.empty(size, np.int64)
    cells = np.empty((size, 2), np.int64)
    found = count = kept = depth = used = last = at = 0
    start = -1
    while at < size and depth <= max_depth:
        byte = data[at]
        at += 1
        if byte <= _SPACE or (byte == _COMMA and not depth):
            if not depth:
                used = at
            elif start == at - 1:
                start = at
            continue
        if not depth and byte != _OPEN_OBJECT:
            break
        if depth == 1 and start >= 0 and (byte == _COMMA or byte == _CLOSE_OBJECT):  # noqa: SIM109
            cells[count, 0], cells[count, 1] = start, last
            count, start = count + 1, -1
        if byte == _QUOTE:
            while at < size and data[at] != _QUOTE:
                at += 2 if data[at] == _BACKSLASH else 1
            at += 1
        elif byte == _COLON and depth == 1:
            start = at
        elif byte | 32 == _OPEN_OBJECT:  # Or of a list.
            depth += 1
        elif byte | 32 == _CLOSE_OBJECT:
            depth -= 1
            if not depth:
                rows[found, 0], rows[found, 1], ends[found] = used, at, count
                found, kept, used, start = found + 1, count, at, -1
        last = at
    return rows[:found], cells[:kept], ends[:found], used


@kernel(boundscheck=True)
def _digits_end(data: np.ndarray, at: int, stop: int) -> int:
    while at < stop and _ZERO <= data[at] <= _NINE:
        at += 1
    return at


@kernel(boundscheck=True)
def _number_kind(data: np.ndarray, start: int, stop: int) -> int:
    """TEXT, unless it is a number as programs write them: `007` and `+1` are not."""
    first = start + (data[start] == _MINUS)
    at = _digits_end(data, first, stop)
    digits = at - first
    if digits and data[first] == _ZERO and (digits > 1 or (at == stop and first > start)):
        return TEXT
    if digits and at == stop:
        value = np.uint64(0)
        for place in range(first, min(stop, first + 19)):
            value = value * np.uint64(10) + np.uint64(data[place] - _ZERO)
        if digits > 19 or value > np.uint64(2**63 - 1) + np.uint64(first - start):
            return HUGE
        return WIDE if value > np.uint64(2**53) else INT
    if at + 1 < stop and data[at] == _POINT:
        point, at = at, _digits_end(data, at + 1, stop)
        digits = at - point - 1
    if digits and at + 1 < stop and (data[at] == _E or data[at] == _UPPER_E):
        exponent = at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS)
        at = _digits_end(data, exponent, stop)
        digits = 0 < at - exponent <= 3
    return FLOAT if digits and at == stop else TEXT


@kernel((_BYTES, _SPANS, numba.boolean, numba.boolean), boundscheck=True)
def classify(data: np.ndarray, spans: np.ndarray, is_json: bool, quoted: bool) -> np.ndarray:
    """What each cell holds."""
    kinds = np.empty(len(spans), np.uint8)
    for cell in range(len(spans)):
        start, stop = spans[cell, 0], spans[cell, 1]
        if quoted and start < stop and data[start] == _QUOTE:
            start, stop = start + 1, stop - 1
        while start < stop and data[start] == _SPACE:
            start += 1
        while start < stop and data[stop - 1] == _SPACE:
            stop -= 1
        kind = _number_kind(data, start, stop) if start < stop else MISSING if is_json else NULL
        if kind == TEXT and is_json:
            kind = _JSON_LETTERS[data[start]]
        elif kind == TEXT and stop - start <= 5:
            word = np.uint64(0)
            for at in range(start, stop):
                word = word * np.uint64(256) + np.uint64(data[at])
            for other in _BOOLEANS:
                kind = BOOL if word == other else kind
            for other in _NOT_FINITE:
                kind = FLOAT if word == other else kind
        kinds[cell] = kind
    return kinds


@kernel((_BYTES, _SPANS, numba.uint8))
def join_spans(data: np.ndarray, spans: np.ndarray, separator: int) -> np.ndarray:
    """The bytes of each span, and then `separator`."""
    size = touched = 0
    for cell in range(len(spans)):
        start, stop = spans[cell, 0], spans[cell, 1]
        if not 0 <= start <= stop <= len(data):
            raise IndexError("A cell lies outside its file.")
        size += stop - start + 1
        if start < stop:  # Fetched here, many at a time, the memory is not waited for below.
            touched ^= data[start] ^ data[stop - 1]
    out = np.empty(size + 1, np.uint8)
    out[size] = touched
    at = 0
    for cell in range(len(spans)):
        source = data[spans[cell, 0] : spans[cell, 1]]
        target = out[at : at + len(source)]
        for place in range(len(source)):
            target[place] = source[place]
        at += len(source) + 1
        out[at - 1] = separator
    return out[:size]


@kernel((_BYTES, _SPANS), boundscheck=True)
def parse_integers(data: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """The values of cells that are known to be integers, within any quotes and spaces."""
    values = np.empty(len(spans), np.int64)
    for cell in range(len(spans)):
        value, sign = 0, 1
        for at in range(spans[cell, 0], spans[cell, 1]):
            if data[at] >= _ZERO:
                value = value * 10 + sign * (data[at] - _ZERO)
            elif data[at] == _MINUS:
                sign = -1
        values[cell] = value
    return values
