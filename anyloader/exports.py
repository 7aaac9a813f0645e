"""Public names that are imported on first use."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def from_modules(package: str, *modules: str) -> Callable[[str], Any]:
    """A module `__getattr__` that looks in the `__all__` of each of `modules`."""

    def find(name: str) -> Any:
        for module in () if name.startswith("_") else modules:
            try:
                present = find_spec(f"{package}.{module}")
            except ModuleNotFoundError:
                continue
            if present and name in getattr(found := import_module(present.name), "__all__", ()):
                return getattr(found, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
