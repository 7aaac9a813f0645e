"""The main job's start on a machine that has no compiled kernels, with one worker and with eight.

The CPU time is that of all processes, up to the same number of batches, so that every worker has
made some. Each start is then repeated with the kernels that it left behind.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import islice

import psutil

import anyloader as al
from benchmarks import harness
from benchmarks.images import main_job

WORKERS = (1, 8)
BATCHES, BATCH_SIZE = 32, 16


def start(folder: str, workers: int, launched: float) -> tuple[float, float]:
    """Seconds from the time `launched` to the first batch, and the CPU seconds of all batches."""
    data = main_job(al.image_folder(folder))
    with al.Loader(data, BATCH_SIZE, True, num_workers=workers, num_epochs=None) as loader:
        batches, trainer = iter(loader), psutil.Process()
        next(batches)
        first = time.time() - launched
        for _ in islice(batches, BATCHES - 1):
            pass
        processes = [trainer, *trainer.children(recursive=True)]
        return first, sum(sum(each.cpu_times()[:4]) for each in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an image folder")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each")
    options = parser.parse_args()
    runs: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for workers in WORKERS * options.rounds:
        with tempfile.TemporaryDirectory() as kernels:
            os.environ["NUMBA_CACHE_DIR"] = kernels
            for state in ("None", "All"):
                timed = harness.isolated(partial(start, options.folder, workers, time.time()))
                runs.setdefault((state, workers), []).append(timed)
    medians = {key: list(map(statistics.median, zip(*runs[key], strict=True))) for key in runs}
    print(f"{harness.machine()}, median of {options.rounds}\n")
    print("| Kernels compiled | Workers | First batch, s | CPU, s | CPU against one worker |")
    print("|---|---:|---:|---:|---:|")
    for (state, workers), (first, cpu) in sorted(medians.items()):
        ratio = cpu / medians[state, WORKERS[0]][1]
        print(f"| {state} | {workers} | {first:.1f} | {cpu:.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
