"""The trainer's handle on one worker process, and on the slots that it writes batches to."""

import mmap
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from typing import Any

from anyloader.batch.rows import NO_SAMPLE
from anyloader.loader.workers import transport
from anyloader.loader.workers.memory import anonymous_file
from anyloader.loader.workers.transport import CELLS, HEARTBEAT, SAMPLE

_START = """
import sys
descriptors, sys.path[:] = map(int, sys.argv[1:4]), sys.argv[4:]
del sys.argv[1:]
from anyloader.loader.workers.process import main
main(*descriptors)
"""

# The pool is the parallelism, and accelerators are the trainer's.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
# By default glibc gives each image's buffers back to the kernel, and faults them in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Allowed on top of the timeout, for importing the pipeline.
_START_UP_SECONDS = 60


class SlotMemory(mmap.mmap):
    """The trainer's view of a slot. An adapter may tie resources to it through `attached`."""

    attached: Any = None

    def __del__(self) -> None:
        self.attached = None  # Released first, while the memory is still mapped.


class Worker:
    def __init__(self, number: int, job_descriptor: int, job: transport.Extents) -> None:
        self.number = number
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(None)  # Whatever socket.setdefaulttimeout says.
        theirs.settimeout(None)
        cells = anonymous_file()
        try:
            os.ftruncate(cells, 8 * CELLS)
            self.cells: Any = memoryview(mmap.mmap(cells, 0)).cast("q")
            self.cells[SAMPLE] = NO_SAMPLE
            descriptors = (theirs.fileno(), job_descriptor, cells)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_ALLOCATOR | os.environ | _ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the trainer to handle.
            )
        finally:
            theirs.close()
            os.close(cells)
        self.queue: deque[Any] = deque()  # Tasks sent and not answered, oldest first.
        self.mappings: dict[int, SlotMemory] = {}
        # Finalizers append to this, from any thread. The newest is reused first: it is warmest.
        self.free_slots: deque[int] = deque()
        self._slots = 0
        self._pulse = (-1, 0.0)
        self.send((number, job))

    def take_slot(self) -> int:
        if self.free_slots:
            return self.free_slots.pop()
        self._slots += 1
        return self._slots

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # A death is noticed, and dealt with, when reading.
            transport.send(self.channel, message)

    def receive(self) -> transport.Reply:
        """The answer to the oldest task. Raises EOFError if the process has died."""
        reply, descriptors = transport.receive(self.channel)
        for descriptor in descriptors:
            try:
                self.mappings[self.queue[0].slot] = SlotMemory(descriptor, 0)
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
        self.mappings.clear()
        try:
            code = self.process.wait(5)
        except subprocess.TimeoutExpired:  # Stuck in the kernel, as on a dead network mount.
            return "stuck"
        return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}"
