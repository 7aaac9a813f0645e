"""Downloading the samples of a process's next steps while it makes the current one.

A request to a store can take as long as making a whole batch. So when a dataset is remote, the
workers take steps in turn, and each is told which steps it will get next.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from anyloader import _storage as storage
from anyloader._dataset import prefetching
from anyloader._dataset.reader import SampleReader
from anyloader.sampler._batching import Rows
from anyloader.sampler._plan import Cursor, Sampler

# Each process reads this many rows ahead. For the quickest pipelines that is a tenth of a second.
_ROWS_AHEAD = 256
_MOST_STEPS_AHEAD = 32
_REMEMBERED_STEPS = 4096


class StepRows(NamedTuple):
    """Where a step starts, and the rows of it that belong to this process."""

    at: Cursor
    rows: Rows


def reads_ahead(reader: SampleReader) -> bool:
    """Whether it pays. Whole columns are read in runs, which hold many batches each."""
    return reader.is_remote and not reader.columnar


class Foresight:
    """Tells, in the trainer, which steps a worker will get after a given one."""

    def __init__(self, sampler: Sampler, rows_of: Callable[[int], Rows]) -> None:
        """`rows_of` gives this process's rows of a step of some width."""

        @lru_cache(maxsize=_REMEMBERED_STEPS)
        def following(at: Cursor) -> StepRows | None:
            with suppress(ValueError):  # A step that is wrong raises when it is due.
                after = sampler.after(*sampler.seek(at))
                if step := sampler.schedule.step(*after):
                    return StepRows(after, rows_of(step.width))
            return None

        self._following = following

    def after(self, at: Cursor, workers: int) -> tuple[StepRows, ...]:
        """The next steps of the one among `workers` that makes the step at `at`.

        They end with the epoch, since no other may follow.
        """
        found, rows, passed = list[StepRows](), 0, 0
        while rows < _ROWS_AHEAD and len(found) < _MOST_STEPS_AHEAD:
            if (step := self._following(at)) is None:
                break
            at, passed = step.at, passed + 1
            if passed % max(workers, 1) == 0:
                found.append(step)
                rows += len(step.rows)
        return tuple(found)


class ReadAhead:
    """Starts the downloads for upcoming steps, in the process that will make them."""

    def __init__(self, sampler: Sampler, reader: SampleReader) -> None:
        self._sampler, self._reader = sampler, reader
        self._is_on = reads_ahead(reader)
        self._announced: set[Cursor] = set()

    def before(self, step: StepRows, upcoming: tuple[StepRows, ...], is_alone: bool) -> None:
        """Call this just before making `step`.

        Args:
            step: The step.
            upcoming: Those that this process will make after it, in order.
            is_alone: Whether the other workers may lie on other machines, with other caches.
        """
        if not self._is_on:
            self._sampler.schedule.read_ahead(*step.at, step.rows)
            return
        storage.block_policy.plan(is_alone, is_first_epoch=not step.at.epoch)
        if step.at not in self._announced:  # The run has started, or has jumped.
            storage.forget_files()
            self._announced = set()
            self._announce(step)  # Its own samples go before all that the order asks for.
            self._sampler.schedule.read_ahead(*step.at, step.rows)
        for each in upcoming:
            if each.at not in self._announced:
                self._sampler.schedule.read_ahead(*each.at, each.rows)
                self._announce(each)
        self._announced = {each.at for each in upcoming}

    def _announce(self, step: StepRows) -> None:
        with suppress(ValueError):  # A step that is wrong raises when it is due.
            indices = self._sampler.plan(*step.at).indices[step.rows].ravel()
            prefetching.later(self._reader, indices[indices < len(self._reader)].tolist())
