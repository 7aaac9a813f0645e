"""Reading something from every sample of a dataset, in worker processes if that is worth it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anyloader._core.context import NO_CHOICES, Context, StepChoices
from anyloader._core.errors import is_samples_fault
from anyloader._core.randomness import hash_at, make_key
from anyloader._core.trees import Sample
from anyloader._storage.retries import retrying
from anyloader._workers.parallel import parallel_map

if TYPE_CHECKING:
    from anyloader._dataset.dataset import Dataset

# The first rows are read in this process. Their pace says whether workers would repay their start.
_TRIAL_ROWS, _TRIAL_SECONDS, _WORTH_SECONDS = 16, 0.2, 2
_CHUNK_SECONDS, _MOST_CHUNK_ROWS = 0.25, 16384
_KEY = make_key("draws", 0, 0)  # That of `data.sample(i)`.


@dataclass(frozen=True)
class _Reading:
    data: Dataset
    read: Callable[[Sample], Any]
    bad: Any
    draws_alike: bool
    step: StepChoices

    def __call__(self, rows: np.ndarray) -> list[Any]:
        indices, found = rows.tolist(), []
        keys = hash_at(_KEY, rows.astype(np.uint64)) * np.uint64(not self.draws_alike)
        self.data._reader.prefetch(indices)
        with self.data._reader.keep_globals():
            for index, key in zip(indices, keys.tolist(), strict=True):
                try:
                    sample = retrying(self.data._reader.load, index, key, Context(self.step))
                    found.append(self.read(sample))
                except Exception as error:
                    if self.bad is None or not is_samples_fault(error):
                        error.add_note(f"While reading {self.data._reader.describe(index)}.")
                        raise
                    found.append(self.bad)
        return found


def read_samples(
    data: Dataset,
    rows: np.ndarray,
    read: Callable[[Sample], Any],
    bad: Any = None,
    draws_alike: bool = False,
    step: StepChoices = NO_CHOICES,
) -> list[Any]:
    """`read` of each of these samples, whose pixels are still undecoded, with a progress bar.

    A sample that cannot be loaded gives `bad`, unless that is None. Each has the draws of
    `data.sample(i)`, or with `draws_alike` the same ones, on which buckets' saved states rest.
    The transforms follow the choices of `step`.
    """
    from tqdm import tqdm

    found: list[Any] = []
    with tqdm(total=len(rows), unit=" samples", delay=1, disable=None) as bar:
        for values in _in_chunks(_Reading(data, read, bad, draws_alike, step), rows):
            found += values
            bar.update(len(values))
    return found


def _in_chunks(reading: _Reading, rows: np.ndarray) -> Iterator[list[Any]]:
    yield reading(rows[:1])  # This one may import and compile, so it is not timed.
    done, size, started = 1, _TRIAL_ROWS, time.perf_counter()
    while done < len(rows):
        yield reading(rows[done : done + size])
        done, spent = done + size, time.perf_counter() - started
        size = int(np.clip(done * _CHUNK_SECONDS / spent, 1, min(2 * done, _MOST_CHUNK_ROWS)))
        if spent > _TRIAL_SECONDS and spent / done * (len(rows) - done) > _WORTH_SECONDS:
            runs = (rows[at : at + size] for at in range(done, len(rows), size))
            yield from parallel_map(reading, runs)
            return
