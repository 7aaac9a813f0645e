"""Workers on Ray beside local workers and Ray Data, on the same cores.

The cluster has a head for the trainer and two nodes for the workers, all on loopback. So each batch
is sent between two nodes, and these cores pay for both ends of that.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import anyloader as al
from anyloader.recipes import kinetics
from benchmarks import harness, image_peers, images, video
from benchmarks.video_clips import make_clips
from tests import ray_cluster

COLUMNS = (
    "Samples/s",
    "For each second of all CPU",
    "Of the workers' machines",
    "Trainer's ms for a batch",
    "Of the training thread",
)


def ours(data: al.Dataset, batch_size: int, workers: Any) -> Iterator[int]:
    with al.Loader(
        data, batch_size, True, drop_last=True, num_epochs=None, workers=workers
    ) as loader:
        for batch in loader:
            yield len(batch["index"])


def ray_data(job: image_peers.Job, sends_bytes: bool) -> Iterator[int]:
    """The main job as Ray Data's guides advise: one fused stage, a block for each batch, prefetch.

    OpenCV decodes, which is quicker than `read_images`. The names are shuffled before any is read.
    """
    import pyarrow as pa
    import ray

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    worker_job = image_peers.Job([], [], job.batch_size, job.workers, uint8=sends_bytes)

    def load(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        made = [image_peers._opencv_sample(path, worker_job) for path in batch["file"]]
        return {"image": np.stack(made), "label": batch["label"]}

    rng, table = np.random.default_rng(0), pa.table({"file": job.files, "label": job.labels})
    rows = rng.integers(len(table), size=(500 * job.workers, job.batch_size))
    data = ray.data.from_arrow([table.take(each) for each in rows])
    data = data.map_batches(load, batch_size=None, zero_copy_batch=True)
    scale, mean = (1 / image_peers.STD)[:, None, None], image_peers.MEAN[:, None, None]
    for batch in data.iter_batches(batch_size=None, prefetch_batches=2 * job.workers):
        if sends_bytes and not job.uint8:
            finished = np.subtract(batch["image"], mean, dtype=np.float32)
            finished *= scale
        yield len(batch["label"])


def cpu_seconds() -> np.ndarray:
    """Of the cluster with the trainer, of the workers' side, of the trainer, and of this thread."""
    everything, workers = time.process_time(), 0.0
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            spent = sum(sum(e.cpu_times()[:2]) for e in (child, *child.children(recursive=True)))
            everything += spent
            workers += spent * ("-c" in child.cmdline())  # A local worker, or a node of workers.
    return np.array([everything, workers, time.process_time(), time.thread_time()])


def measure(stream: Iterable[int], seconds: float) -> tuple[float, ...]:
    """A value for each of `COLUMNS`."""
    batches = iter(stream)
    next(batches)
    for duration in (seconds, seconds):  # In the first, workers start and memory is faulted in.
        counts, before = [], cpu_seconds()
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            counts.append(next(batches))
    all_cpu, workers_cpu, *trainer = cpu_seconds() - before
    if workers_cpu < all_cpu / 10:  # They are on the head, so there is no such side.
        workers_cpu = np.nan
    rates = sum(counts) / np.array([elapsed, all_cpu, workers_cpu])
    return *rates, *(1e3 * each / len(counts) for each in trainer)


def compare(title: str, contenders: dict[str, Callable[[], Any]], options: Any) -> None:
    runs: dict[str, list[Any]] = {n: [] for n in contenders if harness.is_chosen([n], options)}
    for _ in range(options.rounds):
        for name, results in runs.items():
            with closing(contenders[name]()) as stream:
                results.append(measure(stream, options.seconds))
    print(
        f"\n{title}\n{harness.machine()}, {options.workers} workers, median of {options.rounds}\n"
    )
    print(f"| Workers | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    for name, results in runs.items():
        print(f"| {name} |", *(f"{each:,.1f} |" for each in np.median(results, 0)), flush=True)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--clips", type=int, default=8, help="in a batch of video")
    parser.add_argument("--jobs", default="float32,uint8,video")
    options = parser.parse_args()
    count, size, folder = options.workers, options.batch_size, al.image_folder(options.folder)
    on_head = al.RayWorkers(count, num_cpus=0, resources={"node:__internal_head__": 0.001})
    kinds = {"local": count, "Ray, other nodes": al.RayWorkers(count), "Ray, same node": on_head}
    os.environ["RAY_DATA_DISABLE_PROGRESS_BARS"] = "1"

    store = {"object_store_memory": max(count, 4) * 10 * size * 3 * 224 * 224}
    with ray_cluster.started(2, -(-count // 2), **store), tempfile.TemporaryDirectory() as scratch:
        for name in options.jobs.split(","):
            if name == "video":
                video.link_clips(make_clips(options.folder, 6, 256, 340), Path(scratch, "clips"))
                data, rows = kinetics(Path(scratch, "clips"), rate=8).train, options.clips
            else:
                data, rows = images.main_job(folder, name == "uint8"), size
            contenders = {kind: partial(ours, data, rows, each) for kind, each in kinds.items()}
            if name != "video":
                files = [folder.source.locate(i) for i in range(len(folder))]
                labels = folder.column("label").tolist()
                job = image_peers.Job(files, labels, size, count, name == "uint8")
                contenders["Ray Data, sending uint8"] = partial(ray_data, job, True)
                if not job.uint8:
                    contenders["Ray Data, sending float32"] = partial(ray_data, job, False)
            compare(f"{name}, batches of {rows}", contenders, options)


if __name__ == "__main__":
    main()
