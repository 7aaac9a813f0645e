"""Write a contact sheet of any step of any epoch, as the model gets it.

To replay a batch of a run, name its loader or config, or give its seed and global batch size.
"""

import argparse
from pathlib import Path

from anyloader._cli import loading
from anyloader._cli.outcome import Outcome
from anyloader._inspection.preview import preview
from anyloader._inspection.sheet import check_format


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    parser.add_argument("-o", "--output", default="preview.html", help="a .html or .png file")
    parser.add_argument("--step", type=int, default=0, help="runs on through later epochs")
    parser.add_argument("--epoch", type=int, default=0, help="from whose start --step counts")
    parser.add_argument("--rows", type=int, default=64, help="the most to show (default: 64)")


def run(arguments: argparse.Namespace) -> Outcome:
    check_format(Path(arguments.output))
    data, notes = loading.open_pipeline(arguments, for_viewing=True)
    sheet = preview(data, arguments.step, arguments.epoch, rows=arguments.rows)
    sheet.save(arguments.output)
    rows = [{"title": card.title, "fields": card.lines} for card in sheet.cards]
    result = {"output": arguments.output, "title": sheet.title, "rows": rows}
    return Outcome(result, [*notes, sheet.title, f"Wrote {arguments.output}"])
