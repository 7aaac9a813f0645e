"""The finished runs of rows of an unfinished job, kept in the disk cache.

A job has a folder there, named by its key. Each entry in it is a pickle of the software's versions
and a list of consecutive runs, and is named by the first row. The cache's checksums find damage,
and its one budget covers the entries.
"""

import io
import marshal
import pickle
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from anyloader import _storage as storage
from anyloader._core.errors import PipelineError
from anyloader._storage import local
from anyloader._storage.disk_cache import disk_cache
from anyloader._storage.locations import reveal
from anyloader._storage.watching import FilesRead, Version
from anyloader._workers.ray.bootstrap import installed

_FOLDER = "runs1"  # It ends in the version of the format.
# Runs are written this often, so that a job that is killed loses about this much.
_SECONDS_BETWEEN_WRITES = 1.0
_HASH_BYTES = 16
# Finding the versions takes 20 ms, which a short job would notice if they were part of its key.
_software = cache(installed)
# All that an entry may name, so that reading one cannot run code.
_ALLOWED = {
    "anyloader._core.trees": {"Record"},
    "builtins": {"complex"},
    "collections": {"Counter"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "numpy": {"_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar"},
}


class FinishedRun(NamedTuple):
    """The result for the rows from `start` up to `stop`."""

    start: int
    stop: int
    result: Any
    files: bytes | None  # From `record_of`. None if the result must not be used again.


def record_of(files: FilesRead) -> bytes | None:
    """The files that a run read, as a hash of their versions followed by their compressed names.

    The result is None if a change to one of them might go unnoticed.
    """
    if not files.are_settled:
        return None
    names = "\0".join(files.versions).encode(errors="surrogatepass")
    return _hash([*files.versions.values()]) + zlib.compress(names, 1) if names else b""


def is_current(record: bytes) -> bool:
    """Whether each file of a record is as it was."""
    if not record:
        return True
    names = zlib.decompress(record[_HASH_BYTES:]).decode(errors="surrogatepass").split("\0")
    far = [name for name in names if storage.is_remote(name)]
    # After a "#" stands a mark for the URL's query, which only a process that has met it knows.
    if any("#" in name and reveal(name) == name for name in far):
        return False
    try:
        stamps = dict(zip(far, storage.stamps(far), strict=True))
    except (FileNotFoundError, PipelineError):  # Doing the run again says what is wrong.
        return False
    versions = [(*stamps[name],) if name in stamps else _local_version(name) for name in names]
    return _hash(versions) == record[:_HASH_BYTES]


def _local_version(path: str) -> Version:
    try:
        return (*local.stamp(path),)
    except OSError:
        return None


def _hash(versions: list[Version]) -> bytes:
    return xxh3_128_digest(marshal.dumps(versions, 2))  # Later formats depend on objects' identity.


class SavedRuns:
    """The runs under one key. A fault of the disk only means that some are done again."""

    def __init__(self, key: str) -> None:
        self._cache, self._folder = disk_cache(), f"{_FOLDER}/{key}"
        self._waiting: list[FinishedRun] = []
        self._is_new = False  # Whether any waiting run is not on the disk as it is.
        self._entry: str | None = None  # The one that the waiting runs were read from.
        self._written_at = time.monotonic()

    def __iter__(self) -> Iterator[tuple[str, FinishedRun]]:
        """Each run and the name of its entry, mostly in order. Entries are read one at a time."""
        for name in sorted(self._cache.names(self._folder)):
            try:
                content = self._cache.read(f"{self._folder}/{name}") or b""
                software, runs = _EntryUnpickler(io.BytesIO(content)).load()
            except (EOFError, pickle.PickleError):  # It is missing, damaged or not one of ours.
                continue
            if software == _software():
                yield from ((name, FinishedRun(*run)) for run in runs)

    @property
    def has_any(self) -> bool:
        """Whether any runs are on the disk."""
        return bool(self._cache.names(self._folder))

    def add(self, run: FinishedRun, entry: str | None = None, is_new: bool = True) -> None:
        """Keep the next run. One that takes the place of a saved one names that one's `entry`."""
        if entry != self._entry:
            self.flush()
        self._entry, self._is_new = entry, self._is_new or is_new
        if run.files is not None:
            self._waiting.append(run)
        if not entry and time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        """Write the runs that are waiting."""
        runs, is_new, self._waiting, self._is_new = self._waiting, self._is_new, [], False
        self._written_at = time.monotonic()
        if runs and is_new:
            with suppress(pickle.PicklingError, TypeError):  # A result holds some other object.
                _EntryPickler(content := io.BytesIO(), 5).dump((_software(), [*map(tuple, runs)]))
                name = self._entry or f"{runs[0].start:015}"
                self._cache.write(f"{self._folder}/{name}", content.getvalue())

    def clear(self) -> None:
        """Remove every run."""
        self._waiting = []
        self._cache.remove_folder(self._folder)


def _check_allowed(module: str, name: str) -> None:
    if name not in _ALLOWED.get("numpy" if module.startswith("numpy.") else module, ()):
        raise pickle.PicklingError(f"{module}.{name} has no place in a saved run.")


class _EntryPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            _check_allowed(value.__module__ or "", value.__name__)
        return NotImplemented


class _EntryUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        _check_allowed(module, name)
        return super().find_class(module, name)
