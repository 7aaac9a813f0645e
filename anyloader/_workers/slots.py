"""Slots: the shared memory that one result lies in, from its making until the trainer drops it."""

import mmap
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from anyloader._workers.handle import SlotMemory, Worker
from anyloader._workers.transport import Forget

# The slots that wait to be used again. A loop needs one, but a worker that falls behind for a
# moment gathers several. Keeping those saves giving their memory back and faulting it in again.
_SPARES_PER_WORKER = 4
_SPARES_WHILE_IDLE = 2
_WARM_SLOTS = 4

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


@dataclass(eq=False)
class Slot:
    worker: Worker
    number: int
    size: int = 0  # The most bytes that it has held, which is the memory that it takes.
    is_reusable: bool = True

    @property
    def memory(self) -> SlotMemory:
        return self.worker.mappings[self.number]

    def release(self) -> None:
        """Give its memory back at once. The worker may be too busy to do that for a while."""
        if (memory := self.worker.mappings.get(self.number)) is not None:
            memory.attached = None
            with suppress(AttributeError, OSError):  # Only Linux can.
                memory.madvise(mmap.MADV_REMOVE)
        self.is_reusable = False


class Slots:
    """A pool's slots that no task is using: the spare ones, and those lent to the trainer."""

    def __init__(self) -> None:
        self._spare: dict[Slot, None] = {}  # The newest is last, and is used first: it is warmest.
        self._spare_of: dict[Worker, list[Slot]] = {}
        self._spare_bytes = 0
        self.lent: set[Slot] = set()
        self._returned: deque[Slot] = deque()
        self._made = 0
        self._owner = os.getpid()

    def find(self, worker: Worker) -> Slot | None:
        """The spare slot that `take` would give."""
        return spare[-1] if (spare := self._spare_of.get(worker)) else None

    def warmest(self) -> Iterator[Worker]:
        """The workers of the few spare slots that were used last."""
        return (slot.worker for slot in islice(reversed(self._spare), _WARM_SLOTS))

    def take(self, worker: Worker) -> Slot:
        if slot := self.find(worker):
            self._remove(slot)
            return slot
        self._made += 1
        return Slot(worker, self._made)

    def put(self, slot: Slot) -> None:
        """Take back a slot that nothing refers to any more."""
        others = len(self._spare_of.get(slot.worker, ()))
        if not slot.is_reusable:
            self._forget(slot)
        elif others < _SPARES_PER_WORKER and slot.worker.is_alive:
            self._spare[slot] = None
            self._spare_of.setdefault(slot.worker, []).append(slot)
            self._spare_bytes += slot.size
        else:
            slot.release()
            self._forget(slot)

    def trim(self, most_bytes: int) -> None:
        """Give back spare slots, oldest first, until the rest take at most `most_bytes`."""
        while self._spare and self._spare_bytes > most_bytes:
            self._remove(slot := next(iter(self._spare)))
            slot.release()
            self._forget(slot)

    def lend(self, slot: Slot) -> int:
        """Note that the trainer holds a result in `slot`. Pass what this returns to `give_back`."""
        self.lent.add(slot)
        return _forks

    def give_back(self, slot: Slot, forks: int) -> None:
        """The finalizer of a result. It may run in any thread, so it talks to no worker."""
        self.lent.discard(slot)
        if forks != _forks or os.getpid() != self._owner:
            slot.is_reusable = False  # A forked process may still hold the result.
        elif len(self._returned) >= _SPARES_WHILE_IDLE:
            slot.release()
        self._returned.append(slot)

    def collect(self) -> None:
        """Take back the slots of the results that the trainer has dropped."""
        while self._returned:
            self.put(self._returned.popleft())

    def clear(self) -> None:
        self._spare.clear()
        self._spare_of.clear()
        self._returned.clear()

    def _remove(self, slot: Slot) -> None:
        del self._spare[slot]
        self._spare_bytes -= slot.size
        self._spare_of[slot.worker].remove(slot)
        if not self._spare_of[slot.worker]:
            del self._spare_of[slot.worker]

    def _forget(self, slot: Slot) -> None:
        slot.worker.mappings.pop(slot.number, None)
        slot.worker.send(Forget(slot.number))
