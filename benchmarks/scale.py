"""Very large datasets and long runs: opening a folder, seeking, and memory over time."""

import argparse
import io
import os
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from PIL import Image

import anyloader as al
from anyloader._storage.files import TICK_SECONDS
from benchmarks import harness
from benchmarks.images import main_job


def link_folder(root: Path, files: int) -> None:
    """1,000 classes of one small JPEG, linked many times."""
    Image.new("RGB", (32, 32)).save(image := io.BytesIO(), "JPEG")
    for label in range(1000):
        (folder := root / f"n{label:08}").mkdir(parents=True)
        (first := folder / "0.jpg").write_bytes(image.getvalue())
        for number in range(1, files // 1000):
            os.link(first, f"{folder}/n{label:08}_{number}.jpg")
    time.sleep(TICK_SECONDS)


def open_folder(root: Path) -> float:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    start = time.perf_counter()
    al.Loader(al.image_folder(root), 256, shuffle=True).state_dict()
    return time.perf_counter() - start


class Virtual:
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"x": index}


def seek(samples: int, step: int) -> float:
    """From loading a state at `step` to having its batch of 256."""
    loader = al.Loader(al.Dataset(Virtual(samples)), 256, shuffle=True, num_workers=0)
    state = {**loader.state_dict(), "position": 256 * step}
    start = time.perf_counter()
    loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start


def soak(folder: str, minutes: float, workers: int | None) -> None:
    print("| Minute | Images | Memory of all processes, MB | Open files | Threads |")
    print("|---:" * 5 + "|")
    start, reports, data = time.monotonic(), 0, main_job(al.image_folder(folder))
    with al.Loader(data, 64, True, drop_last=True, num_epochs=None, num_workers=workers) as loader:
        for step, _ in enumerate(loader, 1):
            if (minute := (time.monotonic() - start) / 60) < minutes * (reports + 1) / 10:
                continue
            family = [me := psutil.Process(), *me.children()]
            memory = sum(each.memory_full_info().pss for each in family) / 1e6
            files, threads = (
                sum(getattr(p, name)() for p in family) for name in ("num_fds", "num_threads")
            )
            print(
                f"| {minute:.0f} | {64 * step:,} | {memory:.0f} | {files} | {threads} |", flush=True
            )
            if (reports := reports + 1) == 10:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="*", default=[10**5, 10**6])
    parser.add_argument("--soak", metavar="FOLDER", help="instead, run the main job on this folder")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    print(harness.machine())
    if options.soak:
        soak(options.soak, options.minutes, options.workers)
        return
    for samples, step in ((10**10, 10**7), (10**11, 10**8)):
        seconds = sorted(harness.isolated(partial(seek, samples, step)) for _ in range(3))[1]
        print(f"Step {step:,} of {samples:,} samples: {1000 * seconds:.1f} ms")
    for files in options.files:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ANYLOADER_CACHE"] = f"{scratch}/cache"
            link_folder(root := Path(scratch, "images"), files)
            first, *later = (harness.isolated(partial(open_folder, root)) for _ in range(4))
        print(f"{files:,} files: first open {first:.2f} s, reopened in {sorted(later)[1]:.3f} s")


if __name__ == "__main__":
    main()
