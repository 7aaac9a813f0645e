"""Remote files: read in cached blocks, or range by range where blocks would be wasted."""

import io
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import pairwise, repeat
from typing import Any

from anyloader._core.digest import digest
from anyloader._core.errors import PipelineError
from anyloader._storage.ahead import Wanted, downloads
from anyloader._storage.disk_cache import DiskCache, disk_cache
from anyloader._storage.locations import Range, Stamp, bare, parent
from anyloader._storage.retries import AccessError, attempt, changed, retrying, with_retries
from anyloader._storage.schemes import store_of
from anyloader._storage.stores import Accepts, Store, WholeFileOnly, check_length, wait
from anyloader._storage.threads import Threads

# Blocks of half this size cost a tenth more CPU. Larger ones waste more at the ends of a run.
BLOCK = 1 << 21
# Data that fills no more than this share of the cache is all kept, however it is read.
_FITS = 0.8
# A range this close after the one before shows that a file is being read through.
_NEAR = 1 << 16
_RUN_RANGES = 4  # Fewer such neighbours may be chance.
_BLOCKS_AHEAD = 4
# From this many files of one folder on, listing it is faster than asking about each.
_WORTH_LISTING = 256

_threads = Threads(32)
_queued: set[str] = set()  # Blocks that this process has set out to download.
os.register_at_fork(after_in_child=_queued.clear)


def find(location: str, suffixes: tuple[str, ...]) -> list[str]:
    name = bare(location).lower()
    if name.endswith(suffixes) and not any(sign in name.split("/", 3)[-1] for sign in "*?["):
        return [location]  # Its stamp will show whether it is there.
    return with_retries(location, lambda: store_of(location).find(location, suffixes))


def stamp(location: str) -> Stamp:
    return with_retries(location, lambda: wait(store_of(location).stamp(location)))


def stamps(locations: Sequence[str]) -> list[Stamp]:
    folders = defaultdict(list)
    for location in locations:
        folders[parent(location)].append(location)
    found: dict[str, Stamp] = {}
    for folder, files in folders.items():
        if len(files) >= _WORTH_LISTING:
            with suppress(AccessError, FileNotFoundError):
                listed = _listing(folder)
                found |= {f: listed[n] for f in files if (n := f.rpartition("/")[2]) in listed}
    rest = [location for location in locations if location not in found]
    found |= zip(rest, _threads.map(stamp, rest), strict=True)
    return [found[location] for location in locations]


def _listing(folder: str) -> dict[str, Stamp]:
    return with_retries(folder, lambda: store_of(folder).listing(folder))


def exists(location: str) -> bool:
    try:
        stamp(location)
    except (FileNotFoundError, PipelineError):  # Many stores refuse to say that a file is missing.
        return False
    return True


class RemoteFile:
    """One version of a file."""

    def __init__(self, location: str, stamp: Stamp) -> None:
        self.location, self.stamp, self.size = location, stamp, stamp.size
        self.name = f"blocks/{digest(str(location), *stamp)}"

    def read(self, offset: int, size: int) -> bytes:
        """A range, or as much of it as lies inside the file."""
        size = max(min(size, self.size - offset), 0)
        if (key := (self.name, offset, size)) in downloads:
            return downloads.take(key) or retrying(self.download, offset, size)
        if (data := self._cached(offset, size)) is not None:
            return data
        if not disk_cache().takes_more:
            return retrying(self.download, offset, size)
        first, *others = _blocks(offset, size)
        later = [(number, _threads.submit(self.block, number)) for number in others]
        parts = [retrying(self.block, first)]
        parts += (_collect(started, self.block, number) for number, started in later)
        return b"".join(parts)[offset % BLOCK : offset % BLOCK + size]

    def block(self, number: int) -> bytes:
        """One block, which is downloaded in one attempt and kept, unless the cache has it."""
        cache, start = disk_cache(), number * BLOCK
        size = min(BLOCK, self.size - start)
        if (data := self._cached(start, size)) is None:
            with cache.claim(self.block_name(number)):
                if (data := self._cached(start, size)) is None:
                    cache.write(self.block_name(number), data := self.download(start, size))
        return data

    def block_name(self, number: int) -> str:
        return f"{self.name}-{number}"

    def download(self, offset: int, size: int) -> bytes:
        """One attempt at a range, past the cache."""

        def request() -> bytes:
            try:
                return wait(self.request(store_of(self.location), offset, size))
            except WholeFileOnly:
                return self._download_whole(offset, size)

        try:
            return attempt(self.location, request) if size else b""
        except FileNotFoundError:
            raise changed(self.location) from None

    async def request(
        self, store: Store, offset: int, size: int, accepts: Accepts | None = None
    ) -> bytes:
        """The request behind `download`. Its size is known, so it need not ask `accepts`."""
        check_length(data := await store.read(self.location, offset, size, self.stamp), size)
        return data

    def _download_whole(self, offset: int, size: int) -> bytes:
        """Keep all of the file as it passes, and return the range."""
        cache, data = disk_cache(), bytearray()
        store: Any = store_of(self.location)
        with cache.claim(self.name):
            if (cached := self._cached(offset, size)) is not None:
                return cached
            with closing(store.stream(self.location, BLOCK, self.stamp)) as blocks:
                for number, block in enumerate(blocks):
                    if not cache.has(self.block_name(number)):
                        cache.write(self.block_name(number), block)
                    start = offset - number * BLOCK
                    data += block[max(start, 0) : max(start + size, 0)]
                    if len(data) == size and not cache.takes_more:
                        break
        return bytes(data)

    def _cached(self, offset: int, size: int) -> bytes | None:
        cache, parts = disk_cache(), []
        for number in _blocks(offset, size):
            start = number * BLOCK
            low, high = max(offset - start, 0), min(offset + size - start, BLOCK)
            if (part := cache.read(self.block_name(number), low, high - low)) is None:
                return None
            parts.append(part)
        return b"".join(parts)


