"""Write a dataset as WebDataset shards that load fastest. Lossless unless you ask otherwise."""

import argparse

from anyloader._cli import source, workers
from anyloader._cli.outcome import Outcome
from anyloader._packing.recoding import Recoding
from anyloader._packing.samples import Samples
from anyloader._packing.writer import write_pack
from anyloader._sources.tar.pack_manifest import MANIFEST, Manifest


def configure(parser: argparse.ArgumentParser) -> None:
    source.configure(parser)
    parser.add_argument(
        "dest", metavar="DEST", help="a new folder or store URL, or an earlier pack"
    )
    lossy = parser.add_argument_group("choices that change the data")
    lossy.add_argument("--max-side", type=int, metavar="PIXELS", help="shrink what is larger")
    lossy.add_argument("--quality", type=int, metavar="1-100", help="encode everything anew")
    lossy.add_argument("--raw", action="store_true", help="store decoded pixels")
    lossy.add_argument("--skip-bad", action="store_true", help="leave unreadable samples out")
    parser.add_argument("--shard-mb", type=float, default=1024, help="the size of a shard")
    workers.configure(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    recoding = Recoding(arguments.max_side, arguments.quality, arguments.raw)
    samples = Samples(source.open_source(arguments), recoding, arguments.skip_bad)
    shard_bytes = int(arguments.shard_mb * 2**20)
    with workers.chosen(arguments) as chosen:
        folder = write_pack(samples, arguments.dest, shard_bytes, chosen, progress=None)
    manifest = Manifest.read(folder.location)
    count = manifest.samples
    size, shards = sum(shard["bytes"] for shard in manifest.shards), len(manifest.shards)
    result = {"samples": count, "shards": shards, "bytes": size, "skipped": manifest.skipped}
    lines = [f"Packed {count:,} samples into {size / 1e6:,.1f} MB. Shards: {shards:,}."]
    if manifest.skipped:
        lines.append(f"Left out {len(manifest.skipped):,} bad samples, which {MANIFEST} lists.")
    return Outcome(result, [*lines, f"Load them with al.webdataset({arguments.dest!r})."])
