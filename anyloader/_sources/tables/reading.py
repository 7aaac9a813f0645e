"""Opening a table's files, with errors that name them, and noticing when one has changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
from xxhash import xxh3_64

from anyloader._core.errors import bad_sample
from anyloader._sources.windows import is_from_storage
from anyloader._storage import Stamp, is_remote, local, open_file, stamp, stamps
from anyloader._storage.index import Index, cached_index
from anyloader._storage.retries import changed

# Tables up to this size are hashed when opened, to tell a new date from new content later.
_HASHED_BYTES = 1 << 28
_POINTER = b"version https://git-lfs."
_POINTER_BYTES = 1024


class TableFile(NamedTuple):
    """One version of a file."""

    location: str
    stamp: Stamp
    content: int = 0  # The hash of its bytes, where that is known.

    def stamp_now(self) -> Stamp:
        """The present stamp of a local file. A remote file is checked by each read instead."""
        try:
            return self.stamp if is_remote(self.location) else stamp(self.location)
        except FileNotFoundError:
            raise changed(self.location) from None

    def check(self) -> Stamp:
        """Its present stamp. This raises if its content may have changed since it was opened."""
        if (now := self.stamp_now()) == self.stamp:
            return self.stamp
        if not self.content:
            local.check_unchanged(self.location, os.stat(self.location), self.stamp)
        elif now.size != self.stamp.size or _hash(self.location, now) != self.content:
            raise changed(self.location)
        return now


def table_files(locations: list[str]) -> list[TableFile]:
    """The files as they are now."""
    return [TableFile(*each) for each in zip(locations, stamps(locations), strict=True)]


def indexed(
    kind: str, locations: list[str], scan: Callable[[list[TableFile]], Index]
) -> tuple[Index, list[TableFile]]:
    """The cached index that `scan` makes of some files, and those files with their hashes."""
    files = table_files(locations)

    def build(_: object) -> Index:
        is_small = sum(file.stamp.size for file in files) <= _HASHED_BYTES
        hashed = _hash.__wrapped__  # A file that was written a moment ago may have kept its stamp.
        contents = [
            hashed(at, then) if is_small and not is_remote(at) else 0 for at, then, _ in files
        ]
        for file in files:
            refuse_placeholder(file)
        index = scan(with_contents(contents))
        return Index(index.arrays, index.notes | {"contents": contents})

    def with_contents(contents: list[int]) -> list[TableFile]:
        return [file._replace(content=each) for file, each in zip(files, contents, strict=True)]

    index = cached_index(kind, locations, build, {at: then for at, then, _ in files})
    return index, with_contents(index.notes["contents"])


@lru_cache(maxsize=1 << 16)
def _hash(location: str, version: Stamp) -> int:
    state = xxh3_64()
    with open_file(location) as file:
        while data := file.read(1 << 20):
            state.update(data)
    return state.intdigest()


def refuse_placeholder(file: TableFile) -> None:
    """Refuses an empty file, and the few lines that Git leaves in place of a large one."""
    if not file.stamp.size:
        raise ValueError(f"{file.location} is empty. Write it again, or leave it out.")
    if file.stamp.size < _POINTER_BYTES:
        with open_file(file.location, file.stamp) as stream:
            if stream.read(len(_POINTER)) == _POINTER:
                raise ValueError(
                    f"{file.location} is only Git's pointer to the file. Run `git lfs pull` in "
                    "that repository."
                )


@contextmanager
def as_damage(origin: str, format: str = "Parquet") -> Iterator[None]:
    """Turns Arrow's errors into a bad sample. Errors of the disk or the store pass through."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, LookupError, OverflowError) as error:
        if is_from_storage(error) or isinstance(error, MemoryError):
            raise
        raise bad_sample(origin, f"this is damaged or not {format} ({error})") from None
