"""The Grain loader and its iterator."""

import json
from collections.abc import Awaitable
from functools import cached_property
from typing import Any, NoReturn, Unpack

from anyloader.core.errors import needs_extra

with needs_extra("jax"):
    import grain
    import jax

from anyloader.adapters.grain.placement import DevicePlacement, Shardings
from anyloader.adapters.grain.processes import ClientPeers
from anyloader.dataset.defaults import Keywords
from anyloader.loader.loader import Batches, Loader
from anyloader.loader.workers import handle


class DataLoader(Loader, grain.IterDataset):
    """`al.Loader`'s batches as global arrays. Each process loads only the rows it addresses.

    `sharding` is one `NamedSharding`, trimmed to each field's rank, or a dict of them by field.
    By default rows are spread over all devices. `normalize_on_device` leaves a trailing
    `Normalize` to the devices; by default it is on for any but the CPU.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        sharding: Shardings = None,
        normalize_on_device: bool | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        if options.keys() & {"rank", "world_size"}:
            raise TypeError("In JAX, `sharding` decides each process's rows, and not a rank.")
        grain.IterDataset.__init__(self)
        Loader.__init__(self, data, batch_size, shuffle, **options)
        self.sharding = sharding
        self.normalize_on_device = normalize_on_device

    def __iter__(self) -> "DatasetIterator":
        return DatasetIterator(self)

    __str__ = Loader.__repr__  # Grain's own gives only the class.

    def __getstate__(self) -> dict[str, Any]:
        return {n: value for n, value in super().__getstate__().items() if n != "_devices"}

    def mp_prefetch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This loader has worker processes of its own. Give it num_workers.")

    @cached_property
    def _devices(self) -> DevicePlacement:
        # Not in __init__: touching devices before jax.distributed.initialize would break it.
        return DevicePlacement(self.sharding, self.options.shard)

    def _placement(self) -> DevicePlacement:
        return self._devices

    def _described(self) -> dict[str, Any]:
        return {"sharding": self.sharding}

    def _peers(self) -> ClientPeers | None:
        return ClientPeers(self._devices.members) if jax.distributed.is_initialized() else None

    def _normalizes_on_device(self) -> bool:
        chosen = self.normalize_on_device
        return self._devices.platform != "cpu" if chosen is None else chosen

    def _sends_ahead(self) -> bool:
        return self._devices.platform != "cpu"  # CPU devices use the batch where it lies.

    def _send(self, batch: Any, width: int, memory: handle.SlotMemory | None) -> Any:
        return self._devices.put(batch, width)


class DatasetIterator(Batches, grain.DatasetIterator):
    """One pass. Its state is the loader's, so Orbax can save it and any loader can load it."""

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
