"""The trainer's handle on one worker process, and on the slots that it writes batches to."""

import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from anyloader._batch.rows import NO_SAMPLE
from anyloader._loader.workers import transport
from anyloader._loader.workers.memory import SharedMapping, anonymous_file
from anyloader._loader.workers.snapshot import WORKER_ENVIRONMENT
from anyloader._loader.workers.transport import CELLS, HEARTBEAT, SAMPLE

_START = """
import sys
numbers, sys.path[:] = [*map(int, sys.argv[1:4])], sys.argv[4:]
from anyloader._loader.workers.process import main
main(*numbers)
"""

# By default glibc gives each image's buffers back to the kernel, and faults them in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Allowed on top of the timeout, for importing the pipeline.
_START_UP_SECONDS = 60


class SlotMemory(SharedMapping):
    """The trainer's view of a slot. An adapter may tie resources to it through `attached`."""

    attached: Any = None

    def __del__(self) -> None:
        self.attached = None  # Released first, while the memory is still mapped.


_channels: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_channels() -> None:
    """Workers end when the trainer's side closes, which a forked child must not put off."""
    for channel in _channels:
        channel.close()


os.register_at_fork(after_in_child=_close_channels)


class Worker:
    """One worker process. The trainer keeps a single descriptor open for it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(None)  # Whatever socket.setdefaulttimeout says.
        theirs.settimeout(None)
        _channels.add(self.channel)
        cells = anonymous_file()
        try:
            os.ftruncate(cells, 8 * CELLS)
            self.cells: Any = memoryview(SharedMapping(cells)).cast("q")
            self.cells[SAMPLE] = NO_SAMPLE
            descriptors = (theirs.fileno(), cells)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (number, *descriptors, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_ALLOCATOR | os.environ | WORKER_ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the trainer to handle.
            )
        finally:
            theirs.close()
            os.close(cells)
        self.queue: deque[Any] = deque()  # Tasks sent and not answered, oldest first.
        self.mappings: dict[int, SlotMemory] = {}
        self._pulse = (-1, 0.0)

    @property
    def is_alive(self) -> bool:
        return self.channel.fileno() >= 0

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        if self.is_alive:
            with suppress(ConnectionError):  # A death is noticed, and dealt with, when reading.
                transport.send(self.channel, message, descriptors)

    def receive(self) -> transport.Reply:
        """The answer to the oldest task. Raises EOFError if the process has died."""
        reply, descriptors = transport.receive(self.channel)
        for descriptor in descriptors:
            try:
                self.mappings[self.queue[0].slot.number] = SlotMemory(descriptor)
            finally:
                os.close(descriptor)
        return reply

    def still_for(self) -> float:
        """For how many seconds it has been seen not to move on to another sample."""
        beat = self.cells[HEARTBEAT]
        if beat != self._pulse[0]:
            self._pulse = (beat, time.monotonic())
        return time.monotonic() - self._pulse[1] - (0 if beat else _START_UP_SECONDS)

    def reset_watch(self) -> None:
        self._pulse = (-1, 0.0)

    def kill(self) -> None:
        """End the process and any that it started. Batches that it made stay good."""
        self.channel.close()
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> str:
        """After `kill`: wait for the process, and say how it ended."""
        try:
            code = self.process.wait(5)
        except subprocess.TimeoutExpired:  # Stuck in the kernel, as on a dead network mount.
            return "stuck"
        return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}"
