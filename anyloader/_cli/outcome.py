"""What a command returns."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    result: dict[str, Any]  # Printed with --json.
    lines: list[str]  # Printed otherwise.
    passed: bool = True
