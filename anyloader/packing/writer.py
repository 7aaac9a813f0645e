"""`al.pack`: workers turn chunks of samples into tar bytes, and this process writes the shards."""

import errno
import os
import tarfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from anyloader.core.context import Context
from anyloader.core.digest import digest
from anyloader.core.errors import (
    BadSampleError,
    PipelineError,
    cause_of,
    check_integer,
    is_samples_fault,
)
from anyloader.core.kinds import Kind
from anyloader.core.trees import Sample, map_leaves
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.source import Source
from anyloader.dataset.wrap import Indexable, wrap
from anyloader.loader.loader import Loader
from anyloader.media.jpeg.tiles import INSTALL_JPEGTRAN, find_jpegtran
from anyloader.media.pixels import Pixels
from anyloader.packing.recoding import Recoder, Recoding
from anyloader.sampler.plan import draw_keys
from anyloader.sources.folder import ImageFolder
from anyloader.sources.tar.index import INDEX_NAME, Portable
from anyloader.sources.tar.pack_manifest import MANIFEST, Manifest, shard_name
from anyloader.sources.tar.pack_members import to_members
from anyloader.sources.tar.pack_reader import open_pack
from anyloader.sources.tar.scan import scan_shard
from anyloader.storage import Stamp, stamp
from anyloader.storage.files import atomic_write, file_lock
from anyloader.storage.index import write_index

_CHUNK_BYTES = 1 << 23
_CHUNK_SAMPLES = 256
_TRIAL_DRAWS = 12
_FROZEN = (
    "Packing would freeze one outcome of {} for all epochs. Pack the data without it, and map it "
    "over al.webdataset(dest)."
)
_LOCK = ".lock"
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True)
class _Chunks(Source):
    """A source whose item n is the tar bytes of the n-th run of `size` samples after `start`."""

    data: Dataset
    recoding: Recoding
    jpegtran: str | None
    skip_bad: bool
    start: int = 0
    size: int = 1

    def __len__(self) -> int:
        return -(-(len(self.data) - self.start) // self.size)

    def __getitem__(self, number: int) -> Sample:
        indices = self._indices(number)
        recoder, skipped = Recoder(self.recoding, self.jpegtran), []
        parts: list[bytes] = []
        fields: list[str] = []
        kinds: dict[str, Kind] = {}
        self.data.prefetch(indices)
        for index, key in zip(
            indices, draw_keys(0, 0, indices[0], indices.stop).tolist(), strict=True
        ):
            try:
                with self.data.keep_globals():
                    sample = self.data.load(index, key, context := Context())
                self.recoding.check(sample, context.kinds)
                members = to_members(sample, partial(recoder, context.kinds))
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                problem = cause_of(error)
                if not self.skip_bad:
                    raise BadSampleError(
                        f"{self.data.describe(index)} cannot be packed. {problem} Repair it and "
                        "run this again, or leave such samples out with --skip-bad (skip_bad=True)."
                    ) from error
                skipped.append({"index": index, "reason": problem})
                continue
            fields = fields or list(sample)
            _merge_kinds(kinds, context.kinds.shared())
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{index:09}.{extension}")
                member.size = len(content)
                parts += member.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE)
        tar = np.frombuffer(bytearray().join(parts), np.uint8)
        return {
            "tar": tar,
            "samples": len(indices) - len(skipped),
            "skipped": skipped,
            "fields": fields,
            "kinds": kinds,
        }

    def locate(self, number: int) -> str:
        indices = self._indices(number)
        return f"the {len(indices)} samples from {self.data.describe(indices[0])}"

    def _indices(self, number: int) -> range:
        first = self.start + number * self.size
        return range(first, min(first + self.size, len(self.data)))


