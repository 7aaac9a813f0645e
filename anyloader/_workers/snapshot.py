"""The workers' copy of the pipeline and of the script's settings, and keeping it up to date."""

import mmap
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from anyloader._storage.schemes import StoreSettings
from anyloader._workers import machine, pickling, settings
from anyloader._workers.memory import Arena
from anyloader._workers.pickling import Extents, PipelinePickler, PortablePickler, pickle_digest
from anyloader._workers.restoring import Restorer, TrainerValue
from anyloader._workers.work import Work

# The pool is the parallelism, and accelerators are the trainer's.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
_REFUSALS = (pickle.PickleError, TypeError, ValueError, NotImplementedError, RuntimeError)


class Unsendable(Exception):
    """The pipeline cannot be pickled. The message says what in it refuses."""


class Load(NamedTuple):
    """Tells a worker to take a snapshot. The descriptors of its two files come along."""

    work: Extents
    settings: Extents


class Process(NamedTuple):
    """What a forked worker would inherit, apart from modules and the pipeline."""

    arguments: list[str]
    search_path: list[str]
    environment: dict[str, str]
    folder: str | None
    flags: settings.Flags
    stores: StoreSettings = StoreSettings()  # Unpickling applies them.


class _SharedPickles:
    """A shared file with pickles in it, and the digest of what they were made from."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.extents: Extents = []
        self.digest: Any = None

    def rewrite(self, digest: Any, write: Callable[[Arena], Extents]) -> None:
        """Workers still map the old file, so the content goes into a new one."""
        arena = Arena()
        self.arena, self.extents, self.digest = arena, write(arena), digest
        arena.unmap()


class Snapshot:
    """The trainer's side. The work and the settings are in two files, since either may be large."""

    def __init__(self, work: Work, is_remote: bool) -> None:
        self.work, self._is_remote = work, is_remote
        self.modules: frozenset[str] = frozenset()  # Those that the work's code comes from.
        self._work_file, self._settings_file = _SharedPickles(), _SharedPickles()

    @property
    def message(self) -> tuple[Load, list[int]]:
        """What to send to a worker, and the descriptors to send with it."""
        work, others = self._work_file, self._settings_file
        return Load(work.extents, others.extents), [work.arena.descriptor, others.arena.descriptor]

    @property
    def arenas(self) -> list[Arena]:
        """The two files themselves."""
        return [self._work_file.arena, self._settings_file.arena]

    def update(self) -> bool:
        """Write again whatever has changed, and return whether anything has.

        Raises:
            Unsendable: The pipeline cannot be pickled.
        """
        try:
            digest, self.modules = self._work_digest()
            if work_changed := digest != self._work_file.digest:
                sent = self.work, pickling.CLASSES_MET
                kind = PortablePickler if self._is_remote else PipelinePickler
                self._work_file.rewrite(digest, lambda to: pickling.dump(sent, to, kind))
        except _REFUSALS as error:
            raise Unsendable(str(error)) from error
        process, found = _this_process(self._is_remote), settings.collect(self.modules)
        summary = pickle_digest(process)[0], [(e.module, e.route, e.digest) for e in found]
        if settings_changed := summary != self._settings_file.digest:
            kind = _PortableSettings if self._is_remote else settings.SettingsPickler
            self._settings_file.rewrite(summary, lambda to: _dump(process, found, to, kind))
        return work_changed or settings_changed

    def _work_digest(self) -> tuple[bytes, frozenset[str]]:
        watched = self.work.watched()
        try:
            return pickle_digest(watched, _Watching)
        except _REFUSALS:
            # A look at `dataset[0]` may have opened a file that the workers open for themselves.
            digest, modules = pickle_digest(watched, _WithoutHandles)
            if digest != self._work_file.digest:
                raise
            return digest, modules


class _PortableSettings(settings.SettingsPickler, PortablePickler):
    """For settings that go to another machine."""


class _Watching(PipelinePickler):
    """Leaves out what anyloader's own objects have cached, which is no change to a pipeline."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented or _has_own_way(value):
            return reduced
        cached, handles = _cached_names(type(value).__mro__), self._handles(value)
        if not cached and not handles:
            return NotImplemented
        match value.__reduce_ex__(5):
            case (make, arguments, dict(state), *rest):
                kept = {n: None if n in handles else v for n, v in state.items() if n not in cached}
                return make, arguments, kept, *rest
        return NotImplemented

    def _handles(self, value: Any) -> Collection[str]:
        return ()


class _WithoutHandles(_Watching):
    """Also pickles objects as if their attributes that refuse pickling were still None."""

    def _handles(self, value: Any) -> Collection[str]:
        with suppress(TypeError):
            return {name for name, each in vars(value).items() if _is_handle(each)}
        return ()


@lru_cache(maxsize=1024)
def _cached_names(classes: tuple[type, ...]) -> set[str]:
    own = (vars(each) for each in classes if each.__module__.startswith("anyloader."))
    return {name for names in own for name in names if isinstance(names[name], cached_property)}


def _has_own_way(value: Any) -> bool:
    """Whether the pickler deals with `value` without asking it to reduce itself."""
    is_special = isinstance(value, type | FunctionType | np.ndarray)
    return is_special or type(value) in PipelinePickler.dispatch_table


def _is_handle(value: Any) -> bool:
    """Whether `value` itself refuses pickling, whatever it holds."""
    if _has_own_way(value):
        return False
    try:
        value.__reduce_ex__(5)
    except _REFUSALS:
        return True
    return False


def _this_process(is_remote: bool) -> Process:
    folder = None
    with suppress(FileNotFoundError):
        folder = os.getcwd()
    environment = machine.portable_environment() if is_remote else dict(os.environ)
    path = machine.own_search_path() if is_remote else [*map(str, sys.path)]
    return Process(
        sys.argv, path, environment | WORKER_ENVIRONMENT, folder, settings.parsed_flags()
    )


def _dump(
    process: Process, found: Sequence[settings.Variable], arena: Arena, kind: type[PipelinePickler]
) -> Extents:
    modules: defaultdict[str, list[TrainerValue]] = defaultdict(list)
    written: dict[int, Extents] = {}
    for module, route, value, digest, needs in found:
        if id(value) not in written:
            written[id(value)] = pickling.dump(value, arena, kind)
        modules[module].append(TrainerValue(route, digest, needs, id(value), written[id(value)]))
    # A flag's value may be of a class that the worker can import only with the search path.
    flags = pickling.dump(process.flags, arena)
    return pickling.dump((process._replace(flags={}), flags, dict(modules)), arena)


class Receiver:
    """The worker's side."""

    def __init__(self) -> None:
        self._restorer = Restorer()
        self._environment: dict[str, str] = {}

    def adapt(self, process: Process) -> Process:
        """The trainer's settings as they hold on this machine."""
        return process

    def take(self, message: Load, descriptors: Sequence[int]) -> Work:
        """Make this process like the trainer, and return the work."""
        # Copy on write: workers share the pipeline's arrays, and still cannot affect each other.
        work_memory, memory = (
            np.frombuffer(mmap.mmap(each, 0, access=mmap.ACCESS_COPY), np.uint8)
            for each in descriptors
        )
        process, flags, modules = pickling.load(memory, message.settings)
        process = self.adapt(process)
        sys.argv[:], sys.path[:] = process.arguments, process.search_path
        for name in self._environment.keys() - process.environment.keys():
            os.environ.pop(name, None)
        os.environ.update(process.environment)
        self._environment = process.environment
        if process.folder:
            os.chdir(process.folder)
        self._restorer.use(memory, modules, pickling.load(memory, flags))
        return pickling.load(work_memory, message.work)[0]
