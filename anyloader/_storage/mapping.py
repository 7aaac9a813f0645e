"""Files that are mapped into memory, and checked for damage before they are used."""

import ctypes
import fcntl
import mmap
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from anyloader._storage.files import is_settled, lock
from anyloader._storage.retries import changed

_RECEIPT = ".checked"  # Ends the name of the file that remembers a check.
# A file of up to this size is checked whenever it is opened, which takes a few milliseconds.
_ALWAYS_CHECKED_BYTES = 16 << 20
_RECEIPT_SECONDS = 24 * 3600
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_file(descriptor: int, length: int, access: int, at: int = 0, name: str = "") -> int:
    """Map a file without keeping its descriptor, at the address `at` if given. Returns where."""
    flags = mmap.MAP_SHARED | (_MAP_FIXED if at else 0)
    if (address := _libc.mmap(at, length, access, flags, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return address


class MappedFile:
    """A whole file in memory, read-only. `np.asarray` gives its bytes, and keeps it mapped.

    Python's `mmap` holds a descriptor for each file, and a process may have only 1,024. This holds
    none. It pickles as its path, and unpickling refuses any other file under that name.

    Args:
        path: The file.
        pin: Whether to hold a shared lock, which keeps `remove_unless_mapped` away from the file.
        inode: The inode that the file must have, if that is known.
    """

    def __init__(
        self, path: str | os.PathLike[str], pin: bool = True, inode: int | None = None
    ) -> None:
        self.path, self._pin = os.path.abspath(path), pin
        if inode is not None and not os.path.exists(path):
            raise changed(self.path)
        with open(path, "rb", buffering=0) as file:
            if pin:
                lock(file.fileno(), fcntl.LOCK_SH)
            self.status = os.fstat(file.fileno())
            if inode not in (None, self.status.st_ino):
                raise changed(self.path)
            length = max(self.status.st_size, 1)
            address = map_file(file.fileno(), length, mmap.PROT_READ, name=self.path)
        weakref.finalize(self, _libc.munmap, address, length).atexit = False
        self.address = address
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (self.status.st_size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile, (self.path, self._pin, self.status.st_ino)

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file."""
        try:
            return os.path.samestat(self.status, os.stat(self.path))
        except OSError:
            return False

    def passes(self, check: Callable[[np.ndarray], bool]) -> bool:
        """Whether `check` accepts the file's bytes.

        For a large file the answer is remembered in a file beside it, so that opening it again
        is quick. Any write voids that, since it moves the file's change time, which no program
        can set. Decay of the disk itself does not, so the answer also lapses after a day.
        """
        status, receipt = self.status, self.path + _RECEIPT
        if status.st_size <= _ALWAYS_CHECKED_BYTES:
            return check(np.asarray(self))
        version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        with suppress(OSError), open(receipt, "rb") as file:
            age = time.time() - os.fstat(file.fileno()).st_mtime
            if age < _RECEIPT_SECONDS and file.read(256) == version.encode():
                return True
        settled = is_settled(status.st_ctime_ns)
        if not check(np.asarray(self)):
            return False
        if settled:
            with suppress(OSError), open(receipt, "wb") as written:
                written.write(version.encode())
        return True


def reduce_view(array: np.ndarray) -> tuple[Any, ...] | None:
    """How to pickle a view of a `MappedFile` as its place in the file.

    The result is None for any other array, and once the file's name leads to another file. Such
    an array has to be copied.
    """
    file: Any = array
    while isinstance(file, np.ndarray):
        file = file.base
    if not isinstance(file, MappedFile) or not file.is_in_place():
        return None
    offset = array.__array_interface__["data"][0] - file.address
    return _view, (file, array.shape, array.dtype, offset, array.strides)


def _view(
    file: MappedFile, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.asarray(file), offset, strides)


def remove_unless_mapped(path: str | os.PathLike[str]) -> None:
    """Remove a file, unless some process has it open as a `MappedFile`."""
    with suppress(FileNotFoundError, BlockingIOError), open(path, "r+b", buffering=0) as file:
        lock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)
        os.unlink(f"{path}{_RECEIPT}")