def _collect(started: Future[bytes] | None, fetch: Callable[..., bytes], *arguments: int) -> bytes:
    """The result of a download that ran ahead. If it failed or has not begun, fetch it now."""
    if started and not started.cancel() and not started.exception():
        return started.result()
    return retrying(fetch, *arguments)


def _blocks(offset: int, size: int) -> range:
    return range(offset // BLOCK, (offset + size - 1) // BLOCK + 1)


@lru_cache(maxsize=1 << 17)
def file_at(location: str, version: object) -> RemoteFile:
    """The file as `version` has it if that is a stamp, and otherwise as it is on first use."""
    return RemoteFile(location, version if isinstance(version, Stamp) else stamp(location))


class BlockPolicy(threading.local):
    """What the loader has said about who will read the ranges that this thread announces."""

    is_alone = is_first_epoch = is_for_host = False

    def plan(self, is_alone: bool, is_first_epoch: bool) -> None:
        """Say whether this is a worker whose neighbours may use the caches of other machines.

        Every machine would download every block, and use only a part of each. So such a worker
        fetches just its own samples. From the second epoch on it does cache a dataset that fits,
        since more epochs are then likely to follow.
        """
        self.is_alone, self.is_first_epoch = is_alone, is_first_epoch

    @contextmanager
    def for_host(self) -> Iterator[None]:
        """Any worker of this host may read what is announced here, so only the disk can keep it."""
        self.is_for_host = True
        try:
            yield
        finally:
            self.is_for_host = False


block_policy = BlockPolicy()


def fits(cache: DiskCache, total_bytes: int) -> bool:
    """Whether the cache has room for all of a dataset."""
    return total_bytes <= _FITS * (cache.limit or 0)


def prefetch(ranges: Sequence[Range], total_bytes: int) -> None:
    """Download whole blocks where the rest of them will be of use, and else the bare ranges."""
    cache, policy = disk_cache(), block_policy
    keeps = cache.takes_more
    if policy.is_for_host and (policy.is_alone or not keeps):
        return
    if keeps and fits(cache, total_bytes) and not (policy.is_alone and policy.is_first_epoch):
        in_blocks: Iterable[bool] = repeat(True)
    else:
        in_blocks = _in_runs(ranges) if keeps else repeat(False)
    scattered = []
    for (location, offset, size, version), wants_blocks in zip(ranges, in_blocks, strict=False):
        if not isinstance(version, Stamp):  # Its blocks have no name yet.
            continue
        file = file_at(location, version)
        names = {n: file.block_name(n) for n in _blocks(offset, min(size, file.size - offset))}
        missing = [n for n, name in names.items() if name not in _queued and cache.is_needed(name)]
        if wants_blocks:
            for number in missing:
                _queued.add(names[number])
                _threads.submit(_keep, file, number)
        elif missing and not policy.is_for_host:
            fetch = partial(file.request, store_of(location), offset, size)
            scattered.append(Wanted((file.name, offset, size), size, fetch))
    downloads.announce(scattered)


def _in_runs(ranges: Sequence[Range]) -> Iterator[bool]:
    """For each range, whether it is one of so many neighbours that whole blocks cost less."""
    cuts = [n for n in range(1, len(ranges)) if not _is_near(ranges[n - 1], ranges[n])]
    for start, stop in pairwise([0, *cuts, len(ranges)]):
        size = sum(each[2] for each in ranges[start:stop])
        is_run = stop - start >= _RUN_RANGES or (block_policy.is_for_host and 2 * size >= BLOCK)
        yield from repeat(is_run, stop - start)


def _is_near(before: Range, after: Range) -> bool:
    return before[0] == after[0] and 0 <= after[1] - before[1] - before[2] <= _NEAR


def _keep(file: RemoteFile, number: int) -> None:
    """Download a block into the cache. If that fails, the read meets the error again."""
    cache, name = disk_cache(), file.block_name(number)
    try:
        if cache.takes_more and cache.is_needed(name):
            file.block(number)
    finally:
        _queued.discard(name)


class BlockStream(io.RawIOBase):
    """A remote file for a scan. It downloads ahead while small reads walk from block to block."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position, self.name = file, 0, file.location
        self._number, self._block = -2, b""
        self._ahead: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def readall(self) -> bytes:
        data = self._file.read(self._position, self._file.size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        if len(buffer) > BLOCK or self._position >= self._file.size:
            data = self._file.read(self._position, len(buffer))
        else:
            number, start = divmod(self._position, BLOCK)
            if number != self._number:
                self._move_to(number)
            data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _move_to(self, number: int) -> None:
        coming = self._ahead.get(number)
        last = min(number + _BLOCKS_AHEAD, (self._file.size - 1) // BLOCK)
        upcoming = range(number + 1, last + 1) if number == self._number + 1 else ()
        self._ahead = {
            n: self._ahead.get(n) or _threads.submit(self._file.block, n) for n in upcoming
        }
        self._block = _collect(coming, self._file.block, number)
        self._number = number
