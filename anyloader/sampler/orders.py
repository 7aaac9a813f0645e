"""Orders: which sample stands at each position of an epoch, and where its steps end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from anyloader.core.randomness import NO_PARAMS, Rng, make_key
from anyloader.sampler.batching import Batching, Rows
from anyloader.sampler.permutation import permute_range


class Step(NamedTuple):
    """The shape of one global step."""

    samples: int
    width: int  # Rows: the samples, then any filler.
    params: Mapping[str, Any] = NO_PARAMS


@dataclass(frozen=True)
class Setting:
    """What a loader's arguments tell an order."""

    size: int  # len(data)
    shuffle: bool
    seed: int
    batching: Batching
    processes: int = 1  # Only to turn a size per process into a global one.


class Schedule(ABC):
    """An order, bound to one setting. A position counts the samples of an epoch before it.

    This base cuts the epoch into equal steps. An order whose steps differ overrides `steps`,
    `position`, `step` and `check`, and names the global batch size in its `identity`.
    """

    # Whether its epochs are only a way of counting, so that a loader must not stop after some.
    endless = False

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Flat JSON values that saved state must match, with the order's name under "order"."""

    @abstractmethod
    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The dataset indices, as a new int64 array, of the step at positions start..stop-1."""

    def samples(self, epoch: int) -> int:
        """The position at which `epoch` ends."""
        return self.setting.size

    def steps(self, epoch: int) -> int:
        return self.setting.batching.steps(self.samples(epoch))

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        """The epoch, and the step in it, that lie `step` steps after the start of `epoch`."""
        ahead, step = divmod(step, self.steps(epoch))
        return epoch + ahead, step

    def position(self, epoch: int, step: int) -> int:
        return self.setting.batching.offset(self.samples(epoch), step)

    def step(self, epoch: int, position: int) -> Step | None:
        """The step that starts at `position`, or None if the epoch has no more."""
        batching = self.setting.batching
        taken = batching.take(self.samples(epoch) - position)
        return Step(taken, batching.width(taken)) if taken else None

    def read_ahead(self, epoch: int, position: int, rows: Rows) -> None:  # noqa: B027
        """Told that this process is about to build `rows` of the step at `position`."""

    def check(self, epoch: int, position: int) -> None:
        """Refuse an epoch whose remainder cannot be dealt."""
        self.setting.batching.check(self.samples(epoch) - position)

    def substitute(self, index: int, rng: Rng) -> int:
        """A sample that may stand in for `index`, which could not be read."""
        return rng.below(self.setting.size)

    def weights(self) -> np.ndarray | None:
        """How often each sample comes in an epoch, on average. None if each comes once."""
        return None

    @property
    def has_equal_steps(self) -> bool:
        return type(self).step is Schedule.step


class Order(Protocol):
    """What a loader's `order=` takes: a description that is bound to a dataset later."""

    def schedule(self, data: Any, setting: Setting) -> Schedule: ...


class Plain(Schedule):
    """Every sample once an epoch: in dataset order, or under a permutation keyed by the epoch."""

    def identity(self) -> dict[str, Any]:
        return {"order": "shuffled" if self.setting.shuffle else "sequential"}

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self.setting.shuffle:
            return np.arange(start, stop, dtype=np.int64)
        key = make_key("shuffle", self.setting.seed, epoch)
        return permute_range(key, self.setting.size, start, stop)


def bind(data: Any, setting: Setting, order: Order | None) -> Schedule:
    """The schedule of `order`, or else of the dataset's own order, or else the plain one."""
    if hasattr(data.source, "order_with"):
        order = data.source.order_with(order)
    else:
        for part in data.parts:
            if any(getattr(each.source, "needs_order", False) for each in part.walk()):
                raise ValueError(
                    f"{data.source!r} would lose the weights or strategy of the mix inside it. "
                    "Take subsets of the parts, or join them, before mixing."
                )
    order = order or getattr(data.source, "order", None)
    return order.schedule(data, setting) if order else Plain(setting)
