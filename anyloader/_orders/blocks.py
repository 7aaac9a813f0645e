"""The base of orders that compute many positions at once, and cache the latest such blocks."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from anyloader.sampler.orders import Schedule, Setting

# Saved positions refer to the orders that this size gives, so it must never change.
BLOCK = 16384
_KEPT = 4


class Recent(dict[Any, Any]):
    """A cache of the last few results of one function. When it is pickled, it becomes empty."""

    def fetch(self, make: Callable[..., Any], *key: int) -> Any:
        """`make(*key)`, from the cache if it is there."""
        if (found := self.get(key)) is None:
            self[key] = found = make(*key)
            if len(self) > _KEPT:
                del self[next(iter(self))]
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()


class Blocked(Schedule):
    """A schedule with steps of one size and epochs of `length` samples, made block by block."""

    def __init__(self, setting: Setting, length: int) -> None:
        super().__init__(setting)
        self.length = length
        self._blocks = Recent()

    @abstractmethod
    def block(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The dataset indices at the positions start..stop-1, which are those of one block."""

    def samples(self, epoch: int) -> int:
        return self.length

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        pieces = []
        for first in range(start - start % BLOCK, stop, BLOCK):
            block = self._blocks.fetch(self.block, epoch, first, min(first + BLOCK, self.length))
            pieces.append(block[max(start - first, 0) : stop - first])
        return np.concatenate(pieces)
