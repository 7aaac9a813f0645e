"""The messages between the trainer and a worker, and how they cross a socket."""

import pickle
import socket
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from anyloader._workers.memory import Arena, OverLimit
from anyloader._workers.pickling import Extents

_LENGTH = struct.Struct("Q")
_MAX_DESCRIPTORS = 2

# The int64 cells of the page through which the trainer and one worker watch each other.
SAMPLE, HEARTBEAT, CANCELLED_BELOW, CELLS = range(4)


class Task(NamedTuple):
    """Tells a worker to run one task."""

    number: int
    content: bytes  # Pickled, since it may need modules that only the work brings along.
    slot: int
    allowance: int | None  # The bytes that the result may take, or None for no limit.
    deadly: frozenset[int]  # Samples that killed earlier workers.


class Reply(NamedTuple):
    """The answer to a worker's oldest task. A slot that grew sends its descriptor along."""

    slot: int
    extents: Extents | None  # None if the task was cancelled, or outgrew its allowance.
    used: int  # The bytes of the slot that it may have written to.
    needed: int  # The bytes that the result takes, as far as it got.


class Ready(NamedTuple):
    """Says that a worker which had to wait for room takes tasks from now on."""


class Forget(NamedTuple):
    """Tells a worker to close a slot. There is no reply."""

    slot: int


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

    def error(self, place: str = "") -> BaseException:
        """The exception again. `place` is that of the worker that raised it."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:  # Many exceptions cannot be rebuilt from their arguments.
            error = RuntimeError(self.summary)
        error.__cause__ = WorkerTraceback(f"\n{self.text}")
        if place:
            error.add_note(f"This happened on {place}.")
        return error


def send(channel: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    data = pickle.dumps(message)
    data = _LENGTH.pack(len(data)) + data
    # Some libraries make SIGPIPE fatal again, and the other side may be gone.
    flags = getattr(socket, "MSG_NOSIGNAL", 0)
    packed = struct.pack(f"{len(descriptors)}i", *descriptors)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)] if descriptors else []
    if (sent := channel.sendmsg([data], rights, flags)) < len(data):
        channel.sendall(data[sent:], flags)


def answer(
    channel: socket.socket, task: Task, arena: Arena, write: Callable[[], Extents | None]
) -> None:
    """Reply to `task` with what `write` puts into its slot, whose writing side is `arena`."""
    size = arena.size
    arena.clear(task.allowance)
    try:
        extents = write()
    except OverLimit:
        extents = None
    # After a cancelled task too, so that the trainer's mapping never falls behind.
    grown = [arena.descriptor] if arena.size != size else []
    send(channel, Reply(task.slot, extents, arena.used, arena.needed), grown)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. Raises EOFError once the other side is gone."""
    try:
        data, descriptors, flags, _ = socket.recv_fds(channel, _LENGTH.size, _MAX_DESCRIPTORS)
        if flags & socket.MSG_CTRUNC:
            raise OSError("Too many open files to receive a result. Raise `ulimit -n`.")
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
