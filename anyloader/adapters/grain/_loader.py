"""The Grain loader and its iterator."""

import json
from collections.abc import Awaitable
from functools import cached_property
from typing import Any, NoReturn, Unpack

from anyloader._core.errors import check_integer, needs_extra
from anyloader._dataset.wrap import Indexable

with needs_extra("jax"):
    import grain
    import jax

from anyloader._dataset.defaults import Keywords
from anyloader._loader.engine import Engine
from anyloader._loader.loader import Batches, Loader
from anyloader._workers import handle
from anyloader.adapters.grain._placement import DevicePlacement
from anyloader.adapters.grain._processes import ClientPeers
from anyloader.adapters.grain._shardings import FieldShardings, Shardings, current_mesh
from anyloader.sampler._plan import Cursor
from anyloader.transforms._base import require_field

_BY_SHARDING = "In JAX, `sharding` decides each process's rows."
_INSTEAD = {
    **dict.fromkeys(("rank", "world_size", "shard_options"), _BY_SHARDING),
    **dict.fromkeys(("operations", "transformations"), "Pass data.map(...) as the data."),
    "worker_count": "Pass num_workers.",
    "worker_buffer_size": "Pass prefetch_factor.",
    "read_options": "Pass num_workers and prefetch_factor.",
    "drop_remainder": "Pass drop_last.",
    "sampler": "Pass shuffle, seed and num_epochs, or an order.",
}


