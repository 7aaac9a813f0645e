"""A file that workers can open again, even after its name was given to another file."""

import os
import weakref
from contextlib import suppress
from typing import Any

from anyloader._core import copies
from anyloader._core.errors import PipelineError


class HeldFile:
    """Keeps a file open. A pickled copy finds the same file through the process that holds it.

    Args:
        path: The file's name.
        through: Another name under which to open it, if `path` may have been replaced already.
    """

    def __init__(self, path: str, through: str | None = None) -> None:
        self.path = path
        self._hold(through or path)

    def __getstate__(self) -> tuple[Any, ...]:
        status = os.stat(self.name())
        return self.path, self._link, self._inode, (status.st_mtime_ns, status.st_size)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.path, self._link, self._inode, version = state
        if found := self._find():
            return self._hold(found)
        copies.witness.note_read(self.path)
        status = os.stat(self.path)  # On another machine, the same file has other numbers.
        is_alike = (status.st_mtime_ns, status.st_size) == version
        if not is_alike and not copies.witness.is_faithful(self.path, status, version):
            raise self._replaced()
        return self._hold(self.path)

    def name(self) -> str:
        """A path that opens this very file."""
        if found := self._find():
            return found
        raise self._replaced()

    def _hold(self, name: str) -> None:
        descriptor = os.open(name, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._link = f"/proc/{os.getpid()}/fd/{descriptor}"
        status = os.fstat(descriptor)
        self._inode = status.st_dev, status.st_ino

    def _find(self) -> str | None:
        for name in (self.path, self._link):
            with suppress(OSError):
                status = os.stat(name)
                if (status.st_dev, status.st_ino) == self._inode:
                    return name
        return None

    def _replaced(self) -> PipelineError:
        return PipelineError(
            f"{self.path} was replaced after it was opened, and the earlier file cannot be "
            "reached. Open the dataset again."
        )
