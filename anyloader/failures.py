"""Telling bad samples from passing faults, and keeping count of the bad ones."""

import errno
import logging
from collections.abc import Iterable
from typing import Literal, NamedTuple

from anyloader.errors import BadSampleError, PipelineError

OnError = Literal["raise", "replace", "mask"]

# The pause before each new attempt at a read that met a passing fault, in seconds.
RETRY_PAUSES = (0.05, 0.2, 1, 3, 10, 20)
_PASSING = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
}
_EXHAUSTED = {errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}
# This many bad samples are put up with at any rate, so that a rate of a few rows stops nothing.
_ALWAYS_TOLERATED = 10

logger = logging.getLogger("anyloader")


def is_passing(error: BaseException) -> bool:
    """Whether the same read may well succeed in a moment."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING


def is_samples_fault(error: BaseException) -> bool:
    """Whether `on_error` applies. Trouble with the machine or the pipeline is always raised."""
    if is_passing(error) or isinstance(error, PipelineError | MemoryError | ImportError):
        return False
    return not (isinstance(error, OSError) and error.errno in _EXHAUSTED)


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
