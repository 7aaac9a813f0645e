"""What the main job costs the trainer: start-up, CPU, a busy interpreter, and worker memory."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np
import psutil

import anyloader as al
from benchmarks import harness
from benchmarks.images import main_job

MODULES = {
    "NumPy": "anyloader",
    "torch": "anyloader.adapters.torch",
    "Grain": "anyloader.adapters.grain",
}


def spin(seconds: float) -> None:
    """A training step in pure Python, which holds the interpreter throughout."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sum(range(1000))


def speed(batches: Any, steps: int, step: Callable[[], None]) -> float:
    start = time.perf_counter()
    for _ in islice(batches, steps):
        step()
    return steps / (time.perf_counter() - start)


def cpu_for_a_batch(batches: Any, workers: int) -> float:
    speed(batches, 6 * workers, lambda: None)
    start = time.process_time()
    speed(batches, steps := 12 * workers, lambda: None)
    return (time.process_time() - start) / steps


def measure(interface: str, folder: str, workers: int) -> dict[str, float]:
    module = import_module(MODULES[interface])
    kind = getattr(module, "DataLoader", al.Loader)
    make = partial(kind, shuffle=True, drop_last=True, num_epochs=None)
    photos = main_job(al.image_folder(folder))

    start = time.perf_counter()
    with make(photos.subset(range(256)), 256, num_workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - start
        short = cpu_for_a_batch(batches, workers)
        memory = max(map(own_memory, psutil.Process().children()))

    repeated = photos.subset(np.arange(20 * 256 * workers) % len(photos))
    with make(repeated, 256, num_workers=workers) as loader:
        cpu = cpu_for_a_batch(iter(loader), workers)

    with make(repeated, 64, num_workers=1) as loader:
        batches = iter(loader)
        speed(batches, 10, lambda: None)
        idle = speed(batches, 30, lambda: None)
        busy = speed(batches, 30, partial(spin, 0.9 / idle))
    return {
        "First batch of 256, s": first,
        "Trainer CPU per batch of 256, ms": 1000 * cpu,
        "The same where each batch starts an epoch, ms": 1000 * short,
        "One worker beside a Python step, % of its speed": 100 * busy / idle,
        "Memory per worker, without batches, MB": memory / 1e6,
    }


def own_memory(worker: psutil.Process) -> int:
    return sum(each.rss for each in worker.memory_maps() if "memfd:" not in each.path)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of at least 256 JPEG files")
    options = parser.parse_args()
    main_job(al.image_folder(options.folder))[0]  # Compiles the kernels, if they are not cached.
    runs = {
        name: [
            harness.isolated(partial(measure, name, options.folder, options.workers))
            for _ in range(options.rounds)
        ]
        for name in MODULES
    }
    print(f"{harness.machine()}, {options.workers} workers, median of {options.rounds}\n")
    print("| | " + " | ".join(runs) + " |\n|---|" + "---:|" * len(runs))
    for figure in runs["NumPy"][0]:
        medians = (statistics.median(run[figure] for run in each) for each in runs.values())
        print(f"| {figure} | " + " | ".join(f"{median:.3g}" for median in medians) + " |")


if __name__ == "__main__":
    main()
