"""Where a loader stands: how one pass follows another, and the state that saves it."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from anyloader._core.errors import check_integer
from anyloader.sampler._plan import Cursor, Sampler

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
    """One iterator's way through the run: where it began, where it is and where it stops."""

    def __init__(self, start: Mark, num_epochs: int | None, jumps: int = 0) -> None:
        self.start = self.mark = start
        self.before = start  # Where it stood one batch earlier.
        self.stop = num_epochs and first_epoch(start, num_epochs) + num_epochs
        self.batches = 0
        self.is_loop = False  # Until then it is a peek.
        self.checked: tuple[int, int] | None = None  # For `Engine.serve`.
        self.jumps = jumps  # Those of its `Progress` when it began.
        self.moves = -1  # Those of its `Progress` at its last batch.

    def is_over(self, sampler: Sampler) -> bool:
        return self.stop == self.mark.cursor.epoch + 1 and sampler.at_end(self.mark.cursor)


class Progress:
    """Decides where each pass starts, and which position is saved.

    A pass is a peek, and changes nothing, until it is asked for two batches in a row. From then on
    it is a loop: it has used up its epoch, and each of its batches moves the saved position.

    A loop's first step looks like a peek. So the saved position also counts the one batch of an
    iterator that is still held, unless a loop is under way. On a new loader, which has neither
    run a loop nor been restored, it counts that batch even after the iterator has been dropped.
    """

    def __init__(self, num_epochs: int | None) -> None:
        self.num_epochs = num_epochs
        self.named_epoch = 0  # The last one given to `set_epoch`.
        self._mark = self._before = Mark(Cursor(0, 0))
        self._unused_epoch = 0  # The first that no loop has reached.
        self._target: Mark | None = None  # Where a jump has put the next loop.
        self._target_is_exact = False
        self._restored: Mark | None = None
        self._moves = 0  # How often a loop has moved the position.
        self._jumps = 0  # How often `set_epoch` or a restore has.
        self._peeks = 0  # Since either of those.
        self._under_way: weakref.ref[Pass] | None = None  # The loop that moved last, until it ends.
        self._starting: list[weakref.ref[Pass]] = []  # The passes at their first step.

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no iterators."""
        return vars(self) | {"_under_way": None, "_starting": []}

    @property
    def mark(self) -> Mark:
        """The position to save."""
        first = self._at_first_step()
        return first.mark if first else self._mark

    @property
    def before(self) -> Mark:
        """Where `mark` stood one batch earlier."""
        first = self._at_first_step()
        return first.before if first else self._before

    def start_of(self, epoch: int) -> Mark:
        return Mark(Cursor(epoch, 0), epoch % (self.num_epochs or 1))

    def set_epoch(self, epoch: int, span: int = 1) -> None:
        """Jump to `epoch`. A position restored in one of the `span` epochs from there is kept."""
        self.named_epoch = epoch = check_integer("epoch", epoch)
        restored = self._restored
        keep = restored if restored and 0 <= restored.cursor.epoch - epoch < span else None
        self._jump(keep or self.start_of(epoch), exact=True)

    def restore(self, mark: Mark) -> None:
        """Jump to `mark`. If a pass ends there, the next loop is the pass after it."""
        self._restored = mark
        self._jump(mark, exact=False)

    def start_at(self, cursor: Cursor) -> None:
        """As if `cursor` had been restored before anything else, `set_epoch` included."""
        requested = self._target if self._target_is_exact else None
        self.restore(Mark(cursor))
        if requested:
            self.set_epoch(requested.cursor.epoch)

    def upcoming(self, sampler: Sampler) -> Mark:
        """Where a pass that began now would start."""
        if (target := self._target) is None:
            return self.start_of(self._unused_epoch)
        if not self._target_is_exact and Pass(target, self.num_epochs).is_over(sampler):
            return self.start_of(target.cursor.epoch + 1)
        return target

    def current(self, sampler: Sampler) -> Mark:
        """A place in the pass that is under way, or else in the one that would begin now."""
        is_held = (self._under_way and self._under_way()) or self._at_first_step()
        return self.mark if is_held else self.upcoming(sampler)

    def begin(self, sampler: Sampler, start: Mark | None = None) -> Pass:
        """Start the next pass, or jump to `start` and begin one exactly there."""
        if start:
            self.restore(start)
        self._starting = [each for each in self._starting if each()]
        if self._peeks - len(self._starting) == 2:
            warnings.warn(
                "Only the first batch was taken from this loader, twice in a row. Such a peek "
                "does not advance the epoch, so next(iter(loader)) repeats one batch. To walk "
                "through the data, make the iterator once: it = iter(loader); next(it).",
                stacklevel=5,
            )
        return Pass(start or self.upcoming(sampler), self.num_epochs, self._jumps)

    def ask(self, current: Pass) -> None:
        """Note that `current` is asked for a batch, whether or not it has another."""
        if not current.is_loop and current.moves == self._moves:
            self._make_loop(current)

    def advance(self, current: Pass, cursor: Cursor) -> None:
        """Count a batch that `current` has handed over."""
        current.before, current.mark = current.mark, Mark(cursor, current.mark.phase)
        current.batches += 1
        current.moves = self._moves
        if current.is_loop:
            self._move(current)
        elif current.batches == 1 and current.jumps == self._jumps:
            self._starting.append(weakref.ref(current))
            self._peeks += 1
            if not self._moves and not self._restored:
                self._before, self._mark = current.before, current.mark

    def end(self, current: Pass) -> None:
        """Note that `current` has no more batches."""
        if not current.is_loop and not current.batches:  # It was restored at its very end.
            self._make_loop(current)
        if self._under_way and self._under_way() is current:
            self._under_way = None
        self._peeks = 0

    def confirm(self) -> None:
        """Make the pass at its first step a loop. For trainers, which know that it is no peek."""
        if first := self._at_first_step():
            self._make_loop(first)

    def _at_first_step(self) -> Pass | None:
        if self._under_way and self._under_way():
            return None
        # All of them began at the same place, so any will do.
        return next((held for each in self._starting if (held := each())), None)

    def _jump(self, target: Mark, exact: bool) -> None:
        self._mark = self._before = self._target = target
        self._target_is_exact = exact
        self._jumps += 1
        self._peeks, self._under_way, self._starting = 0, None, []

    def _make_loop(self, current: Pass) -> None:
        current.is_loop = True
        if self._target and current.jumps == self._jumps:
            self._target = self._restored = None
            self._unused_epoch = 0
        self._move(current)

    def _move(self, loop: Pass) -> None:
        self._before, self._mark = loop.before, loop.mark
        self._unused_epoch = max(self._unused_epoch, loop.mark.cursor.epoch + 1)
        self._moves += 1
        self._peeks, self._under_way, self._starting = 0, weakref.ref(loop), []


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
            "data and settings, or leave the state out and call set_epoch() to start an epoch. "
            "If you use data.split, note that other data also gives other parts."
        )
    epoch, position, phase = (
        check_integer(f"The state's {name}", state.get(name))
        for name in ("epoch", "position", "phase")
    )
    if position > (end := sampler.schedule.samples(epoch)):
        raise ValueError(f"The state's position, {position}, is past the epoch's end at {end}.")
    return Mark(Cursor(epoch, position), phase)
