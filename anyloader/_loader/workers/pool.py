"""The pool: keeps a window of upcoming batches in the making, and replaces workers that die.

It has no thread. All of its work happens inside the trainer's calls, because a thread would
compete with the training step for the interpreter.

Each task has an allowance of bytes, and is issued only if that fits the budget. A worker gives up
a batch that outgrows its allowance. The pool then knows the size, and keeps a shorter window.
"""

import logging
import os
import select
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from anyloader._batch.maker import MadeBatch
from anyloader._batch.rows import NO_SAMPLE
from anyloader._loader.workers import pickling
from anyloader._loader.workers.handle import SlotMemory, Worker
from anyloader._loader.workers.slots import Slot, Slots
from anyloader._loader.workers.snapshot import Job, Snapshot
from anyloader._loader.workers.transport import CANCELLED_BELOW, SAMPLE, Raised, Task
from anyloader.sampler._batching import Rows
from anyloader.sampler._plan import Cursor

# Batches that the trainer may hold in shared memory. Beyond this it gets copies.
_MAX_LENT = 10
# The length of the window until one batch has shown how large they are.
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
    slot: Slot
    allowance: int | None  # None for a batch that the trainer is waiting for.
    done: pickling.Extents | Exception | None = None
    is_cancelled: bool = False
    deaths: Counter[int] = field(default_factory=Counter)


