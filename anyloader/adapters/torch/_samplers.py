"""`loader.sampler` and `loader.batch_sampler`: views of a loader for code that expects torch's."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import torch

from anyloader.sampler._plan import Cursor

if TYPE_CHECKING:
    from anyloader.adapters.torch._loader import DataLoader


class LoaderSampler(torch.utils.data.DistributedSampler):
    """This rank's indices in the coming epoch. Trainers do not shard a loader of this class."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader
        ranks, options = loader._placement(), loader.options
        self.dataset, self.rank, self.num_replicas = loader.dataset, ranks.rank, ranks.processes
        self.shuffle, self.seed, self.drop_last = options.shuffle, options.seed, loader.drop_last
        self.epoch = loader._progress.mark.cursor.epoch

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self._steps())

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._loader._set_epoch_by_sampler(epoch)

    def batches(self) -> Iterator[list[int]]:
        sampler = self._loader._bind().sampler
        return (sampler.plan(*at).indices[rows].tolist() for at, rows in self._steps())

    def _steps(self) -> Iterator[tuple[Cursor, range]]:
        """Where each step starts, and this rank's rows of it that are not filler."""
        sampler, ranks = self._loader._bind().sampler, self._loader._placement()
        at = Cursor(self._loader._progress.upcoming(sampler).cursor.epoch, 0)
        while step := sampler.schedule.step(*at):
            rows = ranks.rows(step.width)
            yield at, range(rows.start, min(rows.stop, step.samples))
            at = sampler.after(at, step)


class BatchSampler(torch.utils.data.BatchSampler):
    """The indices of a `LoaderSampler`, as the loader cuts them into batches."""

    sampler: LoaderSampler

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return self.sampler._loader.steps_per_epoch
