"""The worker process on a node. It also tells the trainer which files and modules it uses."""

import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any, NamedTuple

from anyloader._core import copies
from anyloader._storage.files import cache_dir
from anyloader._workers import transport
from anyloader._workers.machine import installation
from anyloader._workers.process import WorkerProcess
from anyloader._workers.ray.bootstrap import extend_search_path
from anyloader._workers.snapshot import Process, Receiver

_SYSTEM = ("/dev/", "/etc/", "/lib/", "/lib64/", "/proc/", "/run/", "/sys/", "/usr/", "/var/run/")
_CODE = re.compile(r"\.(pyc?|nb[ci]|so(\.\d+)*)$|/__pycache__/|\.(dist|egg)-info/")
_MOST_REMEMBERED = 1 << 18


class Seen(NamedTuple):
    """What the worker has used since its last reply."""

    files: dict[str, bool]  # Whether each is known to be data.
    modules: dict[str, tuple[str | None, str | None]]  # The file and the version of each.
    missing: str | None = None  # A module that the work needs and the node lacks.


class Question(NamedTuple):
    """Asks whether the node's file at `path` equals the version that the dataset was opened on."""

    path: str
    version: tuple[int, ...]


class Verdict(NamedTuple):
    is_faithful: bool


def file_and_version(module: ModuleType) -> tuple[str | None, str | None]:
    # A lazy module would load itself at any ordinary look at it.
    names = object.__getattribute__(module, "__dict__")
    file, version = names.get("__file__"), names.get("__version__")
    return (file if type(file) is str else None, str(version) if isinstance(version, str) else None)


class _NodeReceiver(Receiver):
    def __init__(self) -> None:
        super().__init__()
        self._own = dict(os.environ)
        self._missing_folder: str | None = None

    def adapt(self, process: Process) -> Process:
        def is_missing(value: str | None) -> bool:
            return value is not None and value.startswith("/") and not os.path.exists(value)

        extend_search_path(process.search_path)
        # A setting that names a file of the trainer's does not replace the node's own.
        environment = {
            name: self._own.get(name, value) if is_missing(value) else value
            for name, value in process.environment.items()
        }
        self._missing_folder = process.folder if is_missing(process.folder) else None
        folder = None if self._missing_folder else process.folder
        return process._replace(search_path=[*sys.path], environment=environment, folder=folder)

    def absolute(self, path: str) -> str:
        """The path as the trainer would mean it.

        If the node lacks the trainer's working directory, a relative path means a file in the
        folder that Ray uploaded, and failing that the one that the node should have had.
        """
        if self._missing_folder and not os.path.isabs(path) and not os.path.exists(path):
            return os.path.normpath(os.path.join(self._missing_folder, path))
        return os.path.abspath(path)


class _NodeProcess(WorkerProcess, copies.Witness):
    is_remote = True
    receiver: _NodeReceiver

    def __init__(self, *numbers: int) -> None:
        super().__init__(*numbers)
        self.receiver = _NodeReceiver()
        self._files: dict[str, bool] = {}
        self._reported: set[str] = set()
        self._modules: set[str] = set()
        self._faithful: set[tuple[object, ...]] = set()
        self._verdicts: SimpleQueue[Verdict] = SimpleQueue()
        self._asking = threading.Lock()
        # These hold settings, credentials and caches, which rightly differ between machines.
        own = (*installation(), str(cache_dir()), str(Path(copies.__file__).parents[1]))
        self._machines_own: tuple[str, ...] = (
            *_SYSTEM,
            os.path.expanduser("~/."),
            *(f"{e}/" for e in own),
        )
        self._has_new_work = False
        self._missing: str | None = None
        copies.witness = self
        sys.addaudithook(self._audit)

    def note_read(self, path: str) -> None:
        if path not in self._reported:
            self._files[path] = True

    def note_cache(self, folder: str) -> None:
        if (prefix := f"{folder}/") not in self._machines_own:
            self._machines_own += (prefix,)

    def is_faithful(self, path: str, status: os.stat_result, version: tuple[int, ...]) -> bool:
        key = path, version, status.st_ino, status.st_mtime_ns, status.st_size
        if key not in self._faithful:
            with self._asking:
                self.cells[transport.HEARTBEAT] += 1
                transport.send(self.channel, Question(path, version))
                if not self._verdicts.get().is_faithful:
                    return False
            self._faithful.add(key)
        return True

    def accept(self, message: Any, descriptors: list[int]) -> None:
        if isinstance(message, Verdict):
            self._verdicts.put(message)
        else:
            self._has_new_work |= bool(descriptors)
            super().accept(message, descriptors)

    def before_reply(self) -> None:
        super().before_reply()
        if self._has_new_work:
            self._has_new_work = False
            self._note_mapped_files()
        files = {path: self._files.pop(path) for path in list(self._files)}  # Threads may add more.
        if len(self._reported) > _MOST_REMEMBERED:
            self._reported.clear()
        self._reported.update(files)
        modules = {}
        if len(sys.modules) != len(self._modules):
            known, self._modules = self._modules, set(loaded := dict(sys.modules))
            new = (name for name in loaded.keys() - known if type(loaded[name]) is ModuleType)
            modules = {name: file_and_version(loaded[name]) for name in new}
        if files or modules or self._missing:
            with self._asking:
                transport.send(self.channel, Seen(files, modules, self._missing))

    def explain(self, error: Exception) -> Exception:
        if isinstance(error, ModuleNotFoundError):
            self._missing = error.name
        return super().explain(error)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Sees every file that Python opens, and so also those of users' own datasets."""
        if event == "open":
            path, _, flags = arguments
            is_read = not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR)
            if is_read and (path := os.fsdecode(path)) not in self._files:
                self._note_other(path)

    def _note_mapped_files(self) -> None:
        """Libraries open some files without Python, such as a Hugging Face dataset's tables."""
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                if os.path.isfile(path := os.fsdecode(line.split(maxsplit=5)[-1])):
                    self._note_other(path)

    def _note_other(self, path: str) -> None:
        if path not in self._reported:
            with suppress(OSError):
                path = self.receiver.absolute(path)
                if not path.startswith(self._machines_own) and not _CODE.search(path):
                    self._files.setdefault(path, False)


def main(*numbers: int) -> None:
    _NodeProcess(*numbers).serve()
