"""Files on a mounted filesystem."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import FileIO
from typing import BinaryIO

from anyloader.errors import bad_sample

MAX_RECORD_BYTES = 1 << 30
# Well under the usual limit of 1,024 for a process.
_OPEN_FILES = 256

Locations = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def expand(given: Locations, suffixes: tuple[str, ...] = ()) -> list[str]:
    """The files that paths, globs and folders name. A folder gives those with `suffixes`."""
    if not isinstance(given, str | os.PathLike):
        return [location for each in given for location in expand(each, suffixes)]
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path):
        everything = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
        found = [each for each in everything if each.lower().endswith(suffixes)]
    else:
        found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not found:
        raise FileNotFoundError(f"{path} names no file.")
    return sorted(found)


def stamp(location: str) -> tuple[int, int, int]:
    """Numbers that change when the file or folder does: first its date in ns, last its size."""
    status = os.stat(location)
    # The change time also catches a copy that kept the older file's size and date.
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def open_file(location: str) -> BinaryIO:
    """A seekable file, for a scan or for another library's reader."""
    return open(location, "rb")


def read_file(location: str) -> bytes:
    """The bytes of a sample's own file. A missing or oversized one is a bad sample."""
    with _as_bad_sample(location), open(location, "rb", buffering=0) as file:
        _check_size(location, os.fstat(file.fileno()).st_size)
        return file.readall()


def read_range(location: str, offset: int, size: int, version: object) -> bytes:
    """One record of a larger file, which stays open for the next.

    `version` is any hashable that changes with the file, such as its `stamp` when indexed.
    """
    _check_size(location, size)
    with _as_bad_sample(location):
        file = _kept_open(location, version)
        data = os.pread(file.fileno(), size, offset)
    if len(data) < size:
        raise bad_sample(location, f"the file ends before byte {offset + size:,}")
    return data


class _KeptFile(FileIO):
    def __del__(self) -> None:
        self.close()


@lru_cache(maxsize=_OPEN_FILES)
def _kept_open(location: str, version: object) -> FileIO:
    return _KeptFile(location)


def _check_size(location: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise bad_sample(
            location, f"a record of {size:,} bytes is over the limit of {MAX_RECORD_BYTES:,}"
        )


@contextmanager
def _as_bad_sample(location: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise bad_sample(location, error.strerror) from None
