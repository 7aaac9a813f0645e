"""Finds the rows and cells of a JSON array of objects, or of JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from anyloader.core.limits import MAX_COLUMNS, MAX_NESTING
from anyloader.sources.tables import kernels
from anyloader.sources.tables.columns import NESTED, number_paths
from anyloader.sources.tables.text_scan import Block, Window, mark_typed, windows

_SHAPE = "A table is an array of objects, or one object on each line."
_REMEDY = "Correct or remove this row."
# So that rows whose keys all differ cannot make an index of rows times keys.
_MAX_CELLS_PER_BYTE = 16


def scan_json(location: str) -> Iterator[Block]:
    in_array, closed, total, wraps = None, False, 0, False
    for window in windows(location, f"Is a quote or a bracket left open? {_SHAPE}"):
        first = 0
        if in_array is None and (opening := re.match(rb"\s*(\S)", window.data)):
            in_array = opening[1] == b"["
            first = opening.end() if in_array else 0
        if not closed:
            rows, cells, ends, used = kernels.split_json(window.array[first:], MAX_NESTING)
            window.used = first + used
            if len(rows):
                block = _block(window, rows + first, cells + first, ends)
                total += len(rows)
                wraps = any(NESTED in kinds for kinds in block.kinds.values())
                yield block
        if in_array and not closed and window.data.startswith(b"]", window.used):
            closed, window.used = True, window.used + 1
        if not (rest := window.data[window.used :].lstrip()):
            window.used = len(window.data)
        elif closed or not rest.startswith(b"{"):
            problem = f"expected a row, and found {rest[:20].decode(errors='replace')!r}."
            raise window.error(len(window.data) - len(rest), f"{problem} {_SHAPE}")
        elif window.final:
            raise _explain(window, window.used, len(window.data))
    if in_array and not closed:
        raise window.error(window.used, "the file ends inside its array. Write or copy it again.")
    if not in_array and total == 1 and wraps and location.lower().endswith(".json"):
        raise ValueError(
            f"{location} holds one object, with the keys {list(block.kinds)[:10]}. {_SHAPE} Save "
            "the list of rows by itself. For COCO's annotations, use coco_captions()."
        )


def _block(window: Window, rows: np.ndarray, cells: np.ndarray, ends: np.ndarray) -> Block:
    try:
        objects = parse(kernels.join_spans(window.array, rows, ord(",")))
    except ValueError:
        objects = [_parse_row(window, start, stop) for start, stop in rows.tolist()]
    counts = np.diff(ends, prepend=0)
    keys = list(chain.from_iterable(objects))
    if len(keys) != len(cells):
        row = np.argmax(counts != [len(each) for each in objects])
        raise window.error(rows[row, 0], f"a key comes twice. {_REMEDY}")
    numbers = {name: number for number, name in enumerate(dict.fromkeys(keys))}
    check_width(window.location, len(rows), len(numbers), len(window.data))
    if keys == [*numbers] * len(rows):
        spans = cells.reshape(len(rows), len(numbers), 2)
    else:
        spans = np.tile(rows[:, :1, None], (1, len(numbers), 2))
        spans[np.repeat(np.arange(len(rows)), counts), [numbers[key] for key in keys]] = cells
    codes = kernels.classify(window.array, spans.reshape(-1, 2), True, False)
    block = window.block(list(numbers), rows[:, 0], spans, codes)
    for name, kinds in block.kinds.items():
        mark_typed(kinds)
        if NESTED in kinds:
            values = [each.get(name) for each in objects]
            kinds |= dict.fromkeys(number_paths(values), "")
    return block


def check_width(location: str, rows: int, columns: int, size: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > max(_MAX_CELLS_PER_BYTE * size, 1 << 20):
        raise ValueError(
            f"{location}: the rows have {columns:,} different keys. A table's rows share their "
            f"keys, of which there may be {MAX_COLUMNS:,}. Put the varying ones in a nested object."
        )


def parse(joined: np.ndarray) -> list[Any]:
    """JSON values that are each followed by a comma."""
    return json.loads(f"[{str(joined[:-1].data, 'utf-8')}]")


def _parse_row(window: Window, start: int, stop: int) -> Any:
    try:
        return json.loads(window.text(start, stop))
    except ValueError:
        raise _explain(window, start, stop) from None


def _explain(window: Window, start: int, stop: int) -> ValueError:
    """Why the row at `start` is no row."""
    text = window.text(start, stop)
    problem = f"this row is nested deeper than the limit of {MAX_NESTING} levels"
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        line = window.line_at(start) + error.lineno - 1
        problem = f"this row is not valid JSON ({error.msg.removesuffix(' at')}, on line {line})"
    except ValueError:
        problem = "this row holds a number of thousands of digits"
    except RecursionError:
        pass
    return window.error(start, f"{problem}. {_REMEDY}")
