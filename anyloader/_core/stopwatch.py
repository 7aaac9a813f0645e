"""Measures where the time of one batch goes, for `loader.stats()`.

The maker of a batch starts a stopwatch, and passes it on in each sample's `Context`. An image is
decoded later than its transforms run, so a `Pixels` carries the stopwatch too.
"""

from collections import defaultdict
from time import perf_counter

# The stages that are not a transform.
READ, DECODE, RESIZE, COLLATE = "read", "decode", "resize and write", "collate"


class Stopwatch:
    """Adds up seconds by stage. At any moment, the time is charged to exactly one `stage`."""

    __slots__ = ("_seconds", "_since", "stage")

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.stage, self._since = COLLATE, perf_counter()

    def enter(self, stage: str) -> str:
        """Charge the time from now on to `stage`. Returns the earlier stage, to go back to."""
        now, before = perf_counter(), self.stage
        self._seconds[before] += now - self._since
        self.stage, self._since = stage, now
        return before

    def seconds(self) -> dict[str, float]:
        """The time of each stage until now."""
        self.enter(self.stage)
        return self._seconds


class _Untimed(Stopwatch):
    __slots__ = ()

    def enter(self, stage: str) -> str:
        return stage

    def __reduce__(self) -> str:
        """Pickle it by name. Its start time would give equal objects different fingerprints."""
        return "UNTIMED"


# For samples that no loader asked for, as in `data[i]`.
UNTIMED: Stopwatch = _Untimed()