class Pool:
    """Workers that make the steps after the one last asked for, across the ends of epochs.

    Raises:
        Unsendable: The job cannot be pickled.
    """

    def __init__(
        self, job: Job, size: int, *, prefetch_factor: int, prefetch_bytes: int, timeout: float
    ) -> None:
        self._describe = job.maker.data._reader.describe
        self._most, self._budget, self._timeout = size * prefetch_factor, prefetch_bytes, timeout
        self._largest = 0
        self._window: deque[_Ticket] = deque()
        self._issued = 0
        self._slots = Slots()
        self._poller = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._owner = os.getpid()
        self.workers: list[Worker] = []
        self._finalizer = weakref.finalize(self, _shut_down, self._owner, self.workers, self._slots)
        self._snapshot = Snapshot(job)
        with self._closed_on_error():
            self._snapshot.update()
            self.workers.extend(self._start(number) for number in range(size))

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked copy of the process that owns the workers."""
        return self._finalizer.alive and self._owner == os.getpid()

    def close(self) -> None:
        self._finalizer()
        self._window.clear()

    def refresh(self) -> bool:
        """If the job or the settings have changed, hand them over and drop what was made ahead.

        Returns whether they have. Raises `Unsendable` if the job can no longer be pickled.
        """
        with self._closed_on_error():
            if not self._snapshot.update():
                return False
            while self._window:
                self._cancel_first()
            for worker in self.workers:
                worker.send(*self._snapshot.message)
            self._largest = 0
            self._slots.collect()
            self._slots.trim(0)
        return True

    def is_ready(self, at: Cursor) -> bool:
        """Whether `get` would return at once."""
        with self._closed_on_error():
            self._collect(0)
        return bool(self._window) and self._window[0].at == at and self._window[0].done is not None

    def get(self, at: Cursor, locate: Locate) -> tuple[MadeBatch, SlotMemory | None]:
        """The step at `at`, and the shared memory that its large arrays lie in, if any."""
        with self._closed_on_error():
            while self._window and self._window[0].at != at:
                self._cancel_first()
            ticket = self._wait_for_first(at, locate)
            if not isinstance(ticket.done, Exception):
                result, mapping = self._unpack(ticket)
                self._fill(ticket.following, locate)
        if isinstance(ticket.done, Exception):
            raise ticket.done
        if isinstance(result, Raised):
            raise result.error()
        return result, mapping

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """After Ctrl-C, say, half a message may have been read or only some workers told."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start(self, number: int) -> Worker:
        worker = Worker(number)
        self._by_descriptor[worker.channel.fileno()] = worker
        self._poller.register(worker.channel, select.POLLIN)
        worker.send(*self._snapshot.message)
        return worker

    def _fill(self, cursor: Cursor, locate: Locate) -> None:
        """Issue as many tasks as the budget has room for. An empty window starts at `cursor`."""
        self._slots.collect()
        if self._largest:
            length = min(self._most, self._budget // self._largest)
        else:
            length = min(self._most, _FIRST_WINDOW)
        allowance, room = self._budget // max(length, 1), self._budget - self._reserved()
        while len(self._window) < length:
            worker = self._idlest()
            spare = self._slots.find(worker)
            if spare and spare.size > allowance:
                self._slots.trim(0)
            if allowance > room:
                break
            room -= allowance
            self._issue(worker, cursor, locate, allowance)
        # Spare slots may use what the tasks are allowed and, by the sizes so far, will not need.
        self._slots.trim(self._budget - self._reserved(expected=self._largest))

    def _reserved(self, expected: int = sys.maxsize) -> int:
        """The bytes of the batches made ahead. One in the making counts as at most `expected`."""
        done = (each.slot.size for each in self._window if each.done is not None)
        making = (
            max(each.slot.size, min(each.allowance, expected))
            for worker in self.workers
            for each in worker.queue
            if each.allowance is not None
        )
        return sum(done) + sum(making)

    def _idlest(self) -> Worker:
        with_spare = {slot.worker for slot in self._slots.spare}
        return min(self.workers, key=lambda each: (len(each.queue), each not in with_spare))

    def _issue(self, worker: Worker, cursor: Cursor, locate: Locate, allowance: int | None) -> None:
        at, rows, following = locate(self._window[-1].following if self._window else cursor)
        self._issued += 1
        ticket = _Ticket(self._issued, at, rows, following, self._slots.take(worker), allowance)
        self._window.append(ticket)
        self._submit(ticket)

    def _submit(self, ticket: _Ticket) -> None:
        slot = ticket.slot
        deaths = ticket.deaths.items()
        deadly = frozenset(i for i, count in deaths if count >= _DEATHS_PER_SAMPLE) - {NO_SAMPLE}
        slot.worker.queue.append(ticket)
        slot.worker.send(
            Task(ticket.number, ticket.at, ticket.rows, slot.number, ticket.allowance, deadly)
        )

    def _cancel_first(self) -> None:
        ticket = self._window.popleft()
        ticket.slot.worker.cells[CANCELLED_BELOW] = ticket.number + 1
        self._cancel(ticket)

    def _cancel(self, ticket: _Ticket) -> None:
        ticket.is_cancelled = True
        if ticket.done is not None:
            self._slots.put(ticket.slot)

    def _wait_for_first(self, at: Cursor, locate: Locate) -> _Ticket:
        """Take the ticket of the step at `at` out of the window, once it is done."""
        self._collect(0)
        watched = None
        while not self._window or self._window[0].done is None:
            if not self._window:
                self._slots.collect()
                self._issue(self._idlest(), at, locate, None)
                self._fill(at, locate)
            worker = self._window[0].slot.worker
            if worker is not watched:
                (watched := worker).reset_watch()
            if 0 < self._timeout < worker.still_for():
                raise TimeoutError(
                    f"A worker is stuck for {self._timeout:g} s {self._where(worker)}. "
                    "Check that the storage answers, or pass a longer timeout."
                )
            self._collect(min(self._timeout / 4, 1) if self._timeout else 1)
        return self._window.popleft()

    def _collect(self, seconds: float) -> None:
        """Take in the answers that have come, waiting at most `seconds` for the first."""
        for descriptor, _ in self._poller.poll(seconds * 1000):
            worker = self._by_descriptor[descriptor]
            try:
                reply = worker.receive()
            except EOFError:
                self._replace(worker)
                return  # Its successor may reuse a descriptor, so the other events are stale.
            ticket = worker.queue.popleft()
            ticket.slot.size = max(ticket.slot.size, reply.used)
            if not ticket.is_cancelled:
                self._largest = max(self._largest, reply.needed)
                ticket.done = reply.extents
                while reply.extents is None and not ticket.is_cancelled:  # It was too large.
                    self._cancel(self._window.pop())
            if ticket.is_cancelled:
                self._slots.put(ticket.slot)

    def _replace(self, dead: Worker) -> None:
        self._poller.unregister(dead.channel)
        del self._by_descriptor[dead.channel.fileno()]
        dead.kill()
        cause = f"A worker died ({dead.reap()}) {self._where(dead)}"
        logger.warning("%s. Another takes over its batches.", cause)
        self.workers[dead.number] = successor = self._start(dead.number)
        self._slots.trim(0)
        if dead.queue:
            dead.queue[0].deaths[dead.cells[SAMPLE]] += 1
        while dead.queue:
            if (ticket := dead.queue.popleft()).is_cancelled:
                continue
            dead.mappings.pop(ticket.slot.number, None)
            if ticket.deaths[NO_SAMPLE] >= _DEATHS_ELSEWHERE:
                ticket.done = RuntimeError(
                    f"{cause}, as {_DEATHS_ELSEWHERE - 1} did before it. If it was killed, memory "
                    "may be short: lower num_workers or prefetch_bytes. num_workers=0 shows errors "
                    "in this process."
                )
            else:
                ticket.slot = self._slots.take(successor)
                self._submit(ticket)

    def _where(self, worker: Worker) -> str:
        index = worker.cells[SAMPLE]
        return "outside any sample" if index == NO_SAMPLE else f"on {self._describe(index)}"

    def _unpack(self, ticket: _Ticket) -> tuple[MadeBatch | Raised, SlotMemory | None]:
        assert isinstance(ticket.done, list)
        slot, slots = ticket.slot, self._slots
        copy = len(slots.lent) >= _MAX_LENT
        # Every array of the batch, and any tensor made from one, keeps this root alive.
        root = np.frombuffer(memory := slot.memory, np.uint8)
        weakref.finalize(root, slots.give_back, slot, slots.lend(slot)).atexit = False
        return pickling.load(root, ticket.done, copy), None if copy else memory


def _shut_down(owner: int, workers: list[Worker], slots: Slots) -> None:
    if os.getpid() != owner:  # A forked copy of the trainer must leave its workers alone.
        return
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.reap()
        worker.queue.clear()
        worker.mappings.clear()
    slots.clear()
