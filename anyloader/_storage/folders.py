"""Writing files into a folder on a disk, or under a prefix of an object store, in the same way."""

import logging
import os
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from anyloader._core.errors import PipelineError
from anyloader._storage import files
from anyloader._storage.locations import is_remote, join, resolve
from anyloader._storage.retries import AccessError, with_retries
from anyloader._storage.schemes import store_of

LOCK = ".lock"  # The names of all files that belong to a folder's lock start with this.
_OWNER = f"{LOCK}.owner"
_READ_ONLY = ("http", "https", "hf")

_T = TypeVar("_T")
logger = logging.getLogger("anyloader")


@dataclass(frozen=True)
class Folder(ABC):
    """A place to write files. It need not exist yet. No method follows a pattern or recurses."""

    location: str

    def __str__(self) -> str:
        return self.location

    def path(self, name: str) -> str:
        """The location of a file in it."""
        return join(self.location, name)

    def inside(self, name: str) -> "Folder":
        """A folder in this one."""
        return type(self)(self.path(name))

    def is_locked_with(self, token: str) -> bool:
        """Whether this process sees the folder as locked by the `locked` that gave `token`."""
        return (self.read(_OWNER) or b"").startswith(token.encode())

    def check_lock(self, token: str) -> None:
        """Stop if the folder has gone to another writer, as it may after a long outage."""
        if not self.is_locked_with(token):
            raise PipelineError(
                f"{self} was removed or taken over by another process while it was being packed. "
                "Once that process has ended, run this again."
            )

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The size of each file in it, by name. Folders in it are listed too."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file as it is now, or None if it is not there."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file that appears under `name` only once the block has ended without an error.

        Until then, other readers on this machine can open it by its attribute `name`.
        """

    @abstractmethod
    def take(self, name: str, source: "Folder") -> None:
        """Move a file here from another folder of the same disk or store."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file or an empty folder, if it is there."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[str]:
        """Wait until no other process holds the folder's lock, and hold it. Gives a token."""


def folder_at(given: str | os.PathLike[str]) -> Folder:
    """The folder that a path or a URL names."""
    if not is_remote(location := resolve(given)):
        return LocalFolder(location)
    if (scheme := location.partition(":")[0]).lower() in _READ_ONLY:
        raise ValueError(
            f"{location} cannot be written to, because {scheme}:// is only for reading. Give a "
            "folder on a disk, or a URL of an object store such as s3:// or gs://."
        )
    return StoreFolder(location.rstrip("/"))


class LocalFolder(Folder):
    def sizes(self) -> dict[str, int]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.location) as entries:
            for entry in entries:
                try:
                    found[entry.name] = entry.stat().st_size
                except FileNotFoundError:  # It was just removed, or is a link to nothing.
                    found[entry.name] = 0
        return found

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            # On a Ray node, opening a file that only the trainer has would stop the job.
            return path.read_bytes() if (path := Path(self.location, name)).is_file() else None
        return None

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return files.atomic_write(Path(self.location, name))

    def take(self, name: str, source: Folder) -> None:
        os.replace(source.path(name), self.path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (os.rmdir if os.path.isdir(path := self.path(name)) else os.unlink)(path)

    @contextmanager
    def locked(self) -> Iterator[str]:
        with files.file_lock(Path(self.location, LOCK)):
            try:
                Path(self.location, _OWNER).write_text(token := os.urandom(16).hex())
                yield token
            finally:
                self.remove(_OWNER)


class StoreFolder(Folder):
    def sizes(self) -> dict[str, int]:
        try:
            listed = self._request(lambda fs: fs.ls(self.location, detail=True))
        except FileNotFoundError:
            return {}
        own, found = store_of(self.location).fs._strip_protocol(self.location).strip("/"), {}
        for each in listed:
            if (name := each["name"].strip("/")) != own:
                found[name.rpartition("/")[2]] = each["size"] or 0
            elif each["type"] == "file" and not each["name"].endswith("/"):
                # With the slash, it is the empty object that a console makes for a new folder.
                raise FileExistsError(f"{self} is a file. Give a new or empty folder.")
        return found

    def read(self, name: str) -> bytes | None:
        try:
            return self._request(lambda fs: fs.cat_file(self.path(name)))
        except FileNotFoundError:
            return None

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        # An upload from a file can be tried again, and one with no name outlives no process.
        with tempfile.TemporaryFile() as spool:
            path = f"/dev/fd/{spool.fileno()}"
            with open(path, "wb") as file:
                yield file

            def upload(fs: Any) -> None:
                spool.seek(0)  # On macOS, whoever opens `path` shares this position.
                store_of(self.location).upload(path, self.path(name))

            self._write(upload)

    def take(self, name: str, source: Folder) -> None:
        self._write(lambda fs: fs.cp_file(source.path(name), self.path(name)))
        source.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda fs: fs.rm_file(self.path(name)))

    @contextmanager
    def locked(self) -> Iterator[str]:
        """Stores have no locks. So this is a file that its holder keeps writing anew."""
        self._wait_for_lock(token := os.urandom(16).hex())
        released = threading.Event()

        def renew() -> None:
            while not released.wait(files.LEASE_SECONDS / 5):
                with suppress(OSError, PipelineError):
                    if self.is_locked_with(token):
                        self._write(lambda fs: fs.pipe_file(self.path(_OWNER), _dated(token)))

        (thread := threading.Thread(target=renew, name="anyloader lease", daemon=True)).start()
        try:
            yield token
        finally:
            released.set()
            thread.join()
            with suppress(OSError, PipelineError):  # If it stays, it lapses.
                if self.is_locked_with(token):
                    self.remove(_OWNER)

    def _wait_for_lock(self, token: str) -> None:
        def create(fs: Any) -> None:
            if not fs.async_impl:  # Such as SFTP. Object stores have no folders to make.
                fs.makedirs(self.location, exist_ok=True)
            with suppress(FileExistsError):
                fs.pipe_file(self.path(_OWNER), _dated(token), mode="create")

        seen, since = None, time.monotonic()
        while not ((held := self.read(_OWNER)) or b"").startswith(token.encode()):
            if held is None:
                self._write(create)
                continue
            if seen is None:
                logger.warning(
                    "%s is locked. Waiting for the process that writes to it, or for %g s if "
                    "that was killed.",
                    *(self, files.LEASE_SECONDS),
                )
            if held != seen:
                seen, since = held, time.monotonic()
            elif time.monotonic() - since > files.LEASE_SECONDS:
                self.remove(_OWNER)
                continue
            time.sleep(files.LEASE_SECONDS / 20)

    def _request(self, call: Callable[[Any], _T]) -> _T:
        try:
            return with_retries(self.location, lambda: call(store_of(self.location).fs))
        except AccessError as error:
            raise AccessError(
                f"{error} To write there, they must also allow listing, writing and deleting."
            ) from None

    def _write(self, call: Callable[[Any], object]) -> None:
        try:
            self._request(call)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self} cannot be written to, because its bucket or folder does not exist. Check "
                "the URL, or create the bucket."
            ) from None


def _dated(token: str) -> bytes:
    return f"{token} {time.time_ns()}".encode()
