"""A loader's sampler, batch maker and workers, made once it is known which rows it loads."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from anyloader._batch.failures import Failure
from anyloader._batch.maker import BatchMaker, MadeBatch
from anyloader._core.digest import digest
from anyloader._core.errors import PipelineError
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.order import bind
from anyloader._loader.arrival import finish_batch
from anyloader._loader.locks import Lock
from anyloader._loader.options import Options
from anyloader._loader.progress import Pass
from anyloader._loader.read_ahead import Foresight, ReadAhead, StepRows, reads_ahead
from anyloader._loader.second_opinion import SecondOpinion
from anyloader._loader.work import BatchWork
from anyloader._orders.weighted import Weighted
from anyloader._workers.handle import SlotMemory
from anyloader._workers.launching import do_without_workers, launcher_for
from anyloader._workers.memory import aligned_empty
from anyloader._workers.options import RayWorkers, count_of
from anyloader._workers.pool import Lookahead, Pool
from anyloader._workers.resources import default_workers
from anyloader._workers.snapshot import Unsendable
from anyloader.sampler._batching import Batching, Placement, Ranks
from anyloader.sampler._plan import Cursor, Sampler
from anyloader.sampler.orders import Setting

# Users' code runs with the global generators seeded, so two threads must not run it at once.
_global_generators = Lock()


class Sent(NamedTuple):
    """A batch on its way to the device, or the error to raise when it is due."""

    at: Cursor
    batch: Any
    failures: list[Failure]
    seconds: dict[str, float]
    error: Exception | None = None


def choose_workers(data: Dataset, options: Options, neighbours: int = 1) -> int:
    if options.given_workers is not None:
        return count_of(options.given_workers)
    # Slicing whole columns is faster than telling another process to.
    return (
        0 if data._reader.columnar and options.collate_fn is None else default_workers(neighbours)
    )


class Engine:
    """Makes this process's rows of any step, in workers or here.

    Attributes:
        workers: The number of worker processes.
        window: How far they work ahead.
        ahead: The batch that was sent to the device before its turn, if there is one.
    """

    def __init__(
        self,
        data: Dataset,
        options: Options,
        placement: Placement,
        defer_normalize: bool,
        neighbours: int,
        channels_last: bool = False,
    ) -> None:
        self.data, self.options, self.placement = data, options, placement
        if options.last_batch == "auto":
            options = replace(options, last_batch="pad" if placement.multiple > 1 else "short")
        self.workers = choose_workers(data, options, neighbours)
        self.window = Lookahead.within(options.prefetch_bytes, options.prefetch_factor, neighbours)
        self.prefetch_bytes = self.window.budget
        size = options.global_batch_size or (options.batch_size or 0) * placement.processes
        batching = Batching(size, options.last_batch_rule, placement.least, placement.multiple)
        shuffle = bool(options.shuffle)
        setting = Setting(
            len(data), shuffle, options.seed, batching, placement.processes, options.workers
        )
        self.sampler = Sampler(bind(data, setting, options.order))
        if self.sampler.schedule.endless and options.num_epochs is not None:
            raise ValueError(
                f"The order of {data.source!r} never ends, so it has no epochs to count. Pass "
                "num_epochs=None and stop after some steps, or give the mix a steps_per_epoch."
            )
        joined = not isinstance(placement, Ranks)
        maker = partial(
            BatchMaker,
            data,
            options.collate_fn,
            options.on_error,
            options.with_valid,
            joined=joined,
            with_index=options.with_index,
            channels_last=channels_last,
        )
        self.maker = maker(defer_normalize=defer_normalize)
        # Images cross the network as bytes, whether or not a device then finishes them.
        is_remote = isinstance(options.workers, RayWorkers)
        finishes = is_remote and not defer_normalize and options.collate_fn is None
        self._finish = finish_batch if finishes else None
        theirs = maker(defer_normalize=True) if finishes else self.maker
        self._work = BatchWork(self.sampler, theirs, options.order, options.worker_init_fn)
        self._second_opinion = SecondOpinion(self._work, options.timeout)
        self._foresight = Foresight(self.sampler, placement.rows)
        self._read_ahead = ReadAhead(self.sampler, data._reader)
        self.pool: Pool | None = None
        self.ahead: Sent | None = None
        self.has_started, self._weights = False, self._weights_now()
        self._copies = 0  # How often workers have been given the pipeline.

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What saved state must agree on."""
        data = {"dataset": self.data._reader.identity, "samples": len(self.data)}
        return {**data, "seed": self.options.seed, **self.sampler.schedule.identity()}

    def locate(self, cursor: Cursor) -> tuple[Cursor, object, Cursor]:
        """Where the next step starts, the workers' task for it, and the cursor after it."""
        at, step = self.sampler.seek(cursor)
        upcoming = self._upcoming(at, self.pool.running if self.pool else 1)
        task = StepRows(at, self.placement.rows(step.width)), upcoming
        return at, task, self.sampler.after(at, step)

    def serve(self, current: Pass, epoch: int) -> None:
        """Get ready to give `current` a batch of `epoch`.

        Once in each of its epochs, the workers get what the script has changed in the pipeline and
        in its modules, and batches that were made under the old values are dropped. That happens
        again if another pass, such as a peek, has given them other values in between.
        """
        if current.checked == (epoch, self._copies):
            return
        self._check_unchanged()
        try:
            if self.pool and self.pool.is_open and self.pool.refresh():
                self._second_opinion.close()
                self.ahead, self._copies = None, self._copies + 1
        except Unsendable as error:
            self._do_without_workers(error)
        self._open_pool()
        current.checked = epoch, self._copies

    def build_here(self, at: Cursor, upcoming: tuple[StepRows, ...] = ()) -> MadeBatch:
        """The step at `at`, made in this process, which will make `upcoming` next."""
        plan = self.sampler.plan(*at)
        rows = self.placement.rows(len(plan.indices))
        self._read_ahead.before(StepRows(at, rows), upcoming, is_alone=False)
        runs_user_code = self.data._reader.runs_user_code or self.options.collate_fn is not None
        with _global_generators if runs_user_code else nullcontext():
            return self.maker.build(plan, rows, aligned_empty)

    def fetch(self, at: Cursor) -> tuple[MadeBatch, SlotMemory | None]:
        """The step at `at`, from the workers if there are any."""
        self.has_started = True
        self._open_pool()
        if not self.pool:
            return self.build_here(at, self._upcoming(at, 1)), None
        result = self.pool.get(at, self.locate)
        if result.place and (failures := result.value.failures):
            rows = self.placement.rows(self.sampler.seek(at)[1].width)
            self._second_opinion.check(at, rows, failures, result.place)
        return result.value, result.memory

    def is_ready(self, at: Cursor) -> bool:
        """Whether `fetch` would return at once."""
        return self.pool is not None and self.pool.is_ready(at)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._second_opinion.close()
        self.pool, self.ahead, self.has_started = None, None, False

    def _upcoming(self, at: Cursor, workers: int) -> tuple[StepRows, ...]:
        return self._foresight.after(at, workers) if reads_ahead(self.data._reader) else ()

    def _weights_now(self) -> str | None:
        order = self.options.order
        return digest(np.asarray(order.weights)) if isinstance(order, Weighted) else None

    def _check_unchanged(self) -> None:
        """The order was laid out for the samples and the weights that there were at the start."""
        if self._weights != self._weights_now():
            raise PipelineError(
                "The weights given to Weighted have changed since this loader first used them. "
                "Make a new loader with them, and call set_epoch() to keep the count."
            )
        for each in self.data._reader.walk():
            if (now := len(each.source)) != len(each):
                raise PipelineError(
                    f"{each.source!r} had {len(each):,} samples when it was wrapped, and now has "
                    f"{now:,}. Make a new loader from it, and call set_epoch() to keep the count."
                )

    def _open_pool(self) -> None:
        if not self.workers or (self.pool and self.pool.is_open):
            return
        options = self.options
        self.ahead, self._copies = None, self._copies + 1
        workers = options.workers if isinstance(options.workers, RayWorkers) else self.workers
        try:
            launcher = launcher_for(workers, self._finish)
            self.pool = Pool(self._work, launcher, self.window, options.timeout)
        except Unsendable as error:
            self._do_without_workers(error)

    def _do_without_workers(self, error: Unsendable) -> None:
        """Load in this process from now on, or raise if the user has asked for workers."""
        self.pool = self.ahead = None
        do_without_workers(error, self.options.given_workers is not None)
        self.workers = 0
