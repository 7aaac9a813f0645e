"""What a loader's workers do: make this process's rows of a step."""

from collections.abc import Callable
from dataclasses import dataclass

from anyloader._batch.maker import BatchMaker, MadeBatch
from anyloader._dataset.order import Order
from anyloader._workers.work import Turn, Work
from anyloader.sampler._batching import Rows
from anyloader.sampler._plan import Cursor, Sampler


@dataclass(frozen=True)
class BatchWork(Work):
    """A task is the position of a step and some of its rows, and the result is their batch."""

    sampler: Sampler
    maker: BatchMaker
    order: Order | None
    worker_init_fn: Callable[[int], object] | None

    def run(self, task: tuple[Cursor, Rows], turn: Turn) -> MadeBatch:
        at, rows = task
        self.sampler.schedule.read_ahead(*at, rows)
        return self.maker.build(self.sampler.plan(*at), rows, turn.allocate, turn.heartbeat)

    def describe(self, index: int) -> str:
        return self.maker.data._reader.describe(index)

    def start(self, number: int) -> None:
        if self.worker_init_fn:
            self.worker_init_fn(number)

    def watched(self) -> object:
        # The sampler follows from the order, and its caches change with every epoch.
        return self.maker, self.order, self.worker_init_fn
