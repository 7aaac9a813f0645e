"""`al.pack`: what to do with the destination as it is found, from the lock to the last manifest."""

import errno
import logging
import os
import re
import tempfile
from collections.abc import Generator
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np

from anyloader import _storage as storage
from anyloader._core.errors import BadSampleError, PipelineError, check_integer
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.wrap import Indexable, wrap
from anyloader._jobs.job import IfWorthIt, Job
from anyloader._jobs.saved_runs import FinishedRun
from anyloader._packing import comparing
from anyloader._packing.chunks import Chunks
from anyloader._packing.indexing import PlainScan, Scanning, as_plain, scans, write_portable
from anyloader._packing.recoding import Recoding
from anyloader._packing.refusals import check_source
from anyloader._packing.samples import Samples
from anyloader._packing.shard_files import KEY_RULE, ShardFiles
from anyloader._packing.shards import ShardWriter
from anyloader._sources.tar.index import INDEX_NAME
from anyloader._sources.tar.pack_manifest import MANIFEST, Manifest
from anyloader._sources.tar.pack_reader import open_pack
from anyloader._sources.tar.scan import Shard
from anyloader._storage import Stamp
from anyloader._storage.folders import LOCK, Folder, folder_at
from anyloader._storage.threads import Threads
from anyloader._workers.options import Workers, one_of
from anyloader._workers.parallel import keep_cluster

_NEXT = ".next"  # The folder inside a stale pack in which its successor is made.
_NAMES = rf"shard-\d{{6,}}\.tar|{re.escape(INDEX_NAME)}|{re.escape(MANIFEST)}"
_PART_OF_A_PACK = re.compile(rf"{_NAMES}|\.({_NAMES})\.\w+\.partial")

_threads = Threads(16)
logger = logging.getLogger("anyloader")


