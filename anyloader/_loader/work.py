"""What a loader's workers do: make this process's rows of a step."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from anyloader._batch.maker import BatchMaker, MadeBatch
from anyloader._dataset.order import Order
from anyloader._loader.read_ahead import ReadAhead, StepRows, reads_ahead
from anyloader._workers.work import Turn, Work
from anyloader.sampler._plan import Sampler


@dataclass(frozen=True)
class BatchWork(Work):
    """A task is some rows of a step, and the worker's next steps. The result is their batch."""

    sampler: Sampler
    maker: BatchMaker
    order: Order | None
    worker_init_fn: Callable[[int], object] | None

    @property
    def goes_in_turn(self) -> bool:
        return reads_ahead(self.maker.data._reader)

    def pickled(self, task: object) -> bytes:
        # It holds none of the user's code, and cloudpickle would slow small batches by a tenth.
        return pickle.dumps(task)

    def run(self, task: tuple[StepRows, tuple[StepRows, ...]], turn: Turn) -> MadeBatch:
        step, upcoming = task
        self._read_ahead.before(step, upcoming, is_alone=turn.is_remote)
        plan = self.sampler.plan(*step.at)
        return self.maker.build(plan, step.rows, turn.allocate, turn.heartbeat)

    @cached_property
    def _read_ahead(self) -> ReadAhead:
        return ReadAhead(self.sampler, self.maker.data._reader)

    def describe(self, index: int) -> str:
        return self.maker.data._reader.describe(index)

    def start(self, number: int) -> None:
        if self.worker_init_fn:
            self.worker_init_fn(number)

    def watched(self) -> object:
        # The sampler follows from the order, and its caches change with every epoch.
        return self.maker, self.order, self.worker_init_fn
