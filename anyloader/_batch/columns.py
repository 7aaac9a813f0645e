"""Making a batch from whole columns, with no work for each sample.

Small images, in arrays or in files, go through their transforms as one `ImageBatch`. The draws
are those that each sample would get alone, and so are the bytes.
"""

import math
from dataclasses import dataclass

import numpy as np

from anyloader._batch.small_files import SmallFiles
from anyloader._core.context import Context
from anyloader._core.errors import is_samples_fault
from anyloader._core.kinds import ANNOTATIONS, PICTURES
from anyloader._core.randomness import RowsRng, globals_were_drawn_from, seed_globals
from anyloader._core.trees import Allocate, Sample
from anyloader._dataset.reader import SampleReader
from anyloader._dataset.views import ColumnsDiffer, column_forms
from anyloader._media.image_batch import MAX_STACKED_PIXELS, ImageBatch
from anyloader._media.pixel_source import Decoded
from anyloader._media.pixels import lookup_table
from anyloader._media.unnormalized import Unnormalized
from anyloader._workers.work import Heartbeat
from anyloader.sampler._plan import Plan
from anyloader.transforms._base import Transform

# With fewer images than this, it is quicker to transform them one at a time.
_WORTH_BATCHING = 4


@dataclass(frozen=True)
class ColumnReader:
    """Makes batches from whole columns. The field `images`, if any, becomes an `ImageBatch`."""

    reader: SampleReader
    images: str | None
    files: SmallFiles | None = None  # Reads the columns, if the source has only single samples.

    @classmethod
    def choose(cls, reader: SampleReader) -> "ColumnReader | None":
        """A column reader for this dataset, or None if it has to be read sample by sample."""
        if reader.columnar:
            return cls(reader, None)
        name = _only_image_field(reader.pipeline.transforms)
        if not name or (bare := reader.with_transforms(())).runs_user_code:
            return None
        if not bare.columnar:
            return cls(reader, name, SmallFiles(bare, name))
        return cls(reader, name) if _holds_small(bare, name) else None

    def read(
        self,
        plan: Plan,
        rows: np.ndarray,
        allocate: Allocate,
        defers: bool,
        context: Context,
        heartbeat: Heartbeat,
    ) -> Sample | None:
        """The batch of `rows`, or None if these particular rows have to go sample by sample.

        With `defers`, a pending `Normalize` is left to the device.
        """
        reader, indices = self.reader, plan.indices[rows]
        if self.images is not None:
            files, keys = self.files, plan.keys[rows]
            if len(rows) < _WORTH_BATCHING or (files and not files.is_worth_trying):
                return None
            if files:
                columns = files.read(indices.tolist(), keys.tolist(), heartbeat, context)
            else:
                columns = reader.read_columns(indices, np.empty, context)
            rng = RowsRng(keys, context)
            return columns and self._with_images(self.images, columns, rng, allocate, defers)
        if reader.runs_user_code:
            seed_globals(0)
        try:
            batch = reader.load_columns(indices, allocate, context)
        except ColumnsDiffer:  # Later transforms may make the parts of a concat alike.
            return None
        # If the user's `read_batch` drew random numbers, its result would depend on which rows this
        # process holds. The samples are then loaded one at a time instead.
        return None if reader.runs_user_code and globals_were_drawn_from(0) else batch

    def _with_images(
        self, name: str, columns: Sample, rng: RowsRng, allocate: Allocate, defers: bool
    ) -> Sample:
        columns[name] = ImageBatch._of(Decoded(columns[name]), False, rng.context.stopwatch)
        batch = self.reader.pipeline.transform(columns, rng)
        if (images := batch.get(name)) is None:  # A `select` left them out.
            return batch
        if self.files and math.prod(images.size) > MAX_STACKED_PIXELS:
            self.files.is_worth_trying = False
        if defers and images._affine is not None:
            table, axis = lookup_table(images._affine), 1 if images._planar else 3
            batch[name] = Unnormalized(images._normalize(None).render_rows(allocate), table, axis)
        else:
            batch[name] = images.render_rows(allocate)
        return batch


def _only_image_field(steps: tuple[Transform, ...]) -> str | None:
    """The one field of images that `steps` work on, if all of them can take it as a batch."""
    names: set[str] = set()
    is_uint8 = True
    for step in steps:
        effects = step.effects()
        # After a rename, "image" might be another field.
        if step._columnar and not effects.renames:
            continue
        if step._batches_images != "any" and not (step._batches_images and is_uint8):
            return None
        names.update(effects.reads or ["image"])
        is_uint8 &= not step._makes_floats
    return names.pop() if len(names) == 1 else None


def _holds_small(bare: SampleReader, name: str) -> bool:
    """Whether every sample has a small image in `name`, and nothing that would move with it.

    A column of one of our own sources has the same shape and dtype in all its rows.
    """
    if not len(bare):
        return False
    first, context = np.zeros(1, np.int64), Context()
    try:
        for each in bare.walk():
            parts = (part for part in each.parts if len(part))
            forms = [column_forms(part.load_columns(first, np.empty, context)) for part in parts]
            if any(form != forms[0] for form in forms):
                return False
        whole = next((part for part in bare.parts if len(part)), bare)
        columns = whole.load_columns(first, np.empty, context)
    except Exception as error:
        if is_samples_fault(error):  # The error comes again when that sample is due.
            return False
        raise
    kinds = context.kinds
    others = {path: form for path, form in column_forms(columns).items() if path != (name,)}
    return (
        ImageBatch.can_hold(columns.get(name))
        and kinds.of(name) in (None, "image")
        and not any(isinstance(form, tuple) and len(form[0]) > 1 for form in others.values())
        and not any(kinds.of(path[-1]) in ANNOTATIONS | PICTURES for path in others)
    )
