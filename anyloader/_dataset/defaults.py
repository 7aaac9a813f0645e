"""The loader arguments that a dataset may carry, and how a loader's own replace them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from anyloader._core.errors import OnError, suggest
from anyloader._dataset.order import Order
from anyloader._workers.options import Workers
from anyloader.sampler._batching import LastBatch

# Pairs of arguments that set the same thing.
_ALTERNATIVES = (
    {"batch_size", "global_batch_size"},
    {"last_batch", "drop_last"},
    {"num_workers", "workers"},
)
# For these, None means "not given", so it does not replace a default.
_OMITTED_IF_NONE = ("batch_size", "global_batch_size", "last_batch", "shuffle")


class CommonKeywords(TypedDict, total=False):
    """The keyword arguments of a loader that leave the type of its batches alone."""

    global_batch_size: int | None
    seed: int
    num_epochs: int | None
    consumed_samples: int
    last_batch: LastBatch | None
    drop_last: bool
    order: Order | None
    shard: bool
    with_index: bool
    on_error: OnError
    max_failure_rate: float
    num_workers: int | None
    workers: Workers | None
    prefetch_factor: int | None
    prefetch_bytes: int | None
    timeout: float
    worker_init_fn: Callable[[int], Any] | None


class Keywords(CommonKeywords, total=False):
    """The keyword arguments of a loader, for type checkers. `Loader` describes each one."""

    collate_fn: Callable[[list[Any]], Any] | None
    as_tuple: Sequence[str] | None


def override(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Merge loader arguments, with those in `given` replacing those in `defaults`.

    Giving one of two alternatives, such as `batch_size`, also removes the other's default.
    """
    known = ["batch_size", "shuffle", *Keywords.__annotations__]
    for name in given.keys() - known:
        raise TypeError(f"A loader has no argument {name!r}. {suggest(name, known)}")
    given = {
        n: value for n, value in given.items() if value is not None or n not in _OMITTED_IF_NONE
    }
    replaced = {name for pair in _ALTERNATIVES if pair & given.keys() for name in pair}
    return {name: value for name, value in defaults.items() if name not in replaced} | given
