"""Noting which files a piece of work reads, so that its result can be checked before it is reused.

Only files that are found by name as they are read need this, such as the images of a folder. A
source that reads records from large files holds those files' stamps itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from anyloader._storage import local
from anyloader._storage.files import is_settled
from anyloader._storage.locations import Stamp


class FilesRead:
    """The files that were read inside `watching`.

    Attributes:
        stamps: The stamp of each from before it was read, or None if it was not there.
        are_settled: Whether every later change to them is sure to show in a stamp.
    """

    def __init__(self) -> None:
        self.stamps: dict[str, Stamp | None] = {}
        self.are_settled = True

    def extend(self, later: "FilesRead") -> None:
        """Add the files of later work. Of a file that both have read, the first stamp counts."""
        self.stamps.update({n: stamp for n, stamp in later.stamps.items() if n not in self.stamps})
        self.are_settled &= later.are_settled


_current: ContextVar[FilesRead | None] = ContextVar("files read", default=None)


@contextmanager
def watching() -> Iterator[FilesRead]:
    """Collect the files that this thread reads inside the block."""
    token = _current.set(files := FilesRead())
    try:
        yield files
    finally:
        _current.reset(token)


def note(location: str, stamp: Stamp | None) -> None:
    """Tell a watcher, if there is one, that this version of a file is being read."""
    if (files := _current.get()) is not None and location not in files.stamps:
        files.stamps[location] = stamp
        files.are_settled &= stamp is None or is_settled(stamp.date)


def note_local(path: str) -> None:
    """As `note`, for a local file whose stamp is taken only if there is a watcher."""
    if _current.get() is not None:
        try:
            note(path, local.stamp(path))
        except (OSError, ValueError):  # The read itself reports this.
            note(path, None)
