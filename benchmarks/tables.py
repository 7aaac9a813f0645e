"""Tables, COCO, LMDB and TFDS: opening, memory, and reading rates beside the usual readers."""

import os
import random
import tempfile
import time
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import anyloader as al
from anyloader._sources.tables import parquet_runs
from anyloader._storage import open_file
from benchmarks import harness
from benchmarks import table_peers as peers
from benchmarks.images import main_job
from tests.servers import serve

TEXT_BATCH, IMAGE_BATCH = 256, 64
RATE_ROWS = 1_000_000


def open_seconds(path: Path) -> float:
    start = time.perf_counter()
    al.table(path)[-1]
    return time.perf_counter() - start


def worker_megabytes(path: Path, workers: int) -> tuple[float, float]:
    """Each worker's own memory, and its share of the mapped files, after a million rows."""
    options = {"batch_size": 4096, "shuffle": True, "num_epochs": None, "num_workers": workers}
    with al.Loader(al.table(path), **options) as loader:
        for _ in islice(loader, 250):
            pass
        maps = [each for child in psutil.Process().children() for each in child.memory_maps()]
    own, everything = sum(each.anonymous for each in maps), sum(each.pss for each in maps)
    return own / workers / 1e6, (everything - own) / 1e6


def scale(folder: Path, options: Any) -> None:
    sizes = (options.rows // 10, options.rows)
    files = [peers.write_captions(folder / f"{rows}.jsonl", rows) for rows in sizes]
    time.sleep(2)  # The index of a file that has only just been written is not kept.
    print(f"\nJSON Lines, each open in a fresh process\n{harness.machine()}\n")
    print("| Rows | MB | First open, s | Second, s | Own MB in each worker | Mapped MB in all |")
    print("|---:|---:|---:|---:|---:|---:|")
    for rows, path in zip(sizes, files, strict=True):
        first, second = (harness.isolated(partial(open_seconds, path)) for _ in range(2))
        own, mapped = harness.isolated(partial(worker_megabytes, path, options.workers))
        size = path.stat().st_size / 1e6
        print(f"| {rows:,} | {size:.0f} | {first:.2f} | {second:.3f} | {own:.0f} | {mapped:.0f} |")


def opening_and_reading(path: Path) -> tuple[float, float]:
    """The seconds of a first opening, and then millions of shuffled rows a second, on one core."""
    (tiny := path.with_name("tiny.csv")).write_text("id\n1\n")
    al.table(tiny)  # So that the imports are not timed.
    seconds, data = open_seconds(path), al.table(path)
    batches = np.random.default_rng(0).permutation(len(data)).reshape(-1, 250)
    start = time.perf_counter()
    for rows in batches:
        data.source.read_batch(rows)
    return seconds, len(data) / (time.perf_counter() - start) / 1e6


def formats(folder: Path, options: Any) -> None:
    peers.convert_captions(lines := peers.write_captions(folder / "rows.jsonl", RATE_ROWS))
    time.sleep(2)  # The index of a file that has only just been written is not kept.
    print(f"\n{RATE_ROWS:,} captions and ids, on one core\n{harness.machine()}\n")
    print("| Format | First open, s | Million rows/s, shuffled |\n|---|---:|---:|")
    for suffix in (".csv", ".jsonl", ".parquet"):
        seconds, rate = harness.isolated(partial(opening_and_reading, lines.with_suffix(suffix)))
        print(f"| {suffix} | {seconds:.2f} | {rate:.1f} |")


def torch_peer(make: Any, path: Path, batch_size: int, workers: int) -> harness.Contender:
    return lambda: peers.stream(make(path), batch_size, workers)


def text(folder: Path, options: Any) -> None:
    lines = peers.write_captions(folder / "text.jsonl", RATE_ROWS)
    peers.convert_captions(lines)
    ours = harness.everywhere(partial(al.table, lines), ", JSONL", batch_size=TEXT_BATCH)
    for suffix in (".csv", ".parquet"):
        data = partial(al.table, lines.with_suffix(suffix))
        ours[f"anyloader torch, {suffix}"] = harness.through("torch", data, batch_size=TEXT_BATCH)
    usual = {
        "torch, JSONL by offsets": (peers.by_offsets, lines, TEXT_BATCH, options.workers),
        "torch, all rows in a list, no workers": (peers.in_memory, lines, TEXT_BATCH, 0),
        "torch, Hugging Face": (
            *(peers.hugging_face, lines.with_suffix(".parquet")),
            *(TEXT_BATCH, options.workers),
        ),
    }
    others = {name: torch_peer(*arguments) for name, arguments in usual.items()}
    harness.compare(f"{RATE_ROWS:,} captions and ids, shuffled", ours, others, options)


def photos(options: Any) -> list[str]:
    source = al.image_folder(options.folder).source
    return [source.locate(index % len(source)) for index in range(peers.IMAGES)]


def images(folder: Path, options: Any) -> None:
    harness.isolated(partial(peers.write_images, folder, photos(options)))
    prepared = {each: folder / each / "toy/1.0.0" for each in ("array_record", "tfrecord")}
    table, parquet, lmdb = (folder / f"images.{each}" for each in ("json", "parquet", "lmdb"))
    coco = partial(al.coco_captions, folder / "coco.json", folder)
    jobs = [
        ("Pillow", peers.image_table, table, {"table": partial(al.table, table), "COCO": coco}),
        ("Hugging Face", peers.image_parquet, parquet, {"Parquet": partial(al.table, parquet)}),
        ("lmdb, pickle", peers.image_lmdb, lmdb, {"LMDB": partial(al.lmdb, lmdb)}),
        (
            *("TFDS's ArrayRecord source", peers.image_tfds, prepared["array_record"]),
            {name: partial(al.tfds, path, "train") for name, path in prepared.items()},
        ),
    ]
    settings = {"batch_size": IMAGE_BATCH, "num_workers": options.workers}
    for peer, make, path, sources in jobs:
        ours = {
            f"anyloader torch, {name}": harness.through(
                "torch", lambda data=data: main_job(data()), **settings
            )
            for name, data in sources.items()
        }
        other = {f"torch, {peer}": torch_peer(make, path, IMAGE_BATCH, options.workers)}
        harness.compare("Captioned photos: random crop, flip, normalise", ours, other, options)


def layouts(folder: Path, options: Any) -> None:
    """The main job from each layout, beside `image_folder` on the same photos, on one core."""
    import datasets
    import pandas as pd

    peers.write_layouts(folder, photos(options))
    images = folder / "Images"
    sources = {
        "image_folder": al.image_folder(images),
        "save_to_disk": al.table(folder / "saved"),
        "A clone of the hub": al.table(folder / "clone"),
        "metadata.jsonl": al.table(folder / "listed"),
        "wrap(datasets.Dataset)": al.wrap(datasets.load_from_disk(folder / "saved")),
        "captions.txt": al.table(folder / "captions.txt", images),
        "Ids in a .csv.gz": al.table(folder / "ids.csv.gz", images / "all", "id"),
        "A pandas table": al.table(pd.read_csv(folder / "captions.txt"), images),
    }
    settings = {"batch_size": IMAGE_BATCH, "shuffle": True, "num_epochs": None, "num_workers": 0}
    streams = {name: iter(al.Loader(main_job(data), **settings)) for name, data in sources.items()}
    seconds = dict.fromkeys(sources, 0.0)
    # They take turns batch by batch, so that a busy machine slows all of them alike.
    epoch = -(-peers.IMAGES // IMAGE_BATCH)
    for step, name in product(range((1 + options.rounds) * epoch), sources):
        start = time.process_time()
        next(streams[name])
        seconds[name] += (time.process_time() - start) * (step >= epoch)
    print(f"\nThe main job from each layout, on one core\n{harness.machine()}\n")
    print("| Source | Images/s | Of image_folder |\n|---|---:|---:|")
    for name, spent in seconds.items():
        rate = options.rounds * peers.IMAGES / spent
        print(f"| {name} | {rate:,.0f} | {seconds['image_folder'] / spent:.0%} |")


def stored_images(location: str, cache: Path, way: str) -> str:
    """Times two shuffled passes over the bytes of a Parquet file's images, on one core."""
    os.environ["ANYLOADER_CACHE"] = str(cache)
    if way == "pyarrow, a row group for each row":
        read, rows = peers.by_row_groups(open_file(location)), range(0, peers.IMAGES, 13)
    else:
        if way == "pyarrow, decoded once into the cache":
            parquet_runs._LARGE_VALUE_BYTES = 1 << 62
        read, rows = al.table(location, image_column=None).__getitem__, range(peers.IMAGES)
    read(0)
    times = []
    for seed in range(2):
        start = time.perf_counter()
        for row in random.Random(seed).sample(rows, len(rows)):
            read(row)
        times.append(f"{(time.perf_counter() - start) / len(rows) * 1e6:,.0f}")
    size = sum(each.stat().st_size for each in cache.rglob("*") if each.is_file())
    return f"{' | '.join(times)} | {size / 1e6:,.1f}"


def pages(folder: Path, options: Any) -> None:
    """What reading images from Parquet's own pages gains over pyarrow's reader."""
    path = peers.write_parquet(folder / "pages.parquet", photos(options))
    time.sleep(2)  # The index of a file that has only just been written is not kept.
    print(f"\nImages from {path.stat().st_size / 1e6:.0f} MB of Parquet\n{harness.machine()}\n")
    print("| Reader | From | First pass, µs | Second, µs | Cache, MB |\n|---|---|---:|---:|---:|")
    ways = "anyloader", "pyarrow, decoded once into the cache", "pyarrow, a row group for each row"
    with serve(folder) as server:
        places = {"A disk": str(path), "HTTP": f"{server.url}/{path.name}"}
        for place, way in product(places, ways):
            with tempfile.TemporaryDirectory() as cache:
                found = harness.isolated(partial(stored_images, places[place], Path(cache), way))
            print(f"| {way} | {place} | {found} |")


def main() -> None:
    parts = {each.__name__: each for each in (scale, formats, text, images, pages, layouts)}
    parser = harness.arguments(__doc__)
    parser.set_defaults(seconds=3, rounds=1)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANYLOADER_CACHE"] = f"{folder}/cache"
        for name in options.parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
