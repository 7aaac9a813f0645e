"""Strategies: which dataset each whole batch of a mix comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from anyloader._core.errors import check_choice, check_integer
from anyloader._core.randomness import make_key
from anyloader._core.registry import Registered, Registry
from anyloader._orders.shares import Shares, arrange, by_name


class Menu(NamedTuple):
    """What a `Strategy` is told about the datasets that it chooses from.

    Attributes:
        names: The names of the datasets, in order.
        batches: How many batches each dataset gives before it runs out.
        steps: The number of steps in each epoch of an endless strategy.
        seed: The loader's `seed`.
        shuffle: The loader's `shuffle`.

    Examples:
        >>> class Largest(al.Strategy):
        ...     def choose(self, menu, epoch):
        ...         return np.full(menu.steps, menu.batches.argmax())
        >>> Largest().choose(al.Menu(["a", "b"], np.array([2, 9]), 3, 0, True), epoch=0).tolist()
        [1, 1, 1]
    """

    names: Sequence[str]
    batches: np.ndarray
    steps: int
    seed: int
    shuffle: bool


class Strategy(ABC):
    """The base class of what chooses the dataset of each step in `mix_batches`.

    A subclass defines `choose`. Every process calls that by itself, so the result must depend only
    on its arguments.

    Attributes:
        endless: If true, `choose` makes `menu.steps` choices, and a dataset that runs out starts
            again. If false, it chooses each dataset at most `menu.batches` times.

    Examples:
        >>> class Backwards(al.Strategy):
        ...     def choose(self, menu, epoch):
        ...         return np.arange(menu.steps)[::-1] % len(menu.names)
        >>> parts = {"a": al.from_arrays({"x": [1]}), "b": al.from_arrays({"x": [2]})}
        >>> data = al.mix_batches(parts, Backwards(), steps_per_epoch=2)
        >>> [batch["dataset_name"] for batch in al.Loader(data, 1)]
        ['b', 'a']
    """

    endless: ClassVar[bool] = True

    @abstractmethod
    def choose(self, menu: Menu, epoch: int) -> np.ndarray:
        """The datasets' numbers, in the order in which they give batches."""

    def used(self, menu: Menu, epoch: int) -> np.ndarray:
        """How many batches each dataset gave before `epoch`. Override it to resume at once."""
        used = np.zeros(len(menu.names), np.int64)
        for earlier in range(epoch):
            used += np.bincount(self.choose(menu, earlier), minlength=len(used))
        return used

    def check(self, names: Sequence[str]) -> None:
        """Refuse parameters that do not fit these datasets."""
        return


def _number(what: str, given: int | str, names: Sequence[str]) -> int:
    if isinstance(given, str):
        check_choice(what, given, names)
        return names.index(given)
    check_choice(what, check_integer(what, given), range(len(names)))
    return given


@dataclass(frozen=True)
class SizeProportional(Strategy):
    """Every batch of every dataset once: shuffled together, or one dataset after another."""

    endless = False

    def choose(self, menu: Menu, epoch: int) -> np.ndarray:
        if menu.shuffle:
            return arrange(menu.batches, make_key("batches", menu.seed, epoch))
        return np.repeat(np.arange(len(menu.names)), menu.batches)


@dataclass(frozen=True)
class Constant(Strategy):
    """Only the dataset with this number or name, until it runs out."""

    idx: int | str = 0
    endless = False

    def check(self, names: Sequence[str]) -> None:
        _number("idx", self.idx, names)

    def choose(self, menu: Menu, epoch: int) -> np.ndarray:
        number = _number("idx", self.idx, menu.names)
        return np.full(menu.batches[number], number)


@dataclass(frozen=True)
class RoundRobin(Strategy):
    """Each dataset in turn, from the one with this number or name."""

    start_idx: int | str = 0

    def check(self, names: Sequence[str]) -> None:
        _number("start_idx", self.start_idx, names)

    def choose(self, menu: Menu, epoch: int) -> np.ndarray:
        first = _number("start_idx", self.start_idx, menu.names) + epoch * menu.steps
        return (first + np.arange(menu.steps)) % len(menu.names)

    def used(self, menu: Menu, epoch: int) -> np.ndarray:
        rounds, more = divmod(epoch * menu.steps, len(menu.names))
        ahead = np.arange(len(menu.names)) < more
        return rounds + np.roll(ahead, _number("start_idx", self.start_idx, menu.names))


@dataclass(frozen=True)
class Random(Strategy):
    """Every dataset equally often, in a random order."""

    def choose(self, menu: Menu, epoch: int) -> np.ndarray:
        counts = self.used(menu, epoch + 1) - self.used(menu, epoch)
        return arrange(counts, make_key("batches", menu.seed, epoch))

    def used(self, menu: Menu, epoch: int) -> np.ndarray:
        return Shares(self._weights(menu.names)).counts(epoch * menu.steps)

    def check(self, names: Sequence[str]) -> None:
        self._weights(names)

    def _weights(self, names: Sequence[str]) -> list[float]:
        return [1] * len(names)


@dataclass(frozen=True)
class Ratios(Random):
    """Each dataset in proportion to the ratio under its name, in a random order."""

    sampling_ratios: Mapping[str, float]

    def _weights(self, names: Sequence[str]) -> list[float]:
        return by_name(self.sampling_ratios, names, "sampling_ratios")


_BUILT_IN = {
    "size_proportional": SizeProportional,
    "constant": Constant,
    "round_robin": RoundRobin,
    "random": Random,
    "ratios": Ratios,
}
STRATEGIES = Registry("strategy", "anyloader.strategies", lambda: _BUILT_IN)


def register_strategy(name: str) -> Callable[[Registered], Registered]:
    """A decorator that gives a subclass of `Strategy` a name, for `mix_batches` and for configs.

    Args:
        name: Its name, which must not be taken.

    Examples:
        >>> @al.register_strategy("only_the_last")
        ... class OnlyTheLast(al.Strategy):
        ...     def choose(self, menu, epoch):
        ...         return np.full(menu.steps, len(menu.names) - 1)
        >>> parts = {"a": al.from_arrays({"x": [1]}), "b": al.from_arrays({"x": [2]})}
        >>> data = al.mix_batches(parts, "only_the_last", steps_per_epoch=2)
        >>> [batch["dataset_name"] for batch in al.Loader(data, 1)]
        ['b', 'b']
    """
    return STRATEGIES.register(name)
