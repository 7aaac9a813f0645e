"""The life of a worker process: load the pipeline, then build tasks until the trainer is gone."""

import mmap
import os
import select
import signal
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader.batch.maker import BatchMaker
from anyloader.batch.rows import NO_SAMPLE
from anyloader.core.errors import bad_sample
from anyloader.loader.workers import transport
from anyloader.loader.workers.memory import Arena
from anyloader.loader.workers.transport import (
    CANCELLED_BELOW,
    HEARTBEAT,
    SAMPLE,
    Raised,
    Reply,
    Task,
)
from anyloader.sampler.plan import Sampler


@dataclass(frozen=True)
class Job:
    """What every worker of a loader is given, once."""

    sampler: Sampler
    builder: BatchMaker
    worker_init_fn: Callable[[int], Any] | None


class _Cancelled(BaseException):
    """The trainer no longer wants this batch."""


def main(channel_descriptor: int, job_descriptor: int, cells_descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel = socket.socket(fileno=channel_descriptor)
    channel.set_inheritable(False)  # A child that held it open would hide this process's death.
    threading.Thread(target=_exit_with_trainer, args=(channel,), daemon=True).start()
    cells = memoryview(mmap.mmap(cells_descriptor, 0)).cast("q")
    arenas: defaultdict[int, Arena] = defaultdict(Arena)
    try:
        (number, extents), _ = transport.receive(channel)
        job = _load_job(job_descriptor, extents, number)
        while True:
            task, _ = transport.receive(channel)
            arena = arenas[task.slot]
            size = arena.size
            reply = _run(job, task, arena, cells)
            sys.stdout.flush()
            # After a cancelled task too, so that the trainer's mapping never falls behind.
            transport.send(channel, reply, [arena.descriptor] if arena.size != size else [])
    except (EOFError, ConnectionError):
        os._exit(0)


def _exit_with_trainer(channel: socket.socket) -> None:
    """End this process when the trainer's side closes, even in the middle of a stuck sample."""
    poller = select.poll()
    poller.register(channel, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _load_job(descriptor: int, extents: transport.Extents, number: int) -> Job | Raised:
    try:
        # Copy on write: workers share the pipeline's arrays, and still cannot affect each other.
        memory = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
        job = transport.load(memory, extents)
        if job.worker_init_fn:
            job.worker_init_fn(number)
    except Exception as error:
        error.add_note("While a worker was starting. With num_workers=0, none is needed.")
        return Raised(error)
    return job


def _run(job: Job | Raised, task: Task, arena: Arena, cells: Any) -> Reply:
    def heartbeat(index: int) -> None:
        if task.number < cells[CANCELLED_BELOW]:
            raise _Cancelled
        cells[SAMPLE] = index
        cells[HEARTBEAT] += 1
        if index in task.deadly:
            assert isinstance(job, Job)
            raise bad_sample(job.builder.data.describe(index), "it keeps killing worker processes")

    arena.clear()
    if isinstance(job, Raised):
        return Reply(transport.dump(job, arena))
    try:
        heartbeat(NO_SAMPLE)
        job.sampler.schedule.read_ahead(*task.at, task.rows)
        built = job.builder.build(job.sampler.plan(*task.at), task.rows, arena.empty, heartbeat)
        return Reply(transport.dump(built, arena))
    except _Cancelled:
        return Reply(None)
    except Exception as error:
        return Reply(transport.dump(Raised(error), arena))
    finally:
        cells[SAMPLE] = NO_SAMPLE
