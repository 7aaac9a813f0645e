"""Measure samples per second and the time of each stage, and say what would make it faster."""

import argparse
import time

from tqdm import tqdm

from anyloader._cli import loading, workers
from anyloader._cli.outcome import Outcome
from anyloader._dataset.dataset import Dataset
from anyloader._loader.stats import Stats
from anyloader.adapters._frameworks import FRAMEWORKS, loader_class


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser, with_ray=True)
    parser.add_argument("--seconds", type=float, default=10, help="to run after start-up")
    parser.add_argument("--framework", choices=FRAMEWORKS, default="numpy")
    parser.add_argument("--device", help="for torch, such as cuda")


def run(arguments: argparse.Namespace) -> Outcome:
    if not arguments.seconds > 0:
        raise ValueError("--seconds must be over 0.")
    if arguments.device and arguments.framework != "torch":
        raise ValueError("--device needs --framework torch.")
    data, notes = loading.open_pipeline(arguments, batch_size=64)
    with workers.chosen(arguments) as chosen:
        stats = _measure(data if chosen is None else data.with_defaults(workers=chosen), arguments)
    return Outcome(stats.as_dict(), [*notes, *str(stats).split("\n")])


def _measure(data: Dataset, arguments: argparse.Namespace) -> Stats:
    options = {"device": arguments.device} if arguments.device else {}
    if not data.defaults.keys() & {"last_batch", "drop_last"} and arguments.framework != "numpy":
        options["last_batch"] = "pad"  # A short one may not divide over the devices.
    loader = loader_class(arguments.framework)(data, num_epochs=None, **options)
    layout = "{l_bar}{bar}| {n:.0f}/{total:.0f} s"
    with loader, tqdm(total=arguments.seconds, bar_format=layout, disable=None) as bar:
        # --seconds counts from when the workers have started.
        warm_up = max((loader.options.prefetch_factor or 2) * loader.num_workers, 1) + 1
        for count, _ in enumerate(loader, 1):
            if count <= warm_up:
                start = time.perf_counter()
            elif (elapsed := time.perf_counter() - start) >= arguments.seconds:
                break
            else:
                bar.update(elapsed - bar.n)
        return loader.stats()
