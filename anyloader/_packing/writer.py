"""`al.pack`: workers turn chunks of samples into tar bytes, and this process writes the shards."""

import errno
import logging
import os
import shutil
import tarfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from anyloader._core.digest import digest, fingerprint
from anyloader._core.errors import (
    BadSampleError,
    check_integer,
)
from anyloader._core.trees import map_leaves
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.wrap import Indexable, wrap
from anyloader._media.jpeg.tiles import INSTALL_JPEGTRAN, find_jpegtran
from anyloader._media.pixels import Pixels
from anyloader._packing.chunks import Chunks, merge_kinds, running
from anyloader._packing.recoding import Recoding
from anyloader._sources.folder import ImageFolder
from anyloader._sources.tar.index import INDEX_NAME, Portable
from anyloader._sources.tar.pack_manifest import MANIFEST, Manifest, shard_name
from anyloader._sources.tar.pack_reader import Pack, open_pack
from anyloader._sources.tar.scan import scan_shard
from anyloader._sources.tar.shards import TarShards
from anyloader._sources.tar.webdataset import WebDataset
from anyloader._storage import Stamp, stamp
from anyloader._storage.files import atomic_write, file_lock
from anyloader._storage.index import write_index

_CHUNK_BYTES = 1 << 23
_CHUNK_SAMPLES = 256
_CHECKED_SAMPLES = 64
_TRIAL_DRAWS = 12
_FROZEN = (
    "Packing would freeze one outcome of {} for all epochs. Pack the data without it, and map it "
    "over al.webdataset(dest)."
)
_LOCK = ".lock"
_NEXT = ".next"
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)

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
    num_workers: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Write `data` to the folder `dest` as WebDataset shards, and return `al.webdataset(dest)`.

    By default that gives the same batches as `data`, byte for byte. An interrupted pack in `dest`
    is continued. A finished one is compared with `data`, and returned if it holds the same samples.
    If the images or transforms have changed since, a new pack takes its place once that is whole.
    One of version 1 is never replaced. To only open a pack, call `al.webdataset(dest)`.

    Args:
        data: A dataset with no random transforms, or anything that `al.wrap` takes.
        dest: A new or empty folder, or an earlier pack of the same dataset.
        max_side: Shrinks images and videos whose longer side is over this many pixels.
        quality: Encodes every image and video anew, at this quality from 1 to 100. With this or
            `max_side`, videos get a keyframe every 8 frames.
        raw: Stores decoded pixels.
        skip_bad: Leaves out the samples that cannot be read, and lists them in the manifest.
        shard_bytes: The size after which a new shard is started.
        num_workers: The processes that recode. By default, one for each core.
        progress: Whether to show a bar. By default, only on a terminal.

    Raises:
        FileExistsError: `dest` holds other files, another dataset's pack or a stale version 1.

    Examples:
        >>> packed = al.pack(al.image_folder("photos"), "packed", num_workers=0)
        >>> len(packed), packed.classes
        (12, ['ant', 'bee', 'cat'])
    """
    data, folder = wrap(data), Path(dest).expanduser().absolute()
    recoding = Recoding(max_side, quality, raw)
    check_integer("shard_bytes", shard_bytes, 1)
    _check_source(data, folder)
    sources = [each.source for each in data._reader.walk() if not each.parts]
    wanted = Manifest(
        data._reader.identity,
        len(data),
        asdict(recoding),
        [],
        None if data.source.classes is None else data.classes,
        keypoint_pairs=_agreed([each.keypoint_pairs for each in sources]),
        category_ids=_agreed([each.category_ids for each in sources]),
    )
    checks = Chunks(data, recoding, None, skip_bad, 0, _CHECKED_SAMPLES, only_inputs=True)
    try:
        # No lock is made in a stranger's folder or in a finished pack, which may be read-only.
        is_finished = _read_or_claim(folder, wanted).complete
        with nullcontext() if is_finished else file_lock(folder / _LOCK):
            found = _read_or_claim(folder, wanted)
            kept = found.first_shards(_count_fresh(checks, folder, found, num_workers, progress))
            if not found.complete:
                manifest = replace(kept, **wanted.names)
                manifest.write(folder)
                shards = {folder / shard["name"] for shard in manifest.shards}
                for pattern in (".*.partial", INDEX_NAME, f"shard-{'[0-9]' * 6}.tar"):
                    for leftover in set(folder.glob(pattern)) - shards:
                        leftover.unlink()
                chunks = _plan_chunks(data, recoding, skip_bad, manifest)
                _write_shards(chunks, folder, manifest, shard_bytes, num_workers, progress)
            elif cause := _difference(checks, folder, found, kept, wanted, num_workers, progress):
                if "inputs" not in found.shards[0]:
                    raise FileExistsError(
                        f"{folder} holds a pack of version 1, and {cause}. It was left as it is. "
                        "Pack into a new folder, or delete that one once no job reads it. To load "
                        "it as it is, call al.webdataset(dest)."
                    )
                logger.warning("%s is packed again, since %s.", folder, cause)
                options = asdict(recoding)
                options.update(skip_bad=skip_bad, shard_bytes=shard_bytes)
                again = partial(pack, data, **options, num_workers=num_workers, progress=progress)
                _replace(folder, found, again)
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


def _replace(folder: Path, stale: Manifest, write: Callable[[Path], object]) -> None:
    """Make a new pack inside `folder`, and only then put it in the place of the `stale` one."""
    with file_lock(folder / _LOCK):
        if Manifest.read(str(folder)) != stale:  # Another process was quicker.
            return
        shutil.rmtree(new := folder / _NEXT, ignore_errors=True)  # Left by a run that was killed.
        try:
            write(new)
            # From here until the new manifest is in place, the folder is an unfinished pack.
            replace(stale.first_shards(0), complete=False).write(folder)
            for shard in stale.shards:
                (folder / shard["name"]).unlink(missing_ok=True)
            for path in sorted(new.iterdir(), key=lambda path: path.name == MANIFEST):
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(new, ignore_errors=True)


def _agreed(values: list[Any]) -> Any:
    """The value that all sources share, as JSON holds it, or None."""
    first, *others = (np.asarray(each).tolist() for each in values)
    return first if all(each == first for each in others) else None


def _check_source(data: Dataset, folder: Path) -> None:
    if not len(data):
        raise ValueError("The dataset has no samples to pack.")
    for each in data._reader.walk():
        for step in each.pipeline.transforms:
            stages = (inner._batch_stage() for inner in step._walk())
            if step.effects().draws or any(stage and stage.shapes_batch for stage in stages):
                raise ValueError(_FROZEN.format(step))
        root = isinstance(each.source, ImageFolder) and os.path.realpath(each.source.root)
        if root and folder.resolve().is_relative_to(root):
            raise ValueError(f"{folder} would become a class of {root}. Pack to another place.")
        tars = each.source.tars if isinstance(each.source, WebDataset) else each.source
        if isinstance(tars, TarShards) and any(
            Path(location).resolve().parent == folder.resolve() for location in tars.locations
        ):
            raise ValueError(f"{folder} is what the dataset reads. Pack to another place.")
    if data._reader.runs_user_code and _is_random(data):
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
        source: Any = leaf._source
        content = getattr(source, "numbers", getattr(source, "array", None))
        return leaf._resized, leaf._window, leaf._flipped, digest(content)

    try:
        with data._reader.keep_globals():
            samples = (data._reader.load(0, key) for key in range(_TRIAL_DRAWS))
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
    if any(name != "lost+found" and not name.startswith((_LOCK, f".{MANIFEST}")) for name in names):
        raise FileExistsError(f"{folder} is not empty. Pack into a new or empty folder.")
    return wanted


def _count_fresh(
    checks: Chunks, folder: Path, manifest: Manifest, workers: int | None, progress: bool | None
) -> int:
    """How many of the first shards are there, and hold what the dataset gives now."""
    if not manifest.shards or "inputs" not in manifest.shards[0]:  # Version 1 has no hashes.
        return 0
    with running(checks, workers, progress) as stream:
        inputs = chain.from_iterable(chunk["inputs"] for chunk in stream)
        for number, shard in enumerate(manifest.shards):
            covered = shard["source_samples"]
            if (
                (covered != shard["samples"] and not checks.skip_bad)
                or not _is_whole(folder, shard)
                or shard["inputs"] != fingerprint(list(islice(inputs, covered)))
            ):
                return number
    return len(manifest.shards)


def _is_whole(folder: Path, shard: dict[str, Any]) -> bool:
    return (path := folder / shard["name"]).exists() and path.stat().st_size == shard["bytes"]


def _difference(
    checks: Chunks,
    folder: Path,
    found: Manifest,
    kept: Manifest,
    wanted: Manifest,
    workers: int | None,
    progress: bool | None,
) -> str | None:
    """How a finished pack differs from the dataset, if it does.

    Hashes vouch for the shards in `kept`. Any later sample is compared by its values.
    """
    if lost := [shard["name"] for shard in found.shards if not _is_whole(folder, shard)]:
        return f"its {lost[0]} is missing or damaged"
    if other := [name for name, value in wanted.names.items() if found.names[name] != value]:
        return f"its {other[0]} are not the dataset's"
    if len(kept.shards) < len(found.shards):
        start = kept.samples + len(kept.skipped)
        checks = replace(checks, start=start, only_inputs=False, finished=Pack(str(folder)))
        with running(checks, workers, progress) as stream:
            for index in chain.from_iterable(chunk["differing"] for chunk in stream):
                return f"{checks.data._reader.describe(index)} is not the same in it"
    return None


def _plan_chunks(data: Dataset, recoding: Recoding, skip_bad: bool, manifest: Manifest) -> Chunks:
    """The work that is left, in chunks whose size a resumed run chooses alike."""
    jpegtran = find_jpegtran()
    probe = Chunks(data, recoding, jpegtran, skip_bad=True)[0]["tar"].tobytes()
    if not jpegtran and b".jpg\0" in probe:
        warnings.warn(
            "jpegtran was not found, so progressive JPEGs are stored as they are and no codes are "
            f"shortened. It comes with libjpeg-turbo: {INSTALL_JPEGTRAN}.",
            stacklevel=3,
        )
    is_video = "video" in manifest.fields or b".mp4\0" in probe[: tarfile.BLOCKSIZE]
    size = 1 if is_video else min(max(_CHUNK_BYTES // (len(probe) or 1 << 17), 1), _CHUNK_SAMPLES)
    return Chunks(
        data, recoding, jpegtran, skip_bad, manifest.samples + len(manifest.skipped), size
    )


def _write_shards(
    chunks: Chunks,
    folder: Path,
    manifest: Manifest,
    shard_bytes: int,
    num_workers: int | None,
    progress: bool | None,
) -> None:
    with running(chunks, num_workers, progress) as stream:
        for first in stream:
            shard: dict[str, Any] = {"name": shard_name(len(manifest.shards)), "samples": 0}
            inputs: list[bytes] = []
            with atomic_write(folder / shard["name"]) as file:
                for chunk in chain([first], stream):
                    file.write(chunk["tar"])
                    shard["samples"] += chunk["samples"]
                    manifest.skipped += chunk["skipped"]
                    manifest.fields = manifest.fields or chunk["fields"]
                    merge_kinds(manifest.kinds, chunk["kinds"])
                    inputs += chunk["inputs"]
                    if file.tell() >= shard_bytes:
                        break
                file.write(_END_OF_ARCHIVE)
                shard["bytes"] = file.tell()
            manifest.shards.append(
                shard | {"source_samples": len(inputs), "inputs": fingerprint(inputs)}
            )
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
