"""Write a dataset as WebDataset shards that load fastest. Lossless unless you ask otherwise."""

import argparse

from anyloader._cli import source
from anyloader._cli.outcome import Outcome
from anyloader._packing.writer import pack
from anyloader._sources.tar.pack_manifest import MANIFEST, Manifest


def configure(parser: argparse.ArgumentParser) -> None:
    source.configure(parser)
    parser.add_argument("dest", metavar="DEST", help="a new folder, or an unfinished pack")
    lossy = parser.add_argument_group("choices that change the data")
    lossy.add_argument("--max-side", type=int, metavar="PIXELS", help="shrink what is larger")
    lossy.add_argument("--quality", type=int, metavar="1-100", help="encode everything anew")
    lossy.add_argument("--raw", action="store_true", help="store decoded pixels")
    lossy.add_argument("--skip-bad", action="store_true", help="leave unreadable samples out")
    parser.add_argument("--shard-mb", type=float, default=1024, help="the size of a shard")
    parser.add_argument("--workers", type=int, help="default: one for each core")


def run(arguments: argparse.Namespace) -> Outcome:
    packed = pack(
        source.open_source(arguments),
        arguments.dest,
        max_side=arguments.max_side,
        quality=arguments.quality,
        raw=arguments.raw,
        skip_bad=arguments.skip_bad,
        shard_bytes=int(arguments.shard_mb * 2**20),
        num_workers=arguments.workers,
    )
    manifest = Manifest.read(arguments.dest)
    size, shards = sum(shard["bytes"] for shard in manifest.shards), len(manifest.shards)
    result = {"samples": len(packed), "shards": shards, "bytes": size, "skipped": manifest.skipped}
    lines = [f"Packed {len(packed):,} samples into {size / 1e6:,.1f} MB. Shards: {shards:,}."]
    if manifest.skipped:
        lines.append(f"Left out {len(manifest.skipped):,} bad samples, which {MANIFEST} lists.")
    return Outcome(result, [*lines, f"Load them with al.webdataset({arguments.dest!r})."])