def pack(
    data: Indexable,
    dest: str | os.PathLike[str],
    *,
    max_side: int | None = None,
    quality: int | None = None,
    raw: bool = False,
    skip_bad: bool = False,
    shard_bytes: int = 1 << 30,
    num_workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Write `data` to the folder `dest` as WebDataset shards, and return `al.webdataset(dest)`.

    By default that gives the same batches as `data`, byte for byte. `max_side` shrinks larger
    images and videos, `quality` (1 to 100) encodes them all anew, and either gives videos short
    GOPs. `raw` stores decoded pixels. Called again after an interruption, it continues.
    `progress` defaults to showing a bar on a terminal.
    """
    data, folder = wrap(data), Path(dest).expanduser().absolute()
    recoding = Recoding(max_side, quality, raw)
    check_integer("shard_bytes", shard_bytes, 1)
    _check_source(data, folder)
    wanted = Manifest(
        data.identity,
        len(data),
        asdict(recoding),
        [],
        None if data.source.classes is None else data.classes,
    )
    _read_or_claim(folder, wanted)  # Before so much as a lock is made in a stranger's folder.
    try:
        with file_lock(folder / _LOCK):
            manifest = _read_or_claim(folder, wanted)
            if not manifest.complete:
                for leftover in folder.glob(".*.partial"):
                    leftover.unlink()
                manifest.write(folder)
                chunks = _plan_chunks(data, recoding, skip_bad, manifest)
                _write_shards(chunks, folder, manifest, shard_bytes, num_workers, progress)
    except BadSampleError as error:
        vars(error).pop("__notes__", None)  # The loader's, which takes a chunk for a sample.
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"The disk of {folder} is full. The finished shards are kept: make room, and run the "
            "same command again to continue",
        ) from None
    return open_pack(str(folder))


def _merge_kinds(kinds: dict[str, Kind], more: Mapping[str, Kind]) -> None:
    for name, kind in more.items():
        if kinds.setdefault(name, kind) != kind:
            raise PipelineError(
                f"The field {name!r} is of the kind {kinds[name]} in some samples and {kind} in "
                "others. Pack those datasets apart, or give it one kind with with_kinds()."
            )


def _check_source(data: Dataset, folder: Path) -> None:
    if not len(data):
        raise ValueError("The dataset has no samples to pack.")
    for each in data.walk():
        for step in each.pipeline.transforms:
            stages = (inner.batch_stage() for inner in step.walk())
            if step.effects().draws or any(stage and stage.shapes_batch for stage in stages):
                raise ValueError(_FROZEN.format(step))
        root = isinstance(each.source, ImageFolder) and os.path.realpath(each.source.root)
        if root and folder.resolve().is_relative_to(root):
            raise ValueError(f"{folder} would become a class of {root}. Pack to another place.")
    if data.runs_user_code and _is_random(data):
        raise ValueError(_FROZEN.format("a random step of the dataset"))


def _is_random(data: Dataset) -> bool:
    """Whether the first sample changes with the draws. Users' code does not declare that."""

    def outcome(_: Any, leaf: Any) -> Any:
        if not isinstance(leaf, Pixels):
            return (
                digest(leaf)
                if isinstance(leaf, np.ndarray | np.number | str | int | float)
                else None
            )
        source: Any = leaf.source
        content = getattr(source, "numbers", getattr(source, "array", None))
        return leaf.resized, leaf.window, leaf.flipped, digest(content)

    try:
        with data.keep_globals():
            samples = (data.load(0, key) for key in range(_TRIAL_DRAWS))
            return len({repr(map_leaves(outcome, each)) for each in samples}) > 1
    except Exception:  # It is reported when that sample is packed.
        return False


def _read_or_claim(folder: Path, wanted: Manifest) -> Manifest:
    """The manifest to go on with: that of an earlier run of the same job, or `wanted`."""
    if (folder / MANIFEST).exists():
        found = Manifest.read(str(folder))
        for name in ("source", "source_samples", "settings"):
            if (old := getattr(found, name)) != (new := getattr(wanted, name)):
                raise FileExistsError(
                    f"{folder} holds another pack: its {name} is {old!r}, and not {new!r}. "
                    "Choose a new folder, or delete that one."
                )
        return found
    names = os.listdir(folder) if folder.exists() else []
    if any(
        name not in (_LOCK, "lost+found") and not name.startswith(f".{MANIFEST}") for name in names
    ):
        raise FileExistsError(f"{folder} is not empty. Pack into a new or empty folder.")
    return wanted


def _plan_chunks(data: Dataset, recoding: Recoding, skip_bad: bool, manifest: Manifest) -> _Chunks:
    """The work that is left, in chunks whose size a resumed run chooses alike."""
    jpegtran = find_jpegtran()
    probe = _Chunks(data, recoding, jpegtran, skip_bad=True)[0]["tar"].tobytes()
    if not jpegtran and b".jpg\0" in probe:
        warnings.warn(
            "jpegtran was not found, so progressive JPEGs are stored as they are and no codes are "
            f"shortened. It comes with libjpeg-turbo: {INSTALL_JPEGTRAN}.",
            stacklevel=3,
        )
    is_video = "video" in manifest.fields or b".mp4\0" in probe[: tarfile.BLOCKSIZE]
    size = 1 if is_video else min(max(_CHUNK_BYTES // (len(probe) or 1 << 17), 1), _CHUNK_SAMPLES)
    return _Chunks(
        data, recoding, jpegtran, skip_bad, manifest.samples + len(manifest.skipped), size
    )


def _write_shards(
    chunks: _Chunks,
    folder: Path,
    manifest: Manifest,
    shard_bytes: int,
    num_workers: int | None,
    progress: bool | None,
) -> None:
    hidden = None if progress is None else not progress
    with (
        Loader(Dataset(chunks), 1, collate_fn=_only, num_workers=num_workers, timeout=0) as loader,
        tqdm(total=len(chunks.data), initial=chunks.start, unit=" samples", disable=hidden) as bar,
    ):
        stream: Iterator[Sample] = iter(loader if len(chunks) else ())
        for first in stream:
            shard: dict[str, Any] = {"name": shard_name(len(manifest.shards)), "samples": 0}
            with atomic_write(folder / shard["name"]) as file:
                for chunk in chain([first], stream):
                    file.write(chunk["tar"])
                    shard["samples"] += chunk["samples"]
                    manifest.skipped += chunk["skipped"]
                    manifest.fields = manifest.fields or chunk["fields"]
                    _merge_kinds(manifest.kinds, chunk["kinds"])
                    bar.update(chunk["samples"] + len(chunk["skipped"]))
                    if file.tell() >= shard_bytes:
                        break
                file.write(_END_OF_ARCHIVE)
                shard["bytes"] = file.tell()
            manifest.shards.append(shard)
            manifest.write(folder)
    if not manifest.samples:
        raise BadSampleError(f"No sample could be packed. {manifest.skipped[0]['reason']}")
    _write_index(folder, manifest)
    manifest.complete = True
    manifest.write(folder)


def _write_index(folder: Path, manifest: Manifest) -> None:
    """So that no host has to scan the pack, wherever it is copied to."""
    entries = {}
    for name in (shard["name"] for shard in manifest.shards):
        now = stamp(path := str(folder / name))
        # Without dates, so that packing twice gives the same bytes.
        entries[name] = scan_shard(path, now, "first_dot"), Stamp(0, 0, now.size)
    write_index(folder / INDEX_NAME, Portable.make(entries, "first_dot"))


def _only(samples: list[Sample]) -> Sample:
    return samples[0]
