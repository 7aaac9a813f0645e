"""The arguments that all three loaders take, checked once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

from anyloader._core.errors import OnError, check_choice, check_integer
from anyloader._dataset.order import Order
from anyloader._workers.options import Workers, one_of
from anyloader.sampler._batching import LastBatch


@dataclass(frozen=True)
class Options:
    """The checked arguments of a loader. The docstring of `Loader` describes each one."""

    batch_size: int | None = None
    shuffle: bool = False
    global_batch_size: int | None = None
    seed: int = 0
    num_epochs: int | None = 1
    consumed_samples: int = 0
    last_batch: LastBatch | None = None
    drop_last: bool = False
    order: Order | None = None
    shard: bool = True
    collate_fn: Callable[[list[Any]], Any] | None = None
    as_tuple: Sequence[str] | None = None
    with_index: bool = True
    on_error: OnError = "raise"
    max_failure_rate: float = 0.05
    num_workers: int | None = None
    workers: Workers | None = None
    prefetch_factor: int | None = None
    prefetch_bytes: int | None = None
    timeout: float = 600
    worker_init_fn: Callable[[int], Any] | None = None

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.global_batch_size is None):
            raise ValueError("Give either batch_size, which is per process, or global_batch_size.")
        object.__setattr__(self, "seed", check_integer("seed", self.seed))
        for name in ("batch_size", "global_batch_size", "num_epochs", "prefetch_factor"):
            self._check_optional(name, 1)
        one_of(self.workers, self.num_workers)
        for name in ("num_workers", "prefetch_bytes", "consumed_samples"):
            self._check_optional(name, 0)
        for name, most in (("max_failure_rate", 1), ("timeout", math.inf)):
            if not isinstance(value := getattr(self, name), Real) or not 0 <= float(value) <= most:
                raise ValueError(f"{name} must be a number from 0 to {most}, not {value!r}.")
        if self.drop_last and self.last_batch not in (None, "drop"):
            raise ValueError(
                f"drop_last=True contradicts last_batch={self.last_batch!r}. Give only one of them."
            )
        check_choice("last_batch", self.last_batch_rule, get_args(LastBatch))
        check_choice("on_error", self.on_error, get_args(OnError))
        if self.order is not None and (
            isinstance(self.order, type) or not hasattr(self.order, "schedule")
        ):
            raise TypeError(
                f"order takes an order, such as al.ClassBalanced(), not {self.order!r:.80}."
            )
        if isinstance(self.as_tuple, str):
            raise TypeError(f"as_tuple takes a sequence of names, such as ({self.as_tuple!r},).")
        if self.as_tuple and not self.with_index and "index" in self.as_tuple:
            raise ValueError('as_tuple names "index", which with_index=False leaves out.')
        if self.as_tuple and self.with_valid and "valid" not in self.as_tuple:
            raise ValueError(
                'With last_batch="pad" or on_error="mask", some rows are not samples. Add "valid" '
                "to as_tuple, and leave out the rows where it is false."
            )

    def _check_optional(self, name: str, least: int) -> None:
        if (value := getattr(self, name)) is not None:
            object.__setattr__(self, name, check_integer(name, value, least))

    @property
    def given_workers(self) -> Workers | None:
        """`workers` or `num_workers`, or None if the loader is to choose."""
        return one_of(self.workers, self.num_workers)

    @property
    def last_batch_rule(self) -> LastBatch:
        return self.last_batch or ("drop" if self.drop_last else "short")

    @property
    def with_valid(self) -> bool:
        return self.last_batch == "pad" or self.on_error == "mask"
