"""Noting which files a piece of work reads, so that its result can be checked before it is reused.

Only files that are found by name as they are read need this, such as the images of a folder. A
source that reads records from large files holds those files' stamps itself.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from anyloader._storage.files import TICK_SECONDS

# The numbers of a `Stamp` as a plain tuple, which is quicker to make. None is a missing file.
Version = tuple[int, int, int] | None


class FilesRead:
    """The files that were read inside `watching`.

    Attributes:
        versions: That of each file when it was first read, by its location without credentials.
        are_settled: Whether every later change to them is sure to show in a version.
    """

    def __init__(self) -> None:
        self.versions: dict[str, Version] = {}
        self.are_settled = True

    def extend(self, later: "FilesRead") -> None:
        """Add the files of later work."""
        for location, version in later.versions.items():
            self.versions.setdefault(location, version)
        self.are_settled &= later.are_settled


_current: ContextVar[dict[str, Version] | None] = ContextVar("files read", default=None)


@contextmanager
def watching() -> Iterator[FilesRead]:
    """Collect the files that this thread reads inside the block."""
    files, earliest = FilesRead(), (time.time() - TICK_SECONDS) * 1e9
    token = _current.set(files.versions)
    try:
        yield files
    finally:
        _current.reset(token)
    latest = (time.time() + TICK_SECONDS) * 1e9
    dates = (version[0] for version in files.versions.values() if version)
    files.are_settled = not any(earliest < date < latest for date in dates)


def note(location: str, version: Version) -> None:
    """Tell a watcher, if there is one, that this version of a file is being read."""
    if (versions := _current.get()) is not None:
        versions.setdefault(str(location), version and (version[0], version[1], version[2]))


def note_status(path: str, status: os.stat_result) -> None:
    """As `note`, for a local file that has just been opened."""
    if (versions := _current.get()) is not None:
        versions.setdefault(path, (status.st_mtime_ns, status.st_ctime_ns, status.st_size))


def note_open(path: str, descriptor: int) -> None:
    """As `note_status`, where the status would be needed only by a watcher."""
    if _current.get() is not None:
        note_status(path, os.fstat(descriptor))
