"""The torch loader: where its rows go, and the attributes that torch's own loader has."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Unpack, cast

from anyloader._core.errors import needs_extra
from anyloader._dataset.wrap import Indexable

with needs_extra("torch"):
    import torch

from anyloader._dataset.defaults import Keywords
from anyloader._loader.loader import Batches, Loader
from anyloader._loader.progress import save_state
from anyloader._workers import handle
from anyloader._workers.options import with_count
from anyloader.adapters._trainers import accelerate, internals, lightning
from anyloader.adapters._trainers.link import Link, Linked
from anyloader.adapters.torch._processes import GroupPeers, has_store, is_distributed
from anyloader.adapters.torch._samplers import BatchSampler, LoaderSampler
from anyloader.adapters.torch._tensors import RANKS, map_tensors, to_device
from anyloader.adapters.torch._transfer import CudaTransfer, own_gpu
from anyloader.sampler._batching import Ranks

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


class _Original(NamedTuple):
    """The loader that Lightning is copying, on its way to the copy's constructor."""

    loader: "DataLoader"

    def get_start_method(self) -> str:
        return "spawn"


class DataLoader(Loader[Any], Linked, torch.utils.data.DataLoader[Any]):
    """`al.Loader`'s batches as tensors, in a `torch.utils.data.DataLoader`.

    Under `torch.distributed`, Lightning, Fabric and Accelerate it gives each rank its own rows,
    and needs no sampler. Strings stay lists.

    Examples:
        >>> data = al.from_arrays({"x": np.arange(6) * 10})
        >>> [batch["x"] for batch in DataLoader(data, batch_size=4)]
        [tensor([ 0, 10, 20, 30]), tensor([40, 50])]

    Args:
        dataset: A `Dataset`, or anything with `__len__` and `__getitem__` that gives dicts.
        batch_size: The rows in a batch of this rank. Give this or `global_batch_size`.
        shuffle: Whether each epoch has a new random order. The default is False.
        device: Where batches arrive. It is the CPU unless Accelerate prepares the loader. "cuda"
            means the GPU that the script has set, or else that of `LOCAL_RANK`.
        normalize_on_device: Whether a trailing `Normalize`, with any `RandomErasing`, MixUp and
            CutMix after it, runs on the device, so that only bytes travel. The result has the same
            bits. By default it does on any device but the CPU.
        memory_format: `torch.channels_last` gives tensors of four axes that layout, and
            `torch.channels_last_3d` those of five. Images that end in `ChannelsFirst` are written
            that way from the start.
        rank: This process's number. It defaults to that in `process_group`, the trainer or the job.
        world_size: The number of ranks. Give it together with `rank`.
        process_group: The data-parallel group, if that is not the whole job.
        pin_memory: Whether to page-lock batches that stay on the CPU. With `device="cuda"` the
            loader does what is needed by itself.
        persistent_workers: Whether the workers go on from one loop to the next.
        sampler: Refused, with what to write instead.
        batch_sampler: Likewise.
        generator: Likewise.
        multiprocessing_context: Changes nothing, since workers are always fresh processes.
        pin_memory_device: Changes nothing.
        in_order: Changes nothing, since batches always come in order.
        **options: The other arguments of `al.Loader`.
    """

    # Accelerate saves the state of a loader that says so, and scripts read where a pass stands.
    use_stateful_dataloader, end_of_dataloader = True, False
    _index_log: Any = None  # Where Lightning's prediction writers look for each batch's indices.
    _measured_with: int | None = None  # The global batch size when `len` was last read.
    _may_have_new_trainer = _was_given_an_epoch = False

    def __init__(
        self,
        dataset: Indexable,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        device: torch.device | str | int | None = None,
        normalize_on_device: bool | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        pin_memory: bool = False,
        persistent_workers: bool = True,
        sampler: None = None,
        batch_sampler: None = None,
        generator: None = None,
        multiprocessing_context: object = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        **options: Unpack[Keywords],
    ) -> None:
        internals.forget_arguments(self)
        if isinstance(multiprocessing_context, _Original):
            self._become_copy(multiprocessing_context.loader, batch_sampler)
            return
        for name, value in zip(_INSTEAD, (sampler, batch_sampler, generator), strict=True):
            if value is not None:
                raise TypeError(f"This loader takes no {name}. {_INSTEAD[name]}")
        if process_group is not None and rank is not None:
            raise ValueError("Give either process_group, or rank and world_size.")
        if memory_format not in (torch.contiguous_format, *RANKS):
            raise ValueError(f"memory_format must be one of {list(RANKS)}, not {memory_format!r}.")
        # Torch's own __init__ would set up samplers and workers that are never used.
        Loader.__init__(
            self, dataset, batch_size, shuffle, rank=rank, world_size=world_size, **options
        )
        self.dataset: Any = dataset  # As given, so that `loader.dataset.size = 288` reaches it.
        self.device = torch.device("cpu" if device is None else device)
        self._device_is_given, self.memory_format = device is not None, memory_format
        self.normalize_on_device, self.process_group = normalize_on_device, process_group
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers
        self.pin_memory_device, self.in_order, self.generator = pin_memory_device, True, None
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"device={device!r} was asked for, but torch finds no CUDA device.")
        self._change()
        self._DataLoader__initialized = True  # From here torch refuses a new batch_size.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        stream = self._trainer().watch(self, Batches(self))
        return stream if self.persistent_workers else self._closing(stream)

    def __len__(self) -> int:
        length = super().__len__()
        self._measured_with = self._bind().sampler.schedule.setting.batching.size
        return length

    _settable = (*_ADJUSTABLE, "batch_size", "drop_last", "worker_init_fn")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _ADJUSTABLE and self._DataLoader__initialized:
            if name == "num_workers" and self.options.workers is not None:
                self._change(workers=with_count(self.options.workers, value))
            else:
                self._change(**{name: value})

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_cuda", "_link")}

    # Torch's attributes. The samplers are made on demand: kept, they would form a cycle with the
    # loader, and its workers would outlive it.

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        whole = self.options.global_batch_size or 0
        return self.options.batch_size or whole // self._placement().processes

    @property
    def sampler(self) -> LoaderSampler:  # type: ignore[override]
        return LoaderSampler(self)

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        if self._index_log is not None:
            return self._index_log
        return BatchSampler(self.sampler, self.batch_size, self.drop_last)

    # Trainers read the next three while they set a loader up. None of them may raise an
    # AttributeError, which a trainer would take to mean that the attribute is missing.

    @property
    def worker_init_fn(self) -> Callable[[int], Any] | None:
        """What each worker calls as it starts, with its number."""
        self._may_have_new_trainer = True
        return self.options.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Callable[[int], Any] | None) -> None:
        if not lightning.is_worker_seeding(function):  # The loader seeds each sample itself.
            self._change(worker_init_fn=function)

    @property  # type: ignore[misc]
    def multiprocessing_context(self) -> Any:
        """None, since workers are always fresh processes.

        A trainer that builds another loader from this one passes this attribute on to it.
        """
        if lightning.running_trainer() is not None:
            return _Original(self)
        if internals.accelerate_is_running():
            raise TypeError(
                "Accelerate would replace this loader with a stock one, which repeats its "
                "augmentations and may shard the data twice. Pass it to accelerator.prepare(), "
                "and leave out skip_first_batches: save_state() saves a prepared loader's "
                "position, and after load_state() the loader itself goes on from there."
            )
        return None

    @property
    def _is_accelerate_prepared(self) -> bool:
        """True, or `prepare` would swap this for a stock loader and shard that again."""
        self._may_have_new_trainer = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` sets this when it has finished."""
        self._may_have_new_trainer = False
        accelerate.join_its_accelerator(self)

    def _trainer(self) -> Link:
        """The link to the trainer, which is looked for anew after each sign of one."""
        if self._may_have_new_trainer:
            self._may_have_new_trainer = False
            try:
                if (accelerator := accelerate.accelerator_of(self)) is not None:
                    accelerate.join(self, accelerator)
                else:
                    self._link = lightning.link_for(self) or self._link
            except BaseException:
                self._may_have_new_trainer = True  # Trainers swallow some errors from `len`.
                raise
        return self._link

    def _set_epoch_by_sampler(self, epoch: int) -> None:
        self._may_have_new_trainer |= not self._was_given_an_epoch
        self._was_given_an_epoch = True
        self._trainer().set_epoch(self, epoch)

    def _state_one_batch_ago(self) -> dict[str, Any]:
        return save_state(self._progress.before, self._bind().identity)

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

    def _become_copy(self, other: "DataLoader", batch_sampler: Any) -> None:
        """Become the copy of `other` that Lightning makes to overfit or to predict."""
        vars(self).update(other.__getstate__())
        internals.forget_arguments(self)
        if isinstance(batch_sampler.sampler, torch.utils.data.SequentialSampler):
            self.options = replace(other.options, shuffle=False)
        else:
            rule = None if other.drop_last else other.options.last_batch
            self.options = replace(other.options, drop_last=False, last_batch=rule)
            self._index_log = batch_sampler
        self._may_have_new_trainer = True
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
        link = self._trainer()
        if self._ranks or not self.options.shard:
            return cast(Ranks, super()._placement())
        if link.ranks and self.process_group is None:
            return Ranks(*link.ranks)
        if not is_distributed():
            return Ranks(0, 1)
        if (rank := torch.distributed.get_rank(self.process_group)) < 0:
            raise ValueError(
                f"Rank {torch.distributed.get_rank()} is not in this process_group. Pass the group "
                "that it belongs to."
            )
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

    def _channels_last(self) -> bool:
        return self.memory_format in RANKS

    def _sends_ahead(self) -> bool:
        return self.device.type == "cuda"

    def _send(self, batch: Any, width: int, memory: handle.SlotMemory | None) -> Any:
        if self.device.type == "cuda":
            return self._cuda.send(batch, memory, self._bind().prefetch_bytes)
        is_cpu = self.device.type == "cpu"
        batch = to_device(batch, lambda t: t if is_cpu else t.to(self.device), self.memory_format)
        pins = is_cpu and self.pin_memory and torch.cuda.is_available()
        return map_tensors(_pinned, batch) if pins else batch

    def _receive(self, sent: Any) -> Any:
        return self._cuda.receive(sent) if self.device.type == "cuda" else sent

    @cached_property
    def _cuda(self) -> CudaTransfer:
        index = own_gpu() if self.device.index is None else self.device.index
        return CudaTransfer(torch.device("cuda", index), self.memory_format)


def _pinned(_: Any, leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
