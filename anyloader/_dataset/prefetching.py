"""Telling the sources of a dataset which of their samples will be read soon.

This works through any subsets, concatenations and mixes. A download that fails here is not
reported: the read makes it again, for the right sample.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from anyloader import _storage as storage
from anyloader._storage.retries import without_retries

if TYPE_CHECKING:
    from anyloader._dataset.reader import SampleReader

_REMEMBERED_BATCHES = 128


class _NamedFiles(NamedTuple):
    """Some of the files that one source's samples name."""

    locations: list[str]
    total: int  # About how many the source has in all.
    only_stamps: bool

    def prefetch(self, later: bool) -> None:
        storage.prefetch_files(self.locations, self.total, later, self.only_stamps)


# For each dataset, the batches that `later` has announced in this process, with their files.
_announced = WeakKeyDictionary["SampleReader", dict[tuple[int, ...], list[_NamedFiles]]]()


def now(reader: "SampleReader", indices: Iterable[int]) -> None:
    """These samples are loaded next, in this order."""
    batch = tuple(indices) if reader.is_remote or reader.prefetches else ()
    if reader.is_remote:
        files = _announced.get(reader, {}).pop(batch, None)
        for each in _start(reader, batch) if files is None else files:
            each.prefetch(later=False)
    for leaf, there in _by_source(reader, batch if reader.prefetches else ()):
        if leaf.prefetches:
            leaf.source.prefetch(there)


def later(reader: "SampleReader", indices: Iterable[int]) -> None:
    """This process will load these samples as one of its next batches.

    Users' own sources are not told, since their `prefetch` expects the very next samples.
    """
    batch, announced = tuple(indices), _announced.setdefault(reader, {})
    announced[batch] = files = _start(reader, batch)
    for each in files:
        each.prefetch(later=True)
    if len(announced) > _REMEMBERED_BATCHES:
        del announced[next(iter(announced))]


def on_this_host(reader: "SampleReader", indices: Iterable[int]) -> None:
    """One of this host's workers will load these samples, so their blocks are worth caching."""
    for leaf, there in _by_source(reader, indices if reader.is_remote or reader.prefetches else ()):
        if leaf.is_remote or leaf.prefetches:
            with without_retries(), storage.block_policy.for_host():
                leaf.source.prefetch(there)


def _start(reader: "SampleReader", indices: Iterable[int]) -> list[_NamedFiles]:
    """Start on the parts of remote shards and tables, and return the files that samples name."""
    files: list[_NamedFiles] = []
    for leaf, there in _by_source(reader, indices):
        if leaf.is_remote:
            with without_retries(), suppress(OSError, ValueError, OverflowError):
                leaf.source.prefetch(there)
                files += _files_of(leaf, there)
    return files


def _by_source(
    reader: "SampleReader", indices: Iterable[int]
) -> Iterable[tuple["SampleReader", list[int]]]:
    """The innermost datasets that hold these samples, each with their indices there."""
    if reader.view is None:
        return [(reader, there)] if (there := list(indices)) else []
    found: dict[SampleReader, list[int]] = {}
    for leaf, index in map(reader.origin, indices):
        found.setdefault(leaf, []).append(index)
    return found.items()


def _files_of(leaf: "SampleReader", indices: list[int]) -> Iterator[_NamedFiles]:
    locations = leaf.source.own_files(indices)
    total = -(-len(leaf) * len(set(locations)) // len(indices))
    if (cache := leaf.options.cache) is not None:  # It reads only the stamp of a file that it has.
        kept = set(filter(cache.has_file, locations))
        yield _NamedFiles([each for each in locations if each in kept], total, only_stamps=True)
        locations = [each for each in locations if each not in kept]
    yield _NamedFiles(locations, total, only_stamps=False)
