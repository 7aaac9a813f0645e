"""The life of a worker process: load the work, then run tasks until the trainer is gone."""

import gc
import os
import pickle
import signal
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from anyloader._core.errors import bad_sample
from anyloader._workers import pickling, transport
from anyloader._workers.memory import Arena, SharedMapping
from anyloader._workers.snapshot import Load, Receiver
from anyloader._workers.transport import CANCELLED_BELOW, HEARTBEAT, SAMPLE, Forget, Raised, Task
from anyloader._workers.work import NO_SAMPLE, Turn, Work


class _Cancelled(BaseException):
    """The trainer no longer wants this result."""


class WorkerProcess:
    """The worker's side of a `LocalWorker`, made from the arguments that it was started with."""

    is_remote = False

    def __init__(self, number: int, channel_descriptor: int, cells_descriptor: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.number, self.channel = number, socket.socket(fileno=channel_descriptor)
        self.channel.set_inheritable(False)  # A child that held it would hide this one's death.
        self.cells: Any = memoryview(SharedMapping(cells_descriptor)).cast("q")
        self.receiver = Receiver()
        self._inbox: SimpleQueue[tuple[Any, list[int]]] = SimpleQueue()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        arenas: defaultdict[int, Arena] = defaultdict(Arena)
        work: Work | Raised | None = None
        while True:
            message, descriptors = self._inbox.get()
            if isinstance(message, Load):
                self.cells[HEARTBEAT] = 0  # Loading gets the extra time that starting up does.
                if work is not None:
                    work = None
                    gc.collect()  # Closes the old dataset's files. LMDB cannot open one twice.
                    gc.freeze()  # What is left is mostly modules, which need no second look.
                work = self._load(message, descriptors)
            elif isinstance(message, Forget):
                arenas.pop(message.slot, None)
            else:
                assert work is not None
                self._answer(work, message, arenas[message.slot])

    def accept(self, message: Any, descriptors: list[int]) -> None:
        """Called in the listening thread with each message."""
        self._inbox.put((message, descriptors))

    def before_reply(self) -> None:
        sys.stdout.flush()

    def explain(self, error: Exception) -> Exception:
        """The error to report for one that was raised while the work was being loaded."""
        error.add_note("While a worker was starting. With num_workers=0, none is needed.")
        return error

    def _listen(self) -> None:
        """Take messages as they come, so that a large task never keeps the trainer waiting.

        This also ends the process when the trainer's side closes, even in a stuck sample.
        """
        try:
            while True:
                self.accept(*transport.receive(self.channel))
        finally:
            os._exit(0)

    def _load(self, message: Load, descriptors: Sequence[int]) -> Work | Raised:
        try:
            work = self.receiver.take(message, descriptors)
            work.start(self.number)
        except Exception as error:
            return Raised(self.explain(error))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return work

    def _answer(self, work: Work | Raised, task: Task, arena: Arena) -> None:
        def write() -> pickling.Extents | None:
            try:
                return self._run(work, task, arena)
            except _Cancelled:
                return None
            finally:
                self.before_reply()

        try:
            transport.answer(self.channel, task, arena, write)
        except ConnectionError:
            os._exit(0)

    def _run(self, work: Work | Raised, task: Task, arena: Arena) -> pickling.Extents:
        """Pickle the task's result into `arena`, or else the error that came in its place."""
        if isinstance(work, Raised):
            return pickling.dump(work, arena)
        cells = self.cells

        def heartbeat(index: int) -> None:
            if task.number < cells[CANCELLED_BELOW]:
                raise _Cancelled
            cells[SAMPLE] = index
            cells[HEARTBEAT] += 1
            if index in task.deadly:
                raise bad_sample(work.describe(index), "it keeps killing worker processes")

        try:
            heartbeat(NO_SAMPLE)
            turn = Turn(arena.empty, heartbeat, self.is_remote)
            return pickling.dump(work.run(pickle.loads(task.content), turn), arena)
        except Exception as error:
            return pickling.dump(Raised(error), arena)
        finally:
            cells[SAMPLE] = NO_SAMPLE


def main(*numbers: int) -> None:
    WorkerProcess(*numbers).serve()
