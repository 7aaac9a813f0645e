"""Decoded rows of tables, as memory-mapped Arrow files that a host's processes share.

The unit is a run: consecutive rows of one file, of some tens of megabytes. The disk cache checks
each run for damage, and keeps all of them within its limit.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import IO, Any, Generic, TypeVar

import pyarrow as pa

from anyloader._core.digest import digest
from anyloader._storage.disk_cache import disk_cache

RUN_BYTES = 1 << 25
_OPEN_RUNS = 16_384  # Linux allows a process 65,530 mappings.
_MEMORY_BYTES = 1 << 28  # Of one table's runs that the cache had no room for, in each process.

_T = TypeVar("_T")


def entry_name(key: object) -> str:
    """The name in the disk cache. The number is the version of what this package stores."""
    return f"tables1/{digest(key)}"


def stored(key: object, decode: Callable[[], Iterable[pa.RecordBatch]]) -> list[pa.RecordBatch]:
    """The batches that `decode` gives, from the cache. `key` holds all that they depend on."""
    content = disk_cache().mapped(entry_name(key), lambda file: write_batches(file, decode()))
    return read_batches(content)


def is_stored(key: object) -> bool:
    """Whether `stored` found room on the disk, so that its batches take no memory."""
    return disk_cache().has(entry_name(key))


def write_batches(file: IO[bytes], batches: Iterable[pa.RecordBatch]) -> None:
    first = next(batches := iter(batches))
    with pa.ipc.new_stream(file, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)


def read_batches(content: Any) -> list[pa.RecordBatch]:
    return list(pa.ipc.open_stream(pa.py_buffer(content)))


class OpenRuns(Generic[_T]):
    """The runs of one table that this process read last. A copy in another process is empty."""

    def __init__(self) -> None:
        self._runs: OrderedDict[Hashable, tuple[_T, int]] = OrderedDict()
        self._lock = threading.RLock()
        self.memory = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenRuns, ()

    def get(self, key: Hashable, load: Callable[[Any], tuple[_T, int]]) -> _T:
        """A run. If it is not open, `load(key)` gives it, with the memory that it takes."""
        with self._lock:
            if (found := self._runs.get(key)) is not None:
                self._runs.move_to_end(key)
                return found[0]
            found = self._runs[key] = load(key)
            self.memory += found[1]
            while len(self._runs) > (1 if self.memory > _MEMORY_BYTES else _OPEN_RUNS):
                self.memory -= self._runs.popitem(last=False)[1][1]
            return found[0]
