"""Making a batch sample by sample, under the loader's `on_error` policy.

Each row is loaded, its transforms draw their parameters, and its images are then decoded straight
into the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader._batch.collate import Mismatch
from anyloader._batch.failures import Failure
from anyloader._core.context import Context
from anyloader._core.errors import BadSampleError, OnError, cause_of, is_mistake, is_samples_fault
from anyloader._core.kinds import NO_KINDS
from anyloader._core.randomness import Rng
from anyloader._core.stopwatch import COLLATE, Stopwatch
from anyloader._dataset.reader import SampleReader
from anyloader._storage.retries import retrying
from anyloader._workers.work import NO_SAMPLE, Heartbeat
from anyloader.sampler._plan import Plan

_SUBSTITUTES = 100

# Gives one sample from its index, the key of its draws and its context.
LoadSample = Callable[[int, int, Context], Any]
# Takes a sample for one place of the batch, and decodes it.
Put = Callable[[int, Any], None]


@dataclass
class RowFiller:
    """Fills `rows` of one plan. Afterwards `index`, `valid` and `failures` say what they hold."""

    reader: SampleReader
    plan: Plan
    rows: np.ndarray
    on_error: OnError
    heartbeat: Heartbeat
    load: LoadSample
    stopwatch: Stopwatch
    skips_pixels: bool = False

    def __post_init__(self) -> None:
        plan, rows = self.plan, self.rows
        self.index, self.valid = plan.indices[rows], rows < plan.samples
        # Filler rows repeat the step's first sample, which is valid input for any model.
        self.sample_rows = rows if plan.samples == len(plan.indices) else rows * self.valid
        self.failures: list[Failure] = []
        self.met_bad_sample = False
        self.kinds = NO_KINDS

    def fill(self, put: Put) -> None:
        """Hand each row to `put` in order. A bad sample is raised, or another takes its place."""
        indices = self.plan.indices[self.sample_rows].tolist()
        keys = self.plan.keys[self.sample_rows].tolist()
        self.reader.prefetch(indices)
        for place, (index, key) in enumerate(zip(indices, keys, strict=True)):
            if problem := self._attempt(index, key, place, put):
                self._replace(index, key, place, put, problem)
        self.heartbeat(NO_SAMPLE)

    def _attempt(self, index: int, key: int, place: int, put: Put) -> str | None:
        """Load one sample into its place. Returns the problem if it is bad, and otherwise None."""
        context = self.plan.context(self.stopwatch)
        context.skips_pixels = self.skips_pixels
        try:
            self.heartbeat(index)
            retrying(put, place, retrying(self.load, index, key, context))
        except Mismatch as mismatch:
            mismatch.rows = mismatch.rows or (0, place)
            raise
        except Exception as error:
            return self._covered(error, index)
        self.kinds = context.kinds
        return None

    def _covered(self, error: Exception, index: int) -> str:
        """The cause of the error in words, if `on_error` applies to it. Otherwise, raise it."""
        self.stopwatch.enter(COLLATE)
        if self.on_error == "raise" or not is_samples_fault(error):
            error.add_note(f"While loading {self.reader.describe(index)}.")
            if self.on_error != "raise" and is_mistake(error):
                error.add_note(
                    f"on_error does not cover a {type(error).__name__}, which is usually a mistake "
                    "in the code. If the sample is at fault, raise al.BadSampleError in its place."
                )
            raise error
        self.met_bad_sample = True
        return cause_of(error) or type(error).__name__

    def _replace(self, failed: int, key: int, place: int, put: Put, problem: str) -> None:
        """Put another sample in the place of one that failed, and record that."""
        rng = Rng(key ^ 1)
        for _ in range(_SUBSTITUTES):
            index = self.plan.substitute(failed, rng)
            if self._attempt(index, rng.bits(), place, put) is None:
                break
        else:
            raise BadSampleError(
                f"A sample failed, and so did {_SUBSTITUTES} others that were tried in its "
                f"place: {problem}"
            )
        if self.valid[place]:
            reason = f"{self.reader.describe(failed)}: {problem}"
            self.failures.append(Failure(failed, reason))
            if self.on_error == "mask":
                self.valid[place] = False
            else:
                self.index[place] = index
