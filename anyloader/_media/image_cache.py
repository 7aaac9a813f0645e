"""`data.cache(dir)`: tiled copies of a dataset's images, kept as they are first read."""

import os

from xxhash import xxh3_128_digest as fingerprint

from anyloader._core.errors import check_integer, is_passing
from anyloader._media.jpeg.header import read_header
from anyloader._media.jpeg.tiles import find_jpegtran, tiled
from anyloader._storage import read_file, stamp
from anyloader._storage.disk_cache import DiskCache
from anyloader._storage.files import is_settled

_GROWTH = 0.15  # The most that tiling may add to a file.


class ImageCache:
    """A folder of tiled copies, which any number of processes may share.

    When it is full, it keeps what it has. Evicting would gain nothing, since in a shuffled epoch no
    image is likelier to come again than another.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int | None) -> None:
        self.folder = os.path.join(os.path.abspath(os.path.expanduser(folder)), "images-2")
        self.max_bytes = None if max_bytes is None else check_integer("max_bytes", max_bytes)
        self._entries = DiskCache(self.folder, self.max_bytes, evicts=False)

    def has_file(self, location: str) -> bool:
        """Whether it has a copy of this file, in some version."""
        return self._entries.has(_name(os.fsencode(location)))

    def of_file(self, location: str) -> bytes:
        """An image file with the same pixels as this one, which is not read on a hit."""
        try:
            current = stamp(location)
        except OSError as error:
            if is_passing(error):
                raise
            return read_file(location)  # This raises a better error.
        # The entry starts with the file's version, so that a new one takes the old one's place.
        name, version = _name(os.fsencode(location)), fingerprint(repr(current).encode())
        if (found := self._entries.read(name)) and found.startswith(version):
            return found[len(version) :]
        settled, data = is_settled(current.date), read_file(location)
        if settled and self._entries.takes_more:
            self._entries.write(name, version + (data := _recoded(data)))
        return data

    def of_bytes(self, data: bytes) -> bytes:
        """An image with the same pixels as `data`."""
        if data[:2] != b"\xff\xd8":
            return data
        found = self._entries.read(name := _name(data))
        if found is None and self._entries.takes_more:
            found = _recoded(data)
            # An empty entry remembers that there is nothing to gain.
            self._entries.write(name, b"" if found is data else found)
        return found or data


def _name(key: bytes) -> str:
    digits = fingerprint(key).hex()
    return f"{digits[:3]}/{digits[3:]}"


def _recoded(data: bytes) -> bytes:
    header = read_header(data)
    return tiled(
        data, _GROWTH * len(data), find_jpegtran() if header and header.progressive else None
    )
