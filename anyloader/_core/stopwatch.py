"""Where the time of one batch goes. At any moment it is charged to exactly one stage."""

from collections import defaultdict
from contextvars import ContextVar
from time import perf_counter

# The stages that are not a transform.
READ, DECODE, RESIZE, COLLATE = "read", "decode", "resize and write", "collate"


class Stopwatch:
    """Times the stages that `enter` announces while it is the current context's."""

    __slots__ = ("_outer", "seconds", "since", "stage")

    def __enter__(self) -> dict[str, float]:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.stage, self.since = COLLATE, perf_counter()
        self._outer = _current.set(self)
        return self.seconds

    def __exit__(self, *exception: object) -> None:
        enter(COLLATE)
        _current.reset(self._outer)


_current: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


def enter(stage: str) -> str:
    """Charge the time from now on to `stage`. Returns the stage to go back to."""
    if (watch := _current.get()) is None:
        return stage
    now, before = perf_counter(), watch.stage
    watch.seconds[before] += now - watch.since
    watch.stage, watch.since = stage, now
    return before
