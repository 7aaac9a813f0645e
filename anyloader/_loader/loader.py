"""The NumPy loader. The adapters subclass it to choose each process's rows and their device."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, Unpack, overload

from anyloader._batch.failures import Failure, FailureLog
from anyloader._batch.maker import MadeBatch
from anyloader._core.errors import check_integer
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.defaults import CommonKeywords, override
from anyloader._dataset.wrap import wrap
from anyloader._loader.agreement import Agreement, Peers
from anyloader._loader.batches import Batches, stray_stop
from anyloader._loader.engine import Engine, Sent, choose_workers
from anyloader._loader.locks import Lock
from anyloader._loader.options import Options
from anyloader._loader.progress import Pass, Progress, State, first_epoch, read_state, save_state
from anyloader._loader.stats import Meter, Stats
from anyloader._workers import handle
from anyloader._workers.options import RayWorkers
from anyloader._workers.resources import default_workers
from anyloader.sampler._batching import Placement, Ranks
from anyloader.sampler._plan import Cursor
from anyloader.transforms._base import require_field

Batch = TypeVar("Batch")


class MapStyle(Protocol):
    """Anything with a length and samples by index, such as a torch or Hugging Face dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class _RankKeywords(CommonKeywords, total=False):
    rank: int | None
    world_size: int | None