def pack(
    data: Indexable,
    dest: str | os.PathLike[str],
    *,
    max_side: int | None = None,
    quality: int | None = None,
    raw: bool = False,
    skip_bad: bool = False,
    shard_bytes: int = 1 << 30,
    workers: Workers | None = None,
    num_workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Write `data` to `dest` as WebDataset shards, and return `al.webdataset(dest)`.

    By default that gives the same batches as `data`, byte for byte. An interrupted pack in `dest`
    is continued. A finished one is compared with `data`, and returned if it holds the same samples.
    If the images or transforms have changed since, a new pack takes its place once that is whole.
    One of version 1 is never replaced. To only open a pack, call `al.webdataset(dest)`.

    Args:
        data: A dataset with no random transforms, or anything that `al.wrap` takes.
        dest: A new or empty folder, or an earlier pack of the same dataset. It may be a URL of an
            object store, such as `s3://bucket/train`.
        max_side: Shrinks images and videos whose longer side is over this many pixels.
        quality: Encodes every image and video anew, at this quality from 1 to 100. With this or
            `max_side`, videos get a keyframe every 8 frames.
        raw: Stores decoded pixels.
        skip_bad: Leaves out the samples that cannot be read, and lists them in the manifest.
        shard_bytes: The size after which a new shard is started. Samples are written in runs of
            up to 256 and about 8 MB, so a shard may be that much larger. From the 17th shard on,
            the size is estimated in advance, so that workers can write whole shards side by side.
        workers: The number of processes that recode, or an `al.RayWorkers`. By default there is
            one for each core. The pack has the same bytes with any workers.
        num_workers: Another name for `workers`, where that is a number.
        progress: Whether to show a bar. By default, only on a terminal.

    Raises:
        FileExistsError: `dest` holds other files, another dataset's pack or a stale version 1.

    Examples:
        >>> packed = al.pack(al.image_folder("photos"), "packed", workers=0)
        >>> len(packed), packed.classes
        (12, ['ant', 'bee', 'cat'])
    """
    folder = write_pack(
        Samples(wrap(data), Recoding(max_side, quality, raw), skip_bad),
        dest,
        shard_bytes,
        one_of(workers, num_workers),
        progress,
    )
    return open_pack(folder.location)


def write_pack(
    samples: Samples,
    dest: str | os.PathLike[str],
    shard_bytes: int,
    workers: Workers | None,
    progress: bool | None,
) -> Folder:
    """As `pack`, without opening the result, which takes memory for each sample."""
    data, folder = samples.data, folder_at(dest)
    check_integer("shard_bytes", shard_bytes, 1)
    storage.forget_files()
    check_source(data, folder)
    sources = [each.source for each in data._reader.walk() if not each.parts]
    wanted = Manifest(
        data._reader.identity,
        len(data),
        asdict(samples.recoding),
        [],
        None if data.source.classes is None else data.classes,
        keypoint_pairs=_agreed([each.keypoint_pairs for each in sources]),
        category_ids=_agreed([each.category_ids for each in sources]),
    )
    _read_or_claim(folder, wanted)  # A refusal should not have to wait for a cluster to start.
    hashing = Job(comparing.SampleHashing(samples), comparing.TITLE, progress=progress)
    packer = _Packer(samples, wanted, shard_bytes, workers, progress, hashing)
    try:
        with keep_cluster(workers), hashing:
            packer.bring_up_to_date(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        places = [] if storage.is_remote(folder.location) else [folder.location]
        raise OSError(
            error.errno,
            f"The disk of {' or of '.join([*places, tempfile.gettempdir()])} is full. The finished "
            "shards are kept: make room, and run the same command again to continue",
        ) from None
    return folder


@dataclass(frozen=True)
class _Packer:
    samples: Samples
    wanted: Manifest  # As a new pack of the dataset starts out.
    shard_bytes: int
    workers: Workers | None
    progress: bool | None
    hashing: Job[list[bytes]]

    def bring_up_to_date(self, folder: Folder) -> None:
        # No lock is made in a stranger's folder or in a finished pack, which may be read-only.
        is_finished = _read_or_claim(folder, self.wanted).complete
        with nullcontext("") if is_finished else folder.locked() as token:
            found = _read_or_claim(folder, self.wanted)
            if is_finished and not found.complete:  # Another process has begun to replace it.
                return self.bring_up_to_date(folder)
            skip_bad = self.samples.skip_bad
            fresh = comparing.count_fresh(self.hashing, skip_bad, folder, found, self.workers)
            kept = found.first_shards(fresh)
            if not found.complete:
                return self._finish(folder, token, replace(kept, **self.wanted.names))
        cause = comparing.difference(
            self.samples, folder, found, kept, self.wanted, self.workers, self.progress
        )
        if cause and "inputs" not in found.shards[0]:
            raise FileExistsError(
                f"{folder} holds a pack of version 1, and {cause}. It was left as it is. Pack "
                "into a new folder, or delete that one once no job reads it. To load it as it is, "
                "call al.webdataset(dest)."
            )
        if cause:
            logger.warning("%s is packed again, since %s.", folder, cause)
            if not self._replace(folder, found):
                return self.bring_up_to_date(folder)
        return None

    def _finish(self, folder: Folder, token: str, manifest: Manifest) -> None:
        """Add the shards that `manifest` lacks, then the index, and last mark it as complete."""
        folder.check_lock(token)
        manifest.write(folder)
        _remove_leftovers(folder, manifest)
        files = ShardFiles(Chunks.of(self.samples), folder, token)
        locations = [folder.path(shard["name"]) for shard in manifest.shards]
        scanning = Scanning(locations, storage.stamps(locations), KEY_RULE, folder.location)
        with Job(scanning, "Indexing", "shards", self.progress) as job:
            with closing(self._index_entries(files, manifest, job)) as entries:
                write_portable(folder.path(INDEX_NAME), entries, KEY_RULE)
            folder.check_lock(token)
            _remove_leftovers(folder, manifest, INDEX_NAME)  # Those of workers that were killed.
            if lost := comparing.missing_shards(folder, manifest):
                raise PipelineError(
                    f"{folder.path(lost[0])} was written, but is now missing or has another size. "
                    "Run the same command again to continue from there."
                )
            replace(manifest, complete=True).write(folder)

    def _index_entries(
        self, files: ShardFiles, manifest: Manifest, scanning: Job[list[PlainScan]]
    ) -> Generator[tuple[str, Shard, Stamp], None, None]:
        """What the index needs of each shard. New shards are written as this is asked for them."""

        def entry(number: int, scan: Shard) -> tuple[str, Shard, Stamp]:
            shard = manifest.shards[number]
            # The stamp has no date, so that packing twice gives the same bytes.
            return shard["name"], scan, Stamp(0, 0, shard["bytes"])

        yield from starmap(entry, enumerate(scans(scanning, IfWorthIt(self.workers))))
        writer = ShardWriter(files, manifest, self.shard_bytes, self.workers, self.progress)
        with closing(writer.write_all()) as shards:
            for number, (rows, shard) in enumerate(shards, len(manifest.shards)):
                if rows.stop < len(self.samples):  # A resumed run then need not read it again.
                    hashes = shard.contents.hashes
                    self.hashing.keep(FinishedRun(rows.start, rows.stop, hashes, shard.sources))
                    scanning.keep(
                        FinishedRun(number, number + 1, [as_plain(shard.scan)], shard.itself)
                    )
                yield entry(number, shard.scan)
        if not manifest.samples:
            raise BadSampleError(f"No sample could be packed. {manifest.skipped[0]['reason']}")

    def _replace(self, folder: Folder, stale: Manifest) -> bool:
        """Make a new pack inside `folder`, and only then put it in the place of the stale one.

        The result is False if another process has changed the folder first.
        """
        with folder.locked() as token:
            if Manifest.read(folder.location) != stale:
                return False
            new = folder.inside(_NEXT)
            if MANIFEST in new.sizes() and Manifest.read(new.location).complete:
                replace(Manifest.read(new.location), complete=False).write(new)  # To check it.
            try:
                self.bring_up_to_date(new)
            except BaseException:
                with suppress(OSError, ValueError):  # It stays only if it has shards to go on from.
                    if not Manifest.read(new.location).samples:
                        _remove_successor(folder)
                raise
            folder.check_lock(token)
            # From here until the new manifest is in place, the folder is an unfinished pack.
            (emptied := stale.first_shards(0)).write(folder)
            _remove_leftovers(folder, emptied, _NEXT)
            names = [shard["name"] for shard in Manifest.read(new.location).shards]
            _threads.map(lambda name: folder.take(name, new), [*names, INDEX_NAME])
            folder.take(MANIFEST, new)
            _remove_successor(folder)
        return True


def _remove_leftovers(folder: Folder, manifest: Manifest, *others: str) -> None:
    """Remove the files that packing has made, but for those of `manifest` and these `others`."""
    present = folder.sizes().keys() - {MANIFEST, *others}
    present -= {shard["name"] for shard in manifest.shards}
    _threads.map(folder.remove, filter(_PART_OF_A_PACK.fullmatch, present))
    if _NEXT in present:
        _remove_successor(folder)


def _remove_successor(folder: Folder) -> None:
    new = folder.inside(_NEXT)
    ours = (n for n in new.sizes() if _PART_OF_A_PACK.fullmatch(n) or n.startswith(LOCK))
    _threads.map(new.remove, [name for name in ours if name != MANIFEST])
    new.remove(MANIFEST)  # Last, or what is left after a kill would look like a stranger's files.
    if not new.sizes():
        folder.remove(_NEXT)


def _agreed(values: list[Any]) -> Any:
    """The value that all sources share, as JSON holds it, or None."""
    first, *others = (np.asarray(each).tolist() for each in values)
    return first if all(each == first for each in others) else None


def _read_or_claim(folder: Folder, wanted: Manifest) -> Manifest:
    """The manifest to go on with: that of an earlier run of the same job, or `wanted`."""
    if MANIFEST in (names := folder.sizes()):
        found = Manifest.read(folder.location)
        for name in ("source", "source_samples", "settings"):
            if (old := getattr(found, name)) != (new := getattr(wanted, name)):
                raise FileExistsError(
                    f"{folder} holds another pack: its {name} is {old!r}, and not {new!r}. "
                    "Choose a new folder, or delete that one."
                )
        return found
    if any(name != "lost+found" and not name.startswith((LOCK, f".{MANIFEST}")) for name in names):
        raise FileExistsError(f"{folder} is not empty. Pack into a new or empty folder.")
    return wanted
