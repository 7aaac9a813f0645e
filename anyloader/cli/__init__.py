"""The `anyloader` command. Each subcommand is a module with `configure(parser)` and `run`."""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

COMMANDS = ("pack", "index")
# Exit codes. 1 is a command's own finding, such as a bad file.
UNUSABLE, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="anyloader", description="See, check and pack a dataset.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"anyloader.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if arguments.traceback:
            traceback.print_exc()
        message = "\n".join([str(error) or repr(error), *getattr(error, "__notes__", ())])
        print(f"anyloader {arguments.command}: {message}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": message}))
        return UNUSABLE
