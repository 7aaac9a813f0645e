"""Remote files that each hold one image or video: read ahead, and fetched with one request each.

Nothing is known about such a file until it is asked for. So the disk cache keeps it under its URL,
together with its stamp, and a later read asks the store only whether that stamp still holds.
"""

import struct
import threading
from collections.abc import Sequence
from functools import partial

from anyloader._core.digest import digest
from anyloader._core.errors import bad_sample
from anyloader._storage import remote
from anyloader._storage.ahead import Wanted, downloads
from anyloader._storage.disk_cache import DiskCache, disk_cache
from anyloader._storage.files import is_settled
from anyloader._storage.local import check_size
from anyloader._storage.locations import Stamp
from anyloader._storage.retries import with_retries
from anyloader._storage.schemes import store_of
from anyloader._storage.stores import Accepts, Download, Store, wait
from anyloader._storage.watching import note

WHOLE_BYTES = 1 << 24  # A larger file is read in blocks, and only its stamp is fetched ahead.
_STAMP = struct.Struct("<3q")


class _Stamped(threading.local):
    """The file that `stamp` last took from the downloads. Its bytes are usually asked for next."""

    location: str | None = None
    download: Download | None = None

    def pop(self, location: str) -> Download | None:
        download, self.download = self.download, None
        return download if location == self.location else None


_stamped = _Stamped()


def prefetch(locations: Sequence[str], total_files: int, later: bool, only_stamps: bool) -> None:
    """Start on files that `read` or `stamp` will be asked for. See `prefetch_files`."""
    cache, stores, wanted = disk_cache(), dict[str, Store](), []
    for location in locations:
        if (scheme := location[: location.index(":")]) not in stores:
            stores[scheme] = store_of(location)
        fetch = partial(_fetch, stores[scheme], cache, location, total_files)
        if only_stamps:
            wanted.append(Wanted(location, 0, partial(_fetch_stamp, stores[scheme], location)))
        else:
            wanted.append(Wanted(location, None, fetch))
    downloads.announce(wanted, later)


def forget() -> None:
    """Drop the files that were read ahead and never used, since they may have changed by now."""
    downloads.forget(lambda key: isinstance(key, str))
    _stamped.download = None


def stamp(location: str) -> Stamp:
    """A file's stamp, which needs no request if the file was read ahead."""
    _stamped.location = location
    _stamped.download = found = downloads.take(location)
    return found.stamp if found else remote.stamp(location)


def read(location: str) -> bytes:
    """The bytes of a file. A missing or oversized one is a bad sample."""

    def request() -> Download:
        return wait(_fetch(store_of(location), disk_cache(), location, 1, lambda size: True))

    try:
        ahead = _stamped.pop(location) or downloads.take(location)
        version, data = ahead or with_retries(location, request)
    except FileNotFoundError:
        raise bad_sample(location, "there is no such file") from None
    note(location, version)
    if data is not None:
        return data
    check_size(location, version.size)
    return remote.RemoteFile(location, version).read(0, version.size)


async def _fetch_stamp(store: Store, location: str, accepts: Accepts) -> Download:
    return Download(await store.stamp(location), None)


async def _fetch(
    store: Store, cache: DiskCache, location: str, total_files: int, has_room: Accepts
) -> Download:
    """One attempt at a file, which comes from the disk cache if it has not changed."""

    def accepts(size: int) -> bool:
        return size <= WHOLE_BYTES and has_room(size)

    key = digest(str(location))
    name = f"files/{key[:2]}/{key[2:]}"
    if cache.has(name):
        version = await store.stamp(location)
        if not accepts(version.size):
            return Download(version, None)
        if (kept := cache.read(name)) and kept.endswith(_STAMP.pack(*version)):
            return Download(version, kept[: -_STAMP.size])
    version, data = found = await store.download(location, accepts)
    # Of a dataset that does not fit, only the smaller files are kept. Keeping all would evict each
    # one before the next epoch could use it.
    fits = remote.fits(cache, total_files * version.size)
    if data is not None and fits and is_settled(version.date):
        cache.write(name, data + _STAMP.pack(*version))
    return found
