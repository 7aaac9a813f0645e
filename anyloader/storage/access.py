"""Finding and reading files, each by the means that its location calls for."""

import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from anyloader.errors import bad_sample
from anyloader.storage import local
from anyloader.storage.locations import Locations, Stamp, expand_braces

# The arguments of one `read_range`.
Range = tuple[str, int, int, object]


def expand(given: Locations, suffixes: tuple[str, ...] = ()) -> list[str]:
    """The files that paths, braces, globs and folders name. A folder gives those with `suffixes`.

    Lists and braces keep their order. What a glob or a folder gives is sorted.
    """
    if not isinstance(given, str | os.PathLike):
        return [location for each in given for location in expand(each, suffixes)]
    locations = []
    for each in expand_braces(given):
        if not (found := local.find(each, suffixes)):
            kinds = f" that ends in {' or '.join(suffixes)}" if os.path.isdir(each) else ""
            raise FileNotFoundError(f"{each} names no file{kinds}.")
        locations += sorted(found)
    return locations


def exists(location: str) -> bool:
    """Whether there is a file to read at `location`."""
    return os.path.isfile(location)


def stamp(location: str) -> Stamp:
    """Numbers that change when the file or folder does: first its date in ns, last its size."""
    return Stamp(*local.stamp(location))


def stamps(locations: Sequence[str]) -> list[Stamp]:
    """The `stamp` of each location."""
    return [stamp(each) for each in locations]


def open_file(location: str) -> BinaryIO:
    """A seekable file, for a scan or for another library's reader."""
    return open(location, "rb")


def read_file(location: str) -> bytes:
    """The bytes of a sample's own file. A missing or oversized one is a bad sample."""
    return local.read_file(location)


def read_range(location: str, offset: int, size: int, version: object) -> bytes:
    """One record of a larger file, which stays open for the next.

    `version` is any hashable that changes with the file, such as its `stamp` when indexed.
    """
    local.check_size(location, size)
    data = local.read_range(location, offset, size, version)
    if len(data) < size:
        raise bad_sample(location, f"the file ends before byte {offset + size:,}")
    return data


def prefetch_ranges(ranges: Iterable[Range], total_bytes: int) -> None:
    """Say which ranges are about to be read, out of files of `total_bytes` in all."""
