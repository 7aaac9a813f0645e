"""Tar shards with random access: each sample's members, as bytes."""

import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, get_args
from zlib import crc32

from anyloader import _storage as storage
from anyloader._core.errors import PipelineError, check_choice
from anyloader._sources.tar.index import load_index
from anyloader._sources.tar.scan import CHECKED, HEADER, MEMBER, SAMPLE, KeyRule, Member
from anyloader._storage import Stamp, read_range
from anyloader._storage.index import Strings

# Reading past unwanted members of this size is cheaper than a read for each wanted one.
_SKIPPABLE = 16384


class ExtensionSet(NamedTuple):
    """The extensions that some samples have, in the order of their members."""

    extensions: tuple[str, ...]
    samples: int  # How many have it.
    first: int  # The index of the first of them.


class TarShards:
    """The samples of some tar files, in order. Indices must be in range.

    A member's name splits into a key and a lowercased extension at the first dot of its last
    part, or with `key="last_dot"` at the last. A shard's members with one key are one sample.
    `index` is a file from `anyloader index` that does not lie with the shards.
    """

    def __init__(
        self,
        locations: Iterable[str | os.PathLike[str]],
        key: KeyRule = "first_dot",
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        check_choice("key", key, get_args(KeyRule))
        self.locations = [storage.resolve(each) for each in locations]
        if not self.locations:
            raise ValueError("The list of shards is empty.")
        if (most := Counter(self.locations).most_common(1)[0])[1] > 1:
            raise ValueError(
                f"{most[0]} is named {most[1]} times among the shards. Name it once, or repeat "
                "its samples on purpose with concat()."
            )
        self._stamps = storage.stamps(self.locations)
        portable = None if index is None else storage.resolve(index)
        found = load_index(dict(zip(self.locations, self._stamps, strict=True)), key, portable)
        self._samples = found.arrays["samples"].view(SAMPLE)
        self._members = found.arrays["members"].view(MEMBER)
        self._keys = Strings(found, "keys")
        self.is_remote = any(map(storage.is_remote, self.locations))
        self.starts: list[int] = found.arrays["starts"].tolist()  # Of each shard, then the end.
        self.layouts = [
            ExtensionSet(tuple(names), *rest) for names, *rest in found.notes["layouts"]
        ]
        self.digest: str = found.notes["digest"]  # Of keys and sizes, and not of locations.
        # A member that may be data, but cannot be read since it has no extension.
        unnamed = zip(self.locations, Strings(found, "unnamed"), strict=True)
        self.unnamed = next((f"{at}, member {name!r}" for at, name in unnamed if name), None)
        self.nbytes = sum(each.size for each in self._stamps)

    def __len__(self) -> int:
        return self.starts[-1]

    def members(self, index: int, wanted: frozenset[str] | None = None) -> dict[str, bytes]:
        """A sample's bytes by extension: all of them, or at least the `wanted` that it has."""
        location, version, rows, span = self._find(index, wanted)
        if span:
            start = rows[0][1][0] - HEADER
            data = read_range(location, start, span, version)
        found = {}
        for extension, (offset, size, check) in rows:
            if not span:
                start = offset - HEADER
                data = read_range(location, start, HEADER + size, version)
            offset -= start
            if crc32(data[offset - HEADER : offset - HEADER + CHECKED]) != check:
                raise PipelineError(
                    f"{self.locate(index, extension)} is not where the index says: the shard was "
                    "changed or damaged after it was indexed. Open the dataset again. If it has "
                    "an index from `anyloader index`, first build that again."
                )
            found[extension] = data[offset : offset + size]
        return found

    def key(self, index: int) -> str:
        return self._keys[index]

    def layout(self, index: int) -> int:
        """A sample's place in `layouts`."""
        return self._samples.item(index)[1]

    def locate(self, index: int, extension: str | None = None) -> str:
        """For messages: the shard, and the sample's key or the name of one of its members."""
        location, key = self.locations[bisect_right(self.starts, index) - 1], self._keys[index]
        if extension is None:
            return f"{location}, key {key!r}"
        return f"{location}, member {f'{key}.{extension}'!r}"

    def prefetch(self, indices: Iterable[int], wanted: frozenset[str] | None = None) -> None:
        """Start downloading what `members` will read for these samples."""
        ranges: list[storage.Range] = []
        for index in indices:
            location, version, rows, span = self._find(index, wanted)
            if span:
                ranges.append((location, rows[0][1][0] - HEADER, span, version))
            else:
                ranges += ((location, at - HEADER, HEADER + n, version) for _, (at, n, _) in rows)
        storage.prefetch_ranges(ranges, self.nbytes)

    def _find(
        self, index: int, wanted: frozenset[str] | None
    ) -> tuple[str, Stamp, list[tuple[str, Member]], int]:
        """A sample's shard, its members, and the size of one read for them all, or else 0."""
        shard = bisect_right(self.starts, index) - 1
        first, layout, span = self._samples.item(index)
        extensions = self.layouts[layout][0]
        rows = list(zip(extensions, self._members[first : first + len(extensions)].tolist()))  # noqa: B905
        if wanted is not None and not wanted.issuperset(extensions):
            skipped = sum(size for name, (_, size, _) in rows if name not in wanted)
            if not span or skipped > _SKIPPABLE:
                rows, span = [row for row in rows if row[0] in wanted], 0
        return self.locations[shard], self._stamps[shard], rows, span
