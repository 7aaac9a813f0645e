"""The settings that a script has stored in imported modules, collected for the workers.

A forked worker would inherit them. Ours import each module afresh, so the trainer lists its
modules' variables, and `restoring.py` gives a worker those that differ from its own.
"""

import argparse
import copy
import dataclasses
import enum
import os
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from glob import glob
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from anyloader._core.trees import PLAIN_TYPES
from anyloader._workers.pickling import PipelinePickler, pickle_digest

# The variables of these packages describe the process that they are in, and must stay its own.
_LEFT_ALONE = {
    "absl",
    "anyloader",
    "cloudpickle",
    "grain",
    "jax",
    "jaxlib",
    "numba",
    "numpy",
    "torch",
}
# Pillow documents their constants as settings, such as LOAD_TRUNCATED_IMAGES.
_PILLOW = ("PIL.Image", "PIL.ImageFile", "PIL.PngImagePlugin")
# After `from os import environ`, a worker's module must have the worker's own.
_INTERPRETERS = {
    id(value): (module.__name__, name)
    for module in (os, sys)
    for name, value in vars(module).items()
    if type(value) not in PLAIN_TYPES and not name.startswith("_")
}
_MAX_DEPTH = 6
_PICKLED_BY_NAME = (type, FunctionType, BuiltinFunctionType)
# Copies of these would all draw alike.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

# From a module to a value. Each step is the name of an attribute, or a dict's key in a tuple.
Route = tuple[Any, ...]
Flags = dict[str, tuple[Any, str | None]]
_Digest = tuple[bytes, frozenset[str]]
# By the identity of a value: its digest, and the value itself, so that no other gets that identity.
_Digests = dict[int, tuple[_Digest | None, Any]]


class Variable(NamedTuple):
    module: str
    route: Route
    value: Any
    digest: Any  # Equal in two processes if their values are.
    needs: frozenset[str]  # The modules that unpickling it imports.


class _ByName(NamedTuple):
    """Is unpickled as the object of this name."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules[self.module], self.name)


class SettingsPickler(PipelinePickler):
    """Refuses what belongs to one process, and refers to functions of any kind by their name."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, _PICKLED_BY_NAME) and (home := _home(value)):
            self.modules.add(home[0])  # Such as a Numba kernel, whose copy would compile anew.
            return _ByName(*home).__reduce__()
        torch, package = sys.modules.get("torch"), type(value).__module__.partition(".")[0]
        is_on_device = torch and isinstance(value, torch.Tensor) and not value.is_cpu
        # A copy of an object with a destructor would free what the trainer is still using.
        is_owner = isinstance(value, _GENERATORS) or hasattr(type(value), "__del__")
        if is_on_device or is_owner or (package in ("jax", "jaxlib") and not callable(value)):
            raise TypeError(f"A {type(value).__name__} belongs to one process.")
        return super().reducer_override(value)


def collect(pipeline_modules: Iterable[str]) -> list[Variable]:
    """The variables that workers may read, for a pipeline whose code comes from those modules.

    That is all the variables of the user's own modules. Of installed packages that the pipeline
    uses, it is the public variables that hold plain data.
    """
    used = {name for name in pipeline_modules if name and not _is_left_alone(name)}
    if not used:
        return []
    packages = {name.partition(".")[0] for name in used}
    found: list[Variable] = []
    digests: _Digests = {}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name in ("__main__", "__mp_main__"):
            continue
        # A lazy module would load itself at any ordinary look at it.
        names = object.__getattribute__(module, "__dict__")
        if not isinstance(file := names.get("__file__"), str) or names.get("__name__") != name:
            continue
        if is_users(name, file):
            # Its name comes too, so that workers watch the import of a module without variables.
            values: Iterable[tuple[Route, Any]]
            values = [(("__name__",), name), *_members(name, names, (), True)]
        elif name in _PILLOW:
            values = (((n,), v) for n, v in names.items() if n.isupper() and _is_scalar(v))
        elif name.partition(".")[0] in packages - {"PIL"}:
            values = (
                (route, value)
                for route, value in _members(name, names, (), name in used)
                if not route[-1].startswith("_") and _is_plain(value, _MAX_DEPTH)
            )
        else:
            continue
        for route, value in list(values):
            found += variables(name, route, value, digests)
    return found


