"""Scanning many tar shards as a job, and writing their portable index."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyloader._jobs.job import Job, JobWorkers, RowWork
from anyloader._sources.tar.index import INDEX_NAME, Portable
from anyloader._sources.tar.scan import KeyRule, Shard, scan_shard
from anyloader._storage import Stamp, is_remote
from anyloader._storage.index import Index, Strings, write_index
from anyloader._storage.retries import with_retries
from anyloader._storage.schemes import store_of
from anyloader._storage.watching import note
from anyloader._workers.work import Heartbeat

PlainScan = tuple[Any, ...]  # A `Shard` as arrays and plain values, which a saved run can hold.


@dataclass(frozen=True)
class Scanning(RowWork[list[PlainScan]]):
    """Scans shards. A row of the job is a shard.

    Attributes:
        folder: For a pack, whose shards are known by their numbers, the folder that holds them.
    """

    locations: Sequence[str]
    stamps: Sequence[Stamp]
    rule: KeyRule
    folder: str | None = None

    def __len__(self) -> int:
        return len(self.locations)

    def describe(self, index: int) -> str:
        return self.locations[index]

    def inputs(self) -> object:
        # The stamps are noted for each run, so that one changed shard does not void the others.
        return self.folder or [*map(str, self.locations)], self.rule

    def do(self, rows: range, heartbeat: Heartbeat) -> list[PlainScan]:
        found = []
        for row in rows:
            heartbeat(row)
            note(self.locations[row], self.stamps[row])
            found.append(as_plain(scan_shard(self.locations[row], self.stamps[row], self.rule)))
        return found


def as_plain(shard: Shard) -> PlainScan:
    samples, members, keys, *rest = shard
    return samples, members, {"keys.data": keys.data, "keys.ends": keys.ends}, *rest


def scans(job: Job[list[PlainScan]], workers: JobWorkers) -> Generator[Shard, None, None]:
    """The scan of each shard of a `Scanning` job, in order."""
    with closing(job.results(workers)) as runs:
        for _, found in runs:
            for samples, members, keys, *rest in found:
                yield Shard(samples, members, Strings(Index(keys), "keys"), *rest)


def write_portable(
    location: str, shards: Iterable[tuple[str, Shard, Stamp]], rule: KeyRule
) -> None:
    """Write the index of shards, given each one's relative name, scan and stamp in turn."""
    index = Portable.make(shards, rule)
    if not is_remote(location):
        write_index(Path(location), index)
        return
    with TemporaryDirectory() as folder:
        write_index(path := Path(folder, INDEX_NAME), index)
        with_retries(location, lambda: store_of(location).upload(str(path), location))
