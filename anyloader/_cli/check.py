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
    for name, measures in found["fields"].items():
        lines += _field(name, measures)
    lines.append(
        f"{found['samples']:,} samples: {found['good']:,} good, {len(found['bad']):,} bad."
    )
    return Outcome(found, lines, passed=not found["bad"])


def _field(name: str, measures: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: " + ", ".join(f"{n:,} {kind}" for kind, n in measures["types"].items())
    for measure, found in measures.items():
        if measure == "classes":
            ranked = sorted(found, key=lambda each: -each["samples"])
            listed = [f"{each['name']} {each['samples']:,}" for each in ranked]
            if len(listed) > _CLASSES_LISTED:
                listed[_CLASSES_LISTED // 2 : -_CLASSES_LISTED // 2] = ["..."]
            yield f"  {len(found):,} classes: {', '.join(listed)}"
        elif measure != "types":
            spread = "min {min:,}, median {median:,}, 99% up to {p99:,}, max {max:,}".format(
                **found
            )
            empty = f" ({found['zero']:,} have none)" if found["zero"] else ""
            yield f"  {measure}: {spread}{empty}"
