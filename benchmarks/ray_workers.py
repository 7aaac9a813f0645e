"""Workers on Ray beside local workers and Ray Data, on the same cores.

The cluster has a head for the trainer and two nodes for the workers, all on loopback. So each batch
is sent between two nodes, and these cores pay for both ends of that.
"""

import os
import statistics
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


def ours(data: al.Dataset, batch_size: int, workers: Any) -> Iterator[int]:
    with al.Loader(data, batch_size, True, drop_last=True, num_epochs=None, workers=workers) as all:
        for batch in all:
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


def cpu_seconds() -> float:
    """Of this process and all that it has started, which includes the cluster."""
    total, me = 0.0, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def measure(stream: Iterable[int], seconds: float) -> tuple[float, ...]:
    """Samples a second and for each second of CPU, and the trainer's milliseconds for a batch."""
    batches = iter(stream)
    next(batches)
    for duration in (max(seconds / 2, 2), seconds):  # The first is for the later workers' start.
        counts, before = [], np.array([cpu_seconds(), time.process_time(), time.thread_time()])
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            counts.append(next(batches))
    own = time.process_time(), time.thread_time()
    everything, *trainer = np.array([cpu_seconds(), *own]) - before
    return sum(counts) / elapsed, sum(counts) / everything, *(1e3 * np.array(trainer) / len(counts))


def compare(title: str, contenders: dict[str, Callable[[], Any]], options: Any) -> None:
    runs: dict[str, list[Any]] = {n: [] for n in contenders if harness.is_chosen([n], options)}
    for _ in range(options.rounds):
        for name, results in runs.items():
            with closing(contenders[name]()) as stream:
                results.append(measure(stream, options.seconds))
    print(
        f"\n{title}\n{harness.machine()}, {options.workers} workers, median of {options.rounds}\n"
    )
    print(
        "| Workers | Samples/s | For each CPU second | Trainer's ms a batch | In its own thread |"
    )
    print("|---|---:|---:|---:|---:|")
    for name, results in runs.items():
        rate, per_core, process, thread = map(statistics.median, zip(*results, strict=True))
        print(
            f"| {name} | {rate:,.1f} | {per_core:,.1f} | {process:.2f} | {thread:.2f} |", flush=True
        )


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--jobs", default="float32,uint8,video")
    options = parser.parse_args()
    count, size, folder = options.workers, options.batch_size, al.image_folder(options.folder)
    kinds = {"local": count, "Ray": al.RayWorkers(count)}
    os.environ["RAY_DATA_DISABLE_PROGRESS_BARS"] = "1"

    store = {"object_store_memory": max(count, 4) * 16 * size * 3 * 224 * 224}
    with ray_cluster.started(2, -(-count // 2), **store), tempfile.TemporaryDirectory() as scratch:
        for name in options.jobs.split(","):
            if name == "video":
                video.link_clips(make_clips(options.folder, 6, 256, 340), Path(scratch, "clips"))
                data, rows = kinetics(Path(scratch, "clips"), rate=8).train, 4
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
