"""The disk cache: checksummed files within one size limit, shared by a host's processes."""

import errno
import io
import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from anyloader._core import copies
from anyloader._core.errors import PipelineError
from anyloader._storage.files import atomic_write, cache_dir, file_lock, lock
from anyloader._storage.mapping import MappedFile, remove_unless_mapped

_LIMIT_VARIABLES = ("ANYLOADER_CACHE_SIZE", "ANYLOADER_REMOTE_CACHE")
_DEFAULT_LIMIT = 100 << 30
# Making room is slow, since it lists every entry. So it goes down to this share of the limit.
_KEPT = 0.85
_FREE_SHARE = 0.1  # Of the disk, which a cache with no limit leaves free.
_REST_SECONDS = 60  # After a fault of the disk, before the next attempt to write.
_CHUNK = 1 << 15  # The bytes that one checksum covers.
_SUM = 8  # The bytes of one checksum.
_DISK_BLOCK = 4096
# A process counts this much at a time, so that it need not lock the counter for each small entry.
_PREPAID_BYTES, _PREPAID_SHARE = 16 << 20, 10_000
_COUNTER = "used"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

logger = logging.getLogger("anyloader")


class DiskCache:
    """A folder with a file for each entry. A fault of the disk costs time, and only warns.

    An entry's name is a relative path without dots, such as `tables/<digest>`. It must be made
    from everything that the content depends on, the version of its format included.

    The file is the content, then a checksum of each chunk of it. A damaged entry counts as
    missing, so no write has to wait for the disk, and nothing needs repair after a crash.

    Args:
        root: The folder.
        limit: The most bytes to keep. With None, the cache grows until a tenth of the disk is left.
        evicts: Whether a full cache removes the entries that were used longest ago. Otherwise it
            keeps what it has, and takes no more.
    """

    def __init__(self, root: str | os.PathLike[str], limit: int | None, evicts: bool) -> None:
        self.root, self.limit, self._evicts = os.fspath(root), limit, evicts
        self._rests_until = 0.0
        self._prepaid = 0  # Bytes that this process has counted as used, and not yet written.

    @property
    def takes_more(self) -> bool:
        """Whether `write` would try to keep an entry."""
        return self.limit != 0 and time.time() >= self._rests_until

    def has(self, name: str) -> bool:
        """Whether there is such an entry, whole or not."""
        return os.access(f"{self.root}/{name}", os.F_OK)

    def names(self, folder: str) -> list[str]:
        """The names of the entries in one of the cache's folders, without that folder."""
        with suppress(OSError):
            return [name for name in os.listdir(f"{self.root}/{folder}") if "." not in name]
        return []

    def remove_folder(self, folder: str) -> None:
        """Remove a folder's entries, and give their room back."""
        freed = 0
        for name in self.names(folder):
            with suppress(OSError):
                size = os.stat(path := f"{self.root}/{folder}/{name}").st_size
                os.unlink(path)
                freed += _on_disk(size)
        shutil.rmtree(f"{self.root}/{folder}", ignore_errors=True)
        if freed:
            with suppress(OSError), open(f"{self.root}/{_COUNTER}", "r+b", buffering=0) as counter:
                lock(counter.fileno())
                used = max(int.from_bytes(counter.read(8)) - freed, 0)
                os.pwrite(counter.fileno(), used.to_bytes(8), 0)

    def claim(self, name: str) -> AbstractContextManager[object]:
        """Wait until no other thread or process is making this entry."""
        stack = ExitStack()
        with suppress(OSError):
            stack.enter_context(file_lock(Path(self._prepare(f"{name}.lock"))))
        return stack

    def is_needed(self, name: str) -> bool:
        """Whether this entry is missing, and nobody is making it."""
        return not self.has(name) and not self.has(f"{name}.lock")

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes | None:
        """An entry or a part of it, or None if it is missing or that part is damaged."""
        copies.witness.note_cache(self.root)
        path = f"{self.root}/{name}"
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
                length = _content_length(status.st_size)
                end = length if size is None else offset + size
                first, last = offset // _CHUNK, max(end - 1, offset) // _CHUNK + 1
                start = first * _CHUNK
                data = os.pread(descriptor, max(min(last * _CHUNK, length) - start, 0), start)
                sums = os.pread(descriptor, _SUM * (last - first), length + _SUM * first)
                if end > length or sums != _checksums(name, length, memoryview(data)):
                    if self._evicts:  # Otherwise its room is counted until it is written again.
                        os.unlink(path)
                    return None
                if self._evicts and status.st_mtime < time.time() - 1:
                    with suppress(OSError):
                        os.utime(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return data[offset - start : end - start]

    def write(self, name: str, data: bytes) -> None:
        """Keep `data` if there is room for it."""
        if not self.takes_more:
            return
        sums = _checksums(name, len(data), memoryview(data))
        try:
            self._count(path := self._prepare(name), len(data) + len(sums))
            with atomic_write(path, durable=False) as file:
                file.writelines([data, sums])
        except OSError as error:
            self._rest(error)

    def mapped(self, name: str, write: Callable[[IO[bytes]], object]) -> np.ndarray:
        """An entry of any size as a memory-mapped array, made first if it is missing or damaged.

        Of several processes, one makes it and the others wait. All of it is checked before it is
        returned (see `MappedFile.passes`). While any process holds the array, or a view of it, the
        entry stays on the disk even if it is over the limit. It takes no file descriptor.

        Args:
            name: The entry's name.
            write: Writes the content to the binary file that it is given, and leaves that open.
                If the disk is full or read-only, it is called again with a file in memory.

        Returns:
            The content, as read-only uint8 of shape (N,). For Arrow, pass it to `pa.py_buffer`.
        """
        if (found := self._map(name)) is None and time.time() >= self._rests_until:
            with self.claim(name):
                if (found := self._map(name)) is None:
                    found = self._store(name, write)
        if found is None:
            write(memory := io.BytesIO())
            found = np.frombuffer(memory.getbuffer().toreadonly(), np.uint8)
        return found

    def _map(self, name: str) -> np.ndarray | None:
        def is_whole(file: np.ndarray) -> bool:
            return file[length:].tobytes() == _checksums(name, length, file[:length].data)

        with suppress(OSError):
            file = MappedFile(f"{self.root}/{name}")
            length = _content_length(file.status.st_size)
            if file.passes(is_whole):
                return np.asarray(file)[:length]
        return None

    def _store(self, name: str, write: Callable[[IO[bytes]], object]) -> np.ndarray | None:
        writing = False
        try:
            with atomic_write(path := self._prepare(name), durable=False) as file:
                writing = True
                write(file)
                writing = False
                file.flush()
                content = np.asarray(MappedFile(file.name))  # Which also keeps it from eviction.
                file.seek(0, os.SEEK_END)
                file.write(_checksums(name, len(content), content.data))
                self._count(path, file.tell())
            return np.asarray(MappedFile(path))[: len(content)]
        except OSError as error:
            if writing and error.errno not in _NO_ROOM:  # The fault lies with the data.
                raise
            self._rest(error)
            return None

    def _prepare(self, name: str) -> str:
        """The path of an entry, whose folder is made if it is missing."""
        path = f"{self.root}/{name}"
        if not os.access(folder := path.rpartition("/")[0], os.F_OK):
            os.makedirs(self.root, 0o700 if self._evicts else 0o777, exist_ok=True)
            os.makedirs(folder, exist_ok=True)
        return path

    def _count(self, path: str, size: int) -> None:
        """Add a file that is about to appear to the sum of the sizes, and make room for it."""
        added = _on_disk(size)
        if added <= self._prepaid:
            self._prepaid -= added
            return
        if self._evicts and self.limit:  # Making room corrects the count of what was never used.
            self._prepaid = min(_PREPAID_BYTES, self.limit // _PREPAID_SHARE)
            added += self._prepaid
        descriptor = os.open(f"{self.root}/{_COUNTER}", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            lock(descriptor)
            before = os.pread(descriptor, 8, 0)
            used = int.from_bytes(before) if len(before) == 8 else self._evict(None)
            with suppress(FileNotFoundError):
                used = max(used - _on_disk(os.stat(path).st_size), 0)
            if self.limit is None:
                disk = shutil.disk_usage(self.root)
                full = disk.free - added < _FREE_SHARE * disk.total
            elif (full := used + added + _DISK_BLOCK > self.limit) and self._evicts:
                used, full = self._evict(int(self.limit * _KEPT) - added), False
            if full:
                raise OSError(errno.ENOSPC, "it is full")
            os.pwrite(descriptor, (used + added).to_bytes(8), 0)
        finally:
            os.close(descriptor)

    def _evict(self, target: int | None) -> int:
        """Remove entries until those that are not in use fit in `target`, and return their size."""
        entries = []
        for folder, _, names in os.walk(self.root):
            for name in names if folder != self.root else ():
                with suppress(FileNotFoundError):
                    status = os.stat(path := f"{folder}/{name}")
                    used_at = max(status.st_atime, status.st_mtime)
                    # Locks and partial files are in use, unless a killed process left them.
                    if "." not in name or used_at < time.time() - 3600:
                        entries.append((used_at, _on_disk(status.st_size), path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if target is None or used <= target:
                break
            remove_unless_mapped(path)
            used -= size
        return used

    def _rest(self, error: OSError) -> None:
        """Stop writing for a while after a fault of the disk, and warn the first time."""
        before, self._rests_until = self._rests_until, time.time() + _REST_SECONDS
        if not before:
            advice = " Set ANYLOADER_CACHE to a disk with room, or lower ANYLOADER_CACHE_SIZE."
            logger.warning(
                "New data is not being cached in %s (%s), which is slower.%s",
                *(self.root, error.strerror, advice if self._evicts else ""),
            )
        if self._evicts:
            with suppress(OSError):  # Leave room for other programs, and for the next attempt.
                self._evict(self._evict(None) // 2)


def _checksums(name: str, length: int, data: memoryview) -> bytes:
    """A checksum for each chunk. Its seed makes sure that another entry's bytes do not pass."""
    checksum = partial(xxh3_64_digest, seed=xxh3_64_intdigest(name.encode(), length))
    return b"".join([checksum(data[at : at + _CHUNK]) for at in range(0, len(data) or 1, _CHUNK)])


def _content_length(file_size: int) -> int:
    chunks = -(-file_size // (_CHUNK + _SUM))
    return file_size - _SUM * chunks if file_size >= _SUM else 0


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def disk_cache() -> DiskCache:
    """The cache that the environment asks for, which holds remote blocks and decoded tables."""
    get = os.environ.get
    return _open(get("ANYLOADER_CACHE"), get(_LIMIT_VARIABLES[0]), get(_LIMIT_VARIABLES[1]))


@cache
def _open(chosen_folder: str | None, *sizes: str | None) -> DiskCache:
    root = cache_dir().absolute() / "data1"
    for variable, size in zip(_LIMIT_VARIABLES, sizes, strict=True):
        if size:
            return DiskCache(root, _parse_size(variable, size), evicts=True)
    disk = shutil.disk_usage(next(filter(os.path.exists, (root, *root.parents))))
    return DiskCache(root, min(_DEFAULT_LIMIT, disk.total // 4), evicts=True)


def _parse_size(variable: str, text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.strip().lower())):
        raise PipelineError(f"{variable} must be a size such as 200GB, not {text!r}.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
