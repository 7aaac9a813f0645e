"""Megatron's global batches, each served as several micro batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader._core.errors import check_integer
from anyloader._dataset.dataset import Dataset
from anyloader.sampler.orders import Plain, Schedule, Setting


@dataclass(frozen=True)
class GlobalBatches:
    """The plain order, in epochs that drop a partial global batch as a whole.

    So the micro batches of one optimiser step hold the same samples on any number of ranks.
    """

    size: int

    def __post_init__(self) -> None:
        check_integer("global_batch_size", self.size, 1)

    def schedule(self, data: Dataset, setting: Setting) -> Schedule:
        batching = setting.batching
        if self.size % batching.size:
            raise ValueError(
                f"global_batch_size={self.size} must be a multiple of {batching.size}, which is "
                "the micro batch size times the number of processes."
            )
        usual = Plain(setting)
        if batching.last_batch != "drop":
            return usual
        if usual.samples(0) < self.size:
            raise ValueError(
                f"There is no batch to give: the dataset has {usual.samples(0)} samples, and "
                f"global_batch_size is {self.size}. "
                "Lower that, or pass drop_last=False."
            )
        return _Whole(usual, self.size)


class _Whole(Schedule):
    def __init__(self, usual: Schedule, size: int) -> None:
        super().__init__(usual.setting)
        self._usual, self._size = usual, size

    def identity(self) -> dict[str, Any]:
        return {**self._usual.identity(), "accumulated_batch_size": self._size}

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return self._usual.indices(epoch, start, stop)

    def samples(self, epoch: int) -> int:
        return self._usual.samples(epoch) // self._size * self._size

    def check(self, epoch: int, position: int) -> None:
        if position % self.setting.batching.size:
            raise ValueError(
                f"Cannot resume {position} samples into an epoch with steps of "
                f"{self.setting.batching.size}: they would straddle global batches. Resume from "
                f"the end of a global batch, where consumed_samples is a multiple of {self._size}."
            )
