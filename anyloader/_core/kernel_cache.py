"""Compiled kernels on disk, so that a machine compiles each one once.

An entry is one file. Its name is a digest of all that went into the machine code, and its content
starts with a checksum. So a stale, damaged or half-written entry is simply a miss. No trouble with
the disk is ever an error here: the kernel is then compiled again.
"""

import ast
import fcntl
import inspect
import logging
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

PACKAGE = Path(__file__).parent.parent
_CHECKSUM_BYTES = 16
# Numba's settings that change the machine code.
_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")
_PATIENCE_SECONDS = 120  # A process that holds a lock for longer may have been suspended.
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 120  # After one process has said that it is compiling, the others do not.

logger = logging.getLogger("anyloader.kernels")


class KernelCache(NullCache):
    """The entries of one function. A Numba dispatcher calls the two `_overload` methods."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self._source = _source_digest(Path(inspect.getfile(function)))  # As it was imported.

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._name(signature, context)
        for folder in folders():
            if (payload := _read(folder / name)) is not None:
                # Numba's own cache loads its whole compiler here, which takes each worker 0.4 s.
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # The code holds addresses that are valid only in this process.
        if result.library.has_dynamic_globals:
            return
        *parts, environments = result._reduce()
        # Leave out the empty environments of Numba's own functions. Loading them would make each
        # worker import SciPy.
        payload = dumps((*parts, [each for each in environments if each.consts]))
        name = self._name(signature, result.target_context)
        for folder in folders(to_write=True):
            with suppress(OSError):
                _write(folder / name, payload)
                return

    def holds(self, signature: Any, context: Any) -> bool:
        name = self._name(signature, context)
        return any(_read(folder / name) is not None for folder in folders())

    @contextmanager
    def turn(self, signature: Any, context: Any) -> Iterator[None]:
        """Let one process compile an entry that is missing, while the others wait for it."""
        with ExitStack() as stack:
            if not self.holds(signature, context):
                folder = writable_folder()
                if folder:
                    stack.enter_context(_first(folder / f"{self._name(signature, context)}.lock"))
                if not self.holds(signature, context):
                    _announce(folder)
            yield

    def _name(self, signature: Any, context: Any) -> str:
        function = self._function
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        key = (
            *versions,
            np.__version__,
            context.codegen().magic_tuple(),  # The processor and its features.
            [getattr(numba.config, name) for name in _SETTINGS],
            function.__qualname__,
            function.__code__.co_firstlineno,
            sorted(self._options.items()),
            signature,
            dumps([cell.cell_contents for cell in function.__closure__ or ()]),
            self._source,
        )
        digest = xxh3_64_hexdigest(repr(key).encode())
        return f"{function.__module__}.{function.__name__}-{digest}.nbc"


def folders(to_write: bool = False) -> Iterator[Path]:
    """Where entries are looked for. They are written to the first one that takes them."""
    if chosen := numba.config.CACHE_DIR:
        preferred = [Path(chosen, "anyloader").absolute()]
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        preferred = [PACKAGE / "__pycache__" / "kernels", Path(home, "numba", "anyloader")]
    yield from preferred
    if private := _private_folder(to_write):
        yield private / xxh3_64_hexdigest(os.fsencode(preferred[0]))


def writable_folder() -> Path | None:
    for folder in folders(to_write=True):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _private_folder(create: bool) -> Path | None:
    """A folder of last resort, in the temporary folder, or None if it is not safe to use.

    Entries are code that will be run, so nobody else may be able to write there.
    """
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"anyloader-kernels-{os.getuid()}")
        if create:
            folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return folder
    return None


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    payload = entry[_CHECKSUM_BYTES:]
    return payload if entry[:_CHECKSUM_BYTES] == _checksum(path, payload) else None


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(_checksum(path, payload) + payload)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    return xxh3_128_digest(path.name.encode() + payload)


@contextmanager
def _first(path: Path) -> Iterator[None]:
    """Hold the lock at `path`, or else wait until the process that holds it is done.

    The processes that waited then go on together. If the first could not save its work, on a full
    disk for example, they all compile at the same time and not one after another.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # Without locks, each process compiles for itself.
            file = stack.enter_context(open(path, "a+b"))
            if _try_lock(file, fcntl.LOCK_EX):
                stack.callback(_release, file, path)
            else:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while not _try_lock(file, fcntl.LOCK_SH) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                file.close()
        yield


def _try_lock(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(file: Any, path: Path) -> None:
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile has the file open.
        path.unlink()


@cache
def _announce(folder: Path | None) -> None:
    if folder is None:
        logger.warning(
            "anyloader is compiling its kernels in every process, because it has no folder to keep "
            "them in. Set NUMBA_CACHE_DIR to a folder that can be written."
        )
        return
    mark = folder / "announced"
    with suppress(OSError):
        if abs(time.time() - mark.stat().st_mtime) < _QUIET_SECONDS:
            return
    with suppress(OSError):
        mark.touch()
    logger.warning(
        "anyloader is compiling its kernels for this machine, which takes some seconds and happens "
        "once. `anyloader warmup` does it ahead of time, for example in a container's build."
    )


@cache
def _source_digest(path: Path) -> str:
    """A digest of a module and all of ours that it imports, which may be compiled into it."""
    found, pending = {path}, [path]
    while pending:
        new = _imported_by(pending.pop()) - found
        found |= new
        pending += new
    return xxh3_64_hexdigest(b"".join(sorted(map(_source, found))))


@cache
def _source(path: Path) -> bytes:
    return path.read_bytes()


@cache
def _imported_by(path: Path) -> frozenset[Path]:
    names = []
    for node in ast.parse(_source(path)).body:
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [str(node.module), *(f"{node.module}.{each.name}" for each in node.names)]
    parts = (name.split(".") for name in names)
    stems = (PACKAGE.joinpath(*rest) for top, *rest in parts if top == PACKAGE.name)
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return frozenset(file for file in files if file.is_file())
