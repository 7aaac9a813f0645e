"""The pool: keeps a window of upcoming tasks in the making, and replaces workers that die.

It has no thread. All of its work happens inside the trainer's calls, because a thread would
compete with the training step for the interpreter. None of that work grows with the workers.

Each task has an allowance of bytes, and is issued only if that fits the budget. A worker gives up
a result that outgrows its allowance. The pool then knows the size, and keeps a shorter window.
"""

import logging
import os
import select
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from anyloader._workers import pickling
from anyloader._workers.handle import Launcher, SlotMemory, Worker
from anyloader._workers.resources import default_prefetch_bytes
from anyloader._workers.roster import Roster
from anyloader._workers.slots import Slot, Slots
from anyloader._workers.snapshot import Snapshot
from anyloader._workers.transport import Raised, Ready, Reply, Task
from anyloader._workers.work import NO_SAMPLE, Work

# Results that the trainer may hold in shared memory. Beyond this it gets copies.
_MAX_LENT = 10
# The length of the window until one result has shown how large they are.
_FIRST_WINDOW = 4
# The default budget grows by up to this factor, if the workers need more.
_MOST_GROWTH = 4
_FEW_WORKERS = 4
# A worker can be killed by chance, so only this many deaths in one place count as a cause.
_DEATHS_PER_SAMPLE = 3
_DEATHS_ELSEWHERE = 6
# Allowed on top of the timeout, for importing the pipeline.
_START_UP_SECONDS = 60

logger = logging.getLogger("anyloader")

# From a cursor: the position of the next task, the task, and the cursor after it. None is the end.
Locate = Callable[[Any], tuple[Any, Any, Any] | None]


class Lookahead(NamedTuple):
    """How far a pool works ahead."""

    per_worker: int  # Tasks.
    budget: int  # The bytes that their results may take together.
    largest_budget: int  # What the budget may grow to, for the sake of many workers.

    @classmethod
    def within(cls, budget: int | None, per_worker: int | None = None, neighbours: int = 1) -> Self:
        """The window for a loader's `prefetch_bytes` and `prefetch_factor`."""
        if budget is not None:
            return cls(per_worker or 2, budget, budget)
        budget = default_prefetch_bytes(neighbours)
        return cls(per_worker or 2, budget, _MOST_GROWTH * budget)


class Result(NamedTuple):
    value: Any
    memory: SlotMemory | None  # The shared memory that its large arrays lie in, if any.
    place: str  # That of the worker that made it.


@dataclass(eq=False)
class _Ticket:
    """One task in the window."""

    number: int
    at: Any
    content: bytes
    following: Any
    allowance: int | None  # None for a result that the trainer is waiting for.
    slot: Slot | None = None  # None while no worker has the task.
    done: pickling.Extents | Exception | None = None
    is_cancelled: bool = False
    deaths: Counter[int] = field(default_factory=Counter)
    reserved: int = 0  # The bytes that it may take,
    expected: int = 0  # and those that it will take if it is like the earlier ones.


