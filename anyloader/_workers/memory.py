"""Shared memory that has no name, so it dies with the run and never depends on /dev/shm."""

import math
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from anyloader._storage.mapping import map_file

_ALIGNMENT = 64  # At which JAX uses a host buffer without copying it.
_ALIGN_FROM_BYTES = 1 << 14


def anonymous_file() -> int:
    """The descriptor of a new, empty file without a name."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("anyloader")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def address(buffer: np.ndarray) -> int:
    return buffer.__array_interface__["data"][0]


class SharedMapping(mmap.mmap):
    """A writable mapping of a whole file that, unlike Python's own, keeps no descriptor open."""

    def __new__(cls, descriptor: int) -> Any:
        size = os.fstat(descriptor).st_size
        # Python reserves the addresses and later unmaps them. The file is mapped over them.
        mapping = super().__new__(cls, -1, size)
        start = address(np.frombuffer(mapping, np.uint8))
        map_file(descriptor, size, mmap.PROT_READ | mmap.PROT_WRITE, at=start)
        return mapping


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, with a large array placed where JAX can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGN_FROM_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % _ALIGNMENT)


class OverLimit(BaseException):
    """An arena was asked for more than its limit. Handlers of samples' errors must not catch it."""


class Arena:
    """The writer's side of a shared file: hands out arrays in it, and grows as needed.

    Attributes:
        size: The length of the file.
        used: The bytes that have been handed out since `clear`.
        needed: The same, with those of a request that was over the limit.
    """

    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size = self.used = self.needed = 0
        self._limit: int | None = None
        # Growing maps the file anew. Arrays from the older mappings stay good until `clear`.
        self._mappings: list[np.ndarray] = []

    def clear(self, limit: int | None = None) -> None:
        """Start again at the file's beginning, and hand out at most `limit` bytes."""
        self.used, self.needed, self._limit = 0, 0, limit
        del self._mappings[:-1]

    def unmap(self) -> None:
        """Keep only the file, once all has been written."""
        self._mappings.clear()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        start = self.used
        self.needed = start + -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if self._limit is not None and self.needed > self._limit:
            raise OverLimit
        self.used = self.needed
        if self.used > self.size or not self._mappings:
            # Pages that are never written cost nothing, and the slack saves growing again.
            self.size = self.used + self.used // 16 + (1 << 18)
            os.ftruncate(self.descriptor, self.size)
            self._mappings.append(np.frombuffer(SharedMapping(self.descriptor), np.uint8))
        return np.ndarray(shape, dtype, self._mappings[-1], start)

    def place(self, buffer: memoryview) -> tuple[int, int]:
        """The offset and size of `buffer` in the file, after copying it there if need be."""
        data = np.frombuffer(buffer, np.uint8)
        for mapping in self._mappings:
            if 0 <= (offset := address(data) - address(mapping)) <= len(mapping) - len(data):
                return offset, len(data)
        start = self.used
        self.empty(data.shape, data.dtype)[:] = data
        return start, len(data)
