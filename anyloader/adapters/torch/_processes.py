"""What torch's ranks do together: compare their loaders, and gather outputs."""

import os
from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import torch.distributed as dist

from anyloader._loader.gather import Kept, join, labels, valid_rows
from anyloader._media.conversion import from_user
from anyloader.adapters.torch._tensors import to_device


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_store(group: Any) -> bool:
    return is_distributed() and dist.get_backend(group) not in ("mpi", "fake")


class GroupPeers:
    """The `Peers` of a process group, or of all ranks."""

    def __init__(self, group: Any) -> None:
        self._group = cast(Any, group or dist.group.WORLD)
        try:
            self._store = self._group.get_group_store()
        except AttributeError:  # Older versions of torch have no public name for it.
            self._store = dist.distributed_c10d._get_process_group_store(self._group)
        self.name, self.count = f"rank {dist.get_rank()}", self._group.size()
        self.leads = self._group.rank() == 0
        self.store_ended: tuple[type[Exception], ...] = (dist.DistNetworkError,)
        # torchrun's store outlives a restart, and sibling groups may share one.
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._prefix = f"anyloader/{restart}/{dist.get_global_rank(self._group, 0)}/{self.count}/"

    def first(self, key: str, value: str) -> str:
        return self._store.compare_set(self._prefix + key, "", value).decode()

    def add(self, key: str, amount: int) -> int:
        return self._store.add(self._prefix + key, amount)

    def collectives(self) -> int:
        try:
            return self._group._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):  # Not every backend counts them.
            return 0


def keep(batch: Any, outputs: Any) -> Kept:
    """One step for `gather`, with only the valid rows of `outputs`, on the host.

    Args:
        batch: The loader's batch, or a dict of its `index` and, if it has one, its `valid`.
        outputs: A tensor, a list of strings, or a dict or tuple of them, with a row for each of
            the batch's.

    Returns:
        A `(batch, outputs)` pair of copies, which does not keep the batch in memory.

    Examples:
        >>> data = al.from_arrays({"x": np.arange(3)})
        >>> steps = [keep(batch, batch["x"] * 2) for batch in DataLoader(data, 2)]
        >>> gather(steps)
        tensor([0, 2, 4])
    """
    return valid_rows(from_user(labels(batch)), from_user(outputs))


def gather(
    steps: Iterable[tuple[Any, Any]],
    *,
    process_group: "dist.ProcessGroup | None" = None,
    shard: bool = True,
) -> Any:
    """The outputs of every valid row of every rank, once each and in dataset order, on the CPU.

    Args:
        steps: Holds or yields a `(batch, outputs)` pair for each step, as `keep` takes them.
        process_group: The ranks that must all call this, and each get the whole result. By
            default they are all the job's ranks.
        shard: False for a loader that one rank uses alone. Then no other rank takes part.

    Returns:
        A tree like `outputs`, in which each tensor has a row for each sample. bfloat16 comes back
        as float32.

    Examples:
        >>> loader = DataLoader(al.from_arrays({"x": np.arange(3)}), 2, True, last_batch="pad")
        >>> gather((batch, batch["x"] * 2) for batch in loader)
        tensor([0, 2, 4])
    """
    kept = [keep(*step) for step in steps]
    if shard and is_distributed():
        by_rank: list[Any] = [None] * dist.get_world_size(process_group)
        dist.all_gather_object(by_rank, kept, process_group)
        kept = list(chain.from_iterable(by_rank))
    return to_device(join(kept), lambda tensor: tensor)
