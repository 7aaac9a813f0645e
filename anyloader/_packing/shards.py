"""Cutting a dataset into shards, having them written, and recording each in the manifest.

Where a shard ends depends only on the data. So it does not matter who writes it: the calling
process, from the chunks that all workers make, or one worker alone.

Each of the first shards ends with the chunk that takes it to `shard_bytes`. That is known only once
all chunks before it are made. Later shards end where an estimate of their size gets there, so that
they can be planned ahead. It takes every 64th sample or so to stand for those that follow it.
"""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

from anyloader._core.digest import fingerprint
from anyloader._jobs.job import Job, RowWork, progress_bar
from anyloader._packing.chunks import Chunk, Chunks, merge_kinds
from anyloader._packing.shard_files import ShardFiles, UnseenFolderError, Written
from anyloader._sources.tar.pack_manifest import Manifest, shard_name
from anyloader._storage import is_remote
from anyloader._workers.options import RayWorkers, Workers, count_of, with_count
from anyloader._workers.parallel import parallel_map
from anyloader._workers.work import Heartbeat

_EXACT_SHARDS = 16
_SAMPLES_FOR_A_PROBE = 64
# About how many workers one process can write for, until that has been measured.
_WORKERS_FOR_A_WRITER = 16
# Writing the manifest takes longer as it grows. So it may lag by one in this many shards.
_LAG = 256

logger = logging.getLogger("anyloader")


