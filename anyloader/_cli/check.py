"""Read every sample in full. List each bad one with its cause, and describe the rest.

The exit code is 1 if a sample is bad.
"""

import argparse
from collections.abc import Iterator
from typing import Any

from anyloader._cli import source, workers
from anyloader._cli.outcome import Outcome
from anyloader._inspection.check import check

_CLASSES_LISTED = 10


def configure(parser: argparse.ArgumentParser) -> None:
    source.configure(parser)
    workers.configure(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    data = source.open_source(arguments)
    with workers.chosen(arguments) as chosen:
        found = check(data, chosen).as_dict()
    lines = [f"BAD sample {e['index']}: {e['where']}: {e['cause']}" for e in found["bad"]]
    for name, quantities in found["fields"].items():
        lines += _field(name, quantities)
    lines.append(
        f"{found['samples']:,} samples: {found['good']:,} good, {len(found['bad']):,} bad."
    )
    return Outcome(found, lines, passed=not found["bad"])


def _field(name: str, quantities: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: " + ", ".join(f"{n:,} {kind}" for kind, n in quantities["types"].items())
    for quantity, found in quantities.items():
        if quantity == "classes":
            ranked = sorted(found, key=lambda each: -each["samples"])
            listed = [f"{each['name']} {each['samples']:,}" for each in ranked]
            if len(listed) > _CLASSES_LISTED:
                listed[_CLASSES_LISTED // 2 : -_CLASSES_LISTED // 2] = ["..."]
            yield f"  {len(found):,} classes: {', '.join(listed)}"
        elif quantity != "types":
            spread = "min {min:,}, median {median:,}, 99% up to {p99:,}, max {max:,}".format(
                **found
            )
            empty = f" ({found['zero']:,} have none)" if found["zero"] else ""
            yield f"  {quantity}: {spread}{empty}"
