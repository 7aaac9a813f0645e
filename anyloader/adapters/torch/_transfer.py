"""Copying batches to a CUDA device without holding up the trainer."""

import os
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from anyloader._core.trees import PLAIN_TYPES, Path, is_flat_list
from anyloader._media.unnormalized import Unnormalized
from anyloader._workers.handle import SlotMemory
from anyloader._workers.memory import address
from anyloader.adapters.torch._tensors import is_plain_tensor, map_tensors, to_device

# Copies that may be under way at once. Each keeps its batch's host memory from being reused.
_MAX_IN_FLIGHT = 4
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.

Sent = tuple[Any, "torch.cuda.Event"]


def own_gpu() -> int:
    """The GPU that "cuda" means: the one that the script has set, or else that of `LOCAL_RANK`."""
    local = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    if not torch.cuda.is_initialized():  # `set_device` would have initialised it.
        return local
    current = torch.cuda.current_device()
    # Zero is also current in a script that set no device, and moved its model to its own GPU.
    return local if current == 0 and torch.cuda.memory_allocated(local) else current


class _Pinned:
    """Keeps a worker's slot page-locked, so that the GPU reads batches straight from it."""

    def __init__(self, memory: SlotMemory, device: torch.device) -> None:
        self.start = address(np.frombuffer(memory, np.uint8))
        runtime = torch.cuda.cudart()
        self.locked = int(runtime.cudaHostRegister(self.start, len(memory), _PORTABLE)) == 0
        self.size = len(memory) if self.locked else 0
        if self.locked:
            weakref.finalize(self, _unregister, os.getpid(), self.start, device).atexit = False
        else:
            _forget_last_error(device)

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.start < self.size


def _unregister(owner: int, start: int, device: torch.device) -> None:
    if os.getpid() == owner:  # CUDA cannot be used in a forked child.
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(start)


def _forget_last_error(device: torch.device) -> None:
    """CUDA reports a refused call once more at the next kernel launch. Let that be ours."""
    try:
        torch.ones(1).to(device).add_(1)
    except RuntimeError:
        return


class CudaTransfer:
    """Copies batches on a side stream, and keeps their host memory until the GPU has read it.

    Every CUDA call is made with `device` current, since any other would start a context on GPU 0.

    Args:
        device: The GPU, with its index.
        memory_format: The layout of the batches' images.
    """

    def __init__(self, device: torch.device, memory_format: torch.memory_format) -> None:
        self._device, self._memory_format = device, memory_format
        with torch.cuda.device(device):
            self._stream = torch.cuda.Stream(device)
        self._in_flight: deque[tuple[torch.cuda.Event, Any]] = deque()
        self._pinned: weakref.WeakSet[_Pinned] = weakref.WeakSet()
        weakref.finalize(self, _drain, os.getpid(), self._in_flight).atexit = False

    def send(self, batch: Any, memory: SlotMemory | None, budget: int) -> Sent:
        """Start the copies of `batch`, which may lie in `memory`.

        Slots are page-locked up to `budget` bytes. A batch in any other is staged by torch.
        """
        # A batch that is sent ahead during an evaluation may be handed to the training after it.
        with torch.inference_mode(False), torch.cuda.device(self._device):
            flights = self._in_flight
            while flights and (len(flights) >= _MAX_IN_FLIGHT or flights[0][0].query()):
                flights[0][0].synchronize()
                flights.popleft()
            with torch.cuda.stream(self._stream):
                pinned = None if memory is None else self._pin(memory, batch, budget)

                def move(value: Any) -> Any:
                    if not (is_plain_tensor(value) and value.is_cpu):
                        return value  # `receive` moves it, on the trainer's stream.
                    if not (pinned and pinned.holds(value)):
                        value = value.pin_memory()
                    return value.to(self._device, non_blocking=True)

                try:
                    moved = to_device(batch, move, self._memory_format)
                finally:
                    flights.append((done := self._stream.record_event(), batch))
        return moved, done

    def receive(self, sent: Sent) -> Any:
        """The batch, ready for use on the stream that is current on the GPU."""
        batch, done = sent
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(done)

            def claim(value: Any) -> Any:
                if not is_plain_tensor(value) or value.device != self._device:
                    return value.to(self._device)
                value.record_stream(stream)  # Or the side stream could reuse its memory too soon.
                return value

            return to_device(batch, claim)

    def _pin(self, memory: SlotMemory, batch: Any, budget: int) -> _Pinned | None:
        """Lock or unlock the slot. No earlier copy reads it, or it would not have been refilled."""
        if _hides_tensors(batch):
            # The user's own copy of one could still be reading locked memory when a worker refills
            # the slot. From memory that is not locked, a copy reads everything before it returns.
            memory.attached = None
        elif not memory.attached and sum(p.size for p in self._pinned) + len(memory) <= budget:
            memory.attached = _Pinned(memory, self._device)
            self._pinned.add(memory.attached)
        return memory.attached


def _hides_tensors(batch: Any) -> bool:
    """Whether `batch` holds any object that `send` does not copy, and that may hold a tensor."""
    hidden = []

    def note(_: Path, leaf: Any) -> Any:
        is_data = isinstance(leaf, np.ndarray | np.generic | Unnormalized) or is_plain_tensor(leaf)
        hidden.append(not (is_data or type(leaf) in PLAIN_TYPES or is_flat_list(leaf)))
        return leaf

    map_tensors(note, batch)
    return any(hidden)


def _drain(owner: int, flights: deque[tuple[torch.cuda.Event, Any]]) -> None:
    for done, _ in flights if os.getpid() == owner else ():
        done.synchronize()
    flights.clear()
