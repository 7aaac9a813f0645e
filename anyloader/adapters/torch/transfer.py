"""Turning a batch into tensors on a device, and doing so on CUDA without holding up the trainer."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyloader.batch.collate import Unnormalized
from anyloader.core.trees import Path, map_leaves
from anyloader.loader.workers.handle import SlotMemory
from anyloader.loader.workers.memory import address

# Copies that may be under way at once. Each keeps its batch's host memory from being reused.
_MAX_IN_FLIGHT = 4
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


def to_device(batch: Any, move: Callable[[Any], Any]) -> Any:
    """`batch` with each array as a tensor on the same memory, passed through `move`."""

    def convert(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, Unnormalized):
            images, table = (move(torch.from_numpy(each)) for each in (leaf.images, leaf.table))
            return _look_up(images, table, leaf.channel_axis)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            usable = (
                leaf.flags.c_contiguous
                and leaf.flags.writeable
                and min(leaf.strides, default=0) >= 0
            )
            return move(torch.from_numpy(leaf if usable else leaf.copy()))
        # What a collate_fn made: tensors, and objects such as packed sequences or graphs.
        return move(leaf) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(convert, batch)


def _look_up(images: torch.Tensor, table: torch.Tensor, channel_axis: int) -> torch.Tensor:
    """Finish a `Normalize`. A table gives the same bits everywhere; arithmetic would not."""
    offsets = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=images.device)
    places = images + offsets.view(-1, *[1] * (images.ndim - 1 - channel_axis))
    return table.view(-1).index_select(0, places.view(-1)).view(images.shape)


class _Pinned:
    """Keeps a worker's slot page-locked, so that the GPU reads batches straight from it."""

    def __init__(self, memory: SlotMemory) -> None:
        self.start = address(np.frombuffer(memory, np.uint8))
        runtime = torch.cuda.cudart()
        self.locked = int(runtime.cudaHostRegister(self.start, len(memory), _PORTABLE)) == 0
        self.size = len(memory) if self.locked else 0
        if self.locked:
            weakref.finalize(self, runtime.cudaHostUnregister, self.start).atexit = False
        else:
            _forget_last_error()

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.start < self.size


def _forget_last_error() -> None:
    """CUDA reports a refused call once more at the next kernel launch. Let that be ours."""
    try:
        torch.zeros(1, device="cuda").add_(1)
    except RuntimeError:
        return


class CudaTransfer:
    """Copies batches on a side stream, and keeps their host memory until the GPU has read it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._in_flight: deque[tuple[torch.cuda.Event, Any]] = deque()
        weakref.finalize(self, _drain, self._in_flight).atexit = False

    def send(self, batch: Any, memory: SlotMemory | None) -> tuple[Any, torch.cuda.Event]:
        flights = self._in_flight
        while flights and (len(flights) >= _MAX_IN_FLIGHT or flights[0][0].query()):
            flights[0][0].synchronize()
            flights.popleft()
        with torch.cuda.stream(self._stream):
            if memory is not None and memory.attached is None:
                memory.attached = _Pinned(memory)
            pinned = None if memory is None else memory.attached

            def move(value: Any) -> Any:
                if not isinstance(value, torch.Tensor):
                    return value
                if value.is_cpu and not (pinned and pinned.holds(value)):
                    value = value.pin_memory()
                return value.to(self._device, non_blocking=True)

            try:
                moved = to_device(batch, move)
            finally:
                flights.append((done := self._stream.record_event(), batch))
        return moved, done

    def receive(self, sent: tuple[Any, torch.cuda.Event]) -> Any:
        batch, done = sent
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)

        def claim(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value.to(
                    self._device
                )  # Its tensors are out of sight: move it on this stream.
            value.record_stream(stream)  # Or the side stream could reuse its memory too soon.
            return value

        return to_device(batch, claim)


def _drain(flights: deque[tuple[torch.cuda.Event, Any]]) -> None:
    for done, _ in flights:
        done.synchronize()
    flights.clear()
