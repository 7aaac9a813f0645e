"""Check that a pipeline gives the same bytes in every framework, on any workers and ranks.

The exit code is 1 if it does not.
"""

import argparse

from anyloader._cli import loading
from anyloader._cli.outcome import Outcome
from anyloader.adapters._frameworks import FRAMEWORKS
from anyloader.testing import assert_parity


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    parser.add_argument("--steps", type=int, default=4, help="at the start and the epoch's end")
    parser.add_argument("--world-sizes", type=int, nargs="+", default=(1, 2, 4), metavar="N")
    parser.add_argument(
        "--frameworks", choices=FRAMEWORKS, nargs="+", help="default: those installed"
    )
    parser.add_argument("--device", default="cpu", help="for torch, such as cuda")


def run(arguments: argparse.Namespace) -> Outcome:
    data, notes = loading.open_pipeline(arguments)
    try:
        ways = assert_parity(
            data,
            steps=arguments.steps,
            world_sizes=arguments.world_sizes,
            num_workers=2 if arguments.workers is None else arguments.workers,
            frameworks=arguments.frameworks,
            device=arguments.device,
            progress=None,
        )
    except AssertionError as error:
        lines = [*notes, f"The batches differ. {error}"]
        return Outcome({"parity": False, "difference": str(error)}, lines, passed=False)
    lines = [*notes, "The same bytes from:", *(f"  {way}" for way in ways)]
    return Outcome({"parity": True, "checked": ways}, lines)
