"""Rows that lie in several pieces, one after another: files, row groups, chunks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np


class Pieces:
    """Finds rows in pieces of these `sizes`. `starts` has each piece's first row, and the total."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def find(self, row: int) -> tuple[int, int]:
        """The piece that holds a row, and its number there."""
        if len(self.starts) == 2:
            return 0, row
        piece = int(self.starts.searchsorted(row, "right")) - 1
        return piece, row - int(self.starts[piece])

    def gather(self, rows: np.ndarray, read: Callable[[int, np.ndarray], list[Any]]) -> list[Any]:
        """Columns for `rows`, from one call of `read(piece, rows there)` for each piece."""
        if len(self.starts) == 2:
            return read(0, rows)
        order = rows.argsort()
        rows = rows[order]
        cuts = enumerate(pairwise(rows.searchsorted(self.starts).tolist()))
        found = [read(piece, rows[a:b] - self.starts[piece]) for piece, (a, b) in cuts if a < b]
        places = (back := order.argsort()).tolist()
        return [
            each[back] if isinstance(each, np.ndarray) else [each[row] for row in places]
            for each in map(join, zip(*found, strict=True))
        ]


def join(parts: Sequence[Any]) -> Any:
    """Arrays as one array, and anything else as one list."""
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return [*chain.from_iterable(p.tolist() if isinstance(p, np.ndarray) else p for p in parts)]