@dataclass(frozen=True)
class _Probing(RowWork[list[int]]):
    """Measures the samples that the estimates go by. Row n is the sample `n * stride`."""

    chunks: Chunks

    @property
    def stride(self) -> int:
        """A probe is the first sample of a chunk, where it is recoded just as it is alone."""
        return -(-_SAMPLES_FOR_A_PROBE // self.chunks.size) * self.chunks.size

    def __len__(self) -> int:
        return -(-len(self.chunks.samples) // self.stride)

    def describe(self, index: int) -> str:
        return self.chunks.samples.describe(index)

    def do(self, rows: range, heartbeat: Heartbeat) -> list[int]:
        indices = (row * self.stride for row in rows)
        return [self.chunks(range(at, at + 1), heartbeat).first_bytes for at in indices]

    def retry_bad(self, rows: range, result: list[int], heartbeat: Heartbeat) -> list[int]:
        return result if all(result) else self.do(rows, heartbeat)


class ShardWriter:
    """Writes the shards that `manifest` lacks, and adds them to it."""

    def __init__(
        self,
        files: ShardFiles,
        manifest: Manifest,
        shard_bytes: int,
        workers: Workers | None,
        progress: bool | None,
    ) -> None:
        self._files, self._chunks, self._probing = files, files.chunks, _Probing(files.chunks)
        self._manifest, self._shard_bytes = manifest, shard_bytes
        self._workers, self._progress = workers, progress
        self._done, self._size = manifest.covered, len(files.chunks.samples)
        self._recorded = len(manifest.shards)  # The shards in the manifest as it is stored.
        # Local workers share this process's memory and disk, so they would gain nothing.
        is_far = isinstance(workers, RayWorkers) or is_remote(files.folder.location)
        self._workers_may_write = is_far and workers != 0
        self._making_seconds = self._writing_seconds = 0.0

    def write_all(self) -> Generator[tuple[range, Written], None, None]:
        """Each shard with its rows, once it is in its place and in the manifest."""
        with progress_bar("Packing", "samples", self._done, self._size, self._progress) as bar:
            self._bar = bar
            try:
                while self._done < self._size:
                    is_direct = self._workers_should_write()
                    with closing(self._by_workers() if is_direct else self._here()) as shards:
                        for shard in shards:
                            yield self._record(shard), shard
            except BaseException:
                if self._recorded < len(self._manifest.shards):
                    self._store_manifest()
                raise

    def _here(self) -> Generator[Written, None, None]:
        """Write shards in this process, until the end or until workers should take over."""
        stride, probe = self._probing.stride, None

        def of_one_shard(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
            nonlocal probe
            size, is_exact = 0.0, len(self._manifest.shards) < _EXACT_SHARDS
            for chunk in chunks:
                started = time.perf_counter()
                yield chunk
                self._writing_seconds += time.perf_counter() - started
                self._making_seconds += chunk.seconds
                self._bar.update(len(chunk.rows))
                number, offset = divmod(chunk.rows.start, stride)
                if not offset:
                    probe = chunk.first_bytes
                elif probe is None and not is_exact:  # It lies before where this run began.
                    (probe,) = self._probing.do(range(number, number + 1), lambda index: None)
                size += len(chunk.tar) if is_exact else self._estimate(chunk.rows, probe or 0)
                if size >= self._shard_bytes:
                    break
            self._writing_seconds -= time.perf_counter()  # Finishing the shard counts too.

        tasks, describe = self._chunks.within(self._done, self._size), self._probing.describe
        with closing(parallel_map(self._chunks, tasks, self._workers, describe=describe)) as made:
            for first in made:
                chunks = of_one_shard(chain([first], made))
                shard = self._files.write(len(self._manifest.shards), chunks)
                self._writing_seconds += time.perf_counter()
                yield shard
                if self._workers_should_write():
                    return

    def _by_workers(self) -> Generator[Written, None, None]:
        """Have each worker write whole shards. A few last ones may be left for `_here`."""
        tasks = list(enumerate(self._plan(), len(self._manifest.shards)))
        count = count_of(self._workers)
        if (last := len(tasks) % count) < self._workers_for_a_writer():
            del tasks[len(tasks) - last :]  # Most workers would be idle while these are made.
        self._workers_may_write = False
        workers = self._workers and with_count(self._workers, min(count, len(tasks)))
        describe = self._probing.describe
        try:
            with closing(parallel_map(self._files, tasks, workers, describe=describe)) as shards:
                for shard in shards:
                    self._bar.update(len(shard.contents.hashes))
                    yield shard
        except UnseenFolderError as error:
            logger.warning(
                "%s So the shards pass through this process, which is slower. Pack to a shared "
                "filesystem or an object store to avoid that.",
                " ".join([str(error), *vars(error).get("__notes__", ())[:1]]),
            )

    def _plan(self) -> Iterator[range]:
        """The rows of each shard that is left."""
        stride, start, size = self._probing.stride, self._done, 0.0
        with (
            Job(self._probing, "Planning shards", progress=self._progress) as job,
            closing(job.results(self._workers, start // stride)) as runs,
        ):
            for numbers, probes in runs:
                first = max(numbers.start * stride, self._done)
                for rows in self._chunks.within(first, min(numbers.stop * stride, self._size)):
                    size += self._estimate(rows, probes[rows.start // stride - numbers.start])
                    if size >= self._shard_bytes or rows.stop == self._size:
                        yield range(start, rows.stop)
                        start, size = rows.stop, 0.0

    def _estimate(self, rows: range, probe: int) -> float:
        """The bytes of a chunk, by its probe or, if that sample was left out, by the mean."""
        return len(rows) * (probe or self._mean_sample_bytes())

    def _mean_sample_bytes(self) -> float:
        exact = self._manifest.shards[:_EXACT_SHARDS]
        return sum(each["bytes"] for each in exact) / sum(e["source_samples"] for e in exact)

    def _workers_for_a_writer(self) -> float:
        if not self._writing_seconds:
            return _WORKERS_FOR_A_WRITER
        return self._making_seconds / self._writing_seconds

    def _workers_should_write(self) -> bool:
        """Whether enough is left to keep more workers busy than this process can write for."""
        if not self._workers_may_write or len(self._manifest.shards) < _EXACT_SHARDS:
            return False
        shards = (self._size - self._done) * len(self._manifest.shards) / self._done
        return shards >= max(min(count_of(self._workers), self._workers_for_a_writer()), 1)

    def _record(self, shard: Written) -> range:
        """Add a shard to the manifest, and return its rows."""
        manifest, contents = self._manifest, shard.contents
        rows = range(self._done, self._done + len(contents.hashes))
        merge_kinds(manifest.kinds, contents.kinds)
        manifest.fields = manifest.fields or contents.fields
        manifest.skipped += contents.skipped
        manifest.shards.append(
            {
                "name": shard_name(len(manifest.shards)),
                "samples": len(rows) - len(contents.skipped),
                "bytes": shard.size,
                "source_samples": len(rows),
                "inputs": fingerprint(contents.hashes),
            }
        )
        self._done = rows.stop
        if len(manifest.shards) - self._recorded > len(manifest.shards) // _LAG:
            self._store_manifest()
        return rows

    def _store_manifest(self) -> None:
        self._recorded = len(self._manifest.shards)
        self._files.folder.check_lock(self._files.token)
        self._manifest.write(self._files.folder)
