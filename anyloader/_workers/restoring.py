"""Gives a worker's modules the trainer's settings, each as soon as the worker imports it.

A module that is imported later may read those settings, as it did in the trainer. But it may also
add to one, as to a registry, and the trainer's value has that addition already. So what an import
does to a setting is undone, and an import that fails is tried again with the worker's own values.
"""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from anyloader._core.trees import PLAIN_TYPES
from anyloader._workers import pickling
from anyloader._workers.settings import Flags, Route, variables

_CACHED_FUNCTION = type(cache(len))
_ABSENT = object()

logger = logging.getLogger("anyloader")


class TrainerValue(NamedTuple):
    """A variable of the trainer, whose value lies pickled in a shared file."""

    route: Route
    digest: Any
    needs: frozenset[str]
    identity: int  # Equal for variables that hold the same object.
    extents: pickling.Extents


@dataclass
class _Replaced:
    """A variable of this worker that now has the trainer's value."""

    module: str
    setting: TrainerValue
    own: Any  # The value that it had.
    digest: Any  # Of its value before the import that is under way.


class Restorer:
    """An import hook. It imports no module for the sake of its settings alone."""

    def __init__(self) -> None:
        self._settings: Mapping[str, Sequence[TrainerValue]] = {}
        self._flags: Flags = {}
        self._importing: list[str] = []
        self._waiting: list[tuple[str, TrainerValue]] = []
        self._loaded: dict[int, tuple[Any, Any, Any]] = {}  # A value, its digest, what it replaced.
        self._replaced: dict[tuple[str, Route], _Replaced] = {}
        sys.meta_path.insert(0, self)

    def use(
        self,
        memory: np.ndarray,
        settings: Mapping[str, Sequence[TrainerValue]],
        flags: Flags,
    ) -> None:
        """Apply these settings to the modules that are imported, now and from now on."""
        self._memory, self._flags = memory, dict(flags)
        self._settings = {**{module: () for _, module in flags.values() if module}, **settings}
        self._loaded, self._replaced = {}, {}
        self._set_flags()
        for name in [name for name in settings if name in sys.modules]:
            for value in list(vars(sys.modules[name]).values()):
                if type(value) is _CACHED_FUNCTION and value.__module__ == name:
                    value.cache_clear()  # It remembers results of the earlier settings.
            self._restore(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._settings:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Importer(self, spec.loader)  # type: ignore[assignment]
                return spec
        return None

    def run_import(self, loader: Any, module: ModuleType) -> None:
        """Run a module's code, and then give it its settings."""
        name = module.__name__
        if not self._importing:
            for each in self._replaced.values():
                each.digest = _digest(_read(each.module, each.setting.route))
        self._importing.append(name)
        try:
            loader.exec_module(module)
        except Exception as error:
            if isinstance(error, ImportError) or not self._replaced:
                raise
            with self._own_values():
                loader.exec_module(module)
        finally:
            self._importing.remove(name)
        self._set_flags()
        self._restore(name)
        if not self._importing:
            self._undo_imports()

    @contextmanager
    def _own_values(self) -> Iterator[None]:
        held = [(e, _read(e.module, e.setting.route)) for e in self._replaced.values()]
        held = [(e, v) for e, v in held if e.own is not _ABSENT and v is not _ABSENT]
        for each, _ in reversed(held):
            _write(each.module, each.setting.route, each.own)
        try:
            yield
        finally:
            for each, value in held:
                _write(each.module, each.setting.route, value)

    def _undo_imports(self) -> None:
        changed: dict[tuple[str, Route], _Replaced] = {}
        for (module, route), each in self._replaced.items():
            is_entry = (module, route[:-1]) in changed  # Of a config that comes entry by entry.
            if is_entry or _digest(_read(module, route)) != each.digest:
                changed[module, route] = each
        for each in changed.values():
            self._loaded.pop(each.setting.identity, None)
        for each in changed.values():
            self._set(each.module, each.setting)

    def _restore(self, module: str) -> None:
        for setting in self._settings.get(module, ()):
            # Importing more modules in the middle of an import could close a cycle.
            if self._importing and not all(map(self._is_imported, setting.needs)):
                self._waiting.append((module, setting))
            else:
                self._set(module, setting)
        while self._waiting and not self._importing:
            self._set(*self._waiting.pop(0))

    def _is_imported(self, module: str) -> bool:
        return module in sys.modules and module not in self._importing

    def _set(self, module: str, setting: TrainerValue) -> None:
        route, identity = setting.route, setting.identity
        if _read(module, route[:-1]) is _ABSENT:  # Only the trainer has this class or function.
            return
        own = _read(module, route)
        # As after `from config import cfg`, where `config.cfg` has been replaced already.
        known = self._loaded.get(identity)
        is_alias = known and own is known[0] and type(own) not in PLAIN_TYPES
        if not is_alias and _digest(own) == setting.digest:
            return
        try:
            if identity not in self._loaded:
                value = pickling.load(self._memory, setting.extents)
                self._loaded[identity] = value, _digest(value), own
            value, digest, first_own = self._loaded[identity]
            _write(module, route, value)
        except Exception as error:
            name = ".".join(map(str, (module, *route)))
            logger.warning("A worker cannot take over the script's value of %s: %r", name, error)
            return
        replaced = _Replaced(module, setting, first_own if is_alias else own, digest)
        self._replaced.setdefault((module, route), replaced).digest = digest

    def _set_flags(self) -> None:
        """Set those of absl's flags that are defined by now. The script's own are defined here."""
        if not self._flags:
            return
        from absl import flags

        for name, (value, module) in list(self._flags.items()):
            if module is None and name not in flags.FLAGS:
                flags.DEFINE_string(name, None, "Defined by the training script.")
            if name in flags.FLAGS:
                flags.FLAGS[name].value = value
                del self._flags[name]
        flags.FLAGS.mark_as_parsed()


class _Importer:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, restorer: Restorer, loader: Any) -> None:
        self._restorer, self._loader = restorer, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._restorer.run_import(self._loader, module)


def _digest(value: Any) -> Any:
    found = None if value is _ABSENT else next(variables("", (), value, {}), None)
    return found and found.digest


def _read(module: str, route: Route) -> Any:
    try:
        value: Any = sys.modules[module]
        for step in route:
            if isinstance(step, tuple):
                value = value[step[0]]
            else:
                value = getattr(value, step) if type(value) is FunctionType else vars(value)[step]
    except (AttributeError, KeyError, TypeError):
        return _ABSENT
    return value


def _write(module: str, route: Route, value: Any) -> None:
    owner, step = _read(module, route[:-1]), route[-1]
    if isinstance(step, tuple):
        owner[step[0]] = value
    elif isinstance(owner, type | FunctionType):
        setattr(owner, step, value)
    else:
        vars(owner)[step] = value
