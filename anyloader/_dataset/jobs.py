"""Reading something from every sample of a dataset, as a job that runs in parallel and resumes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from anyloader._core.context import NO_CHOICES, Context, StepChoices
from anyloader._core.errors import change_remedy, is_samples_fault
from anyloader._core.randomness import hash_at, make_key
from anyloader._core.trees import Sample
from anyloader._jobs.job import Job, JobWorkers, RowWork
from anyloader._jobs.keys import UnkeyableError, VouchedFor, key_of
from anyloader._storage.retries import retrying
from anyloader._workers.work import Heartbeat

if TYPE_CHECKING:
    from anyloader._dataset.dataset import Dataset

_KEY = make_key("draws", 0, 0)  # That of `data.sample(i)`.
_MEMORY_BYTES = 256 << 20  # The most that is hashed to see whether a function keeps state.
_REMEDY = "Repair or remove it, or leave such samples out with data.filter(..., skip_bad=True)."


@dataclass(frozen=True)
class Reading(RowWork[Any]):
    """Calls `read` on some samples of a dataset, whose pixels are still undecoded.

    Attributes:
        indices: The samples to read. A row of the job is a place in this.
        bad: The value for a sample that cannot be loaded. With None, its error is raised.
        covers: The errors for which `bad` may stand, if they are the sample's fault.
        draws_alike: Whether all samples get the same random draws, which the saved states of
            buckets rely on. Otherwise each gets those of `data.sample(i)`.
        step: The choices of an order that the transforms are to follow.
        version: The user's name for the state of the files and models that `read` uses.
    """

    data: Dataset
    indices: range | np.ndarray
    read: Callable[[Sample], Any]
    _: KW_ONLY
    bad: Any = None
    covers: type[Exception] = Exception
    draws_alike: bool = False
    step: StepChoices = NO_CHOICES
    version: str | None = None

    def runs(self, title: str, workers: JobWorkers) -> Iterator[tuple[range, Sequence[Any]]]:
        """Each run of rows, in order, with its values."""
        with Job(self, title) as job, closing(job.results(workers)) as runs:
            yield from runs

    def values(self, title: str, workers: JobWorkers) -> list[Any]:
        """The value of each sample."""
        return list(chain.from_iterable(values for _, values in self.runs(title, workers)))

    def __len__(self) -> int:
        return len(self.indices)

    def describe(self, index: int) -> str:
        return self.data._reader.describe(index)

    def inputs(self) -> object:
        if self.version is None:
            return self
        return vars(self) | {"read": VouchedFor(self.read, self.version)}

    def memory(self) -> str | None:
        with suppress(UnkeyableError):
            return key_of(VouchedFor(self.read, ""), _MEMORY_BYTES)
        return None

    def do(self, rows: range, heartbeat: Heartbeat) -> list[Any] | np.ndarray:
        indices, found = np.asarray(self.indices[rows.start : rows.stop]), []
        keys = hash_at(_KEY, indices.astype(np.uint64)) * np.uint64(not self.draws_alike)
        reader = self.data._reader
        reader.prefetch(indices.tolist())
        with reader.keep_globals():
            for index, key in zip(indices.tolist(), keys.tolist(), strict=True):
                try:
                    heartbeat(index)
                    found.append(self.read(retrying(reader.load, index, key, Context(self.step))))
                except Exception as error:
                    is_covered = isinstance(error, self.covers) and is_samples_fault(error)
                    if self.bad is None or not is_covered:
                        change_remedy(error, _REMEDY)
                        error.add_note(f"While reading {self.describe(index)}.")
                        raise
                    found.append(self.bad)
        # NumPy's numbers are slow to pickle one by one.
        is_alike = isinstance(found[0], np.number) and len(set(map(type, found))) == 1
        return np.array(found) if is_alike else found

    def retry_bad(self, rows: range, result: Any, heartbeat: Heartbeat) -> Any:
        if self.bad is None:
            return result
        return [
            self.do(range(row, row + 1), heartbeat)[0] if value == self.bad else value
            for row, value in zip(rows, result, strict=True)
        ]
