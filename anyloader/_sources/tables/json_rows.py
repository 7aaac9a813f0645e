"""A JSON array of objects, or JSON Lines, as blocks of rows.

Arrow parses lines of flat rows that are all alike, which is the usual case. Python's `json` parses
the rest, since Arrow reads no arrays, rounds large integers and takes a missing key for a null.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from anyloader._core.limits import MAX_COLUMNS, MAX_NESTING
from anyloader._sources.tables.columns import (
    HUGE,
    MISSING,
    NESTED,
    NULL,
    TEXT,
    TYPED,
    WIDE,
    Block,
    Kinds,
    number_paths,
)
from anyloader._sources.tables.reading import TableFile
from anyloader._sources.tables.values import arrow_file, as_json, from_bytes, from_numpy, view
from anyloader._sources.windows import Window, windows

_SHAPE = "A table is an array of objects, or one object on each line."
_ENDLESS = (
    f"Is a quote or a bracket left open, or is the file one large object? {_SHAPE} If it holds "
    "COCO's or Karpathy's captions, open it with coco_captions()."
)
_REMEDY = "Correct or remove this row."
_TOO_DEEP = f"this row is nested deeper than the limit of {MAX_NESTING} levels"
# Rows whose keys all differ would otherwise take memory for every key in every row.
_MAX_CELLS_PER_BYTE = 16
_BETWEEN_ROWS = re.compile(r"[\0- ,]*")
# A key and its value, by their quotes and brackets alone.
_MEMBER = reduce(
    lambda inner, stops: rf'(?:[^]["{{}}{stops}]++|"(?:[^"\\]++|\\.)*+"|[\[{{]{inner}[]}}])*+',
    [""] * MAX_NESTING + [","],
    "",
)
_LONGEST_TOKEN = 12  # A pair of escaped surrogates.
_KINDS = {
    str: TEXT,
    int: "int64",
    float: "float64",
    bool: "bool",
    list: NESTED,
    dict: NESTED,
    type(None): NULL,
    type(...): MISSING,
}
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def read_json(file: TableFile, encoding: str | None) -> Iterator[tuple[Window, list[Block]]]:
    """Each window that has rows, with those rows."""
    in_array, is_closed = None, False
    for window in windows(file.location, file.stamp, encoding, _ENDLESS):
        if in_array is not None and window.cuts_a_long_row(_MEMBER, ","):
            continue
        if in_array is None and (opening := re.match(rb"\s*(\S)", window.data)):
            in_array = opening[1] == b"["
            window.used = opening.end() if in_array else 0
        window.in_array = bool(in_array)
        readers = [] if is_closed else [_any_rows] if in_array else [_flat_lines, _any_rows]
        if blocks := [block for read in readers if (block := read(window))]:
            yield window, blocks
        if in_array and not is_closed and window.data.startswith(b"]", window.used):
            is_closed, window.used = True, window.used + 1
        if not (rest := re.compile(rb"\S").search(window.data, window.used)):
            window.used = len(window.data)
        elif is_closed or rest[0] != b"{":
            found = window.data[rest.start() :][:20].decode(errors="replace")
            raise window.error(rest.start(), f"expected a row, and found {found!r}. {_SHAPE}")
    if in_array and not is_closed:
        raise window.error(window.used, "the file ends inside its array. Write or copy it again.")


def not_rows(location: str, kinds: dict[str, Kinds]) -> ValueError:
    """The error for a file of one object, whose keys have these kinds of value."""
    if any(NESTED in kinds.get(key, ()) for key in ("images", "annotations")):
        remedy = "Open COCO's or Karpathy's captions with coco_captions()."
    else:
        remedy = (
            "Save the list of rows by itself, or pass table() a pandas or Arrow table that you "
            'make of them. If this object is the only row, pass format="jsonl".'
        )
    keys = list(kinds)[:10]
    return ValueError(
        f"{location} holds one object, with the keys {keys!r:.300}. {_SHAPE} {remedy}"
    )


def check_width(location: str, rows: int, columns: int, size: int) -> None:
    """Refuses rows, of `size` bytes in all, that have too many different keys."""
    if columns > MAX_COLUMNS or rows * columns > max(_MAX_CELLS_PER_BYTE * size, 1 << 20):
        raise ValueError(
            f"{location}: the rows have {columns:,} different keys. A table's rows share their "
            f"keys, of which there may be {MAX_COLUMNS:,}. Put the varying ones in a nested object."
        )


def _flat_lines(window: Window) -> Block | None:
    """The window's whole lines, if each has the first one's keys and types, and no lists."""
    data = window.data[: window.data.rfind(b"\n", 0, -1) + 1]
    try:
        first = json.loads(data[: data.index(b"\n")])
        if type(first) is not dict or not 0 < len(first) <= MAX_COLUMNS:
            return None
        lines = window.line_at(len(data)) - window.line
        check_width(window.location, lines, len(first), len(data))
        schema = pa.schema({name: _ARROW_TYPES[type(value)] for name, value in first.items()})
        table = pyarrow.json.read_json(
            arrow_file(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data)),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (ValueError, KeyError, RecursionError):
        return None
    block = Block({}, {}, window.line + np.arange(lines))
    for name, column in zip(first, table.columns, strict=True):
        values, kind = pa.concat_arrays(column.chunks), type(first[name])
        if values.null_count or len(values) != len(block.lines):
            return None
        rows = {_KINDS[kind]: 0}
        if (numbers := view(values)) is not None:
            if kind is float and (numbers == np.floor(numbers)).any():  # It may be an integer.
                return None
            if kind is int and len(
                wide := np.flatnonzero((numbers > 2**53) | (numbers < -(2**53)))
            ):
                rows[WIDE] = wide[0]
        block.columns[name], block.kinds[name] = values, _placed(window, block, rows)
    window.used = len(data)
    return block


def _any_rows(window: Window) -> Block | None:
    """The whole objects from `window.used` on, which then moves past them."""
    text, line = window.text(window.used, len(window.data)), window.line_at(window.used)
    rows, lines, counted, end, pairs_in_last = [], [], 0, 0, 0

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal pairs_in_last
        pairs_in_last = len(pairs)
        return dict(pairs)

    decode, skip = json.JSONDecoder(object_pairs_hook=as_dict).raw_decode, _BETWEEN_ROWS.match
    while text.startswith("{", at := skip(text, end).end()):  # type: ignore[union-attr]
        line, counted = line + text.count(window.newline, counted, at), at
        try:
            row, end = decode(text, at)
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(text) - _LONGEST_TOKEN or "Unterminated" in error.msg
            if is_cut and not window.is_last:
                break
            wrong = line + text.count(window.newline, at, error.pos)
            problem = (
                f"this row is not valid JSON ({error.msg.removesuffix(' at')}, on line {wrong})"
            )
            raise _bad_row(window, line, problem) from None
        except ValueError:
            raise _bad_row(window, line, "this row holds a number of thousands of digits") from None
        except RecursionError:
            raise _bad_row(window, line, _TOO_DEEP) from None
        if pairs_in_last != len(row):
            raise _bad_row(window, line, "a key comes twice")
        rows.append(row)
        lines.append(line)
    window.used += len(text[:at].encode())
    return _block(window, rows, np.array(lines)) if rows else None


def _block(window: Window, rows: list[dict[str, Any]], lines: np.ndarray) -> Block:
    names = dict.fromkeys(chain.from_iterable(rows))
    check_width(window.location, len(rows), len(names), len(window.data))
    block = Block({}, {}, lines)
    for name in names:
        values = [row.get(name, ...) for row in rows]
        types = list(map(type, values))
        firsts = {_KINDS[each]: types.index(each) for each in reversed(dict.fromkeys(types))}
        for row, value in enumerate(values if "int64" in firsts else ()):
            if type(value) is int and abs(value) > 2**53:
                firsts.setdefault(WIDE if -(2**63) <= value < 2**63 else HUGE, row)
        kinds = block.kinds[name] = _placed(window, block, firsts)
        if NESTED in kinds:
            kinds |= dict.fromkeys(_number_paths(window, values, lines), "")
        block.columns[name] = _array(values, firsts.keys() - {WIDE})
    return block


def _number_paths(window: Window, values: list[Any], lines: np.ndarray) -> list[str]:
    try:
        return list(number_paths(values))
    except RecursionError:
        for row in range(len(values) if len(values) > 1 else 0):  # To name the row.
            _number_paths(window, values[row : row + 1], lines[row:])
        raise _bad_row(window, lines[0], _TOO_DEEP) from None


def _array(values: list[Any], kinds: set[str]) -> pa.Array:
    if kinds in ({"int64"}, {"float64"}):
        return from_numpy(np.array(values, *kinds))
    if kinds == {TEXT}:
        with suppress(UnicodeEncodeError):  # Half of an emoji, which JSON allows.
            return from_bytes([value.encode() for value in values], pa.string())
    return as_json([None if value is ... else value for value in values])


def _placed(window: Window, block: Block, rows: dict[str, int]) -> Kinds:
    """A column's kinds, from the row where each first comes. JSON itself says what a number is."""
    kinds = {kind: f"{window.location}, line {block.lines[row]}" for kind, row in rows.items()}
    if number := next((kind for kind in ("bool", "int64", "float64") if kind in kinds), None):
        kinds[TYPED] = kinds[number]
    return kinds


def _bad_row(window: Window, line: int, problem: str) -> ValueError:
    return ValueError(f"{window.location}, line {line}: {problem}. {_REMEDY}")
