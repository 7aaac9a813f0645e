"""Rows that lie in several pieces, one after another: files, row groups, chunks."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np


class Pieces:
    """Finds rows in pieces of these `sizes`. `starts` has each piece's first row, and the total."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.starts = np.cumsum([0, *sizes])
        self._firsts: list[int] = self.starts.tolist()

    def __len__(self) -> int:
        return self._firsts[-1]

    def find(self, row: int) -> tuple[int, int]:
        """The piece that holds a row, and its number there."""
        piece = bisect_right(self._firsts, row, 1, len(self._firsts) - 1) - 1
        return piece, row - self._firsts[piece]

    def gather(self, rows: np.ndarray, read: Callable[[int, np.ndarray], list[Any]]) -> list[Any]:
        """Columns for `rows`, from one call of `read(piece, rows there)` for each piece."""
        if len(self._firsts) == 2:
            return read(0, rows)
        order = rows.argsort()
        rows = rows[order]
        cuts = enumerate(pairwise(rows.searchsorted(self.starts).tolist()))
        found = [read(piece, rows[a:b] - self._firsts[piece]) for piece, (a, b) in cuts if a < b]
        (back := np.empty_like(order))[order] = np.arange(len(order))
        return [_in_order(join(each), back) for each in zip(*found, strict=True)]


def join(parts: Sequence[Any]) -> Any:
    """Arrays as one array, and anything else as one list."""
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    joined: list[Any] = []
    for part in parts:
        joined += part.tolist() if isinstance(part, np.ndarray) else part
    return joined


def _in_order(column: Any, places: np.ndarray) -> Any:
    if isinstance(column, np.ndarray):
        return column[places]
    return list(itemgetter(*places.tolist())(column)) if len(places) > 1 else column
