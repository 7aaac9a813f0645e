"""Opening very many tar shards, reading from a slow store, and the shard-local shuffle."""

import io
import os
import re
import resource
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import anyloader as al
from anyloader import transforms as T
from anyloader._orders.shard_local import ShardLocal
from anyloader._sources.tar.index import INDEX_NAME, Portable
from anyloader._sources.tar.scan import scan_shard
from anyloader._storage import stamp
from anyloader._storage.index import write_index
from benchmarks import harness, nginx
from benchmarks.images import main_job

BATCH = 64
PER_SHARD = 500


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    os.utime(path, (1e9, 1e9))  # The index of files that were only just written is not cached.


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def opening(folder: Path) -> None:
    print("\nOpening, under a limit of 1,024 open files\n")
    print("| Shards | Samples | First open | Reopen | Reading a sample |\n|" + "---:|" * 5)
    members = [(f"{n}.{kind}", b"%d" % n) for n in range(20) for kind in ("txt", "cls")]
    write_tar(model := folder / "model", members)

    def measure(shards: Path) -> tuple[float, int, float]:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        seconds, data = timed(lambda: al.webdataset(shards))
        chosen = np.random.default_rng(0).integers(len(data), size=20_000).tolist()
        reading = timed(lambda: [data.source[index] for index in chosen])[0]
        return seconds, len(data), reading / len(chosen)

    for count in (1000, 10_000):
        (shards := folder / f"many{count}").mkdir()
        for number in range(count):
            shutil.copy2(model, shards / f"{number:05}.tar")
        first, again = (harness.isolated(partial(measure, shards)) for _ in range(2))
        times = f"{first[0]:.2f} s | {again[0]:.2f} s | {again[2] * 1e6:.1f} µs"
        print(f"| {count:,} | {again[1]:,} | {times} |")
        shutil.rmtree(shards)


def photo_shards(images: str, folder: Path, count: int) -> str:
    """Indexed shards that go round the images of a folder. Returns their pattern."""
    source = al.image_folder(images).source
    photos = [Path(source.locate(n)).read_bytes() for n in range(min(len(source), 2000))]
    entries = []
    folder.mkdir()
    for shard in range(count):
        members = []
        for n in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
            members += [(f"{n}.jpg", photos[n % len(photos)]), (f"{n}.cls", b"%d" % shard)]
        write_tar(path := folder / f"{shard:04}.tar", members)
        version = stamp(str(path))
        entries.append((path.name, scan_shard(str(path), version, "first_dot"), version))
    write_index(folder / INDEX_NAME, Portable.make(entries, "first_dot"))
    os.sync()
    return f"{{0000..{count - 1:04}}}.tar"


def photo_table(images: str, folder: Path, count: int) -> None:
    """The same images as files of their own, and `rows.csv`, which names them."""
    source = al.image_folder(images).source
    (folder / "images").mkdir()
    for n in range(count):
        shutil.copyfile(source.locate(n % min(len(source), 2000)), folder / f"images/{n}.jpg")
    rows = (f"images/{n}.jpg,{n // PER_SHARD}\n" for n in range(count))
    (folder / "rows.csv").write_text("".join(["image,label\n", *rows]))
    os.utime(folder / "rows.csv", (1e9, 1e9))
    os.sync()


def on_new_host(function: Callable[[], Any], limit: int | None = None) -> Any:
    """`function()` in a fresh process with an empty cache of `limit` bytes."""

    def run() -> Any:
        os.environ["ANYLOADER_CACHE"] = cache
        os.environ["ANYLOADER_CACHE_SIZE"] = "" if limit is None else str(limit)
        return function()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        return harness.isolated(run)


def epoch(batches: Iterable[Any]) -> tuple[float, float]:
    """Samples a second from the first request for a batch on, and CPU seconds for each sample."""

    def cpu_seconds() -> float:
        processes = [(me := psutil.Process()), *me.children(recursive=True)]
        return sum(sum(each.cpu_times()[:4]) for each in processes)

    before = cpu_seconds()
    seconds, samples = timed(lambda: sum(len(batch["label"]) for batch in batches))
    return samples / seconds, (cpu_seconds() - before) / samples


def ours(location: str, workers: int, order: ShardLocal | None = None) -> tuple[float, float]:
    data = main_job((al.table if location.endswith(".csv") else al.webdataset)(location))
    with al.Loader(data, BATCH, True, order=order, num_workers=workers) as loader:
        return epoch(loader)


def theirs(shards: str, workers: int) -> tuple[float, float]:
    import torch
    import webdataset
    from torchvision import transforms

    torch.set_num_threads(1)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)]
    data = webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000).decode("pil")
    data = data.to_tuple("jpg", "cls").map_tuple(transforms.Compose(steps), None).batched(BATCH)
    loader = webdataset.WebLoader(data, batch_size=None, num_workers=workers)
    return epoch({"label": labels} for _, labels in loader)


