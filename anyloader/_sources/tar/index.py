"""The index of many tar shards: joined from scans, or from a file that travels with the data."""

import logging
import math
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._sources.tar.scan import (
    MAX_LAYOUTS,
    MEMBER,
    SAMPLE,
    TAIL_BYTES,
    KeyRule,
    Shard,
    too_many_extensions,
)
from anyloader._sources.tar.scanning import map_files, scan_shards
from anyloader._storage import Stamp
from anyloader._storage.index import Index, Strings, cached_index, read_index
from anyloader._storage.locations import bare

INDEX_NAME = "anyloader.index"
KIND = "tar1"
_FOLDERS_UP = 3
_ARRAY_BYTES_IN_MEMORY = 16 << 20  # While a portable index is made.

logger = logging.getLogger("anyloader")


def load_index(stamps: Mapping[str, Stamp], rule: KeyRule, portable: str | None) -> Index:
    """The index of the shards that `stamps` has, in that order."""

    def build(_: object) -> Index:
        shards = _from_portable(stamps, rule, portable)
        missing = {location: stamp for location, stamp in stamps.items() if location not in shards}
        shards |= zip(missing, scan_shards(missing, rule), strict=True)
        return join_shards((location, shards[location]) for location in stamps)

    return cached_index("tars2", (digest("\0".join(stamps)), rule), build, stamps)


class _Growing:
    """An array that is made piece by piece. Past `in_memory` bytes, it lies in a file."""

    def __init__(self, dtype: DTypeLike, in_memory: float) -> None:
        self._dtype, self._in_memory = np.dtype(dtype), in_memory
        self._bytes = bytearray()
        self._file: IO[bytes] | None = None

    def add(self, values: np.ndarray) -> None:
        self._bytes += np.ascontiguousarray(values, self._dtype).view(np.uint8).data
        if len(self._bytes) > self._in_memory:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._bytes)
            self._bytes.clear()

    def finish(self) -> np.ndarray:
        if self._file is None:
            return np.frombuffer(self._bytes, self._dtype)
        with self._file as file:
            file.write(self._bytes)
            file.flush()
            return np.asarray(np.memmap(file, self._dtype, "r"))


def join_shards(shards: Iterable[tuple[str, Shard]], in_memory: float = math.inf) -> Index:
    """One index, in which members, layouts and keys are numbered through all the shards.

    The shards are taken one at a time, each with its name for messages. An array of more than
    `in_memory` bytes is made in a temporary file, and mapped.
    """
    dtypes = SAMPLE, MEMBER, np.uint8, np.int64, MEMBER["size"], SAMPLE["layout"]
    columns = samples, members, keys, key_ends, sizes, numbers = [
        _Growing(dtype, in_memory) for dtype in dtypes
    ]
    key_ends.add(np.zeros(1))
    layouts: dict[tuple[str, ...], list[int]] = {}  # The number, samples and first sample of each.
    starts, rows, key_bytes, ignored, tails, unnamed = [0], 0, 0, [], [], []
    for location, shard in shards:
        own, renumbered = shard.samples.copy(), []
        counts = np.bincount(own["layout"], minlength=len(shard.layouts)).tolist()
        for number, (layout, count) in enumerate(zip(shard.layouts, counts, strict=True)):
            if layout not in layouts:
                first = starts[-1] + int(np.argmax(own["layout"] == number))
                layouts[layout] = [len(layouts), 0, first]
            layouts[layout][1] += count
            renumbered.append(layouts[layout][0])
        if len(layouts) > MAX_LAYOUTS:
            raise too_many_extensions(location)
        own["first"] += rows
        own["layout"] = np.take(renumbered, own["layout"])
        samples.add(own)
        numbers.add(own["layout"])
        members.add(shard.members)
        sizes.add(shard.members["size"])
        keys.add(shard.keys.data)
        key_ends.add(shard.keys.ends[1:] + key_bytes)
        starts.append(starts[-1] + len(own))
        rows, key_bytes = rows + len(shard.members), key_bytes + len(shard.keys.data)
        ignored.append(shard.ignored)
        tails.append(shard.tail)
        unnamed.append(shard.unnamed)
    all_samples, all_members, all_keys, ends, *digested = (each.finish() for each in columns)
    arrays = {
        "samples": all_samples.view(np.uint8),
        "members": all_members.view(np.uint8),
        "keys.data": all_keys,
        "keys.ends": ends,
        "starts": np.array(starts),
        "ignored": np.array(ignored),
        "tails": np.array(tails),
        **Strings.pack("unnamed", unnamed),
    }
    notes = {
        "layouts": [(layout, count, first) for layout, (_, count, first) in layouts.items()],
        "digest": digest(all_keys, ends, *digested, list(layouts)),
    }
    return Index(arrays, notes)


