"""The pool: keeps a window of upcoming batches in the making, and replaces workers that die.

It has no thread. All of its work happens inside the trainer's calls, because a thread would
compete with the training step for the interpreter.
"""

import logging
import os
import select
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from anyloader.batch.maker import MadeBatch
from anyloader.batch.rows import NO_SAMPLE
from anyloader.loader.workers import transport
from anyloader.loader.workers.handle import SlotMemory, Worker
from anyloader.loader.workers.memory import Arena
from anyloader.loader.workers.process import Job
from anyloader.loader.workers.transport import CANCELLED_BELOW, SAMPLE, Raised, Task
from anyloader.sampler.batching import Rows
from anyloader.sampler.plan import Cursor

# Batches that the trainer may hold in shared memory. Beyond this it gets copies.
_MAX_LENT = 10
# Until one batch has shown how large they are.
_FIRST_WINDOW = 4
# A worker can be killed by chance, so only this many deaths in one place count as a cause.
_DEATHS_PER_SAMPLE = 3
_DEATHS_ELSEWHERE = 6

logger = logging.getLogger("anyloader")

# From a cursor: where the next step starts, this process's rows of it, and the cursor after it.
Locate = Callable[[Cursor], tuple[Cursor, Rows, Cursor]]


@dataclass(eq=False)
class _Ticket:
    """One batch in the window."""

    number: int
    at: Cursor
    rows: Rows
    following: Cursor
    worker: Worker
    slot: int = 0
    done: tuple[SlotMemory, transport.Extents] | Exception | None = None
    deaths: Counter[int] = field(default_factory=Counter)


