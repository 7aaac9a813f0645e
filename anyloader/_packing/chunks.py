"""Chunks: runs of samples as tar bytes. Their bounds do not depend on the workers."""

import subprocess
import tarfile
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import FieldKinds, Kind
from anyloader._core.trees import Sample
from anyloader._media.jpeg.tiles import INSTALL_JPEGTRAN, find_jpegtran
from anyloader._packing.recoding import Recoder
from anyloader._packing.samples import Samples
from anyloader._sources.tar.pack_members import to_members
from anyloader._storage.watching import FilesRead, watching
from anyloader._workers.work import Heartbeat

_CHUNK_BYTES = 1 << 23
_CHUNK_SAMPLES = 256
_USUAL_SAMPLE_BYTES = 1 << 17


@dataclass
class Contents:
    """What a chunk or a shard holds, and what went into it."""

    hashes: list[bytes] = field(default_factory=list)  # Of every sample, the skipped ones too.
    skipped: list[dict[str, Any]] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    kinds: dict[str, Kind] = field(default_factory=dict)
    files: FilesRead = field(default_factory=FilesRead)

    def extend(self, later: "Contents") -> None:
        self.hashes += later.hashes
        self.skipped += later.skipped
        self.fields = self.fields or later.fields
        merge_kinds(self.kinds, later.kinds)
        self.files.extend(later.files)


class Chunk(NamedTuple):
    rows: range
    tar: np.ndarray
    contents: Contents
    first_bytes: int  # What its first sample takes of `tar`, or 0 if that was left out.
    seconds: float  # That it took to make.


@dataclass(frozen=True)
class Chunks:
    """Makes the chunks of a pack. It is sent to the workers.

    Attributes:
        jpegtran: What that program says of its version, or None to do without it.
        size: The number of samples in a chunk.
    """

    samples: Samples
    jpegtran: str | None
    size: int

    @classmethod
    def of(cls, samples: Samples) -> Self:
        """Chunks of a few megabytes, going by the first sample, or of one video each."""
        program = find_jpegtran()
        jpegtran = program and _version_of(program)
        trial = cls(replace(samples, skip_bad=True), jpegtran, 1)
        first = trial(range(1), lambda index: None).tar.tobytes()
        if not jpegtran and b".jpg\0" in first:
            warnings.warn(
                "jpegtran was not found, so progressive JPEGs are stored as they are and no codes "
                f"are shortened. It comes with libjpeg-turbo: {INSTALL_JPEGTRAN}.",
                stacklevel=5,
            )
        is_video = b".mp4\0" in first[: tarfile.BLOCKSIZE]
        fitting = _CHUNK_BYTES // (len(first) or _USUAL_SAMPLE_BYTES)
        return cls(samples, jpegtran, 1 if is_video else min(max(fitting, 1), _CHUNK_SAMPLES))

    def within(self, start: int, stop: int) -> Iterator[range]:
        """The rows of each chunk from `start` up to `stop`."""
        return (range(at, min(at + self.size, stop)) for at in range(start, stop, self.size))

    def __call__(self, rows: range, heartbeat: Heartbeat) -> Chunk:
        recoder = Recoder(self.samples.recoding, self.jpegtran and _own_jpegtran(self.jpegtran))
        contents, first_bytes, started = Contents(), 0, time.perf_counter()
        parts: list[bytes] = []

        def add(index: int, sample: Sample, kinds: FieldKinds) -> None:
            nonlocal first_bytes
            members = to_members(sample, partial(recoder, kinds))
            contents.fields = contents.fields or list(sample)
            merge_kinds(contents.kinds, kinds.shared())
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{index:09}.{extension}")
                member.size = len(content)
                parts.extend((member.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE)))
            if index == rows.start:
                first_bytes = sum(map(len, parts))

        with watching() as contents.files:
            contents.hashes, contents.skipped = self.samples.load(rows, heartbeat, add)
        tar = np.frombuffer(bytearray().join(parts), np.uint8)
        return Chunk(rows, tar, contents, first_bytes, time.perf_counter() - started)


def merge_kinds(kinds: dict[str, Kind], more: Mapping[str, Kind]) -> None:
    for name, kind in more.items():
        if kinds.setdefault(name, kind) != kind:
            raise PipelineError(
                f"The field {name!r} is of the kind {kinds[name]} in some samples and {kind} in "
                "others. Pack those datasets apart, or give it one kind with with_kinds()."
            )


def _own_jpegtran(wanted: str) -> str:
    """This machine's jpegtran, which must write the same bytes as the caller's."""
    program = find_jpegtran()
    if not program or _version_of(program) != wanted:
        found = f"the jpegtran of {_version_of(program)}" if program else "no jpegtran"
        raise PipelineError(
            f"A worker has {found}, and the machine that called pack has that of {wanted}. The "
            f"pack would depend on who made which part. Install the same one on every node: "
            f"{INSTALL_JPEGTRAN}."
        )
    return program


@cache
def _version_of(program: str) -> str:
    """Such as "libjpeg-turbo version 2.1.5". The date of the build is left out."""
    done = subprocess.run([program, "-version"], input="", capture_output=True, text=True)
    return (done.stderr + done.stdout).partition("\n")[0].partition(" (build")[0] or program
