"""`data.cache(dir)`: tiled copies of a dataset's images, kept as they are first read.

An entry is the XXH3-128 of the rest, the XXH3-128 of what it was made from (the original's
bytes, or the dates and size of its file), then the image. So an entry that is stale, half
written or damaged is simply a miss, and entries need no locks and no clean-up after a crash.
"""

import fcntl
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress

from xxhash import xxh3_128_digest as fingerprint

from anyloader.core.errors import check_integer
from anyloader.media.jpeg.header import read_header
from anyloader.media.jpeg.tiles import find_jpegtran, tiled
from anyloader.storage import read_file, stamp
from anyloader.storage.files import is_settled

_HEAD = 32
_GROWTH = 0.15  # The most that tiling may add to a file.
_DISK_BLOCK = 4096
_DISK_RESERVE = 0.1  # Without `max_bytes`, this share of the disk is left free.
_PAUSE_SECONDS = 60  # Between attempts to add to a cache that was full.

logger = logging.getLogger("anyloader")


class ImageCache:
    """Shared by every process that names the folder. When it is full, it keeps what it has.

    Evicting would be worse: in a shuffled epoch, no image is likelier to come again than another.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int | None) -> None:
        self.folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), "images-1")
        self.max_bytes = None if max_bytes is None else check_integer("max_bytes", max_bytes)
        self._paused_until = 0.0
        self._warned = False

    def of_file(self, location: str) -> bytes:
        """An image with the same pixels as the file, which on a hit is not read."""
        try:
            current = stamp(location)
        except OSError:
            return read_file(location)  # Which says what is wrong.
        name, version = fingerprint(os.fsencode(location)), fingerprint(repr(current).encode())
        if (found := self._read(name, version)) is not None:
            return found
        data = read_file(location)
        return (
            self._add(name, version, lambda: _recoded(data), data)
            if is_settled(current[0])
            else data
        )

    def of_bytes(self, data: bytes) -> bytes:
        """An image with the same pixels as `data`."""
        if data[:2] != b"\xff\xd8":
            return data
        name = fingerprint(data)
        if (found := self._read(name, name)) is not None:
            return found or data
        # An empty entry remembers that there is nothing to gain.
        return self._add(
            name, name, lambda: new if (new := _recoded(data)) is not data else b"", data
        )

    def _path(self, name: bytes) -> str:
        digits = name.hex()
        return f"{self.folder}/{digits[:3]}/{digits[3:]}"

    def _read(self, name: bytes, version: bytes) -> bytes | None:
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                entry = file.readall()
        except OSError:
            return None
        whole = entry[:_HEAD] == fingerprint(memoryview(entry)[16:]) + version
        return entry[_HEAD:] if whole else None

    def _add(self, name: bytes, version: bytes, make: Callable[[], bytes], data: bytes) -> bytes:
        if time.time() < self._paused_until:
            return data
        image = make()
        entry = fingerprint(version + image) + version + image
        path = self._path(name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if descriptor := self._reserve(path, len(entry)):
                with open(descriptor, "wb") as file:
                    file.write(entry)
                return image or data
            problem = "it is full"
        except OSError as error:
            problem = str(error)
        if not self._warned:
            logger.warning("No more images are cached in %s: %s.", self.folder, problem)
        self._warned, self._paused_until = True, time.time() + _PAUSE_SECONDS
        return image or data

    def _reserve(self, path: str, size: int) -> int | None:
        """Count an entry's room, and open its file at that size. None if there is no room."""
        with open(
            os.open(f"{self.folder}/bytes", os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0
        ) as count:
            fcntl.flock(count, fcntl.LOCK_EX)
            used = int.from_bytes(count.read(8), "little") + _on_disk(size)
            with suppress(FileNotFoundError):
                used -= _on_disk(os.path.getsize(path))
            if self.max_bytes is None:
                disk = shutil.disk_usage(self.folder)
                if disk.free - size < _DISK_RESERVE * disk.total:
                    return None
            elif used + _DISK_BLOCK > self.max_bytes:
                return None
            os.pwrite(count.fileno(), max(used, 0).to_bytes(8, "little"), 0)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                os.ftruncate(descriptor, size)
            except OSError:
                os.close(descriptor)
                raise
            return descriptor


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _recoded(data: bytes) -> bytes:
    header = read_header(data)
    return tiled(
        data, _GROWTH * len(data), find_jpegtran() if header and header.progressive else None
    )
