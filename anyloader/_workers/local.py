"""Workers that are child processes of this one."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from anyloader._workers import transport
from anyloader._workers.handle import Launcher, Worker, open_channel
from anyloader._workers.memory import SharedMapping, anonymous_file
from anyloader._workers.snapshot import WORKER_ENVIRONMENT, Snapshot
from anyloader._workers.transport import CANCELLED_BELOW, CELLS, HEARTBEAT, SAMPLE
from anyloader._workers.work import NO_SAMPLE

_START = """
import sys
numbers, sys.path[:] = [*map(int, sys.argv[1:4])], sys.argv[4:]
from {module} import main
main(*numbers)
"""

# By default glibc gives each image's buffers back to the kernel, and faults them in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class LocalWorker(Worker):
    """One worker process. This process keeps a single descriptor open for it.

    Args:
        number: Its place in the pool.
        module: The module whose `main` it runs.
        inherited: More descriptors for it to keep open.
    """

    def __init__(
        self, number: int, module: str = "anyloader._workers.process", inherited: Sequence[int] = ()
    ) -> None:
        ours, theirs = open_channel()
        super().__init__(number, ours)
        cells = anonymous_file()
        try:
            os.ftruncate(cells, 8 * CELLS)
            self._cells: Any = memoryview(SharedMapping(cells)).cast("q")
            self._cells[SAMPLE] = NO_SAMPLE
            descriptors = (theirs.fileno(), cells)
            arguments = map(str, (number, *descriptors, *sys.path))
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START.format(module=module), *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=(*descriptors, *inherited),
                env=_ALLOCATOR | os.environ | WORKER_ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the trainer to handle.
            )
        finally:
            theirs.close()
            os.close(cells)

    def load(self, snapshot: Snapshot) -> None:
        self.send(*snapshot.message)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        if self.is_alive:
            with suppress(ConnectionError):
                transport.send(self.channel, message, descriptors)

    def cancel_below(self, number: int) -> None:
        self._cells[CANCELLED_BELOW] = max(self._cells[CANCELLED_BELOW], number)

    def pulse(self) -> tuple[int, int]:
        return self._cells[SAMPLE], self._cells[HEARTBEAT]

    def kill(self) -> None:
        self.channel.close()
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> str:
        try:
            code = self.process.wait(5)
        except subprocess.TimeoutExpired:  # Stuck in the kernel, as on a dead network mount.
            return "stuck"
        return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit status {code}"


class LocalLauncher(Launcher):
    def __init__(self, count: int) -> None:
        self.count = count

    def start(self, number: int) -> LocalWorker:
        return LocalWorker(number)
