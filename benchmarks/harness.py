"""Times contenders in turn, each in a fresh process, and prints medians and ratios."""

import argparse
import multiprocessing
import os
import platform
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from anyloader._workers.resources import usable_cores

# Gives an endless stream of batches, each with the number of samples that it holds.
Contender = Callable[[], Iterable[int]]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=6, help="timed in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument(
        "--only", default="", help="a pattern for the names of the contenders to run"
    )
    return parser


def is_chosen(names: Iterable[str], options: Any) -> bool:
    """Whether any of these contenders is to run, so that its files are worth preparing."""
    return any(re.search(options.only, name) for name in names)


def rate(stream: Iterable[int], seconds: float) -> float:
    """Samples a second, after a warm-up that drains what was prefetched during start-up."""
    batches = iter(stream)
    next(batches)
    for duration in (max(seconds / 3, 1), seconds):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            count += next(batches)
    return count / elapsed


def isolated(function: Callable[[], Any]) -> Any:
    """`function()` from a fresh process, which leaves nothing running."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(cloudpickle.dumps(function), theirs))
    process.start()
    theirs.close()
    try:
        result = ours.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.join()
    if isinstance(result, ImportError):
        raise result
    return result


def _child(function: bytes, results: Connection) -> None:
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)  # What torch's workers use on Linux.
    try:
        results.send(cloudpickle.loads(function)())
    except ImportError as error:
        results.send(ImportError(str(error)))


def compare(
    title: str, ours: Mapping[str, Contender], peers: Mapping[str, Contender], options: Any
) -> dict[str, float]:
    """Print each contender's median rate, and ours as a multiple of each peer's, fastest first."""
    chosen = {n: c for n, c in {**peers, **ours}.items() if is_chosen([n], options)}
    runs: dict[str, list[float]] = {name: [] for name in chosen}
    for _ in range(options.rounds):  # In turn, so that a slow spell of the machine hits all alike.
        for name in list(runs):
            try:
                runs[name].append(isolated(lambda c=chosen[name]: rate(c(), options.seconds)))
            except ImportError as error:
                print(f"Skipped {name}: {error}")
                del runs[name]
    medians = {name: statistics.median(rates) for name, rates in runs.items()}
    columns = sorted((name for name in peers if name in medians), key=lambda name: -medians[name])
    print(f"\n{title}\n{machine()}, {options.workers} workers, median of {options.rounds}\n")
    print("| Loader | Samples/s | Range |" + "".join(f" vs {name} |" for name in columns))
    print("|---|---:|---:|" + "---:|" * len(columns))
    for name, median in medians.items():
        ratios = (f"{median / medians[c]:.2f}x" if name in ours else "" for c in columns)
        spread = f"{min(runs[name]):,.0f}-{max(runs[name]):,.0f}"
        print(f"| {name} | {median:,.0f} | {spread} |" + "".join(f" {r} |" for r in ratios))
    sys.stdout.flush()
    return medians


def machine() -> str:
    model = platform.machine()
    with suppress(OSError, TypeError):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    return f"{model}, {usable_cores()} cores"


def through(
    interface: str, data: Callable[[], Any], device: str = "cpu", **options: Any
) -> Contender:
    """anyloader on `data()`, endless and shuffled, through "NumPy", "torch" or "Grain"."""

    def stream() -> Iterable[int]:
        settings = {"shuffle": True, "drop_last": True, "num_epochs": None, **options}
        wait: Callable[[Any], Any] = lambda batch: None  # noqa: E731
        if interface == "torch":
            import torch

            from anyloader.adapters.torch import DataLoader as Loader

            settings["device"] = device
            if device == "cuda":
                wait = lambda batch: torch.cuda.current_stream().synchronize()  # noqa: E731
        elif interface == "Grain":
            os.environ["JAX_PLATFORMS"] = device
            from jax import block_until_ready as wait

            from anyloader.adapters.grain import DataLoader as Loader
        else:
            from anyloader import Loader
        for batch in Loader(data(), **settings):
            wait(batch["index"] if device == "cpu" else batch)
            yield len(batch["index"])

    return stream


def everywhere(data: Callable[[], Any], label: str = "", **options: Any) -> dict[str, Contender]:
    """`through` each interface."""
    interfaces = ("NumPy", "torch", "Grain")[options.get("device", "cpu") != "cpu" :]
    return {f"anyloader {name}{label}": through(name, data, **options) for name in interfaces}