class DataLoader(Loader[Any], grain.IterDataset):
    """`al.Loader`'s batches as global `jax.Array`s. Each process loads only the rows it addresses.

    It is a `grain.IterDataset`, so Grain's transformations chain on it and Orbax saves its
    iterators. Strings stay lists on the host. Unless `jax_enable_x64` is on, 64-bit fields become
    32-bit, and a value that does not fit is an error.

    Args:
        data: A `Dataset`, or anything with `__len__` and `__getitem__` that gives dicts.
        batch_size: The rows in a step for each process. Give this or `global_batch_size`.
        shuffle: Whether each epoch has a new random order. The default is False.
        sharding: A `NamedSharding`, which is trimmed to each field's rank, or a dict or other tree
            of them by field. A field that the tree leaves out has its rows sharded as the first
            entry's. A bare `PartitionSpec` refers to the mesh of `jax.set_mesh`. By default, rows
            are spread over all devices.
        microbatches: Gives each array of B rows the shape (microbatches, B / microbatches, ...),
            for `jax.lax.scan`. `sharding` then applies from the second axis.
        normalize_on_device: Whether a trailing `Normalize`, with any `RandomErasing`, MixUp and
            CutMix after it, runs on the devices, so that only bytes travel. The result has the same
            bits. By default it does on GPUs.
        **options: The other arguments of `al.Loader`, except `rank` and `world_size`.

    Examples:
        >>> import jax
        >>> data = al.image_folder("photos").map(T.CenterCrop(32))
        >>> rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
        >>> batch = DataLoader(data, global_batch_size=8, drop_last=True, sharding=rows).batch_at(0)
        >>> batch["image"].shape, batch["image"].sharding.spec == rows.spec
        ((8, 32, 32, 3), True)
    """

    def __init__(
        self,
        data: Indexable,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        sharding: Shardings = None,
        microbatches: int | None = None,
        normalize_on_device: bool | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        for name in sorted(options.keys() & _INSTEAD.keys()):
            raise TypeError(f"This loader takes no {name}. {_INSTEAD[name]}")
        grain.IterDataset.__init__(self)
        Loader.__init__(self, data, batch_size, shuffle, **options)
        self.sharding, self.normalize_on_device = sharding, normalize_on_device
        self.microbatches = (
            None if microbatches is None else check_integer("microbatches", microbatches, 1)
        )
        self._mesh = current_mesh()

    def __iter__(self) -> "DatasetIterator":
        return DatasetIterator(self)

    __str__ = Loader.__repr__  # Grain's own gives only the class.

    def __getstate__(self) -> dict[str, Any]:
        return {n: value for n, value in super().__getstate__().items() if n != "_devices"} | {
            "_mesh": None
        }

    @property
    def element_spec(self) -> Any:
        """The first batch as a tree of `jax.ShapeDtypeStruct`s with shardings, for `jit.lower`.

        It loads one sample in this process, or one batch if there is a `collate_fn`, and neither
        starts workers nor moves the loader. Strings have the dtype `object`. Later batches differ
        where the data makes them, as buckets and a short last batch do.
        """
        engine = self._bind()
        plan = engine.sampler.plan(*engine.sampler.seek(Cursor(0, 0))[0])
        rows = self._devices.rows(width := len(plan.indices))
        rows = rows if self.options.collate_fn else rows[:1]
        batch = engine.maker.build(plan, rows).batch
        if (names := self.options.as_tuple) is not None:
            batch = {name: require_field(batch, name, "as_tuple") for name in names}
        return self._finish(self._devices.describe(batch, width, len(rows)))

    _element_spec = element_spec  # What `grain.experimental.get_element_spec` reads.

    def mp_prefetch(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, since the loader has worker processes of its own."""
        raise TypeError("This loader has worker processes of its own. Give it num_workers.")

    @cached_property
    def _devices(self) -> DevicePlacement:
        # Not in __init__: touching devices before jax.distributed.initialize would break it.
        shard, mesh = self.options.shard, self._mesh or current_mesh()
        devices = jax.devices() if shard else jax.local_devices()
        shardings = FieldShardings(self.sharding, mesh, devices, self.options.as_tuple)
        return DevicePlacement(shardings, shard, self.microbatches, len(self.data))

    def _placement(self) -> DevicePlacement:
        return self._devices

    def _bind(self) -> Engine:
        try:
            return super()._bind()
        except ValueError as error:
            if self.microbatches:
                error.add_note(
                    f"Each of the {self.microbatches} microbatches is sharded by itself."
                )
            raise

    def _described(self) -> dict[str, Any]:
        return {"sharding": self.sharding, "microbatches": self.microbatches}

    def _peers(self) -> ClientPeers | None:
        return ClientPeers(self._devices.members) if jax.distributed.is_initialized() else None

    def _normalizes_on_device(self) -> bool:
        # It is a look-up in a table, which TPUs do slowly.
        usual = self._devices.platform == "gpu" and not self._devices.is_host_memory
        return usual if self.normalize_on_device is None else self.normalize_on_device

    def _sends_ahead(self) -> bool:
        return self._devices.platform != "cpu"  # CPU devices use the batch where it lies.

    def _send(self, batch: Any, width: int, memory: handle.SlotMemory | None) -> Any:
        return self._devices.put(batch, width)


class DatasetIterator(Batches, grain.DatasetIterator):
    """One loop over a `DataLoader`, as `iter(loader)` returns it.

    Its state is the loader's, so Orbax can save it and any loader can load it.

    Args:
        loader: The loader.

    Attributes:
        get_state: Returns where the iterator stands, in the form of the loader's `state_dict`.
        set_state: Moves the iterator to such a state.

    Examples:
        >>> batches = iter(DataLoader(al.from_arrays({"x": np.arange(16)}), 8))
        >>> batch = next(batches)
        >>> batches.get_state()["position"]
        8
    """

    def __init__(self, loader: DataLoader) -> None:
        grain.DatasetIterator.__init__(self)
        Batches.__init__(self, loader)

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax. Grain's own would look for a file of this process and process count."""

        async def read() -> None:
            for file in directory.glob("process_0-of-*.json"):
                return self.set_state(json.loads(file.read_text()))
            raise FileNotFoundError(f"{directory} holds no saved state of a Grain iterator.")

        return read()

    def start_prefetch(self) -> None:
        """Workers start at the first `next`, which is when the pass takes its epoch."""

    def close(self) -> None:
        """Workers belong to the loader, and go on to its next pass. `loader.close()` ends them."""
