"""The iterator that a loader returns."""

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from anyloader._loader.engine import Engine
from anyloader._loader.progress import Mark, Pass, State, read_state, save_state
from anyloader.sampler._plan import Cursor
from anyloader.sampler.orders import Step

if TYPE_CHECKING:
    from anyloader._loader.loader import Loader


def stray_stop(error: StopIteration) -> RuntimeError:
    """What to raise for a StopIteration in users' code, which would quietly end their loop."""
    stopped = RuntimeError(
        "Your code raised StopIteration while a batch was being made, as next() does when it "
        "finds nothing. Raise another error there, or give next() a default."
    )
    for note in vars(error).get("__notes__", ()):
        stopped.add_note(note)
    return stopped


class Batches:
    """One pass over a loader. It takes its epoch at its first `next`, not when it is made.

    Several threads may share one. Each batch then goes to exactly one of them.
    """

    _latest: tuple[Cursor, Step]  # The step that was last handed over.

    def __init__(self, loader: "Loader[Any]") -> None:
        self._loader = loader
        self._bound: tuple[Engine, Pass] | None = None
        self._handed_over: float | None = None
        self._first_state: State | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._loader._lock:
            try:
                found = self._step()
            except StopIteration as error:
                raise stray_stop(error) from error
        if not found:
            raise StopIteration
        return found[0]

    @property
    def _is_over(self) -> bool:
        """Whether the last batch has been handed over."""
        return self._bound is not None and self._bound[1].is_over(self._bound[0].sampler)

    def _latest_indices(self) -> list[int]:
        """The dataset indices of this process's rows of the latest step."""
        engine, (at, step) = self._loader._bind(), self._latest
        return engine.sampler.plan(*at).indices[engine.placement.rows(step.width)].tolist()

    def get_state(self) -> State:
        """Where this iterator stands, in the form of the loader's `state_dict`."""
        with self._loader._lock:
            engine, progress = self._loader._bind(), self._loader._progress
            if self._bound:
                return save_state(self._bound[1].mark, engine.identity)
            self._first_state = save_state(progress.upcoming(engine.sampler), engine.identity)
            return dict(self._first_state)

    def set_state(self, state: Mapping[str, object]) -> None:
        """Move this iterator to `state`. If that is the end of a pass, it has no more to give.

        Rewinding it to its start in answer to a StopIteration, which is how Grain's `repeat`
        asks for another epoch, starts the next epoch and not the same one again.
        """
        with self._loader._lock:
            engine = self._loader._bind()
            is_repeat = isinstance(sys.exception(), StopIteration) and state == self._first_state
            if is_repeat and self._bound:
                epoch = self._bound[1].mark.cursor.epoch + 1
                self._begin(self._loader._progress.start_of(epoch))
            else:
                self._begin(read_state(state, engine.identity, engine.sampler))

    def _step(self) -> tuple[Any] | None:
        """The next batch in a tuple, or None at the end of the pass."""
        loader = self._loader
        engine, current = self._bound or self._begin()
        loader._progress.ask(current)
        at, step = engine.sampler.seek(current.mark.cursor)
        if current.stop and at.epoch >= current.stop:
            loader._progress.end(current)
            return None
        following = engine.sampler.after(at, step)
        # Compare at steps 0, 1, 2, 4, 8 and so on: that is cheap, and still hears late processes.
        if not current.batches & (current.batches - 1) and engine.placement.processes > 1:
            loader._compare(engine, current, engine.sampler.at_end(following))
        batch = loader._deliver(engine, current, at, step.width, following, self._handed_over)
        loader._progress.advance(current, following)
        self._latest, self._handed_over = (at, step), time.perf_counter()
        return (batch,)

    def _begin(self, start: Mark | None = None) -> tuple[Engine, Pass]:
        engine, progress = self._loader._bind(), self._loader._progress
        schedule = engine.sampler.schedule
        cursor = (start or progress.upcoming(engine.sampler)).cursor
        schedule.check(*cursor)
        if cursor.position and progress.num_epochs != 1:
            schedule.check(cursor.epoch + 1, 0)
        self._bound = engine, progress.begin(engine.sampler, start)
        return self._bound
