"""Index tar shards once, in a file that every host and every copy of the data can use."""

import argparse
import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from tqdm import tqdm

from anyloader import _storage as storage
from anyloader._cli.outcome import Outcome
from anyloader._core.errors import check_integer
from anyloader._sources.tar.index import INDEX_NAME, Portable, common_folder
from anyloader._sources.tar.scan import KeyRule, Shard, scan_shard
from anyloader._sources.tar.webdataset import find_shards
from anyloader._storage import Stamp
from anyloader._storage.index import Index, write_index
from anyloader._storage.locations import bare
from anyloader._storage.retries import with_retries
from anyloader._storage.schemes import StoreSettings, store_of
from anyloader._workers.resources import usable_cores

# Less than this is scanned before other processes would have started.
_WORTH_PROCESSES = 64 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", help="tar files or URLs, braces, globs or a folder")
    parser.add_argument("-o", "--output", help=f"a file or URL (default: {INDEX_NAME} with them)")
    parser.add_argument("--root", help="the folder that relative shard names start from")
    parser.add_argument(
        "--key",
        choices=get_args(KeyRule),
        default="first_dot",
        help="where a member's name splits into key and extension (default: first_dot)",
    )
    parser.add_argument("--workers", type=int, help="processes that scan (default: by the cores)")


def run(arguments: argparse.Namespace) -> Outcome:
    locations = list(dict.fromkeys(find_shards(arguments.shards, arguments.root, splits=True)))
    folder = common_folder(locations)
    output = storage.resolve(arguments.output or storage.join(folder, INDEX_NAME))
    if os.path.isdir(output):
        output = storage.join(output, INDEX_NAME)
    _check_output(output)
    # Other shards of the folder, such as another split's, stay in its index.
    entries = _earlier_entries(output, arguments.key)
    stamps = storage.stamps(locations)
    total = sum(each.size for each in stamps)
    workers = arguments.workers
    if workers is None:  # A scan mostly waits for storage.
        workers = 2 * usable_cores() if total > _WORTH_PROCESSES else 1
    scans = _scan(locations, stamps, arguments.key, check_integer("--workers", workers, 1))
    samples = ignored = 0
    with tqdm(total=total, unit="B", unit_scale=True, desc="Indexing", disable=None) as bar:
        for location, stamp, shard in zip(locations, stamps, scans, strict=True):
            entries[bare(location).removeprefix(bare(folder).rstrip("/") + "/")] = shard, stamp
            samples, ignored = samples + len(shard.samples), ignored + shard.ignored
            bar.update(stamp.size)
    _write(output, Portable.make(entries, arguments.key))
    lines = [f"Indexed {samples:,} samples in {len(locations):,} shards: {output}"]
    if ignored:
        lines.append(f"Members ignored as hidden or without an extension: {ignored:,}")
    counts = {"shards": len(locations), "samples": samples, "ignored_members": ignored}
    return Outcome({"index": output, **counts, "bytes": total}, lines)


def _check_output(output: str) -> None:
    """Refuse before the scan, which may take hours."""
    if storage.is_remote(output):
        writable = not output.lower().startswith("http")
    else:
        writable = os.access(storage.parent(output), os.W_OK)
    if not writable:
        raise PermissionError(
            f"{output} cannot be written. Pass --output FILE. Then put that file with the shards "
            f"as {INDEX_NAME}, or give webdataset() index=FILE."
        )
    if not bare(output).endswith(".index") and storage.exists(output):
        with storage.open_file(output) as file:
            if not file.read(64).startswith(b"anyloader index"):
                raise FileExistsError(
                    f"{output} already exists and is no index, so it will not be overwritten. "
                    "Choose another --output."
                )


def _earlier_entries(output: str, rule: KeyRule) -> dict[str, tuple[Shard, Stamp]]:
    with suppress(ValueError):  # A damaged index is replaced.
        if storage.exists(output) and (earlier := Portable(output)).rule == rule:
            return {name: earlier.entry(name) for name in earlier.numbers}
    return {}


def _scan(
    locations: list[str], stamps: list[Stamp], rule: KeyRule, workers: int
) -> Iterator[Shard]:
    scan = partial(scan_shard, rule=rule)
    if (workers := min(workers, len(locations))) == 1:
        yield from map(scan, locations, stamps)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, (StoreSettings(),)) as pool:
        yield from pool.map(
            scan, locations, stamps, chunksize=1 + len(locations) // (256 * workers)
        )


def _start_worker(settings: StoreSettings) -> None:
    """Unpickling `settings` has applied them. The worker also ends when its parent does."""

    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _write(output: str, index: Index) -> None:
    if not storage.is_remote(output):
        write_index(Path(output), index)
        return
    with TemporaryDirectory() as folder:
        write_index(path := Path(folder, INDEX_NAME), index)
        with_retries(output, lambda: store_of(output).upload(str(path), output))
