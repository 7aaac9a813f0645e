"""The torch loader: where its rows go, and the attributes that torch's own loader has."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack, cast

from anyloader.core.errors import needs_extra

with needs_extra("torch"):
    import torch

from anyloader.adapters.torch import trainers
from anyloader.adapters.torch.processes import GroupPeers, has_store, is_distributed
from anyloader.adapters.torch.samplers import BatchSampler, Sampler
from anyloader.adapters.torch.transfer import CudaTransfer, to_device
from anyloader.core.trees import map_leaves
from anyloader.dataset.defaults import Keywords
from anyloader.loader.loader import Batches, Loader
from anyloader.loader.options import Options
from anyloader.loader.progress import save_state
from anyloader.loader.workers import handle
from anyloader.sampler.batching import Ranks

_INSTEAD = {
    "sampler": (
        "For a DistributedSampler or a RandomSampler, pass shuffle=True: the loader gives each "
        "rank its own rows. For a WeightedRandomSampler, pass order=al.Weighted(weights). For "
        "some of the samples, load data.subset(indices)."
    ),
    "batch_sampler": (
        "Pass batch_size and shuffle. For batches of like lengths or shapes, pass "
        "order=al.LengthBuckets(...) or order=al.AspectBuckets(...)."
    ),
    "generator": "Pass seed=, with the same number on every rank.",
}
_ADJUSTABLE = ("collate_fn", "num_workers", "prefetch_factor", "timeout")


class DataLoader(Loader, torch.utils.data.DataLoader):
    """`al.Loader`'s batches as tensors.

    `rank` and `world_size` default to those of `process_group`, of the trainer or of the whole
    job. `device` is the CPU unless Accelerate prepares the loader, and "cuda" means this rank's
    GPU. `normalize_on_device` leaves a trailing `Normalize` to the device, so that a quarter of
    the bytes travel; by default it is on for any device but the CPU. `multiprocessing_context`,
    `pin_memory_device` and `in_order` change nothing: workers are always fresh processes, and
    batches always come in order.
    """

    multiprocessing_context = None
    # What trainers read and leave behind. See trainers.py.
    use_stateful_dataloader, end_of_dataloader, remainder = True, False, 0
    _trainer_ranks: Ranks | None = None
    _gradient_state: Any = None
    _step_is_uneven = False
    _index_log: Any = None
    _was_measured = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        device: torch.device | str | int | None = None,
        normalize_on_device: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        pin_memory: bool = False,
        persistent_workers: bool = True,
        sampler: None = None,
        batch_sampler: None = None,
        generator: None = None,
        multiprocessing_context: Any = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        **options: Unpack[Keywords],
    ) -> None:
        if trainers.rebuilt_by_lightning(self, batch_sampler):
            return
        for name, value in zip(_INSTEAD, (sampler, batch_sampler, generator), strict=True):
            if value is not None:
                raise TypeError(f"This loader takes no {name}. {_INSTEAD[name]}")
        if process_group is not None and rank is not None:
            raise ValueError("Give either process_group, or rank and world_size.")
        # Torch's own __init__ would set up samplers and workers that are never used.
        Loader.__init__(
            self, dataset, batch_size, shuffle, rank=rank, world_size=world_size, **options
        )
        self.dataset: Any = self.data
        self.device = torch.device("cpu" if device is None else device)
        self._device_is_given = device is not None
        self.normalize_on_device, self.process_group = normalize_on_device, process_group
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers
        self.pin_memory_device, self.in_order, self.generator = pin_memory_device, True, None
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"device={device!r} was asked for, but torch finds no CUDA device.")
        self._change()
        self._DataLoader__initialized = True  # From here torch refuses a new batch_size.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = Batches(self)
        stream = batches if self._index_log is None else trainers.logging_indices(self, batches)
        if self._gradient_state is not None:
            stream = trainers.telling_accelerate(self, batches, stream)
        return stream if self.persistent_workers else self._closing(stream)

    def __len__(self) -> int:
        self._was_measured = True
        return super().__len__()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _ADJUSTABLE and self._DataLoader__initialized:
            self._change(**{name: value})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cuda"}

    def state_dict(self) -> dict[str, Any]:
        if trainers.lightning_holds_a_batch():
            return save_state(self._progress.before, self._bind().identity)
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        trainers.align_lightning(self)

    # Torch's attributes. The samplers are made on demand: kept, they would form a cycle with the
    # loader, and its workers would outlive it.

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        whole = self.options.global_batch_size or 0
        return self.options.batch_size or whole // self._placement().processes

    @property
    def sampler(self) -> Sampler:  # type: ignore[override]
        return Sampler(self)

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        trainers.refuse_skipping()
        if self._index_log is not None:
            return self._index_log
        return BatchSampler(self.sampler, self.batch_size, self.drop_last)

    @property
    def worker_init_fn(self) -> Any:
        if trainers.join_lightning(self):  # It reads this as it finishes setting a loader up.
            raise AttributeError("Samples are seeded by the loader, so workers need no seeding.")
        return self.options.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self._change(worker_init_fn=function)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Or `prepare` would swap this for a stock loader, and shard that again."""
        trainers.join_accelerate(self)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None: ...

    def _change(self, **changes: Any) -> None:
        """Replace some options, and show them all as attributes, which Fabric's wrapper copies."""
        options = replace(self.options, **changes) if changes else self.options
        vars(self).update(
            options=options,
            batch_size=options.batch_size,
            drop_last=options.last_batch_rule == "drop",
            collate_fn=options.collate_fn,
            prefetch_factor=options.prefetch_factor,
            timeout=options.timeout,
        )

    def _copy(self, other: "DataLoader", options: Options) -> None:
        """Become a new loader like `other`, with these options."""
        vars(self).update((n, v) for n, v in other.__getstate__().items() if n[:4] != "__pl")
        self.options = options
        self._start_afresh()
        self._change()

    def _default_device(self, device: torch.device) -> None:
        if not self._device_is_given and device != self.device:
            self.close()
            self.device, self._engine = device, None

    def _closing(self, stream: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from stream
        finally:
            self.close()

    def _placement(self) -> Ranks:
        if self._ranks or not self.options.shard:
            return cast(Ranks, super()._placement())
        if self._trainer_ranks and self.process_group is None:
            return self._trainer_ranks
        if not is_distributed():
            return Ranks(0, 1)
        if (rank := torch.distributed.get_rank(self.process_group)) < 0:
            raise ValueError(f"Rank {torch.distributed.get_rank()} is not in this process_group.")
        return Ranks(rank, torch.distributed.get_world_size(self.process_group))

    def _described(self) -> dict[str, Any]:
        return {**super()._described(), "device": str(self.device)}

    def _peers(self) -> GroupPeers | None:
        # Ranks given by hand need not be those of any process group.
        group = self.process_group
        return GroupPeers(group) if not self._ranks and has_store(group) else None

    def _neighbours(self) -> int:
        # Lightning's launchers and `mp.spawn` do not say. They start one rank for each GPU.
        ranks = torch.distributed.get_world_size() if is_distributed() else 1
        return min(ranks, torch.cuda.device_count() or ranks) if ranks > 1 else 1

    def _normalizes_on_device(self) -> bool:
        chosen = self.normalize_on_device
        return self.device.type != "cpu" if chosen is None else chosen

    def _sends_ahead(self) -> bool:
        return self.device.type == "cuda"

    def _send(self, batch: Any, width: int, memory: handle.SlotMemory | None) -> Any:
        if (kind := self.device.type) == "cuda":
            return self._cuda.send(batch, memory)
        if kind != "cpu":
            return to_device(batch, lambda tensor: tensor.to(self.device))
        batch = to_device(batch, lambda tensor: tensor)
        return (
            map_leaves(_pinned, batch) if self.pin_memory and torch.cuda.is_available() else batch
        )

    def _receive(self, sent: Any) -> Any:
        return self._cuda.receive(sent) if self.device.type == "cuda" else sent

    @cached_property
    def _cuda(self) -> CudaTransfer:
        index = self.device.index
        if index is None:
            # A device that the script has set wins. Zero may only mean that it set none.
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            index = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
        return CudaTransfer(torch.device("cuda", index))


def _pinned(_: Any, leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
