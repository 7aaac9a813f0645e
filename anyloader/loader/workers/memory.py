"""Shared memory that has no name, so it dies with the run and never depends on /dev/shm."""

import math
import mmap
import os
import tempfile

import numpy as np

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


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, with a large array placed where JAX can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGN_FROM_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % _ALIGNMENT)


class Arena:
    """The writer's side of a shared file: hands out arrays in it, and grows as needed."""

    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        self.size = 0
        self._used = 0
        # Growing maps the file anew. Arrays from the older mappings stay good until `clear`.
        self._mappings: list[np.ndarray] = []

    def clear(self) -> None:
        self._used = 0
        del self._mappings[:-1]

    def close(self) -> None:
        self._mappings.clear()
        os.close(self.descriptor)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        start = self._used
        self._used += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if self._used > self.size or not self._mappings:
            # Pages that are never written cost nothing, and the slack saves growing again.
            self.size = self._used + self._used // 16 + (1 << 18)
            os.ftruncate(self.descriptor, self.size)
            self._mappings.append(np.frombuffer(mmap.mmap(self.descriptor, self.size), np.uint8))
        return np.ndarray(shape, dtype, self._mappings[-1], start)

    def place(self, buffer: memoryview) -> tuple[int, int]:
        """The offset and size of `buffer` in the file, after copying it there if need be."""
        data = np.frombuffer(buffer, np.uint8)
        for mapping in self._mappings:
            if 0 <= (offset := address(data) - address(mapping)) <= len(mapping) - len(data):
                return offset, len(data)
        start = self._used
        self.empty(data.shape, data.dtype)[:] = data
        return start, len(data)
