"""Blocks of remote files on a local disk, within a size limit, shared by a host's processes."""

import fcntl
import logging
import os
import re
import shutil
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_64_digest

from anyloader.core.errors import PipelineError
from anyloader.storage.files import atomic_write, cache_dir, file_lock

LIMIT_VARIABLE = "ANYLOADER_REMOTE_CACHE"
_DEFAULT_LIMIT = 100 << 30
# Making room lists every block, so it makes room for many.
_KEPT = 0.85
_REST_SECONDS = 60
_CHUNK = 1 << 15

logger = logging.getLogger("anyloader")


class BlockCache:
    """A file for each block. Those read longest ago go first. A fault of the disk only warns.

    A file is the block, then a checksum of each chunk. So a read finds damage, as from a power
    cut, and no write has to wait for the disk.
    """

    def __init__(self, root: Path, limit: int | None) -> None:
        self._root, self._folder = root, f"{root}/blocks"
        self._rests_until = 0.0
        self.limit = limit or 0
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)  # The data may be private.
            os.makedirs(self._folder, exist_ok=True)
            if limit is None:
                self.limit = min(_DEFAULT_LIMIT, shutil.disk_usage(root).total // 4)
        except OSError as error:
            self._give_up(error)

    @property
    def takes_more(self) -> bool:
        return self.limit > 0 and time.monotonic() >= self._rests_until

    def has(self, name: str) -> bool:
        return os.access(f"{self._folder}/{name}", os.F_OK)

    def is_claimed(self, name: str) -> bool:
        return self.has(f"{name}.lock")

    def claim(self, name: str) -> AbstractContextManager[object]:
        """Wait until no other thread or process is downloading this."""
        stack = ExitStack()
        with suppress(OSError):
            stack.enter_context(file_lock(Path(self._folder, f"{name}.lock")))
        return stack

    def read(self, name: str, length: int, offset: int, size: int) -> bytes | None:
        """Part of a block of `length` bytes, or None if it is not there or is damaged."""
        first, last = offset // _CHUNK, -(-(offset + size) // _CHUNK)
        path, start = f"{self._folder}/{name}", first * _CHUNK
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, min(last * _CHUNK, length) - start, start)
                sums = os.pread(descriptor, 8 * (last - first), length + 8 * first)
                if len(sums) != 8 * (last - first) or sums != _checksums(data):
                    os.unlink(path)
                    return None
                if os.fstat(descriptor).st_mtime < time.time() - 1:
                    with suppress(OSError):
                        os.utime(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return data[offset - start : offset - start + size]

    def write(self, name: str, data: bytes) -> None:
        if not self.takes_more:
            return
        try:
            with atomic_write(Path(self._folder, name), durable=False) as file:
                size = file.write(data) + file.write(_checksums(data))
            self._count(size)
        except OSError as error:
            self._give_up(error)
            with suppress(OSError):  # Leave room for other programs, and for the next attempt.
                self._evict(None)

    def _count(self, added: int) -> None:
        """Keep the sum of the sizes in a file, and evict once it passes the limit."""
        descriptor = os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            before = os.pread(descriptor, 8, 0)
            used = int.from_bytes(before) + added
            if len(before) < 8 or used > self.limit:
                used = self._evict(int(self.limit * _KEPT))
            os.pwrite(descriptor, used.to_bytes(8), 0)
        finally:
            os.close(descriptor)

    def _evict(self, target: int | None) -> int:
        """Remove blocks down to `target` bytes, or to half, and return what is left."""
        blocks = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    # Locks and partial files are in use, unless a killed process left them.
                    if "." not in entry.name or status.st_mtime < time.time() - 600:
                        blocks.append((status.st_mtime_ns, status.st_size, entry.path))
        used = sum(size for _, size, _ in blocks)
        target = used // 2 if target is None else target
        for _, size, path in sorted(blocks):
            if used <= target:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _give_up(self, error: OSError) -> None:
        if not self._rests_until:
            logger.warning(
                "Downloads are not being cached in %s (%s), which is slower. Set ANYLOADER_CACHE "
                "to a disk with room, or lower %s.",
                *(self._root, error.strerror, LIMIT_VARIABLE),
            )
        self._rests_until = time.monotonic() + _REST_SECONDS


def _checksums(data: bytes) -> bytes:
    view = memoryview(data)
    return b"".join([xxh3_64_digest(view[at : at + _CHUNK]) for at in range(0, len(view), _CHUNK)])


def block_cache() -> BlockCache:
    """The cache that the environment asks for."""
    return _open(os.environ.get("ANYLOADER_CACHE"), os.environ.get(LIMIT_VARIABLE))


@cache
def _open(chosen_folder: str | None, limit: str | None) -> BlockCache:
    return BlockCache(cache_dir() / "remote1", _parse_size(limit) if limit else None)


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.strip().lower())):
        raise PipelineError(f"{LIMIT_VARIABLE} must be a size such as 200GB, not {text!r}.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
