"""One loader's machinery, once it is known where the rows go: sampler, builder and workers."""

import os
import pickle
import warnings
from functools import cached_property
from typing import Any

from anyloader.batch.maker import BatchMaker, MadeBatch
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.order import bind
from anyloader.loader.options import Options
from anyloader.loader.workers.handle import SlotMemory
from anyloader.loader.workers.memory import aligned_empty
from anyloader.loader.workers.pool import Pool
from anyloader.loader.workers.process import Job
from anyloader.loader.workers.resources import default_prefetch_bytes, default_workers
from anyloader.sampler.batching import Batching, Placement, Ranks, Rows
from anyloader.sampler.orders import Setting
from anyloader.sampler.plan import Cursor, Sampler


def choose_workers(data: Dataset, options: Options, neighbours: int = 1) -> int:
    if options.num_workers is not None:
        return options.num_workers
    # Slicing whole columns is faster than telling another process to.
    return 0 if data.columnar and options.collate_fn is None else default_workers(neighbours)


class Engine:
    def __init__(
        self,
        data: Dataset,
        options: Options,
        placement: Placement,
        defer_normalize: bool,
        neighbours: int,
    ) -> None:
        self.data, self.options, self.placement = data, options, placement
        self.owner = os.getpid()
        self.workers, self._neighbours = choose_workers(data, options, neighbours), neighbours
        size = options.global_batch_size or (options.batch_size or 0) * placement.processes
        batching = Batching(size, options.last_batch_rule, placement.least, placement.multiple)
        shuffle = bool(options.shuffle)
        setting = Setting(len(data), shuffle, options.seed, batching, placement.processes)
        self.sampler = Sampler(bind(data, setting, options.order))
        if self.sampler.schedule.endless and options.num_epochs is not None:
            raise ValueError(
                f"The order of {data.source!r} never ends, so it has no epochs to count. Pass "
                "num_epochs=None and stop after some steps, or give the mix a steps_per_epoch."
            )
        joined = not isinstance(placement, Ranks)
        self.builder = BatchMaker(
            data, options.collate_fn, options.on_error, options.with_valid, defer_normalize, joined
        )
        self.pool: Pool | None = None
        self.has_started = False

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What saved state must agree on."""
        data = {"dataset": self.data.identity, "samples": len(self.data)}
        return {**data, "seed": self.options.seed, **self.sampler.schedule.identity()}

    def locate(self, cursor: Cursor) -> tuple[Cursor, Rows, Cursor]:
        """Where the next step starts, this process's rows of it, and the cursor after it."""
        at, step = self.sampler.seek(cursor)
        return at, self.placement.rows(step.width), self.sampler.after(at, step)

    def build_here(self, at: Cursor) -> MadeBatch:
        plan = self.sampler.plan(*at)
        rows = self.placement.rows(len(plan.indices))
        self.sampler.schedule.read_ahead(*at, rows)
        return self.builder.build(plan, rows, aligned_empty)

    def fetch(self, at: Cursor) -> tuple[MadeBatch, SlotMemory | None]:
        """The step at `at`, from the workers if there are any."""
        self.has_started = True
        if self.workers and not (self.pool and self.pool.is_open):
            self._start_pool()
        return self.pool.get(at, self.locate) if self.pool else (self.build_here(at), None)

    def is_ready(self, at: Cursor) -> bool:
        """Whether `fetch` would return at once."""
        return self.pool is not None and self.pool.is_ready(at)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool, self.has_started = None, False

    def _start_pool(self) -> None:
        options = self.options
        if (budget := options.prefetch_bytes) is None:
            budget = default_prefetch_bytes(self._neighbours)
        try:
            self.pool = Pool(
                Job(self.sampler, self.builder, options.worker_init_fn),
                self.workers,
                prefetch_factor=options.prefetch_factor or 2,
                prefetch_bytes=budget,
                timeout=options.timeout,
            )
        except (pickle.PickleError, TypeError, ValueError, NotImplementedError) as error:
            problem = (
                f"The pipeline cannot be sent to worker processes ({error}). Open files and "
                "connections on first use, and not in __init__."
            )
            if options.num_workers is not None:
                raise TypeError(f"{problem} Or pass num_workers=0.") from error
            warnings.warn(f"{problem} Loading in this process, which is slower.", stacklevel=2)
            self.workers = 0
