"""Counting the bad samples that `on_error` has replaced or masked."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from anyloader._core.errors import BadSampleError

# This many bad samples are always allowed, because a share of only a few rows means little.
_ALWAYS_TOLERATED = 10

logger = logging.getLogger("anyloader")


class Failure(NamedTuple):
    """A sample that could not be loaded: its index in the dataset, and why."""

    sample: int
    reason: str


class FailureLog:
    """The bad samples that one process has met. It is no part of the saved state."""

    def __init__(self, size: int, max_rate: float) -> None:
        self._size, self._max_rate = size, max_rate
        self._rows = 0
        self.failures: dict[int, Failure] = {}

    def record(self, rows: int, failures: Iterable[Failure]) -> None:
        self._rows += rows
        for failure in failures:
            if failure.sample not in self.failures:
                logger.warning("%s", failure.reason)
            self.failures[failure.sample] = failure
        count, seen = len(self.failures), min(self._rows, self._size)
        if count > _ALWAYS_TOLERATED and count > self._max_rate * seen:
            raise BadSampleError(
                f"{count} of {seen} samples failed to load, which is over the max_failure_rate "
                f"of {self._max_rate}. They are listed in loader.failures. The last was "
                f"{next(reversed(self.failures.values())).reason}"
            )
