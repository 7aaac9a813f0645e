"""Downloads that start before their bytes are needed, and then wait in memory within one budget.

They run as coroutines on fsspec's thread, and each makes one attempt. If that fails, the reader
downloads the bytes itself, with retries. So an error is raised for the sample that needs them.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from anyloader._storage.stores import CONNECTIONS, Accepts, event_loop

BUDGET_BYTES = 256 << 20  # For each process.
_MOST_ENTRIES = 1 << 16
_FIRST_GUESS = 1 << 20  # The size that a file is expected to have, until some have arrived.


class Wanted(NamedTuple):
    """Some bytes that will be read.

    Attributes:
        key: What the reader will ask `take` for.
        size: The number of bytes. If it is None, `fetch` must ask its argument for room as soon as
            it knows the size.
        fetch: Makes one attempt at the download.
    """

    key: Hashable
    size: int | None
    fetch: Callable[[Accepts], Awaitable[Any]]


class _Transfer:
    __slots__ = ("done", "due", "held", "is_awaited", "later", "result", "task", "wanted")

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self.result: Any = None  # It stays None after a failure.
        self.done = threading.Lock()  # Held until it ends. It costs far less than a Future.
        self.done.acquire()
        self.due = self.later = 0  # The reads to come, for the current batch and for later ones.
        self.held = 0  # Its bytes in the budget.
        self.is_awaited = False  # It then starts next, whatever the budget holds.
        self.task: object = None  # The event loop keeps only a weak reference.


class Downloads:
    """What this process has set out to download, in the order in which it was announced."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Transfer] = {}
        self._due: deque[_Transfer] = deque()  # These start first.
        self._later: deque[_Transfer] = deque()
        self._running: set[_Transfer] = set()
        self._held, self._lacks_room = 0, False
        self._usual_size: float | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def announce(self, wanted: Sequence[Wanted], later: bool = False) -> None:
        """Start these downloads in order, as far as the connections and the budget allow.

        Args:
            wanted: One item for each read that is to come.
            later: Whether they are for a later batch. Such items must be announced again, without
                `later`, before they can be taken.
        """
        if not wanted:
            return
        counts = Counter(each.key for each in wanted)
        with self._lock:
            for each in wanted:
                if not (count := counts.pop(each.key, 0)):
                    continue
                if (entry := self._entries.get(each.key)) is None:
                    entry = self._entries[each.key] = _Transfer(each)
                if later:
                    entry.later += count
                else:
                    entry.due, entry.later = max(entry.due, count), max(entry.later - count, 0)
                if entry.task is None:
                    (self._later if later else self._due).append(entry)
            excess = max(len(self._entries) - _MOST_ENTRIES, 0)
            self._drop(list(islice(self._entries.values(), excess)))
        event_loop().call_soon_threadsafe(self._start_more)

    def take(self, key: Hashable) -> Any:
        """Wait for a download and return its result. None means that the caller must fetch it."""
        if (entry := self._entries.get(key)) is None or not entry.due:
            return None
        if entry.task is None:
            self._hurry(entry)
        with entry.done:
            result = entry.result
        with self._lock:
            entry.due -= 1
            if result is None or entry.due + entry.later <= 0:
                self._drop([entry])
        if self._lacks_room:
            event_loop().call_soon_threadsafe(self._start_more)
        return result

    def forget(self, is_stale: Callable[[Hashable], bool]) -> None:
        """Drop the downloads with such keys."""
        with self._lock:
            self._drop([entry for key, entry in self._entries.items() if is_stale(key)])

    def _hurry(self, entry: _Transfer) -> None:
        with self._lock:
            if self._lacks_room and entry.task is None and self._is_wanted(entry):
                # Reads come in order, so what fills the budget ahead of this one was abandoned.
                self._drop(list(takewhile(lambda each: each is not entry, self._entries.values())))
            entry.is_awaited = True
            self._due.appendleft(entry)
        event_loop().call_soon_threadsafe(self._start_more)

    def _drop(self, entries: list[_Transfer]) -> None:
        for entry in entries:
            if self._is_wanted(entry):
                del self._entries[entry.wanted.key]
                self._held -= entry.held
                if entry.task is None:
                    entry.done.release()

    def _is_wanted(self, entry: _Transfer) -> bool:
        return self._entries.get(entry.wanted.key) is entry

    def _start_more(self) -> None:
        with self._lock:
            self._lacks_room = False
            while (queue := self._due or self._later) and len(self._running) < CONNECTIONS:
                if (entry := queue[0]).task is None and self._is_wanted(entry):
                    size = entry.wanted.size
                    guess = int(self._usual_size or _FIRST_GUESS)
                    if not self._hold(entry, guess if size is None else size):
                        self._lacks_room = True
                        return
                    self._running.add(entry)
                    entry.task = event_loop().create_task(self._run(entry))
                queue.popleft()

    def _hold(self, entry: _Transfer, size: int) -> bool:
        """Count `size` bytes for an entry in place of what it had, if the budget has room."""
        is_over = self._held - entry.held + size > BUDGET_BYTES and not entry.is_awaited
        if is_over or not self._is_wanted(entry):
            return False
        self._held, entry.held = self._held - entry.held + size, size
        return True

    async def _run(self, entry: _Transfer) -> None:
        def accepts(size: int) -> bool:
            with self._lock:
                self._usual_size = 0.9 * (self._usual_size or size) + 0.1 * size
                return self._hold(entry, size)

        try:
            entry.result = await entry.wanted.fetch(accepts)
        except Exception:
            pass  # The reader meets the fault again, and reports it for its own sample.
        finally:
            self._running.remove(entry)
            entry.done.release()
            self._start_more()


downloads = Downloads()