def variables(module: str, route: Route, value: Any, digests: _Digests) -> Iterator[Variable]:
    """`value` as a variable, or nothing if it cannot be sent.

    A config that holds something unsendable, such as a log file, comes entry by entry. A value
    that several modules have imported is hashed once, and then found in `digests`.
    """
    if _is_scalar(value):
        yield Variable(module, route, value, repr(value), frozenset())
    elif home := _home(value):
        yield Variable(module, route, _ByName(*home), home, frozenset(home[:1]))
    elif digest := _digest_once(value, digests):
        yield Variable(module, route, value, *digest)
    elif len(route) < _MAX_DEPTH and (entries := _entries(value)) is not None:
        with suppress(Exception):
            empty = copy.copy(value)
            (empty if isinstance(empty, dict) else vars(empty)).clear()
            _, needs = pickle_digest((empty, list(entries)), SettingsPickler)
            yield Variable(module, route, empty, type(value).__qualname__, needs)
            for step, entry in entries.items():
                for each in variables(module, (*route, step), entry, digests):
                    yield each._replace(needs=each.needs | needs)


def parsed_flags() -> Flags:
    """Each of absl's flags: its value, and the module that defines it (None for the script)."""
    flags = sys.modules.get("absl.flags")
    if not flags or not flags.FLAGS.is_parsed():
        return {}
    return {
        flag.name: (flag.value, module if module in sys.modules else None)
        for module, defined in flags.FLAGS.flags_by_module_dict().items()
        for flag in defined
        if not _is_left_alone(module) and _digest(flag.value)
    }


def _members(module: str, names: Any, route: Route, deep: bool) -> Iterator[tuple[Route, Any]]:
    """The data of a module or class. With `deep`, also that of the classes and functions in it."""
    for name, value in list(names.items()):
        kind = type(value)
        if name.startswith(("__", "_abc_")) or issubclass(kind, ModuleType):
            continue
        is_code = issubclass(kind, type | FunctionType)
        here = (*route, name)
        if is_code and (value.__module__, value.__qualname__) == (module, ".".join(here)):
            if deep and kind is FunctionType:  # Default arguments may hold on to a config.
                for defaults in ("__defaults__", "__kwdefaults__"):
                    if getattr(value, defaults):
                        yield (*here, defaults), getattr(value, defaults)
            elif deep and not issubclass(kind, enum.EnumType):
                yield from _members(module, vars(value), here, deep)
        elif route and not is_code and hasattr(kind, "__get__"):  # Such as a property.
            continue
        elif _home(value) != (module, name):
            yield here, value


def _home(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a worker can import this very object."""
    with suppress(Exception):
        module, name = _INTERPRETERS.get(id(value), ("", ""))
        if callable(value):
            module, name = value.__module__, value.__name__
        if name and module != "__main__" and vars(sys.modules[module]).get(name) is value:
            return module, name
    return None


def _digest_once(value: Any, digests: _Digests) -> _Digest | None:
    if id(value) not in digests:
        digests[id(value)] = _digest(value), value
    return digests[id(value)][0]


def _digest(value: Any) -> _Digest | None:
    try:
        return pickle_digest(value, SettingsPickler)
    except Exception:  # Objects refuse pickling with errors of every kind.
        return None


def _entries(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, a namespace or a dataclass, by their step in a route."""
    if issubclass(kind := type(value), dict):
        return {(key,): entry for key, entry in list(dict.items(value))}
    if issubclass(kind, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(kind):
        with suppress(TypeError):  # A dataclass with slots has no dict.
            return dict(vars(value))
    return None


def _is_scalar(value: Any) -> bool:
    return type(value) in PLAIN_TYPES


def _is_plain(value: Any, depth: int) -> bool:
    if _is_scalar(value) or issubclass(type(value), PurePath):
        return True
    if type(value) not in (list, tuple):
        if (entries := _entries(value)) is None:
            return False
        value = entries.values()
    return depth > 0 and all(_is_plain(each, depth - 1) for each in value)


def _is_left_alone(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _LEFT_ALONE or package in sys.stdlib_module_names


@cache
def is_users(module: str, file: str) -> bool:
    """Whether a module is the user's own code, and neither Python's nor a package's."""
    if _is_left_alone(module) or not file.endswith(".py"):
        return False
    folders = PurePath(file).parents
    depth = module.count(".") + file.endswith("__init__.py")
    return not _holds_packages(str(folders[min(depth, len(folders) - 1)]))


@cache
def _holds_packages(folder: str) -> bool:
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(folder.split(os.sep))
        or folder == sysconfig.get_path("stdlib")
        or bool(glob("*.dist-info", root_dir=folder))
    )