def slow_store(folder: Path, name: str, options: Any) -> None:
    """The first epoch of the shards or the table with this name, from a disk and from a store."""
    workers, samples = options.workers, options.shards * PER_SHARD
    with nginx.serve(folder, options.delay) as server:
        url = f"{server.url}/{name}"
        contenders = {
            "Local files": (partial(ours, f"{folder}/{name}", workers), None),
            "Global shuffle": (partial(ours, url, workers), None),
            "Global shuffle, with no disk cache": (partial(ours, url, workers), 0),
        }
        if name.endswith(".tar"):
            contenders["ShardLocal"] = partial(ours, url, workers, ShardLocal()), None
            contenders["webdataset"] = partial(theirs, url, workers), None
        runs: dict[str, list[Any]] = {n: [] for n in contenders if not re.search(options.skip, n)}
        for _ in range(options.rounds):
            for title, results in runs.items():
                if options.warm_memory:
                    np.ones(samples * 200_000, np.uint8)
                before = server.cpu_seconds()
                rate, cpu = on_new_host(*contenders[title])
                results.append((rate, cpu * 1e6, (server.cpu_seconds() - before) / samples * 1e6))
    medians = {title: np.median(results, axis=0) for title, results in runs.items()}
    print(f"\nThe first epoch of {name}, with {options.delay * 1000:g} ms for each request")
    print(f"{harness.machine()} shared with the server, {workers} workers\n")
    print("| | Images/s | Of local speed | Loader's CPU for an image | Server's |")
    print("|---|" + "---:|" * 4)
    for title, (rate, own, served) in medians.items():
        share = rate / medians["Local files"][0]
        print(f"| {title} | {rate:,.0f} | {share:.0%} | {own:.0f} µs | {served:.0f} µs |")


def hosts(folder: Path, pattern: str, size: int) -> None:
    def read(shards: str, host: int, order: ShardLocal | None) -> None:
        data = al.webdataset(shards, decoders={"image": len})
        options = {"rank": host, "world_size": 4, "num_workers": 0, "drop_last": True}
        for _ in al.Loader(data, BATCH, True, order=order, **options):
            pass

    print("\nOne epoch on 4 hosts, each with a cache of half the data's size\n")
    print("| Order | Each host's download, as a multiple of its share |\n|---|---|")
    with nginx.serve(folder, 0) as server:
        for name, order in {"shard-local": ShardLocal(), "global": None}.items():
            shares = []
            for host in range(4):
                before = server.bytes_sent()
                on_new_host(partial(read, f"{server.url}/{pattern}", host, order), size // 2)
                shares.append(f"{(server.bytes_sent() - before) / (size / 4):.2f}")
            print(f"| {name} | {', '.join(shares)} |")


def nodes(folder: Path, shards: str, size: int) -> None:
    def read(url: str, order: ShardLocal | None) -> None:
        from tests import ray_cluster

        data = (al.table if url.endswith(".csv") else al.webdataset)(url).map(T.RandomCrop(8))
        loader = al.Loader(data, BATCH, True, order=order, workers=al.RayWorkers(3))
        with ray_cluster.started(nodes=3), loader:
            sum(1 for _ in loader)

    print("\nThe first epoch on 3 Ray nodes, each with a cache of its own\n")
    print("| Data | All downloads, as a multiple of the data's size |\n|---|---:|")
    cases = {
        "Shards": (shards, None),
        "Shards, ShardLocal": (shards, ShardLocal()),
        "Table": ("rows.csv", None),
    }
    for title, (name, order) in cases.items():
        with nginx.serve(folder, 0) as server:
            on_new_host(partial(read, f"{server.url}/{name}", order))
            print(f"| {title} | {server.bytes_sent() / size:.2f} |")


def mixing() -> None:
    """On data that is sorted by class, as ImageNet's folders are: the hardest to mix."""
    classes, each, batch = 1000, 1280, 256
    data = al.from_arrays({"label": np.arange(classes * each) // each})
    print(f"\nMixing of {classes:,} classes of {each:,} samples, stored in order\n")
    print("| Order | Classes in a batch of 256 | In one of 8 ranks' 32 rows | In 100 batches |")
    print("|---|" + "---:|" * 3)
    orders = {
        "global": None,
        "shard-local": ShardLocal(run_length=150),  # The default for files of 110 kB.
        "shard-local, 2,048 streams": ShardLocal(streams=2048, run_length=150),
    }
    for name, order in orders.items():
        labels = np.stack([b["label"] for b in al.Loader(data, batch, True, order=order)])
        groups = labels[::10], labels[::10, :32], labels.reshape(-1, 100 * batch)
        means = (np.mean([len(np.unique(row)) for row in rows]) for rows in groups)
        print(f"| {name} | " + " | ".join(f"{mean:.1f}" for mean in means) + " |")


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--shards", type=int, default=32, help=f"of {PER_SHARD} images each")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to a request")
    parser.add_argument("--skip", default="^$", help="a pattern for rows to leave out")
    parser.add_argument(
        "--warm-memory",
        action="store_true",
        help="touch free memory before each run: on some virtual machines its first use is slow",
    )
    parser.set_defaults(rounds=1)
    options = parser.parse_args()
    parts = (options.only or "opening,store,table,hosts,nodes,mixing").split(",")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"ANYLOADER_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
        if "opening" in parts:
            opening(folder)
        if {"store", "hosts", "nodes"}.intersection(parts):
            pattern = photo_shards(options.folder, photos := folder / "photos", options.shards)
            size = sum(each.stat().st_size for each in photos.glob("*.tar"))
        if "store" in parts:
            slow_store(photos, pattern, options)
        if "table" in parts or "nodes" in parts:
            photo_table(options.folder, folder, options.shards * PER_SHARD)
        if "table" in parts:
            slow_store(folder, "rows.csv", options)
        if "hosts" in parts:
            hosts(photos, pattern, size)
        if "nodes" in parts:
            nodes(folder, f"photos/{pattern}", size)
        if "mixing" in parts:
            mixing()


if __name__ == "__main__":
    main()
