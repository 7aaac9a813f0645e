"""The loader arguments that a dataset may carry, and how a loader's own replace them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from anyloader.core.errors import OnError, suggest
from anyloader.sampler.batching import LastBatch
from anyloader.sampler.orders import Order

_ALTERNATIVES = ({"batch_size", "global_batch_size"}, {"last_batch", "drop_last"})
_UNSAID_IF_NONE = ("batch_size", "global_batch_size", "last_batch", "shuffle")


class Keywords(TypedDict, total=False):
    """The keyword arguments of a loader, for type checkers. `Options` describes them."""

    global_batch_size: int | None
    seed: int
    num_epochs: int | None
    consumed_samples: int
    last_batch: LastBatch | None
    drop_last: bool
    order: Order | None
    shard: bool
    collate_fn: Callable[[list[Any]], Any] | None
    as_tuple: Sequence[str] | None
    on_error: OnError
    max_failure_rate: float
    num_workers: int | None
    prefetch_factor: int | None
    prefetch_bytes: int | None
    timeout: float
    worker_init_fn: Callable[[int], Any] | None


def override(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` on top of `defaults`. One way of saying a thing replaces the other way, too."""
    known = ["batch_size", "shuffle", *Keywords.__annotations__]
    for name in given.keys() - known:
        raise TypeError(f"A loader has no argument {name!r}. {suggest(name, known)}")
    given = {
        n: value for n, value in given.items() if value is not None or n not in _UNSAID_IF_NONE
    }
    replaced = {name for pair in _ALTERNATIVES if pair & given.keys() for name in pair}
    return {name: value for name, value in defaults.items() if name not in replaced} | given
