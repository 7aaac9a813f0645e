"""The NumPy loader. The adapters are subclasses that say where rows go and how they get there."""

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, Unpack

from anyloader.batch.failures import Failure, FailureLog
from anyloader.batch.maker import MadeBatch
from anyloader.core.errors import check_integer
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.defaults import Keywords, override
from anyloader.dataset.wrap import wrap
from anyloader.loader.agreement import Agreement, Peers
from anyloader.loader.engine import Engine, choose_workers
from anyloader.loader.options import Options
from anyloader.loader.progress import Pass, Progress, first_epoch, read_state, save_state
from anyloader.loader.stats import Meter, Stats
from anyloader.loader.workers import handle
from anyloader.loader.workers.resources import default_workers
from anyloader.sampler.batching import Placement, Ranks
from anyloader.sampler.orders import Step
from anyloader.sampler.plan import Cursor
from anyloader.transforms.base import require_field


class _Sent(NamedTuple):
    """A batch on its way to the device, or the error to raise when it is due."""

    at: Cursor
    batch: Any
    failures: list[Failure]
    seconds: dict[str, float]
    error: Exception | None = None


class Loader:
    """Batches of NumPy arrays. `options.py` and docs/loaders.md describe the arguments."""

    _engine: Engine | None
    _ahead: _Sent | None

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self.data = wrap(data)
        given = {"batch_size": batch_size, "shuffle": shuffle, **options}
        self.options = Options(**override(self.data.defaults, given))
        self.num_workers = choose_workers(self.data, self.options)
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        self._ranks = None
        if rank is not None:
            self._ranks = Ranks(
                check_integer("rank", rank), check_integer("world_size", world_size)
            )
        self._start_afresh()

    def __iter__(self) -> Iterator[Any]:
        return Batches(self)

    def __len__(self) -> int:
        """The steps in a whole pass, which is the same on every rank."""
        if self.options.num_epochs is None:
            raise TypeError("With num_epochs=None a loader is endless. See steps_per_epoch.")
        schedule = self._bind().sampler.schedule
        first = max(first_epoch(self._progress.mark, self.options.num_epochs), 0)
        schedule.check(first, 0)
        return sum(map(schedule.steps, range(first, first + self.options.num_epochs)))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        usual = vars(Options(batch_size=1)) | {"batch_size": None, "num_workers": None}
        given = vars(self.options) | {"num_workers": self.num_workers} | self._described()
        shown = [f"{name}={value!r}" for name, value in given.items() if usual.get(name) != value]
        epoch, position = self._progress.mark.cursor
        return (
            f"{type(self).__name__}({', '.join(shown)})\n"
            f"at sample {position:,} of epoch {epoch}, over {self.data!r}"
        )

    @property
    def named_epoch(self) -> int:
        """The last one given to `set_epoch`, or 0."""
        return self._progress.named_epoch

    @property
    def steps_per_epoch(self) -> int:
        return self._bind().sampler.schedule.steps(self._progress.mark.cursor.epoch)

    @property
    def failures(self) -> list[Failure]:
        """The samples that `on_error` has replaced or masked in this process."""
        return list(self._log.failures.values())

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at `epoch`. A position restored in that epoch is kept."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, the same on every rank, that count the samples handed over."""
        identity = self._bind().identity
        return save_state(self._progress.mark, identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which any of the loaders may have saved, on any world size."""
        engine = self._bind()
        self._progress.restore(read_state(state, engine.identity, engine.sampler))

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        """The batch `step` steps after the start of `epoch`, without moving the loader.

        Steps run on through later epochs. `epoch` defaults to the last one given to `set_epoch`,
        or 0: so in a loop that never calls it, `step` is the global training step.
        """
        engine = self._bind()
        schedule = engine.sampler.schedule
        epoch = self.named_epoch if epoch is None else check_integer("epoch", epoch)
        engine.sampler.seek(Cursor(epoch, 0))  # Refuses an epoch without steps.
        schedule.check(epoch, 0)
        epoch, step = schedule.locate(epoch, check_integer("step", step))
        at = Cursor(epoch, schedule.position(epoch, step))
        width = engine.sampler.seek(at)[1].width
        return self._finish(self._dispatch(at, width, engine.build_here(at), None).batch)

    def stats(self, reset: bool = False) -> Stats:
        """Speed, waiting and the time of each stage so far. `reset` then counts anew."""
        stats = self._meter.stats(
            self.num_workers, default_workers(self._neighbours()), self.data.columnar
        )
        if reset:
            self._meter.reset()
        return stats

    def as_one_process(self) -> Dataset:
        """The dataset, carrying the arguments under which one process gets the global batches."""
        size = self._bind().sampler.schedule.setting.batching.size
        options = vars(self.options) | {"batch_size": None, "global_batch_size": size}
        return self.data.with_defaults(**options)

    def close(self) -> None:
        """Stop the workers. Batches stay good, and iterating again starts new workers."""
        self._ahead = None
        if self._engine:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_engine": None, "_ahead": None}

    # What an adapter overrides.

    def _placement(self) -> Placement:
        """Asked anew for each pass, since a loader may be made before its process group."""
        return self._ranks if self._ranks and self.options.shard else Ranks(0, 1)

    def _described(self) -> dict[str, Any]:
        """Its own arguments, for `repr`."""
        return (
            {"rank": self._ranks.rank, "world_size": self._ranks.processes} if self._ranks else {}
        )

    def _peers(self) -> Peers | None:
        """The processes that must load the same run as this one, if they can be reached."""
        return None

    def _neighbours(self) -> int:
        """How many of the job's processes seem to share this machine."""
        return 1

    def _normalizes_on_device(self) -> bool:
        return False

    def _sends_ahead(self) -> bool:
        """Whether to start the next batch's transfer while this one is in use."""
        return False

    def _send(self, batch: Any, width: int, memory: handle.SlotMemory | None) -> Any:
        """Start moving this process's rows of a step of `width`, which may lie in `memory`."""
        return batch

    def _receive(self, sent: Any) -> Any:
        """What `_send` returned, as the batch that the trainer may now use."""
        return sent

    # The machinery.

    def _start_afresh(self) -> None:
        self._progress = Progress(self.options.num_epochs)
        self._to_skip = self.options.consumed_samples
        self._log = FailureLog(len(self.data), self.options.max_failure_rate)
        self._engine = self._ahead = None
        self._agreement = Agreement()
        self._meter = Meter()

    def _bind(self) -> Engine:
        placement, engine = self._placement(), self._engine
        is_own = engine and engine.owner == os.getpid() and engine.options is self.options
        if not engine or not is_own or engine.placement != placement:
            self.close()
            defers, neighbours = self._normalizes_on_device(), self._neighbours()
            self._engine = engine = Engine(self.data, self.options, placement, defers, neighbours)
            vars(self)["num_workers"] = engine.workers  # Assigning it would make it a choice.
        if self._to_skip:
            self._progress.start_at(engine.sampler.skip(self._to_skip))
            self._to_skip = 0
        return engine

    def _compare(self, engine: Engine, current: Pass, is_last: bool) -> None:
        if (peers := self._peers()) is None:
            return
        batching = engine.sampler.schedule.setting.batching
        settings = engine.identity | {
            "the global batch size": batching.size,
            "last_batch": batching.last_batch,
            "num_epochs": self.options.num_epochs,
        }
        self._agreement.check(peers, settings, current.start.cursor, current.batches, is_last)

    def _dispatch(
        self, at: Cursor, width: int, built: MadeBatch, memory: handle.SlotMemory | None
    ) -> _Sent:
        batch = built.batch
        if (names := self.options.as_tuple) is not None:  # The rest need not travel.
            batch = {name: require_field(batch, name, "as_tuple") for name in names}
        return _Sent(at, self._send(batch, width, memory), built.failures, built.seconds)

    def _finish(self, sent: Any) -> Any:
        batch, names = self._receive(sent), self.options.as_tuple
        return batch if names is None else tuple(batch[name] for name in names)

    def _deliver(
        self, engine: Engine, at: Cursor, width: int, following: Cursor, last: float | None
    ) -> Any:
        """The batch at `at`. `last` is when this pass handed over the one before."""
        asked = time.perf_counter()
        if not engine.has_started:
            self._meter.expect_start(engine.workers)
        sent, self._ahead = self._ahead, None
        if sent is None or sent.at != at:
            sent = self._dispatch(at, width, *engine.fetch(at))
        if sent.error:
            raise sent.error
        rows = len(engine.placement.rows(width))
        self._log.record(rows, sent.failures)
        if engine.pool and self._sends_ahead():
            self._send_ahead(engine, following)
        batch = self._finish(sent.batch)
        self._meter.record(rows, asked - (last or asked), time.perf_counter() - asked, sent.seconds)
        return batch

    def _send_ahead(self, engine: Engine, cursor: Cursor) -> None:
        at, step = engine.sampler.seek(cursor)
        if engine.is_ready(at):
            try:
                self._ahead = self._dispatch(at, step.width, *engine.fetch(at))
            except Exception as error:
                self._ahead = _Sent(at, None, [], {}, error)


class Batches:
    """One pass over a loader. It takes its epoch at its first `next`, not when it is made."""

    latest: tuple[Cursor, Step]  # The step that was last handed over.

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._bound: tuple[Engine, Pass] | None = None
        self._handed_over: float | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        engine, current = self._bound or self._begin()
        at, step = engine.sampler.seek(current.mark.cursor)
        if current.stop and at.epoch >= current.stop:
            raise StopIteration
        following = engine.sampler.after(at, step)
        # At steps 0, 1, 2, 4, 8 and so on, which hears late processes at next to no cost.
        if not current.batches & (current.batches - 1) and engine.placement.processes > 1:
            loader._compare(engine, current, engine.sampler.at_end(following))
        batch = loader._deliver(engine, at, step.width, following, self._handed_over)
        loader._progress.advance(current, following, engine.sampler)
        self.latest, self._handed_over = (at, step), time.perf_counter()
        return batch

    @property
    def is_over(self) -> bool:
        """Whether the last batch has been handed over."""
        return self._bound is not None and self._bound[1].is_over(self._bound[0].sampler)

    def latest_indices(self) -> list[int]:
        """The dataset indices of this process's rows of the `latest` step."""
        engine, (at, step) = self._loader._bind(), self.latest
        return engine.sampler.plan(*at).indices[engine.placement.rows(step.width)].tolist()

    def get_state(self) -> dict[str, Any]:
        """Where this pass stands, in the form of the loader's `state_dict`."""
        engine = self._loader._bind()
        progress = self._loader._progress
        mark = self._bound[1].mark if self._bound else progress.upcoming(engine.sampler)
        return save_state(mark, engine.identity)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Move this pass to `state`. If that is the end of a pass, it has nothing more to give."""
        self._begin(state)

    def _begin(self, state: Mapping[str, Any] | None = None) -> tuple[Engine, Pass]:
        engine, progress = self._loader._bind(), self._loader._progress
        start = None if state is None else read_state(state, engine.identity, engine.sampler)
        schedule, cursor = (
            engine.sampler.schedule,
            (start or progress.upcoming(engine.sampler)).cursor,
        )
        schedule.check(*cursor)
        if cursor.position and progress.num_epochs != 1:
            schedule.check(cursor.epoch + 1, 0)
        self._bound = engine, progress.begin(engine.sampler, start)
        return self._bound
