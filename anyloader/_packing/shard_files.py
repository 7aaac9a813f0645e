"""Writing one shard from its chunks, in the calling process or in a worker."""

import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from anyloader import _storage as storage
from anyloader._core.errors import PipelineError
from anyloader._jobs.saved_runs import record_of
from anyloader._packing.chunks import Chunk, Chunks, Contents
from anyloader._sources.tar.pack_manifest import shard_name
from anyloader._sources.tar.scan import KeyRule, Shard, scan_file
from anyloader._storage.folders import Folder
from anyloader._storage.retries import AccessError
from anyloader._storage.watching import FilesRead
from anyloader._workers.work import Heartbeat

KEY_RULE: KeyRule = "first_dot"
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


class UnseenFolderError(PipelineError):
    """A worker does not see the folder that the pack goes to, or sees another under its name."""


class Written(NamedTuple):
    """A shard that is whole and in its place."""

    size: int
    contents: Contents
    scan: Shard
    # For saved runs, from `record_of`: the files that its samples came from, and its own file.
    sources: bytes | None
    itself: bytes | None


@dataclass(frozen=True)
class ShardFiles:
    """Writes shards into a folder that was locked with `token`."""

    chunks: Chunks
    folder: Folder
    token: str

    def __call__(self, task: tuple[int, range], heartbeat: Heartbeat) -> Written:
        """In a worker: make and write the shard of this number, from these rows."""
        number, rows = task
        try:
            is_shared = self.folder.is_locked_with(self.token)
        except (AccessError, PermissionError):
            is_shared = False
        if not is_shared:
            raise UnseenFolderError(f"A worker cannot see {self.folder}.")
        chunks = (
            self.chunks(each, heartbeat) for each in self.chunks.within(rows.start, rows.stop)
        )
        return self.write(number, chunks)

    def write(self, number: int, chunks: Iterable[Chunk]) -> Written:
        name, contents = shard_name(number), Contents()
        with self.folder.writing(name) as file:
            for chunk in chunks:
                file.write(chunk.tar.data)
                contents.extend(chunk.contents)
            file.write(_END_OF_ARCHIVE)
            size = file.tell()
            file.flush()
            # Opened only for reading, it would count on Ray as data to compare with the caller's.
            with open(file.name, "r+b") as written:
                scan = scan_file(written, self.folder.path(name), KEY_RULE)
            self.folder.check_lock(self.token)
        sources, contents.files = record_of(contents.files), FilesRead()
        itself, location = FilesRead(), self.folder.path(name)
        itself.versions[location] = (*storage.stamp(location),)
        return Written(size, contents, scan, sources, record_of(itself))
