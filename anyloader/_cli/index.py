"""Index tar shards once, in a file that every host and every copy of the data can use."""

import argparse
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import get_args

from anyloader import _storage as storage
from anyloader._cli import workers
from anyloader._cli.outcome import Outcome
from anyloader._jobs.job import Job
from anyloader._packing.indexing import Scanning, scans, write_portable
from anyloader._sources.tar.index import INDEX_NAME, Portable, common_folder
from anyloader._sources.tar.scan import KeyRule, Shard
from anyloader._sources.tar.webdataset import find_shards
from anyloader._storage import Stamp
from anyloader._storage.locations import bare
from anyloader._workers.options import Workers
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
    workers.configure(parser, "two for each core")


def run(arguments: argparse.Namespace) -> Outcome:
    locations = list(dict.fromkeys(find_shards(arguments.shards, arguments.root, splits=True)))
    folder = common_folder(locations)
    output = storage.resolve(arguments.output or storage.join(folder, INDEX_NAME))
    if os.path.isdir(output):
        output = storage.join(output, INDEX_NAME)
    _check_output(output)
    names = [bare(each).removeprefix(bare(folder).rstrip("/") + "/") for each in locations]
    stamps = storage.stamps(locations)
    total, samples, ignored = sum(each.size for each in stamps), 0, 0

    def entries(found: Iterator[Shard]) -> Iterator[tuple[str, Shard, Stamp]]:
        nonlocal samples, ignored
        yield from _other_entries(output, arguments.key, set(names))
        for name, shard, stamp in zip(names, found, stamps, strict=True):
            samples, ignored = samples + len(shard.samples), ignored + shard.ignored
            yield name, shard, stamp

    with (
        workers.chosen(arguments) as chosen,
        Job(Scanning(locations, stamps, arguments.key), "Indexing", "shards") as job,
        closing(scans(job, _choose_workers(chosen, len(locations), total))) as found,
    ):
        write_portable(output, entries(found), arguments.key)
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


def _choose_workers(chosen: Workers | None, shards: int, total_bytes: int) -> Workers:
    if chosen is None:  # A scan mostly waits for storage.
        chosen = 2 * usable_cores() if total_bytes > _WORTH_PROCESSES else 0
    # A single local worker would be no quicker than this process.
    return 0 if isinstance(chosen, int) and min(chosen, shards) == 1 else chosen


def _other_entries(
    output: str, rule: KeyRule, names: set[str]
) -> Iterator[tuple[str, Shard, Stamp]]:
    """The shards of an earlier index that are not scanned now, such as another split's."""
    earlier = None
    with suppress(ValueError):  # A damaged index is replaced.
        earlier = Portable(output) if storage.exists(output) else None
    if earlier and earlier.rule == rule:
        yield from ((name, *earlier.entry(name)) for name in earlier.numbers if name not in names)
