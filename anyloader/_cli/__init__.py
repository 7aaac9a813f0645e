"""The `anyloader` command. Each subcommand is a module with `configure(parser)` and `run`."""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import TextIO

from anyloader._core.errors import BadSampleError, cause_of, printable

COMMANDS = ("check", "preview", "bench", "parity", "pack", "index", "warmup")
FAILED, UNUSABLE, INTERRUPTED = 1, 2, 130  # Exit codes.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="anyloader", description="See, check and pack a dataset.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"anyloader._cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        # What users' own code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            result, lines, passed = arguments.run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if arguments.traceback:
            traceback.print_exc()
        message = "\n".join([_explain(error), *getattr(error, "__notes__", ())])
        _show(f"anyloader {arguments.command}: {message}".split("\n"), sys.stderr)
        if arguments.json:
            print(json.dumps({"error": message}))
        return UNUSABLE
    _show([json.dumps(result)] if arguments.json else lines, sys.stdout)
    return 0 if passed else FAILED


def _explain(error: Exception) -> str:
    if isinstance(error, BadSampleError) and (cause := cause_of(error)) != str(error):
        return f"{cause} Pass --on-error replace to go on. `anyloader check` lists all bad samples."
    is_worded = isinstance(error, ValueError | TypeError | OSError | ImportError) and str(error)
    return str(error) if is_worded else cause_of(error)


def _show(lines: list[str], stream: TextIO) -> None:
    text = "\n".join(map(printable, lines))
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