class Loader(Generic[Batch]):
    """Iterates over a dataset in batches of NumPy arrays. Each `for` loop is the next epoch.

    A batch is a dict of the samples' fields, and `index`, the int64 position of each row in the
    dataset. Arrays and numbers are stacked along a new first axis, and strings stay lists. The
    batches depend on the data and the seed, and not on the number of workers.

    Examples:
        >>> data = al.from_arrays({"x": np.arange(6) * 10})
        >>> [batch["x"].tolist() for batch in al.Loader(data, batch_size=4)]
        [[0, 10, 20, 30], [40, 50]]

    Args:
        data: A `Dataset`, or anything with `__len__` and `__getitem__` that gives dicts. Arguments
            that it carries from `with_defaults` apply unless they are given here.
        batch_size: The rows in a batch of this process. Give this or `global_batch_size`.
        shuffle: Whether each epoch has a new random order. The default is False.
        global_batch_size: The rows in one step of all processes together.
        seed: Decides the order and every random augmentation. Use the same one on every rank. The
            default is 0.
        num_epochs: The epochs in one `for` loop, 1 by default. None makes the loop endless.
        consumed_samples: Start where a run stood after handing over this many samples, counted
            over all ranks.
        last_batch: How an epoch ends if its samples do not fill the last batch. "short", the
            default, gives a smaller batch, and "drop" leaves it out. "pad" fills it up, and adds
            to every batch a boolean field `valid` that is false for the filler.
            "auto" pads if batches are split over JAX devices, and otherwise is "short".
        drop_last: True means `last_batch="drop"`.
        order: Which samples come when, such as `Weighted` or `AspectBuckets`. It replaces the
            dataset's own order.
        rank: The number of this process, from 0. Give it together with `world_size`.
        world_size: The number of processes among which the rows of each step are divided.
        shard: False gives every process every row, whatever its rank.
        collate_fn: Called in a worker with the list of this process's finished samples. Its
            result is the batch.
        as_tuple: Field names. Each batch is then a tuple of those fields, as in
            `for images, labels in loader`.
        with_index: False leaves `index` out of the batches, and out of the samples that
            `collate_fn` gets, as `model(**batch)` needs.
        on_error: What happens to a sample that cannot be loaded. "raise", the default, raises when
            its batch is due. "replace" puts another sample in its row. "mask" keeps the row, and
            sets `valid` to false there.
        max_failure_rate: With "replace" or "mask", the run stops once more than ten samples, and
            more than this share of those seen, have failed. The default is 0.05.
        num_workers: The number of worker processes. 0 loads in the calling process. By default
            there is about one for each core of this process's share of the machine.
        workers: `al.RayWorkers(n)` makes the batches on a Ray cluster. A number means the same as
            `num_workers`. Give only one of the two.
        prefetch_factor: How many batches each worker makes ahead, 2 by default.
        prefetch_bytes: The most memory that the batches made ahead may take together. The default
            is an eighth of this process's share of the memory, and grows to at most half of it if
            workers would otherwise be idle.
        timeout: The seconds that a worker may spend on one sample, 600 by default. 0 is no limit.
        worker_init_fn: Called in each worker with its number, before it loads any sample, and
            again whenever the workers get a changed dataset.

    Attributes:
        data: The dataset.
        options: The arguments above, once checked and merged with the dataset's defaults.
        num_workers: The number of workers that was given or chosen.
    """

    _engine: Engine | None
    _settable: ClassVar[tuple[str, ...]] = ()  # The options whose assignment a subclass handles.

    @overload
    def __init__(
        self: "Loader[dict[str, Any]]",
        data: Dataset | MapStyle,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        collate_fn: None = None,
        as_tuple: None = None,
        **options: Unpack[_RankKeywords],
    ) -> None: ...

    @overload
    def __init__(
        self: "Loader[tuple[Any, ...]]",
        data: Dataset | MapStyle,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        collate_fn: Callable[[list[Any]], Mapping[str, Any]] | None = None,
        as_tuple: Sequence[str],
        **options: Unpack[_RankKeywords],
    ) -> None: ...

    @overload
    def __init__(
        self,
        data: Dataset | MapStyle,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        collate_fn: Callable[[list[Any]], Batch] | None,
        as_tuple: Sequence[str] | None = None,
        **options: Unpack[_RankKeywords],
    ) -> None: ...

    def __init__(
        self,
        data: Dataset | MapStyle,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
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

    def __iter__(self) -> Iterator[Batch]:
        return Batches(self)

    def __len__(self) -> int:
        """The number of batches in a whole loop, which is the same on every rank."""
        if self.options.num_epochs is None:
            raise TypeError(
                "With num_epochs=None a loader is endless, so it has no len(). For the length of "
                "one epoch, read loader.steps_per_epoch."
            )
        schedule = (sampler := self._bind().sampler).schedule
        first = max(first_epoch(self._progress.current(sampler), self.options.num_epochs), 0)
        schedule.check(first, 0)
        return sum(map(schedule.steps, range(first, first + self.options.num_epochs)))

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse `loader.batch_size = 64` and the like, which would have no effect."""
        if name in Options.__annotations__ and name not in self._settable and "_lock" in vars(self):
            now = self.num_workers if name == "num_workers" else vars(self.options)[name]
            if value is not None and value != now:
                raise AttributeError(
                    f"{name} is fixed when a loader is made. Make a new loader, and continue with "
                    "set_epoch() or load_state_dict()."
                )
        super().__setattr__(name, value)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        usual = vars(Options(batch_size=1)) | {"batch_size": None, "num_workers": None}
        given = vars(self.options) | {"num_workers": self.num_workers} | self._described()
        if self.options.workers is not None:
            del given["num_workers"]
        shown = [f"{name}={value!r}" for name, value in given.items() if usual.get(name) != value]
        epoch, position = self._progress.mark.cursor
        return (
            f"{type(self).__name__}({', '.join(shown)})\n"
            f"at sample {position:,} of epoch {epoch}, over {self.data!r}"
        )

    @property
    def _named_epoch(self) -> int:
        """The epoch that was last given to `set_epoch`, or 0."""
        return self._progress.named_epoch

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in the current epoch or, between loops, in the next."""
        sampler = self._bind().sampler
        return sampler.schedule.steps(self._progress.current(sampler).cursor.epoch)

    @property
    def failures(self) -> list[Failure]:
        """The samples that `on_error` has replaced or masked in this process."""
        return list(self._log.failures.values())

    def set_epoch(self, epoch: int) -> None:
        """Start the next loop at `epoch`, counted from 0.

        Epochs advance without this call, so it is needed only to jump. If `load_state_dict` has
        just restored a position inside `epoch`, that position is kept.
        """
        with self._lock:
            self._progress.set_epoch(epoch)

    def state_dict(self) -> State:
        """The position after the last batch that was handed over, as a dict of JSON values.

        It is the same on every rank, and does not count batches that were only prefetched. Nor
        does it count a peek, which is an iterator that was dropped after its first batch, except
        on a new loader that has neither run a loop nor been restored.
        """
        with self._lock:
            identity = self._bind().identity
            return save_state(self._progress.mark, identity)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next loop continue from a saved position.

        Args:
            state: The result of `state_dict`, from any of the loaders, with any batch size and
                any number of workers and ranks.

        Raises:
            ValueError: The state is damaged, or was saved with another dataset, seed or order.
        """
        with self._lock:
            engine = self._bind()
            self._progress.restore(read_state(state, engine.identity, engine.sampler))

    def batch_at(self, step: int, epoch: int | None = None) -> Batch:
        """Make any one batch, in this process and without moving the loader.

        Args:
            step: The number of batches between the start of `epoch` and this one. It may reach
                into later epochs.
            epoch: By default the last one given to `set_epoch`, or 0. So in a program that never
                calls `set_epoch`, `step` is the global training step.
        """
        engine = self._bind()
        schedule = engine.sampler.schedule
        epoch = self._named_epoch if epoch is None else check_integer("epoch", epoch)
        engine.sampler.seek(Cursor(epoch, 0))  # Refuses an epoch without steps.
        schedule.check(epoch, 0)
        epoch, step = schedule.locate(epoch, check_integer("step", step))
        at = Cursor(epoch, schedule.position(epoch, step))
        width = engine.sampler.seek(at)[1].width
        with self._lock:
            try:
                return self._finish(self._dispatch(at, width, engine.build_here(at), None).batch)
            except StopIteration as error:
                raise stray_stop(error) from error

    def stats(self, reset: bool = False) -> Stats:
        """The speed so far, the time spent waiting, and the time of each stage. Print the result.

        Args:
            reset: Whether to start counting anew after this call.
        """
        workers, hint = self.num_workers, ""
        is_remote = isinstance(self.options.workers, RayWorkers)
        if pool := self._engine and self._engine.pool:
            workers = pool.running
        if pool and pool.is_short_of_memory:
            hint = "The workers are short of memory. Pass a larger prefetch_bytes."
        elif is_remote:
            if workers < self.num_workers:
                hint = f"The Ray cluster has room for {workers} of the {self.num_workers} workers."
        elif workers < (most := default_workers(self._neighbours())):
            hint = f"There are cores for num_workers={most}."
        stats = self._meter.stats(workers, hint, self.data._reader.columnar, is_remote)
        if reset:
            self._meter.reset()
        return stats

    def _as_one_process(self) -> Dataset:
        """The dataset, carrying the arguments under which one process gets the global batches."""
        size = self._bind().sampler.schedule.setting.batching.size
        options = vars(self.options) | {"batch_size": None, "global_batch_size": size}
        return self.data.with_defaults(**options)

    def close(self) -> None:
        """Stop the workers. Batches stay good, and iterating again starts new workers."""
        with self._lock:
            if self._engine:
                self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_engine": None}

    # The adapters override the methods from here to `_receive`.

    def _placement(self) -> Placement:
        """Which rows of each step this process loads.

        Each loop asks again, because a loader may be made before its process group exists.
        """
        return self._ranks if self._ranks and self.options.shard else Ranks(0, 1)

    def _described(self) -> dict[str, Any]:
        """The arguments that only this class takes, for `repr`."""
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
        """Whether `_send` finishes a trailing `Normalize`, so that workers should leave it."""
        return False

    def _channels_last(self) -> bool:
        """Whether channels-first images should keep their channels last in memory."""
        return False

    def _sends_ahead(self) -> bool:
        """Whether to start the next batch's transfer while this one is in use."""
        return False

    def _send(self, batch: Any, width: int, memory: handle.SlotMemory | None) -> Any:
        """Start moving a batch to the device.

        `width` is the number of rows in the global step. `memory` is the shared memory that holds
        the batch's large arrays, if there is any.
        """
        return batch

    def _receive(self, sent: Any) -> Any:
        """Turn what `_send` returned into the batch that the trainer may now use."""
        return sent

    def _start_afresh(self) -> None:
        self._progress = Progress(self.options.num_epochs)
        self._to_skip = self.options.consumed_samples
        self._log = FailureLog(len(self.data), self.options.max_failure_rate)
        self._engine = None
        self._lock = Lock()
        self._agreement = Agreement()
        self._meter = Meter()

    def _bind(self) -> Engine:
        """The engine, which is made anew if the options or the placement changed."""
        with self._lock:
            placement, engine = self._placement(), self._engine
            if not engine or engine.options is not self.options or engine.placement != placement:
                self.close()
                defers, neighbours = self._normalizes_on_device(), self._neighbours()
                layout = self._channels_last()
                engine = Engine(self.data, self.options, placement, defers, neighbours, layout)
                # Bypass the torch loader's `__setattr__`, which takes it for the user's choice.
                vars(self).update(_engine=engine, num_workers=engine.workers)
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
    ) -> Sent:
        batch = built.batch
        if (names := self.options.as_tuple) is not None:  # Other fields need not go to the device.
            batch = {name: require_field(batch, name, "as_tuple") for name in names}
        return Sent(at, self._send(batch, width, memory), built.failures, built.seconds)

    def _finish(self, sent: Any) -> Any:
        batch, names = self._receive(sent), self.options.as_tuple
        return batch if names is None else tuple(batch[name] for name in names)

    def _deliver(
        self,
        engine: Engine,
        current: Pass,
        at: Cursor,
        width: int,
        following: Cursor,
        last: float | None,
    ) -> Any:
        """The batch at `at`. `last` is when the `current` pass handed over the one before."""
        asked = time.perf_counter()
        if not engine.has_started:
            self._meter.expect_start(engine.workers)
        engine.serve(current, at.epoch)
        sent, engine.ahead = engine.ahead, None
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
                engine.ahead = self._dispatch(at, step.width, *engine.fetch(at))
            except Exception as error:
                engine.ahead = Sent(at, None, [], {}, error)
