"""Finding out how much of an earlier pack still holds what the dataset gives now."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from anyloader._core.digest import fingerprint
from anyloader._core.kinds import FieldKinds
from anyloader._core.trees import Sample
from anyloader._jobs.job import Job, RowWork
from anyloader._packing.inputs import is_stored
from anyloader._packing.recoding import Recoder
from anyloader._packing.samples import NO_HASH, Samples
from anyloader._sources.tar.pack_manifest import Manifest
from anyloader._sources.tar.pack_members import to_members
from anyloader._sources.tar.pack_reader import Pack
from anyloader._storage.folders import Folder
from anyloader._workers.options import Workers
from anyloader._workers.work import Heartbeat

TITLE = "Comparing"


@dataclass(frozen=True)
class SampleHashing(RowWork[list[bytes]]):
    """Hashes samples as packing does, without recoding them."""

    samples: Samples
    fewest_rows = 16

    def __len__(self) -> int:
        return len(self.samples)

    def describe(self, index: int) -> str:
        return self.samples.describe(index)

    def inputs(self) -> object:
        return self.samples.data, self.samples.recoding

    def do(self, rows: range, heartbeat: Heartbeat) -> list[bytes]:
        return self.samples.load(rows, heartbeat)[0]

    def retry_bad(self, rows: range, result: list[bytes], heartbeat: Heartbeat) -> list[bytes]:
        return [
            self.do(range(row, row + 1), heartbeat)[0] if found == NO_HASH else found
            for row, found in zip(rows, result, strict=True)
        ]


@dataclass(frozen=True)
class _Differing(RowWork[list[int]]):
    """Lists the samples whose values are not those in a finished pack."""

    samples: Samples
    pack: Pack
    fewest_rows = 16

    def __len__(self) -> int:
        return len(self.samples)

    def describe(self, index: int) -> str:
        return self.samples.describe(index)

    def do(self, rows: range, heartbeat: Heartbeat) -> list[int]:
        recoder, differing = Recoder(self.samples.recoding, None), []

        def compare(index: int, sample: Sample, kinds: FieldKinds) -> None:
            if not is_stored(self.pack, index, to_members(sample, partial(recoder, kinds)), kinds):
                differing.append(index)

        bad = (each["index"] for each in self.samples.load(rows, heartbeat, compare)[1])
        return sorted([*differing, *(at for at in bad if self.pack.row_of(at) is not None)])

    def retry_bad(self, rows: range, result: list[int], heartbeat: Heartbeat) -> list[int]:
        lacks_some = any(self.pack.row_of(index) is None for index in rows)
        return self.do(rows, heartbeat) if result or lacks_some else result


def missing_shards(folder: Folder, manifest: Manifest) -> list[str]:
    """The shards of the manifest that are not in the folder, or have another size."""
    sizes = folder.sizes()
    return [each["name"] for each in manifest.shards if sizes.get(each["name"]) != each["bytes"]]


def count_fresh(
    hashing: Job[list[bytes]],
    skip_bad: bool,
    folder: Folder,
    manifest: Manifest,
    workers: Workers | None,
) -> int:
    """How many of the first shards are there, and hold what the dataset gives now."""
    if not manifest.shards or "inputs" not in manifest.shards[0]:  # Version 1 has no hashes.
        return 0
    missing = set(missing_shards(folder, manifest))
    with closing(hashing.results(workers, stop=manifest.covered)) as runs:
        hashes = chain.from_iterable(found for _, found in runs)
        for number, shard in enumerate(manifest.shards):
            covered = shard["source_samples"]
            if (
                (covered != shard["samples"] and not skip_bad)
                or shard["name"] in missing
                or shard["inputs"] != fingerprint(list(islice(hashes, covered)))
            ):
                return number
    return len(manifest.shards)


def difference(
    samples: Samples,
    folder: Folder,
    found: Manifest,
    kept: Manifest,
    wanted: Manifest,
    workers: Workers | None,
    progress: bool | None,
) -> str | None:
    """How the finished pack that was `found` differs from the dataset, if it does.

    Hashes vouch for the shards in `kept`. Any later sample is compared by its values.
    """
    if lost := missing_shards(folder, found):
        return f"its {lost[0]} is missing or damaged"
    if other := [name for name, value in wanted.names.items() if found.names[name] != value]:
        return f"its {other[0]} are not the dataset's"
    if len(kept.shards) < len(found.shards):
        with (
            Job(_Differing(samples, Pack(folder.location)), TITLE, progress=progress) as job,
            closing(job.results(workers, kept.covered)) as runs,
        ):
            for index in chain.from_iterable(differing for _, differing in runs):
                return f"{samples.describe(index)} is not the same in it"
    return None
