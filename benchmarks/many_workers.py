"""Whether one trainer can keep many workers busy.

Each worker stands in for a core that runs the main job: it sleeps as long as a batch would take,
and hands over a batch of the real size. So this needs few cores, apart from those that copy.
"""

import argparse
import time
from contextlib import nullcontext

import numpy as np

import anyloader as al
from anyloader._core.trees import Allocate, Sample
from anyloader._dataset.source import BuiltInSource
from benchmarks import harness
from tests import ray_cluster


class StandIn(BuiltInSource):
    def __init__(self, rate: float, side: int, dtype: str) -> None:
        self.rate, self.shape, self.dtype = rate, (3, side, side), np.dtype(dtype)

    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> Sample:
        return {"image": np.zeros(self.shape, self.dtype)}

    def read_batch(self, indices: np.ndarray) -> Sample:
        return self.read_columns(indices, np.empty)

    def read_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        time.sleep(len(indices) / self.rate)
        return {"image": allocate((len(indices), *self.shape), self.dtype)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--rate", type=float, default=2000, help="images a second for each worker")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--side", type=int, default=224, help="of an image")
    parser.add_argument("--dtype", default="uint8", help="as the batches leave the workers")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument(
        "--ray", type=int, metavar="NODES", help="0 puts them on the trainer's node"
    )
    options = parser.parse_args()
    count, size = options.workers, options.batch_size
    source = StandIn(options.rate, options.side, options.dtype)
    batch_bytes = size * source[0]["image"].nbytes

    cluster, workers = nullcontext(), count
    if options.ray is not None:
        store = max(3 * count * batch_bytes // max(options.ray, 1), 200 << 20)
        cpus = -(-count // max(options.ray, 1))
        cluster = ray_cluster.started(options.ray, cpus, object_store_memory=store)
        workers = al.RayWorkers(count, num_cpus=min(options.ray, 1), start_timeout=600)
    with cluster, al.Loader(al.Dataset(source), size, True, workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        while not all(worker.mappings for worker in loader._engine.pool.workers):
            next(batches)  # Until every worker has started and made a batch.
        for seconds in (options.seconds, options.seconds):  # The first fills every worker's slots.
            made, start = (
                0,
                np.array([time.perf_counter(), time.process_time(), time.thread_time()]),
            )
            while time.perf_counter() - start[0] < seconds:
                next(batches)
                made += 1
        elapsed, process, thread = [
            time.perf_counter(),
            time.process_time(),
            time.thread_time(),
        ] - start
    print(
        f"{harness.machine()}. {count} workers, {'local' if options.ray is None else 'on Ray'}, "
        f"with {options.dtype} batches of {size} ({batch_bytes / 1e6:.1f} MB):\n"
        f"{made * size / elapsed / (count * options.rate):.0%} busy, at {made / elapsed:.0f} "
        f"batches and {made * batch_bytes / elapsed / 1e9:.2f} GB a second. The trainer takes "
        f"{1e3 * process / made:.2f} ms of CPU each, {1e3 * thread / made:.2f} in its own thread."
    )


if __name__ == "__main__":
    main()
