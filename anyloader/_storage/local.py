"""Files on a mounted filesystem."""

import glob
import os
from collections.abc import Callable, Iterator
from functools import lru_cache

from anyloader._core import copies
from anyloader._core.errors import bad_sample
from anyloader._storage.locations import Stamp
from anyloader._storage.retries import changed
from anyloader._storage.watching import note, note_status

MAX_RECORD_BYTES = 1 << 30
# Well under the usual limit of 1,024 for a process.
_OPEN_FILES = 256
_UNREADABLE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def find(path: str, suffixes: tuple[str, ...]) -> list[str]:
    """The files that one absolute path or glob names. A folder gives those with `suffixes`."""
    if os.path.isdir(path):
        return [each for each in _files_under(path, ()) if each.lower().endswith(suffixes)]
    if os.path.exists(path):
        return [path]
    matches = glob.glob(path, recursive=True)
    # A match may be a folder, as Spark's rows.parquet is.
    return [
        *{file: None for e in matches for file in (find(e, suffixes) if os.path.isdir(e) else [e])}
    ]


def _files_under(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """Unlike `glob`, this raises for a folder that it cannot list, and follows no loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in list(os.scandir(folder)):
        if not entry.name.startswith(".") and entry.name != "lost+found":
            yield from _files_under(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


class _FileStamp(Stamp):
    """A stamp that also knows the inode, which is too unsteady to key a cache by."""

    inode: int


def stamp(path: str) -> Stamp:
    copies.witness.note_read(path)
    status = os.stat(path)
    # The change time also catches a copy that kept the older file's size and date.
    found = _FileStamp(status.st_mtime_ns, status.st_ctime_ns, status.st_size)
    found.inode = status.st_ino
    return found


def check_unchanged(path: str, status: os.stat_result, version: Stamp) -> None:
    """Refuse a file that was written or replaced. A new owner, mode or link does no harm."""
    differs = (status.st_mtime_ns, status.st_size) != (version.date, version.size) or (
        status.st_ctime_ns != version.version
        and isinstance(version, _FileStamp)
        and status.st_ino != version.inode
    )
    if differs and not copies.witness.is_faithful(path, status, version):
        raise changed(path)


def read_file(path: str) -> bytes:
    copies.witness.note_read(path)
    try:
        descriptor = os.open(path, os.O_RDONLY)  # `open` makes twice as many system calls.
        try:
            note_status(path, status := os.fstat(descriptor))
            check_size(path, size := status.st_size)
            data = os.read(descriptor, size + 1)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except _UNREADABLE as error:
        note(path, None)
        raise bad_sample(path, error.strerror) from None


def read_range(path: str, offset: int, size: int, version: object) -> bytes:
    try:
        file = _kept_open(path, version)
        data = os.pread(file.descriptor, size, offset)
    except _UNREADABLE as error:
        if isinstance(version, Stamp) and isinstance(error, FileNotFoundError):
            raise changed(path) from None
        raise bad_sample(path, error.strerror) from None
    if isinstance(version, Stamp):
        check_unchanged(path, os.fstat(file.descriptor), version)
    return data


def check_size(location: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise bad_sample(
            location, f"a record of {size:,} bytes is over the limit of {MAX_RECORD_BYTES:,}"
        )


class _KeptFile:
    """Closed once it has left the cache and no thread is reading it."""

    __slots__ = ("descriptor",)

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


@lru_cache(maxsize=_OPEN_FILES)
def _kept_open(path: str, version: object) -> _KeptFile:
    copies.witness.note_read(path)
    return _KeptFile(os.open(path, os.O_RDONLY))
