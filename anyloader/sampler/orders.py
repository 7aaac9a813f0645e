"""Schedules: which sample stands at each position of an epoch, and where its steps end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anyloader._core.context import NO_CHOICES, StepChoices
from anyloader._core.randomness import Rng, make_key
from anyloader._workers.options import Workers
from anyloader.sampler._batching import Batching, Rows
from anyloader.sampler._permutation import permute_range


class Step(NamedTuple):
    """The shape of one global step."""

    samples: int
    width: int  # The number of rows, filler included.
    choices: StepChoices = NO_CHOICES


@dataclass(frozen=True)
class Setting:
    """What a loader tells an order, as the second argument of its `schedule`.

    Attributes:
        size: The number of samples in the dataset.
        shuffle: The loader's `shuffle`.
        seed: The loader's `seed`.
        batching: How an epoch is cut into steps. `batching.size` is the global batch size.
        processes: The number of processes. Use it only to turn a size for each process into a
            global one, since an order must be the same on any number of processes.
        workers: The loader's `workers`, for an order that has to read every sample first.

    Examples:
        >>> class Watched(al.ClassBalanced):
        ...     def schedule(self, data, setting):
        ...         print(setting.size, setting.seed, setting.batching.size)
        ...         return super().schedule(data, setting)
        >>> steps = len(al.Loader(al.image_folder("photos"), 4, seed=7, order=Watched()))
        12 7 4
    """

    size: int
    shuffle: bool
    seed: int
    batching: Batching
    processes: int = 1
    workers: Workers | None = None


class Schedule(ABC):
    """Says which sample stands at each position of an epoch. An order's `schedule` returns one.

    A position is the number of samples that came before in that epoch. A subclass defines
    `identity` and `indices`, which must depend only on `setting`, the epoch and the positions. It
    then shards, seeks and resumes like the built-in ones.

    This base class cuts the epoch into equal steps. An order whose steps differ overrides `steps`,
    `position`, `step` and `check`, and names the global batch size in its `identity`.

    Args:
        setting: What the loader passed to `schedule`.

    Attributes:
        endless: Whether the order never ends. Its epochs then only count steps, and a loader
            refuses `num_epochs`.

    Examples:
        >>> class Backwards(al.Schedule):
        ...     def identity(self):
        ...         return {"order": "backwards"}
        ...
        ...     def indices(self, epoch, start, stop):
        ...         return self.setting.size - 1 - np.arange(start, stop)
        >>> class LastFirst:
        ...     def schedule(self, data, setting):
        ...         return Backwards(setting)
        >>> al.Loader(al.wrap(range(5), "x"), 2, order=LastFirst()).batch_at(0)["x"].tolist()
        [4, 3]
    """

    endless = False

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """A flat dict of JSON values that saved state must match, with a name under "order"."""

    @abstractmethod
    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The dataset indices, as a new int64 array, of the step at positions start..stop-1."""

    def samples(self, epoch: int) -> int:
        """The position at which `epoch` ends."""
        return self.setting.size

    def steps(self, epoch: int) -> int:
        """The number of steps in `epoch`."""
        return self.setting.batching.steps(self.samples(epoch))

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        """The epoch, and the step in it, that lie `step` steps after the start of `epoch`."""
        ahead, step = divmod(step, self.steps(epoch))
        return epoch + ahead, step

    def position(self, epoch: int, step: int) -> int:
        """The position at which step number `step` of `epoch` starts."""
        return self.setting.batching.offset(self.samples(epoch), step)

    def step(self, epoch: int, position: int) -> Step | None:
        """The step that starts at `position`, or None if the epoch has no more."""
        batching = self.setting.batching
        taken = batching.take(self.samples(epoch) - position)
        return Step(taken, batching.width(taken)) if taken else None

    def read_ahead(self, epoch: int, position: int, rows: Rows) -> None:  # noqa: B027
        """Called when this process is about to build `rows` of the step at `position`."""

    def check(self, epoch: int, position: int) -> None:
        """Raise if the last step of this epoch could not be divided among the ranks."""
        self.setting.batching.check(self.samples(epoch) - position)

    def substitute(self, index: int, rng: Rng) -> int:
        """A sample that may stand in for `index`, which could not be read."""
        return rng.below(self.setting.size)

    def weights(self) -> np.ndarray | None:
        """How often each sample comes in an epoch, on average. None if each comes once."""
        return None

    @property
    def _has_equal_steps(self) -> bool:
        """Whether all steps but the last have one size, so that another order may regroup them."""
        return type(self).step is Schedule.step


class Plain(Schedule):
    """Every sample once an epoch: in dataset order, or under a permutation keyed by the epoch."""

    def identity(self) -> dict[str, Any]:
        return {"order": "shuffled" if self.setting.shuffle else "sequential"}

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self.setting.shuffle:
            return np.arange(start, stop, dtype=np.int64)
        key = make_key("shuffle", self.setting.seed, epoch)
        return permute_range(key, self.setting.size, start, stop)