def _one_shard(index: Index, number: int) -> Shard:
    """One shard's own index, as it was before `join_shards` joined it with the others."""
    arrays = index.arrays
    start, stop = arrays["starts"][number : number + 2].tolist()
    everything, members = arrays["samples"].view(SAMPLE), arrays["members"].view(MEMBER)
    first, last = (
        int(everything["first"][at]) if at < len(everything) else len(members)
        for at in (start, stop)
    )
    samples = everything[start:stop].copy()
    samples["first"] -= first
    used = list(dict.fromkeys(samples["layout"].tolist()))  # In the order that a scan meets them.
    renumbered = np.zeros(max(used, default=0) + 1, np.uint32)
    renumbered[used] = range(len(used))
    samples["layout"] = renumbered[samples["layout"]]
    ends = arrays["keys.ends"][start : stop + 1]
    keys = {"keys.data": arrays["keys.data"][ends[0] : ends[-1]], "keys.ends": ends - ends[0]}
    return Shard(
        samples,
        members[first:last],
        Strings(Index(keys), "keys"),
        [tuple(index.notes["layouts"][each][0]) for each in used],
        int(arrays["ignored"][number]),
        int(arrays["tails"][number]),
        Strings(index, "unnamed")[number] if "unnamed.ends" in arrays else "",  # It is optional.
    )


class Portable:
    """The file that `anyloader index` writes. It names shards from its own folder down."""

    def __init__(self, location: str) -> None:
        if storage.is_remote(location):
            with storage.open_file(location) as remote, tempfile.NamedTemporaryFile() as copy:
                shutil.copyfileobj(remote, copy, 1 << 20)
                copy.flush()
                self._index = read_index(Path(copy.name), shown=location)
        else:
            self._index = read_index(Path(location))
        if self._index.notes.get("kind") != KIND:
            raise ValueError(f"{location} is no index of tar shards that this version can read.")
        self.rule: KeyRule = self._index.notes["key"]
        self.numbers = {name: number for number, name in enumerate(Strings(self._index, "names"))}

    @staticmethod
    def make(shards: Iterable[tuple[str, Shard, Stamp]], rule: KeyRule) -> Index:
        """The contents of the file, from each shard's relative name, scan and stamp in turn."""
        names, stamps = [], []

        def scans() -> Iterator[tuple[str, Shard]]:
            for name, shard, stamp in shards:
                names.append(name)
                stamps.append(stamp)
                yield name, shard

        index = join_shards(scans(), _ARRAY_BYTES_IN_MEMORY)
        arrays = index.arrays | Strings.pack("names", names)
        arrays["shard stamps"] = np.array(stamps, np.int64)
        return Index(arrays, index.notes | {"kind": KIND, "key": rule})

    def entry(self, name: str) -> tuple[Shard, Stamp]:
        number = self.numbers[name]
        stamp = Stamp(*self._index.arrays["shard stamps"][number].tolist())
        return _one_shard(self._index, number), stamp

    def find(self, location: str, stamp: Stamp, folder: str | None) -> Shard | None:
        """The scan of the shard at `location`, if it is the one that was indexed or a copy.

        `folder` is where the names start, if that is known.
        """
        parts = bare(location).split("/")
        names = ["/".join(parts[start:]) for start in range(len(parts))]
        if folder is not None:  # Another folder's shard may have the same name, size and end.
            names = [bare(location).removeprefix(bare(folder).rstrip("/") + "/")]
        if (name := next((each for each in names if each in self.numbers), None)) is None:
            return None
        shard, then = self.entry(name)
        if then == stamp:
            return shard
        if then.size != stamp.size:
            return None
        tail = storage.read_tail(location, TAIL_BYTES, stamp)
        return shard if zlib.crc32(tail) == shard.tail else None


def common_folder(locations: Sequence[str]) -> str:
    """The deepest folder or URL prefix that holds them all, or else the root of the first."""
    folder = storage.parent(locations[0])
    for each in map(bare, locations):
        while not each.startswith(f"{bare(folder)}/") and (up := storage.parent(folder)) != folder:
            folder = up
    return folder


def _from_portable(
    stamps: Mapping[str, Stamp], rule: KeyRule, given: str | None
) -> dict[str, Shard]:
    """The shards that need no scan, by the given index or by those that lie with the data."""
    found: dict[str, Shard] = {}
    for location in [given] if given else _portables_near(list(stamps)):
        try:
            portable = Portable(location)
            if portable.rule != rule:
                raise ValueError(f"{location} was built with --key {portable.rule}, not {rule}.")
        except ValueError as error:
            remedy = f"{error} Build it again with `anyloader index`."
            if given:
                raise ValueError(remedy) from None
            logger.warning("%s", remedy)
            continue
        left = [each for each in stamps if each not in found]
        folder = None if given else storage.parent(location)
        shards = map_files(lambda each: portable.find(each, stamps[each], folder), left)  # noqa: B023
        found |= {each: shard for each, shard in zip(left, shards, strict=True) if shard}
        if len(found) == len(stamps):
            break
    return found


def _portables_near(locations: list[str]) -> Iterator[str]:
    """The index files in the shards' common folder, a little above it, and in their own."""
    folders = [common_folder(locations)]
    for _ in range(_FOLDERS_UP - 1):
        folders.append(storage.parent(folders[-1]))
    own = dict.fromkeys(map(storage.parent, locations))
    for group in (dict.fromkeys(folders), [each for each in own if each not in folders]):
        candidates = [storage.join(folder, INDEX_NAME) for folder in group]
        present = map_files(storage.exists, candidates)
        yield from (each for each, there in zip(candidates, present, strict=True) if there)