class Pool:
    """Workers that run the tasks after the one whose result was last asked for.

    Args:
        work: What the workers do.
        launcher: Starts them. The pool closes it.
        window: How far to work ahead.
        timeout: The seconds that a worker may spend on one sample. 0 is no limit.

    Raises:
        Unsendable: The work cannot be pickled.
    """

    def __init__(self, work: Work, launcher: Launcher, window: Lookahead, timeout: float) -> None:
        self._work, self._launcher, self._limits, self._timeout = work, launcher, window, timeout
        self._largest = self._issued = self._reserved = self._expected = 0
        self._window: deque[_Ticket] = deque()
        self._orphans: deque[_Ticket] = deque()  # Their worker died, and no other is ready.
        self._slots, self._roster = Slots(), Roster()
        self._poller = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._owner = os.getpid()
        self.workers: list[Worker] = []
        owned = launcher, self.workers, self._slots
        self._finalizer = weakref.finalize(self, _shut_down, self._owner, *owned)
        self._snapshot = Snapshot(work, launcher.is_remote)
        with self._closed_on_error():
            self._snapshot.update()
            self.workers.extend(self._start(number) for number in range(launcher.count))

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked copy of the process that owns the workers."""
        return self._finalizer.alive and self._owner == os.getpid()

    @property
    def running(self) -> int:
        """The number of workers that take tasks. On Ray, others may be waiting for room."""
        return len(self._roster)

    @property
    def is_short_of_memory(self) -> bool:
        """Whether the budget has room for fewer than two results of each worker."""
        return self._budget() < 2 * self._largest * self.running

    def close(self) -> None:
        self._finalizer()
        self._window.clear()

    def refresh(self) -> bool:
        """If the work or the settings have changed, hand them over and drop what was made ahead.

        Returns whether they have. Raises `Unsendable` if the work can no longer be pickled.
        """
        with self._closed_on_error():
            if not self._snapshot.update():
                return False
            while self._window:
                self._cancel_first()
            for worker in self.workers:
                worker.load(self._snapshot)
            self._largest = 0
            self._slots.collect()
            self._slots.trim(0)
        return True

    def is_ready(self, at: Any) -> bool:
        """Whether `get` would return at once."""
        with self._closed_on_error():
            self._collect(0)
        return bool(self._window) and self._window[0].at == at and self._window[0].done is not None

    def get(self, at: Any, locate: Locate) -> Result:
        """The result of the task at the position `at`, or the error that the task raised."""
        with self._closed_on_error():
            while self._window and self._window[0].at != at:
                self._cancel_first()
            ticket = self._wait_for_first(at, locate)
            self._account(ticket, 0, 0)
            if not isinstance(ticket.done, Exception):
                result = self._unpack(ticket)
                self._fill(ticket.following, locate)
        if isinstance(ticket.done, Exception):
            raise ticket.done
        if isinstance(result.value, Raised):
            raise result.value.error(result.place)
        return result

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """After Ctrl-C, say, half a message may have been read or only some workers told."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start(self, number: int) -> Worker:
        worker = self._launcher.start(number)
        self._by_descriptor[worker.channel.fileno()] = worker
        self._poller.register(worker.channel, select.POLLIN)
        worker.load(self._snapshot)
        if worker.is_ready:
            self._roster.update(worker)
        return worker

    def _budget(self) -> int:
        wanted = self.running * (self._limits.per_worker + 1) * self._largest
        return max(self._limits.budget, min(wanted, self._limits.largest_budget))

    def _fill(self, cursor: Any, locate: Locate) -> None:
        """Issue as many tasks as the budget has room for. An empty window starts at `cursor`."""
        self._slots.collect()
        budget = self._budget()
        fitting = budget // self._largest if self._largest else _FIRST_WINDOW
        # A slot belongs to one worker, so each of many needs a spare for the time that the trainer
        # holds its result. Otherwise most results would get new memory, which is slow to fault in.
        spares = self.running if _FEW_WORKERS < self.running <= fitting // 2 else 0
        length = min(fitting - spares, self.running * self._limits.per_worker)
        # Workers that are still to come will need their share of the budget.
        allowance = budget // max(min(len(self.workers) * self._limits.per_worker, fitting), 1)
        while len(self._window) < length:
            worker = self._choose()
            spare = self._slots.find(worker)
            if spare and spare.size > allowance:
                self._slots.trim(0)
            if self._reserved + allowance > budget:
                break
            if not self._issue(worker, cursor, locate, allowance):
                break
        # Spare slots may use what the tasks are allowed and, by the sizes so far, will not need.
        self._slots.trim(budget - self._expected)

    def _account(self, ticket: _Ticket, reserved: int, expected: int) -> None:
        self._reserved += reserved - ticket.reserved
        self._expected += expected - ticket.expected
        ticket.reserved, ticket.expected = reserved, expected

    def _choose(self) -> Worker:
        """The worker for the next task: one with the fewest, and if possible with a warm slot."""
        if self._work.goes_in_turn:
            ready = [each for each in self.workers if each in self._roster]
            return ready[self._issued % len(ready)]
        return self._roster.idlest(self._slots.warmest())

    def _issue(self, worker: Worker, cursor: Any, locate: Locate, allowance: int | None) -> bool:
        """Add the next task to the window, and return whether there was one."""
        if not (found := locate(self._window[-1].following if self._window else cursor)):
            return False
        at, task, following = found
        self._issued += 1
        ticket = _Ticket(self._issued, at, self._work.pickled(task), following, allowance)
        self._window.append(ticket)
        self._submit(ticket, worker)
        return True

    def _submit(self, ticket: _Ticket, worker: Worker) -> None:
        ticket.slot = slot = self._slots.take(worker)
        if (allowance := ticket.allowance) is not None:
            likely = min(allowance, self._largest or allowance)
            self._account(ticket, max(slot.size, allowance), max(slot.size, likely))
        deaths = ticket.deaths.items()
        deadly = frozenset(i for i, count in deaths if count >= _DEATHS_PER_SAMPLE) - {NO_SAMPLE}
        worker.queue.append(ticket)
        self._roster.update(worker)
        worker.send(Task(ticket.number, ticket.content, slot.number, allowance, deadly))

    def _cancel_first(self) -> None:
        ticket = self._window.popleft()
        if ticket.slot and ticket.done is None:
            ticket.slot.worker.cancel_below(ticket.number + 1)
        self._cancel(ticket)

    def _cancel(self, ticket: _Ticket) -> None:
        """A ticket that a worker still has keeps its slot and its bytes until the reply."""
        ticket.is_cancelled = True
        if ticket.slot and ticket.done is not None:
            self._release(ticket)

    def _release(self, ticket: _Ticket) -> None:
        assert ticket.slot
        self._account(ticket, 0, 0)
        self._slots.put(ticket.slot)

    def _wait_for_first(self, at: Any, locate: Locate) -> _Ticket:
        """Take the ticket of the task at `at` out of the window, once it is done."""
        self._collect(0)
        watch, running = _StallTimer(self._timeout), self.running
        while not self._window or self._window[0].done is None:
            if not self._window and self.running:
                self._slots.collect()
                self._issue(self._choose(), at, locate, None)
                self._fill(at, locate)
            elif self.running > running:
                self._fill(at, locate)
            running = self.running
            slot = self._window[0].slot if self._window else None
            if slot and watch.is_stuck(slot.worker):
                raise TimeoutError(
                    f"A worker is stuck for {self._timeout:g} s {self._where(slot.worker)}. "
                    "Check that the storage answers, or pass a longer timeout."
                )
            self._collect(watch.interval)
        return self._window.popleft()

    def _collect(self, seconds: float) -> None:
        """Take in the messages that have come, waiting at most `seconds` for the first."""
        for descriptor, _ in self._poller.poll(seconds * 1000):
            worker = self._by_descriptor[descriptor]
            try:
                message = worker.receive()
            except EOFError:
                self._replace(worker)
                return  # Its successor may reuse a descriptor, so the other events are stale.
            if isinstance(message, Raised):
                raise message.error()
            if isinstance(message, Ready):
                self._roster.update(worker)
                self._adopt_orphans()
            else:
                self._note_reply(worker, message)

    def _note_reply(self, worker: Worker, reply: Reply) -> None:
        ticket = worker.queue.popleft()
        self._roster.update(worker)
        ticket.slot.size = size = max(ticket.slot.size, reply.used)
        if not ticket.is_cancelled:
            self._largest = max(self._largest, reply.needed)
            ticket.done = reply.extents
            self._account(ticket, size, size)
            while reply.extents is None and not ticket.is_cancelled:  # It was too large.
                self._cancel(self._window.pop())
        if ticket.is_cancelled:
            self._release(ticket)

    def _replace(self, dead: Worker) -> None:
        self._poller.unregister(dead.channel)
        del self._by_descriptor[dead.channel.fileno()]
        self._roster.remove(dead)
        dead.kill()
        cause = f"A worker died ({dead.reap()}) {self._where(dead)}"
        logger.warning("%s. Another takes over its tasks.", cause)
        self.workers[dead.number] = self._start(dead.number)
        self._slots.trim(0)
        if dead.queue:
            dead.queue[0].deaths[dead.pulse()[0]] += 1
        while dead.queue:
            ticket = dead.queue.popleft()
            dead.mappings.pop(ticket.slot.number, None)
            ticket.slot = None
            self._account(ticket, 0, 0)
            if ticket.deaths[NO_SAMPLE] < _DEATHS_ELSEWHERE:
                self._orphans.append(ticket)
            else:
                ticket.done = RuntimeError(
                    f"{cause}, as {_DEATHS_ELSEWHERE - 1} did before it. If it was killed, memory "
                    "may be short: use fewer workers, or lower prefetch_bytes. num_workers=0 shows "
                    "errors in this process."
                )
        self._adopt_orphans()

    def _adopt_orphans(self) -> None:
        while self._orphans and self.running:
            if not (ticket := self._orphans.popleft()).is_cancelled:
                self._submit(ticket, self._choose())

    def _where(self, worker: Worker) -> str:
        index = worker.pulse()[0]
        sample = "outside any sample" if index == NO_SAMPLE else f"on {self._work.describe(index)}"
        return f"{sample}, on {worker.place}" if worker.place else sample

    def _unpack(self, ticket: _Ticket) -> Result:
        assert isinstance(ticket.done, list) and ticket.slot
        slot, slots = ticket.slot, self._slots
        copy = len(slots.lent) >= _MAX_LENT
        # Every array of the result, and any tensor made from one, keeps this root alive.
        root = np.frombuffer(memory := slot.memory, np.uint8)
        weakref.finalize(root, slots.give_back, slot, slots.lend(slot)).atexit = False
        value = pickling.load(root, ticket.done, copy)
        return Result(value, None if copy else memory, slot.worker.place)


class _StallTimer:
    """Times how long the worker that the trainer waits for has stayed on one sample."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.interval = min(timeout / 4, 1) if timeout else 1
        self._seen: tuple[Worker, int] | None = None
        self._since = self._looked = time.monotonic()

    def is_stuck(self, worker: Worker) -> bool:
        # On Ray each look is a request, so a short wait makes none.
        if not self._timeout or time.monotonic() - self._looked < self.interval:
            return False
        beats, self._looked = worker.pulse()[1], time.monotonic()
        if self._seen != (worker, beats):
            self._seen, self._since = (worker, beats), self._looked
        return self._looked - self._since > self._timeout + (0 if beats else _START_UP_SECONDS)


def _shut_down(owner: int, launcher: Launcher, workers: list[Worker], slots: Slots) -> None:
    if os.getpid() != owner:  # A forked copy of the trainer must leave its workers alone.
        return
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.reap()
        worker.queue.clear()
        worker.mappings.clear()
    slots.clear()
    launcher.close()