class Pool:
    """Workers that build the steps after the one last asked for, across the ends of epochs."""

    def __init__(
        self, job: Job, size: int, *, prefetch_factor: int, prefetch_bytes: int, timeout: float
    ) -> None:
        self._describe = job.builder.data.describe
        self._most, self._bytes, self._timeout = size * prefetch_factor, prefetch_bytes, timeout
        self._ahead = min(self._most, _FIRST_WINDOW)
        self._largest = 1
        self._window: deque[_Ticket] = deque()
        self._issued = self._cancelled_below = 0
        self._lent: set[int] = set()
        self._poller = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self.workers: list[Worker] = []
        self._job = Arena()
        self._finalizer = weakref.finalize(self, _shut_down, os.getpid(), self.workers, self._job)
        try:
            self._job_extents = transport.dump(job, self._job)
            self.workers.extend(self._start(number) for number in range(size))
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    def close(self) -> None:
        self._finalizer()
        self._window.clear()

    def prefetch(self, at: Cursor, locate: Locate) -> None:
        """Make the window start with the step at `at`, and fill it."""
        while self._window and self._window[0].at != at:
            self._cancel(self._window.popleft())
        cursor = self._window[-1].following if self._window else at
        while len(self._window) < self._ahead:
            start, rows, cursor = locate(cursor)
            worker = min(self.workers, key=lambda each: len(each.queue))
            self._issued += 1
            self._window.append(ticket := _Ticket(self._issued, start, rows, cursor, worker))
            self._submit(ticket)

    def is_ready(self, at: Cursor) -> bool:
        return bool(self._window) and self._window[0].at == at and self._window[0].done is not None

    def get(self, at: Cursor, locate: Locate) -> tuple[MadeBatch, SlotMemory | None]:
        """The step at `at`, and the shared memory that its large arrays lie in, if any."""
        try:
            self.prefetch(at, locate)
            ticket = self._window[0]
            self._wait_for(ticket)
            self._window.popleft()
            if not isinstance(ticket.done, Exception):
                result, mapping = self._unpack(ticket)
                self.prefetch(locate(ticket.following)[0], locate)
        except BaseException:  # After Ctrl-C, half a message may have been read.
            self.close()
            raise
        if isinstance(ticket.done, Exception):
            raise ticket.done
        if isinstance(result, Raised):
            raise result.error()
        return result, mapping

    def _start(self, number: int) -> Worker:
        worker = Worker(number, self._job.descriptor, self._job_extents)
        self._by_descriptor[worker.channel.fileno()] = worker
        self._poller.register(worker.channel, select.POLLIN)
        return worker

    def _submit(self, ticket: _Ticket) -> None:
        worker = ticket.worker
        ticket.slot = worker.take_slot()
        deadly = (i for i, count in ticket.deaths.items() if count >= _DEATHS_PER_SAMPLE)
        task = Task(
            ticket.number, ticket.at, ticket.rows, ticket.slot, frozenset(deadly) - {NO_SAMPLE}
        )
        worker.queue.append(ticket)
        worker.send(task)

    def _cancel(self, ticket: _Ticket) -> None:
        self._cancelled_below = ticket.worker.cells[CANCELLED_BELOW] = ticket.number + 1
        if ticket.done is not None:
            ticket.worker.free_slots.append(ticket.slot)

    def _wait_for(self, ticket: _Ticket) -> None:
        self._collect(0)
        ticket.worker.reset_watch()
        while ticket.done is None:
            self._collect(min(self._timeout / 4, 1) if self._timeout else 1)
            if ticket.done is None and 0 < self._timeout < ticket.worker.still_for():
                raise TimeoutError(
                    f"A worker is stuck for {self._timeout:g} s {self._where(ticket.worker)}. "
                    "Check that the storage answers, or pass a longer timeout."
                )

    def _collect(self, seconds: float) -> None:
        """Take in the answers that have come, waiting at most `seconds` for the first."""
        for descriptor, _ in self._poller.poll(seconds * 1000):
            worker = self._by_descriptor[descriptor]
            try:
                extents = worker.receive().extents
            except EOFError:
                self._replace(worker)
                return  # Its successor may reuse a descriptor, so the other events are stale.
            ticket = worker.queue.popleft()
            if extents is None or ticket.number < self._cancelled_below:
                worker.free_slots.append(ticket.slot)
                continue
            ticket.done = worker.mappings[ticket.slot], extents
            self._largest = max(self._largest, sum(size for _, size in extents))
            self._ahead = max(min(self._most, self._bytes // self._largest), 1)

    def _replace(self, dead: Worker) -> None:
        self._poller.unregister(dead.channel)
        del self._by_descriptor[dead.channel.fileno()]
        dead.kill()
        cause = f"A worker died ({dead.reap()}) {self._where(dead)}"
        logger.warning("%s. Another takes over its batches.", cause)
        self.workers[dead.number] = successor = self._start(dead.number)
        if dead.queue:
            dead.queue[0].deaths[dead.cells[SAMPLE]] += 1
        while dead.queue:
            if (ticket := dead.queue.popleft()).number < self._cancelled_below:
                continue
            if ticket.deaths[NO_SAMPLE] >= _DEATHS_ELSEWHERE:
                ticket.done = RuntimeError(
                    f"{cause}, as {_DEATHS_ELSEWHERE - 1} did before it. If it was killed, memory "
                    "may be short: lower num_workers or prefetch_bytes. num_workers=0 shows errors "
                    "in this process."
                )
            else:
                ticket.worker = successor
                self._submit(ticket)

    def _where(self, worker: Worker) -> str:
        index = worker.cells[SAMPLE]
        return "outside any sample" if index == NO_SAMPLE else f"on {self._describe(index)}"

    def _unpack(self, ticket: _Ticket) -> tuple[MadeBatch | Raised, SlotMemory | None]:
        assert isinstance(ticket.done, tuple)
        mapping, extents = ticket.done
        copy = len(self._lent) >= _MAX_LENT
        # Every array of the batch, and any tensor made from one, keeps this root alive.
        root = np.frombuffer(mapping, np.uint8)
        self._lent.add(ticket.number)
        arguments = self._lent, ticket.number, ticket.worker.free_slots, ticket.slot
        weakref.finalize(root, _give_back, *arguments).atexit = False
        return transport.load(root, extents, copy), None if copy else mapping


def _give_back(lent: set[int], number: int, free_slots: deque[int], slot: int) -> None:
    lent.discard(number)
    free_slots.append(slot)


def _shut_down(owner: int, workers: list[Worker], job: Arena) -> None:
    if os.getpid() != owner:  # A forked copy of the trainer must leave its workers alone.
        return
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.reap()
        worker.queue.clear()
    job.close()
