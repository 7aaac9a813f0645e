"""The life of a worker process: load the pipeline, then make batches until the trainer is gone."""

import gc
import os
import select
import signal
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from anyloader._batch.rows import NO_SAMPLE
from anyloader._core.errors import bad_sample
from anyloader._loader.workers import pickling, transport
from anyloader._loader.workers.memory import Arena, OverLimit, SharedMapping
from anyloader._loader.workers.snapshot import Job, Load, Receiver
from anyloader._loader.workers.transport import (
    CANCELLED_BELOW,
    HEARTBEAT,
    SAMPLE,
    Forget,
    Raised,
    Reply,
    Task,
)


class _Cancelled(BaseException):
    """The trainer no longer wants this batch."""


def main(number: int, channel_descriptor: int, cells_descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel = socket.socket(fileno=channel_descriptor)
    channel.set_inheritable(False)  # A child that held it open would hide this process's death.
    threading.Thread(target=_exit_with_trainer, args=(channel,), daemon=True).start()
    cells = memoryview(SharedMapping(cells_descriptor)).cast("q")
    arenas: defaultdict[int, Arena] = defaultdict(Arena)
    receiver = Receiver()
    job: Job | Raised | None = None
    try:
        while True:
            message, descriptors = transport.receive(channel)
            if isinstance(message, Load):
                cells[HEARTBEAT] = 0  # Loading gets the extra time that starting up does.
                if job is not None:
                    job = None
                    gc.collect()  # Closes the old dataset's files. LMDB cannot open one twice.
                    gc.freeze()  # What is left is mostly modules, which need no second look.
                job = _load(receiver, message, descriptors, number)
            elif isinstance(message, Forget):
                arenas.pop(message.slot, None)
            else:
                assert job is not None
                _answer(channel, job, message, arenas[message.slot], cells)
    except (EOFError, ConnectionError):
        os._exit(0)


def _exit_with_trainer(channel: socket.socket) -> None:
    """End this process when the trainer's side closes, even in the middle of a stuck sample."""
    poller = select.poll()
    poller.register(channel, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _load(
    receiver: Receiver, message: Load, descriptors: Sequence[int], number: int
) -> Job | Raised:
    try:
        job = receiver.take(message, descriptors)
        if job.worker_init_fn:
            job.worker_init_fn(number)
    except Exception as error:
        error.add_note("While a worker was starting. With num_workers=0, none is needed.")
        return Raised(error)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return job


def _answer(
    channel: socket.socket, job: Job | Raised, task: Task, arena: Arena, cells: Any
) -> None:
    size = arena.size
    arena.clear(task.allowance)
    try:
        extents = _make(job, task, arena, cells)
    except (_Cancelled, OverLimit):
        extents = None
    sys.stdout.flush()
    # After a cancelled task too, so that the trainer's mapping never falls behind.
    grown = [arena.descriptor] if arena.size != size else []
    transport.send(channel, Reply(extents, arena.used, arena.needed), grown)


def _make(job: Job | Raised, task: Task, arena: Arena, cells: Any) -> pickling.Extents:
    """Pickle the task's batch into `arena`, or else the error that came in its place."""
    if isinstance(job, Raised):
        return pickling.dump(job, arena)

    def heartbeat(index: int) -> None:
        if task.number < cells[CANCELLED_BELOW]:
            raise _Cancelled
        cells[SAMPLE] = index
        cells[HEARTBEAT] += 1
        if index in task.deadly:
            raise bad_sample(
                job.maker.data._reader.describe(index), "it keeps killing worker processes"
            )

    try:
        heartbeat(NO_SAMPLE)
        job.sampler.schedule.read_ahead(*task.at, task.rows)
        made = job.maker.build(job.sampler.plan(*task.at), task.rows, arena.empty, heartbeat)
        return pickling.dump(made, arena)
    except Exception as error:
        return pickling.dump(Raised(error), arena)
    finally:
        cells[SAMPLE] = NO_SAMPLE
