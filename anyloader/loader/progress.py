"""Where a loader stands: how one pass follows another, and the state that saves it."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from anyloader.core.errors import check_integer
from anyloader.sampler.plan import Cursor, Sampler

STATE_VERSION = 1

# What `Loader.state_dict` returns. Its values are JSON values, and each order adds keys of its own.
State = dict[str, Any]


class Mark(NamedTuple):
    """A place in a run."""

    cursor: Cursor
    # With `num_epochs` above 1, the epoch at which the `for` loop started, modulo `num_epochs`.
    # It lets a resumed loop stop where the unbroken one would have.
    phase: int = 0


def first_epoch(mark: Mark, num_epochs: int) -> int:
    """The epoch at which the pass that holds `mark` began."""
    return mark.cursor.epoch - (mark.cursor.epoch - mark.phase) % num_epochs


class Pass:
    """One iteration over a loader: where it began, where it is and which epoch it stops at."""

    def __init__(self, start: Mark, num_epochs: int | None) -> None:
        self.start = self.mark = start
        self.batches = 0
        self.is_peek = False  # So far it has given only the first batch of a longer epoch.
        self.stop = num_epochs and first_epoch(start, num_epochs) + num_epochs

    def is_over(self, sampler: Sampler) -> bool:
        return self.stop == self.mark.cursor.epoch + 1 and sampler.at_end(self.mark.cursor)


class Progress:
    """Decides where each pass starts. Only the newest pass moves the saved position."""

    def __init__(self, num_epochs: int | None) -> None:
        self.num_epochs = num_epochs
        self.mark = Mark(Cursor(0, 0))
        self.before = self.mark  # Where it stood one batch earlier.
        self.named_epoch = 0  # The last one given to `set_epoch`.
        self._newest: Pass | None = None
        self._requested: Mark | None = None  # By `set_epoch`.
        self._restored: Mark | None = None
        self._peeks = 0

    def set_epoch(self, epoch: int, span: int = 1) -> None:
        """A position restored in one of the `span` epochs from `epoch` on is kept."""
        self.named_epoch = epoch = check_integer("epoch", epoch)
        restored = self._restored
        keep = restored if restored and 0 <= restored.cursor.epoch - epoch < span else None
        self.mark = self._requested = keep or self._start_of(epoch)

    def restore(self, mark: Mark) -> None:
        self.mark = self._restored = mark
        self._requested = self._newest = None

    def start_at(self, cursor: Cursor) -> None:
        """As if `cursor` had been restored before anything else, `set_epoch` included."""
        requested = self._requested
        self.restore(Mark(cursor))
        if requested:
            self.set_epoch(requested.cursor.epoch)

    def upcoming(self, sampler: Sampler) -> Mark:
        """Where a pass that began now would start."""
        if self._requested:
            return self._requested
        if self._newest is None:
            cursor = self.mark.cursor
            return self._start_of(cursor.epoch + 1) if self._over(sampler) else self.mark
        if self._peeked or not (self._newest.batches or sampler.at_end(self.mark.cursor)):
            return self._newest.start
        return self._start_of(self._newest.mark.cursor.epoch + 1)

    def begin(self, sampler: Sampler, start: Mark | None = None) -> Pass:
        """Start the next pass, or one at exactly `start`."""
        peeked = not start and not self._requested and self._peeked
        self._peeks = self._peeks + 1 if peeked else 0
        if self._peeks == 2:
            warnings.warn(
                "Only the first batch was taken from this loader, twice in a row. Such a peek "
                "does not advance the epoch, so next(iter(loader)) repeats one batch. To walk "
                "through the data, make the iterator once: it = iter(loader); next(it).",
                stacklevel=4,
            )
        self.mark = start or self.upcoming(sampler)
        self._newest = Pass(self.mark, self.num_epochs)
        self._requested = None
        if self._over(sampler):  # An empty pass uses up a position restored at its end.
            self._restored = None
        return self._newest

    def advance(self, current: Pass, cursor: Cursor, sampler: Sampler) -> None:
        """Count a batch that `current` handed over."""
        before, current.mark = current.mark, Mark(cursor, current.mark.phase)
        current.batches += 1
        current.is_peek = current.batches == 1 and not sampler.at_end(cursor)
        if current is self._newest:
            self.before, self.mark = before, current.mark
            if not current.is_peek:
                self._restored = None

    def _start_of(self, epoch: int) -> Mark:
        return Mark(Cursor(epoch, 0), epoch % (self.num_epochs or 1))

    def _over(self, sampler: Sampler) -> bool:
        """Whether the saved position is the very end of a pass."""
        return Pass(self.mark, self.num_epochs).is_over(sampler)

    @property
    def _peeked(self) -> bool:
        return self._newest is not None and self._newest.is_peek


def save_state(mark: Mark, identity: Mapping[str, Any]) -> State:
    epoch, position = mark.cursor
    place = {"epoch": epoch, "position": position, "phase": mark.phase}
    return {"version": STATE_VERSION, **place, **identity}


def read_state(state: Mapping[str, Any], identity: Mapping[str, Any], sampler: Sampler) -> Mark:
    """The place that `state` holds, if it was saved by a loader with this `identity`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"Expected the dict that state_dict() gives, not {state!r:.200}.")
    if state["version"] != STATE_VERSION:
        raise ValueError(
            f"This loader state has version {state['version']!r}, and this anyloader reads "
            f"version {STATE_VERSION}. Upgrade anyloader."
        )
    differences = [
        f"{name} was {state.get(name)!r} and is now {value!r}"
        for name, value in identity.items()
        if state.get(name) != value
    ]
    if differences:
        raise ValueError(
            f"This state was saved by another loader: {'; '.join(differences)}. Use the same "
            "data and settings, or leave the state out and call set_epoch() to start an epoch."
        )
    epoch, position, phase = (
        check_integer(f"The state's {name}", state.get(name))
        for name in ("epoch", "position", "phase")
    )
    if position > (end := sampler.schedule.samples(epoch)):
        raise ValueError(f"The state's position, {position}, is past the epoch's end at {end}.")
    return Mark(Cursor(epoch, position), phase)
