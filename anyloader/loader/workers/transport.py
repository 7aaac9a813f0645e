"""Moving things between processes: small messages by socket, large objects by shared file."""

import io
import os
import pickle
import socket
import struct
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from anyloader.loader.workers.memory import Arena, address
from anyloader.sampler.batching import Rows
from anyloader.sampler.plan import Cursor

# Smaller arrays are copied, so that keeping a batch's labels does not keep its images.
_SHARE_FROM_BYTES = 1 << 16
_LENGTH = struct.Struct("Q")

# Offsets and sizes in a shared file: of each large array, and last of the pickle itself.
Extents = list[tuple[int, int]]

# The int64 cells of the page through which the trainer and one worker watch each other.
SAMPLE, HEARTBEAT, CANCELLED_BELOW, CELLS = range(4)


class Task(NamedTuple):
    number: int
    at: Cursor
    rows: Rows
    slot: int
    deadly: frozenset[int]  # Samples that killed earlier workers.


class Reply(NamedTuple):
    """The answer to a worker's oldest task. A slot that grew sends its descriptor along."""

    extents: Extents | None  # None: cancelled.


class WorkerTraceback(Exception):
    """Shows, as an exception's cause, where it was raised in a worker."""


class Raised:
    """An exception on its way from a worker."""

    def __init__(self, error: BaseException) -> None:
        self.text = "".join(traceback.format_exception(error))
        self.summary = "".join(traceback.format_exception_only(error)).strip()
        try:
            self.pickled = cloudpickle.dumps(error)
        except Exception:
            self.pickled = b""

    def error(self) -> BaseException:
        try:
            error = pickle.loads(self.pickled)
        except Exception:  # Many exceptions cannot be rebuilt from their arguments.
            error = RuntimeError(self.summary)
        error.__cause__ = WorkerTraceback(f"\n{self.text}")
        return error


def send(channel: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    data = pickle.dumps(message)
    data = _LENGTH.pack(len(data)) + data
    # Some libraries make SIGPIPE fatal again, and the other side may be gone.
    flags = getattr(socket, "MSG_NOSIGNAL", 0)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", d)) for d in descriptors]
    if (sent := channel.sendmsg([data], rights, flags)) < len(data):
        channel.sendall(data[sent:], flags)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. Raises EOFError once the other side is gone."""
    try:
        data, descriptors, flags, _ = socket.recv_fds(channel, _LENGTH.size, 1)
        if flags & socket.MSG_CTRUNC:
            raise OSError("Too many open files to receive a batch. Raise `ulimit -n`.")
        (size,) = _LENGTH.unpack(_complete(channel, data, _LENGTH.size))
        return pickle.loads(_complete(channel, b"", size)), descriptors
    except ConnectionError:
        raise EOFError from None


def _complete(channel: socket.socket, data: bytes, size: int) -> bytes:
    while len(data) < size:
        if not (more := channel.recv(size - len(data))):
            raise EOFError
        data += more
    return data


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _reduce_mapped(value)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:  # As an array it travels in shared memory, and not inside the pickle.
                return torch.from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        return super().reducer_override(value)


def _reduce_mapped(array: np.ndarray) -> Any:
    """Pickle a large view of a memory-mapped file as its place in that file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapped = getattr(root, "filename", None) and root.mode != "c"
    if not mapped or array.nbytes < _SHARE_FROM_BYTES or not os.path.exists(root.filename):
        return NotImplemented
    offset = root.offset + address(array) - address(root)
    return _map_again, (str(root.filename), array.shape, array.dtype, offset, array.strides)


def _map_again(
    path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def dump(value: Any, arena: Arena) -> Extents:
    """Pickle `value` into `arena`. Arrays that are already there are not copied."""
    extents: Extents = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _SHARE_FROM_BYTES:
            return True
        extents.append(arena.place(raw))
        return False

    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=is_small).dump(value)
    return [*extents, arena.place(stream.getbuffer())]


def load(memory: np.ndarray, extents: Extents, copy: bool = False) -> Any:
    """What `dump` wrote. Unless copied, its large arrays are views that keep `memory` alive."""
    *buffers, pickled = (memory[offset : offset + size] for offset, size in extents)
    return pickle.loads(pickled.data, buffers=[each.copy() if copy else each for each in buffers])
