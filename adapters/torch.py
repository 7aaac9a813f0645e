"""A `torch.utils.data.DataLoader` whose batches are tensors on the chosen device."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Unpack

from anyloader.errors import needs_extra

with needs_extra("torch"):
    import torch

from anyloader.adapters.torch_transfer import CudaTransfer, to_device
from anyloader.loader import Batches, Loader
from anyloader.options import Keywords
from anyloader.sampler.batching import Ranks
from anyloader.workers.handle import Mapping


class DataLoader(Loader, torch.utils.data.DataLoader):
    """`al.Loader`'s batches as tensors.

    `rank` and `world_size` default to those of torch's process group. `device="cuda"` means
    this rank's GPU. `normalize_on_device` leaves a trailing `Normalize` to the device, so that
    a quarter of the bytes travel; by default it is on for any device but the CPU.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        device: torch.device | str | int = "cpu",
        normalize_on_device: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        # Torch's own __init__ would set up samplers and workers that are never used.
        Loader.__init__(
            self, dataset, batch_size, shuffle, rank=rank, world_size=world_size, **options
        )
        self.dataset: Any = self.data
        self.batch_size = self.options.batch_size
        self.drop_last = self.options.last_batch_rule == "drop"
        self.device = torch.device(device)
        self.normalize_on_device = normalize_on_device
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"device={device!r} was asked for, but torch finds no CUDA device.")

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return Batches(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cuda"}

    def _placement(self) -> Ranks:
        if not self.options.shard:
            return Ranks(0, 1)
        if self._ranks:
            return self._ranks
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return Ranks(0, 1)

    def _normalizes_on_device(self) -> bool:
        chosen = self.normalize_on_device
        return self.device.type != "cpu" if chosen is None else chosen

    def _sends_ahead(self) -> bool:
        return self.device.type == "cuda"

    def _send(self, batch: Any, width: int, memory: Mapping | None) -> Any:
        if self.device.type == "cuda":
            return self._cuda.send(batch, memory)
        if self.device.type == "cpu":
            return to_device(batch, lambda tensor: tensor)
        return to_device(batch, lambda tensor: tensor.to(self.device))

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
