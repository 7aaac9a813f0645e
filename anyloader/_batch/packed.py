"""A batch whose rows each hold several samples, as `PackedSequences` plans them."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from anyloader._batch.rows import RowFiller
from anyloader._batch.sequences import SequenceCollator, lay_out
from anyloader._core.context import Packing
from anyloader._core.errors import PipelineError
from anyloader._core.trees import IGNORED, Allocate, Path, Sample, map_leaves, sequence_length
from anyloader.sampler._plan import Plan
from anyloader.transforms._image.lists import as_several


class PackedBatch:
    """Some `rows` of a plan whose indices are (rows, slots).

    Attributes:
        plan: The same step with a row for each slot, from which samples are loaded as usual.
        places: The rows of that plan to load. A filler row has one sample, as it has elsewhere.
    """

    def __init__(self, plan: Plan, rows: np.ndarray, packing: Packing, size: int) -> None:
        self._packing, self._size = packing, size
        slots = plan.indices.shape[1]
        self._shape = len(rows), slots
        is_used = (plan.indices[rows] < size) | (np.arange(slots) == 0)
        self._rows, self._slots = np.nonzero(is_used)
        self.places = rows[self._rows] * slots + self._slots
        at = plan.at._replace(position=plan.at.position * slots)
        self.plan = plan._replace(at=at, indices=plan.indices.ravel(), samples=plan.samples * slots)

    def read_at_once(self, filler: RowFiller) -> list[Sample] | None:
        """All the samples at once, if they come from a table without transforms. Otherwise None.

        An error also gives None, since loading them one by one finds the bad sample.
        """
        reader = filler.reader
        with suppress(OSError, ValueError, OverflowError):
            if not reader.is_transformed:
                return reader.source.read_many(self.plan.indices[filler.sample_rows])
        return None

    def listed(self, sample: Sample) -> Sample:
        """Make a sample's single picture a list. Stacked by slot, most would be empty padding."""
        for name in sample.keys() & {"image", "video"} - {*self._packing.per_token}:
            sample[name] = as_several(sample[name], name)
        return sample

    def by_row(self, samples: list[Any]) -> list[list[Any]]:
        """Group one value for each sample into a list for each row."""
        edges = self._rows.searchsorted(np.arange(self._shape[0] + 1)).tolist()
        return [samples[start:stop] for start, stop in pairwise(edges)]

    def finish(
        self, collator: SequenceCollator, filler: RowFiller, allocate: Allocate, is_shared: bool
    ) -> Sample:
        """The batch, with `index` and `valid`, from the samples that `filler` gave `collator`."""
        packing, rows, slots = self._packing, self._rows, self._slots
        columns = {name: collator.column(name) for name in packing.per_token}
        lengths, kept = self._lengths(columns, collator, filler)
        counts = self._slotted((), lengths)
        ends = counts.cumsum(1)
        starts, shape = (ends - counts)[rows, slots], (len(counts), packing.length)
        batch = map_leaves(self._slotted, collator.rest(), whole=np.ndarray | list)
        for name, values in columns.items():
            fill = {packing.field: packing.pad, packing.labels: IGNORED}.get(name, 0)
            batch[name] = lay_out(name, values, rows, starts, lengths, shape, fill, allocate)
        batch |= collator.lists(np.where(kept, rows, -1), shape[0], is_shared, slots + 1)
        runs = np.column_stack([counts, packing.length - ends[:, -1]]).ravel()

        def per_token(values: np.ndarray) -> np.ndarray:
            """Each slot's value on each of its tokens, and 0 on padding."""
            padded = np.column_stack([values, np.zeros(shape[0], values.dtype)])
            return padded.repeat(runs).reshape(shape)

        valid = self._slotted((), filler.valid & kept)
        segments = per_token(self._slotted((), slots + 1))
        positions = per_token(ends - counts)
        np.subtract(np.arange(shape[1]), positions, out=positions, where=segments > 0)
        index = np.full(self._shape, self._size)
        index[rows, slots] = np.where(kept | ~filler.valid, filler.index, self._size)
        is_sample, tokens = per_token(valid), batch[packing.field]
        learnt = is_sample & (positions > 0)
        if packing.loss_mask in columns:
            batch[packing.loss_mask][~is_sample] = 0
        if packing.labels in columns:
            batch[packing.labels][~learnt if tokens.ndim == 2 else ~is_sample] = IGNORED
        elif "labels" not in batch and tokens.ndim == 2 and tokens.dtype.kind in "iu":
            for name in columns.keys() & {packing.loss_mask, "mask", "attention_mask"}:
                learnt &= batch[name] != 0
            batch["labels"] = np.where(learnt, tokens, np.int64(IGNORED))
        edges = np.zeros((shape[0], ends.shape[1] + 1), np.int32)
        edges[:, 1:] = ends
        own = {"segment_ids": segments, "positions": positions, "cu_seqlens": edges}
        own |= {"index": index, "valid": valid}
        if taken := own.keys() & batch.keys():
            raise PipelineError(f"Packing writes the field {min(taken)!r} itself. Rename yours.")
        return batch | own

    def _lengths(
        self, columns: dict[str, list[Any]], collator: SequenceCollator, filler: RowFiller
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's length, and whether it is kept. A substitute that does not fit is not."""
        packing, rows = self._packing, self._rows
        found = {name: list(map(sequence_length, values)) for name, values in columns.items()}
        sizes = found[packing.field]
        for name, own in found.items():
            if own != sizes or None in own:
                place = next(p for p, n in enumerate(own) if n is None or n != sizes[p])
                raise PipelineError(
                    f"{filler.reader.describe(int(filler.index[place]))} has {sizes[place]} of "
                    f"{packing.field!r} and {own[place]} of {name!r}. Make them alike, or name the "
                    "fields to pack with per_token=."
                )
        lengths, kept = np.array(sizes), np.ones(len(sizes), bool)
        is_planned = filler.valid & (filler.index == self.plan.indices[self.places])
        is_over = np.bincount(rows, lengths) > packing.length
        if filler.met_bad_sample:
            is_over |= collator.overflows(rows)
        kept[is_over[rows] & ~is_planned] = False
        if (totals := np.bincount(rows, lengths * kept)).max() > packing.length:
            row = filler.index[rows == totals.argmax()].tolist()
            raise PipelineError(
                f"The samples {row} were planned to fit in a row of {packing.length}, but have "
                f"{totals.max():.0f} of {packing.field!r}. Their lengths have changed, or depend "
                "on random draws. Give PackedSequences sizes= with the most that each can have."
            )
        return lengths * kept, kept

    def _slotted(self, _: Path, values: Any) -> Any:
        """One value for each sample, as one for each slot. Empty slots get zeros."""
        if not isinstance(values, np.ndarray):
            return self.by_row(values)
        out = np.zeros((*self._shape, *values.shape[1:]), values.dtype)
        out[self._rows, self._slots] = values
        return out
