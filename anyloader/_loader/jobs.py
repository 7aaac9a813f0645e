"""Running a function over runs of rows in a loader's workers, for jobs on a whole dataset."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._loader.loader import Loader


@dataclass(frozen=True)
class _Result:
    """Keeps the loader from copying a result, or looking inside it."""

    value: Any


@dataclass(frozen=True)
class _Calls(BuiltInSource):
    function: Callable[[np.ndarray], Any]
    rows: np.ndarray
    size: int

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __getitem__(self, number: int) -> Sample:
        rows = self.rows[number * self.size : (number + 1) * self.size]
        return {"result": _Result(self.function(rows))}


def map_in_workers(
    function: Callable[[np.ndarray], Any], rows: np.ndarray, size: int
) -> Iterator[Any]:
    """`function` of each run of `size` rows, in order."""
    calls = Dataset(_Calls(function, rows, size))
    with Loader(calls, 1, collate_fn=itemgetter(0), timeout=0) as loader:
        try:
            yield from (each["result"].value for each in loader)
        except Exception as error:  # The loader's note takes a run of rows for a sample.
            notes = vars(error).get("__notes__", [])
            notes[:] = [note for note in notes if not note.startswith("While loading")]
            raise
