"""Finding out whether a node's files are the trainer's.

Every file that a worker opens is checked, once for each node. If its folder is the very one that
the trainer sees, as on a shared filesystem, there is nothing more to do. Otherwise the node has a
copy or lacks the file, and the two machines compare its size and a hash of its content.
"""

import os
import re
import stat
import threading
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import xxhash

from anyloader._core.errors import PipelineError
from anyloader._storage.index import DependOn, Index, cached_index

# On these, a folder has the same inode and change time on every machine that mounts it.
_NETWORK_FILESYSTEMS = {
    *("beegfs", "ceph", "cifs", "fuse.glusterfs", "fuse.juicefs", "gpfs", "lustre", "nfs", "nfs4"),
    *("panfs", "smb3", "wekafs"),
}
# The hash of a larger file is kept on disk, for the machine's other workers and for later runs.
_CACHED_FROM_BYTES = 16 << 20
_MOST_REMEMBERED = 1 << 21

# Equal on two machines only for the very same folder. None if there is no such folder.
Identity = tuple[object, ...] | None


class Content(NamedTuple):
    """What a machine has under a path."""

    size: int | None = None  # None if it cannot be read.
    hash: str = ""
    problem: str = ""  # Why it cannot be read.
    has_namesake: bool = False  # Whether a missing file is there with an ending or in another form.


class Opened(NamedTuple):
    """The files that a worker has opened, apart from those that are known to be shared."""

    folders: dict[str, Identity]
    files: dict[str, str]  # The folder of each, or "" to compare it whatever its folder is.


@cache
def _mounts() -> dict[str, tuple[int, str]]:
    """The device and the type of each mounted filesystem, by where it is mounted."""
    found = {}
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
            words = line.split(" ")
            place = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), words[4])
            device = os.makedev(*map(int, words[2].split(":")))
            found[place] = device, words[words.index("-") + 1]
    return found


@cache
def _machine() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return os.uname().nodename


@cache
def _network_devices() -> set[int]:
    return {device for device, kind in _mounts().values() if kind in _NETWORK_FILESYSTEMS}


@cache
def _files_mounted_in() -> dict[str, list[tuple[str, Identity]]]:
    """Single files can be mounted over those of a folder, as containers do."""
    found: dict[str, list[tuple[str, Identity]]] = {}
    for place in sorted(_mounts()):
        with suppress(OSError):
            if not place.startswith(("/proc/", "/sys/", "/dev/")) and os.path.isfile(place):
                found.setdefault(os.path.dirname(place), []).append((place, _inode(place)))
    return found


def _inode(path: str) -> Identity:
    status = os.stat(path)
    disk = "network" if status.st_dev in _network_devices() else (_machine(), status.st_dev)
    return disk, status.st_ino, status.st_ctime_ns if disk == "network" else 0


def identity(folder: str) -> Identity:
    try:
        mounted = _files_mounted_in()
        return _inode(folder), mounted.get(os.path.realpath(folder)) if mounted else None
    except OSError:
        return None


def content(path: str, only_size: bool) -> Content:
    def hashed(depend_on: DependOn = lambda path: None) -> Index:
        depend_on(path)
        found = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while not only_size and (block := file.read(1 << 20)):
                found.update(block)
        return Index({}, {"hash": found.hexdigest()})

    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return Content(problem="it is not a file")
        is_kept = status.st_size >= _CACHED_FROM_BYTES and not only_size
        index = cached_index("content1", path, hashed) if is_kept else hashed()
        return Content(status.st_size, index.notes["hash"])
    except OSError as error:
        folder, name = os.path.split(path)
        has_namesake = unicodedata.normalize("NFC", name) in _names_and_stems(folder)
        return Content(problem=str(error.strerror), has_namesake=has_namesake)


@lru_cache(maxsize=4)
def _names_and_stems(folder: str) -> set[str]:
    """Tables and lists may name a file without its ending, or in another Unicode form."""
    with suppress(OSError):
        names = [unicodedata.normalize("NFC", name) for name in os.listdir(folder)]
        return {*names, *(os.path.splitext(name)[0] for name in names)}
    return set()


class NodeFiles:
    """The node's side.

    Attributes:
        shared: The folders that the trainer has recognised as its own.
    """

    def __init__(self) -> None:
        self.shared: set[str] = set()

    def sort_out(self, paths: Iterable[str]) -> Opened:
        files = {}
        for path in paths:
            # A link may lead out of a shared folder, and another user may lack the permission.
            folder = path if os.path.islink(path) else os.path.dirname(path)
            if not os.access(path, os.R_OK):
                files[path] = ""
            elif folder not in self.shared:
                files[path] = folder
        return Opened({each: identity(each) for each in set(files.values()) - {""}}, files)


class TrainerFiles:
    """The trainer's side, which the threads of all its workers share."""

    def __init__(self, only_size: bool) -> None:
        self.only_size = only_size
        self._identity = lru_cache(_MOST_REMEMBERED)(identity)
        self._bits: dict[str, int] = {}  # One for each node.
        self._known: dict[str, tuple[Content, int]] = {}  # With the bits of the nodes that agree.
        self._lock = threading.Lock()

    def shared(self, opened: Opened) -> list[str]:
        folders = opened.folders.items()
        return [name for name, theirs in folders if theirs and theirs == self._identity(name)]

    def compare(
        self,
        node: str,
        files: Mapping[str, bool],
        ask: Callable[[list[str]], Callable[[], list[Content]]],
        afresh: Collection[str] = (),
    ) -> None:
        """Raise if `node` has something else under any of these paths.

        Args:
            node: Its name for messages.
            files: For each path, whether it is known to be data. Users' own code may also open
                files that only the node has, such as a cache of its own.
            ask: Asks the node for the contents of some paths, and returns what waits for them.
            afresh: Paths to compare even if they were equal before.
        """
        with self._lock:
            bit = self._bits.setdefault(node, 1 << len(self._bits))
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
        known = {path: found for path in files if (found := self._known.get(path))}
        new = [p for p in files if p in afresh or p not in known or not known[p][1] & bit]
        if not new:
            return
        answer = ask(new)
        own = [known[p][0] if p in known else content(p, self.only_size) for p in new]
        for path, ours, theirs in zip(new, own, answer(), strict=True):
            if ours != theirs:  # The file may have changed on both machines since it was read here.
                ours = content(path, self.only_size)
            if problem := _difference(ours, theirs, files[path]):
                raise PipelineError(
                    f"{path} {problem.format(node)}. Every node must see the trainer's files under "
                    "the same paths: mount or copy them there, read them from an object store, or "
                    "keep the workers off that node with RayWorkers(resources=...)."
                )
            self._known[path] = ours, self._known.get(path, (ours, 0))[1] | bit


def _difference(ours: Content, theirs: Content, is_data: bool) -> str | None:
    """What is wrong, with a place for the node's name."""
    if theirs.size is None and (ours.size is not None or ours.has_namesake > theirs.has_namesake):
        return f"cannot be read on {{}} ({theirs.problem}), although the trainer has it"
    if ours.size is None:
        is_extra = is_data and theirs.size is not None
        return f"is on {{}}, but the trainer cannot read it ({ours.problem})" if is_extra else None
    if ours.size != theirs.size:
        return f"has {theirs.size:,} bytes on {{}}, and {ours.size:,} on the trainer's machine"
    return "has other content on {} than on the trainer's machine" if ours != theirs else None
