"""Finding and reading files, each by the means that its location calls for."""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import BinaryIO

from anyloader._core.errors import bad_sample
from anyloader._storage import local, remote, whole_files
from anyloader._storage.locations import (
    Locations,
    Range,
    Stamp,
    expand_braces,
    is_remote,
    resolve,
)
from anyloader._storage.retries import retrying
from anyloader._storage.series import check_series
from anyloader._storage.watching import note, note_open


def expand(given: Locations, suffixes: tuple[str, ...] = ()) -> list[str]:
    """The files that paths, URLs, braces, globs and folders name.

    A folder gives those with `suffixes`. Lists and braces keep their order, and what a glob or
    a folder gives is sorted, and refused if one of a numbered series of files is missing.
    """
    if not isinstance(given, str | os.PathLike):
        return [location for each in given for location in expand(each, suffixes)]
    locations = []
    for each in expand_braces(given):
        if not (found := (remote if is_remote(each) else local).find(each, suffixes)):
            kinds = f" that ends in {' or '.join(suffixes)}" if os.path.isdir(each) else ""
            raise FileNotFoundError(f"{each} names no file{kinds}.")
        check_series(each, found := sorted(found))
        locations += found
    return locations


def exists(location: str) -> bool:
    """Whether there is a file to read at `location`."""
    return remote.exists(resolve(location)) if is_remote(location) else os.path.isfile(location)


def stamp(location: str) -> Stamp:
    """Numbers that change when the file or folder does: first its date in ns, last its size."""
    found = whole_files.stamp(resolve(location)) if is_remote(location) else local.stamp(location)
    note(location, found)
    return found


def stamps(locations: Sequence[str]) -> list[Stamp]:
    """The `stamp` of each location. Remote ones are asked for together."""
    far = iter(remote.stamps([resolve(each) for each in locations if is_remote(each)]))
    return [next(far) if is_remote(each) else local.stamp(each) for each in locations]


def open_file(location: str, version: Stamp | None = None) -> BinaryIO:
    """A seekable file, for a scan or for another library's reader.

    `version` is its `stamp` where the caller has one, as for `read_range`.
    """
    if not is_remote(location):
        opened = open(location, "rb")  # noqa: SIM115
        note_open(location, opened.fileno())
        return opened
    file = remote.file_at(resolve(location), version or stamp(location))
    return io.BufferedReader(remote.BlockStream(file))


def read_file(location: str) -> bytes:
    """The bytes of a sample's own file. A missing or oversized one is a bad sample."""
    return whole_files.read(resolve(location)) if is_remote(location) else local.read_file(location)


def read_range(location: str, offset: int, size: int, version: object) -> bytes:
    """One record of a larger file, which stays open or cached for the next.

    `version` is any hashable that changes with the file. The best is its `stamp` when indexed,
    which makes sure that no other version of it is read, and saves a remote file a request.
    """
    local.check_size(location, size)
    if is_remote(location):
        data = remote.file_at(resolve(location), version).read(offset, size)
    else:
        data = local.read_range(location, offset, size, version)
    if len(data) < size:
        raise bad_sample(location, f"the file ends before byte {offset + size:,}")
    return data


def read_tail(location: str, size: int, version: Stamp) -> bytes:
    """Up to `size` of a file's last bytes. Nothing around them is downloaded."""
    size = min(size, version.size)
    if is_remote(location):
        return retrying(remote.RemoteFile(location, version).download, version.size - size, size)
    return local.read_range(location, version.size - size, size, version)


def prefetch_ranges(ranges: Iterable[Range], total_bytes: int) -> None:
    """Start on the remote ones of the ranges that `read_range` is about to be asked for.

    `total_bytes` is the size of the whole dataset. This never raises: the read will.
    """
    with suppress(OSError, ValueError):
        remote.prefetch([each for each in ranges if is_remote(each[0])], total_bytes)


def prefetch_files(
    locations: Iterable[str], total_files: int, later: bool = False, only_stamps: bool = False
) -> None:
    """Start on the remote ones of the files that `read_file` is about to be asked for.

    This never raises: the read will.

    Args:
        locations: One for each read, in order, as `resolve` and `join` give them.
        total_files: How many such files the dataset has, which decides whether they are cached.
        later: Whether they are for a later batch, which announces them again when it starts.
        only_stamps: Whether only `stamp` will be asked for.
    """
    with suppress(OSError, ValueError):
        whole_files.prefetch([*filter(is_remote, locations)], total_files, later, only_stamps)
