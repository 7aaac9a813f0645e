"""Runs of samples, which workers turn into tar bytes."""

import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from tqdm import tqdm

from anyloader._core.context import Context
from anyloader._core.errors import (
    BadSampleError,
    PipelineError,
    cause_of,
    is_samples_fault,
)
from anyloader._core.kinds import Kind
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._loader.loader import Loader
from anyloader._packing.inputs import input_hash, is_stored
from anyloader._packing.recoding import Recoder, Recoding
from anyloader._sources.tar.pack_members import to_members
from anyloader._sources.tar.pack_reader import Pack
from anyloader.sampler._plan import draw_keys


@dataclass(frozen=True)
class Chunks(BuiltInSource):
    """A source whose item n is the tar bytes of the n-th run of `size` samples after `start`."""

    data: Dataset
    recoding: Recoding
    jpegtran: str | None
    skip_bad: bool
    start: int = 0
    size: int = 1
    only_inputs: bool = False  # Whether to hash the samples, and leave the tar empty.
    finished: Pack | None = None  # A pack to compare the samples with.

    def __len__(self) -> int:
        return -(-(len(self.data) - self.start) // self.size)

    def __getitem__(self, number: int) -> Sample:
        indices = self._indices(number)
        recoder, skipped = Recoder(self.recoding, self.jpegtran), []
        parts: list[bytes] = []
        fields: list[str] = []
        kinds: dict[str, Kind] = {}
        differing = []
        inputs = [b""] * len(indices)
        self.data._reader.prefetch(indices)
        for index, key in zip(
            indices, draw_keys(0, 0, indices[0], indices.stop).tolist(), strict=True
        ):
            try:
                with self.data._reader.keep_globals():
                    sample = self.data._reader.load(index, key, context := Context())
                self.recoding.check(sample, context.kinds)
                inputs[index - indices[0]] = input_hash(sample, context.kinds)
                if self.only_inputs:
                    continue
                members = to_members(sample, partial(recoder, context.kinds))
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                problem = cause_of(error)
                if not self.skip_bad:
                    raise BadSampleError(
                        f"{self.data._reader.describe(index)} cannot be packed. {problem} "
                        "Repair it and run this again, or leave such samples out with --skip-bad "
                        "(skip_bad=True)."
                    ) from error
                skipped.append({"index": index, "reason": problem})
                if self.finished and self.finished.row_of(index) is not None:
                    differing.append(index)
                continue
            if self.finished:
                if not is_stored(self.finished, index, members, context.kinds):
                    differing.append(index)
                continue
            fields = fields or list(sample)
            merge_kinds(kinds, context.kinds.shared())
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{index:09}.{extension}")
                member.size = len(content)
                parts += member.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE)
        tar = np.frombuffer(bytearray().join(parts), np.uint8)
        return {
            "tar": tar,
            "samples": len(indices) - len(skipped),
            "skipped": skipped,
            "fields": fields,
            "kinds": kinds,
            "inputs": inputs,
            "differing": differing,
        }

    def locate(self, number: int) -> str:
        indices = self._indices(number)
        return f"the {len(indices)} samples from {self.data._reader.describe(indices[0])}"

    def _indices(self, number: int) -> range:
        first = self.start + number * self.size
        return range(first, min(first + self.size, len(self.data)))


def merge_kinds(kinds: dict[str, Kind], more: Mapping[str, Kind]) -> None:
    for name, kind in more.items():
        if kinds.setdefault(name, kind) != kind:
            raise PipelineError(
                f"The field {name!r} is of the kind {kinds[name]} in some samples and {kind} in "
                "others. Pack those datasets apart, or give it one kind with with_kinds()."
            )


@contextmanager
def running(
    chunks: Chunks, num_workers: int | None, progress: bool | None
) -> Iterator[Iterator[Sample]]:
    """The chunks in order, made by workers, under a progress bar."""
    title = "Comparing" if chunks.only_inputs or chunks.finished else "Packing"
    hidden = None if progress is None else not progress

    def stream() -> Iterator[Sample]:
        for chunk in loader if len(chunks) else ():
            bar.update(len(chunk["inputs"]))
            yield chunk

    with (
        Loader(Dataset(chunks), 1, collate_fn=_only, num_workers=num_workers, timeout=0) as loader,
        tqdm(None, title, len(chunks.data), initial=chunks.start, disable=hidden) as bar,
    ):
        yield stream()


def _only(samples: list[Sample]) -> Sample:
    return samples[0]
