"""Batches of boxes. The geometric transforms themselves move a sample's boxes with its image."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from anyloader._core.errors import PipelineError, check_integer
from anyloader._core.kinds import ANNOTATIONS
from anyloader._core.randomness import Rng
from anyloader._core.trees import Ragged, Sample, read_field, write_field
from anyloader._media.pixels import Pixels, as_pixels
from anyloader.transforms._base import Effects, Field, Transform, as_names, require_field
from anyloader.transforms._image.coordinates import as_boxes
from anyloader.transforms._image.objects import USUAL_PER_BOX, per_box_fields
from anyloader.transforms._image.targets import annotations_of, named_targets
from anyloader.transforms._stages import BatchStage, StepView

BoxFields = str | Sequence[str]


@dataclass(frozen=True)
class ClipBoxes(Transform):
    """Keep boxes inside their image.

    Args:
        inclusive_boxes: Whether coordinates end at each side's length - 1, and not at its length.
        field: The image, and then any fields of boxes that are not declared so.

    Examples:
        >>> T.ClipBoxes()({"image": image, "boxes": [[-5, 0, 99, 20]]})["boxes"].tolist()
        [[0.0, 0.0, 64.0, 20.0]]
    """

    inclusive_boxes: bool = False
    _: KW_ONLY
    field: Field = None

    def effects(self) -> Effects:
        names = as_names(self.field) or ()
        return Effects(names, names[1:], frozenset({"boxes"}), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        user, kinds = "ClipBoxes", rng.context.kinds
        targets = named_targets(user, as_names(self.field), sample, kinds, moves=False)
        size = as_pixels(require_field(sample, next(iter(targets)), user), user).size
        limits = np.array(size[::-1] * 2, np.float32) - self.inclusive_boxes
        for name, kind in (targets | annotations_of(user, targets, sample, kinds, None)).items():
            if kind == "boxes":
                write_field(sample, name, as_boxes(read_field(sample, name)).clip(0, limits))
        return sample


@dataclass(frozen=True)
class _OnBoxes(Transform):
    """`boxes` names the fields of boxes, and `per_box` others with a row for each, as labels."""

    _: KW_ONLY
    boxes: BoxFields = "boxes"
    per_box: BoxFields = ()

    def __post_init__(self) -> None:
        for name, names in (("boxes", self.boxes), ("per_box", self.per_box)):
            object.__setattr__(self, name, (names,) if isinstance(names, str) else tuple(names))

    def effects(self) -> Effects:
        names = (*self.boxes, *self.per_box)
        return Effects(names, names, draws=False)

    def _arrays(self, sample: Sample) -> tuple[dict[str, np.ndarray], int]:
        """The fields, and the number of boxes."""
        arrays = {name: as_boxes(require_field(sample, name, self)) for name in self.boxes}
        for name in self.per_box:
            value = require_field(sample, name, self)
            is_untyped = isinstance(value, list | tuple) and not value  # Taken for class numbers.
            arrays[name] = np.asarray(value, np.int64 if is_untyped else None)
        if len(counts := {array.shape[:1] for array in arrays.values()} - {()}) != 1:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise PipelineError(
                f"{self} needs one row for each box, but found {shapes}. "
                "Name in per_box= only fields that have a row for each box."
            )
        (count,) = counts.pop()
        repeated = {name: np.full(count, a) for name, a in arrays.items() if not a.ndim}
        return arrays | repeated, count


@dataclass(frozen=True)
class JoinBoxes(_OnBoxes):
    """Join the M boxes of a batch into one float32 array (M, 5), as `roi_align` takes them.

    The first column is the row of the box's sample in the batch. Rows that are not `valid` give no
    boxes. Put it last in the pipeline.

    Args:
        boxes: The field of boxes, or several.
        per_box: Other fields with a row for each box, such as labels. They become (M, ...).

    Examples:
        >>> data = al.wrap([{"boxes": [[0, 0, 4, 4]] * count} for count in (2, 1)])
        >>> al.Loader(data.map(T.JoinBoxes()), 2).batch_at(0)["boxes"][:, 0].tolist()
        [0.0, 0.0, 1.0]
    """

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        return sample | {name: a.view(Ragged) for name, a in self._arrays(sample)[0].items()}

    def _batch_stage(self) -> BatchStage:
        return _Joining(tuple(self.boxes), tuple(self.per_box))


@dataclass(frozen=True)
class _Joining(BatchStage):
    """Joins the rows' lists of boxes, and of the fields that go with them, into single arrays."""

    boxes: tuple[str, ...]
    per_box: tuple[str, ...]
    name = "JoinBoxes"

    def renamed(self, names: Mapping[str, str]) -> "_Joining":
        return _Joining(*(tuple(names.get(n, n) for n in f) for f in (self.boxes, self.per_box)))

    def finish(self, batch: Sample, step: StepView) -> Sample:
        if step.joined and len(step.rows) < len(step.plan.indices):
            raise PipelineError(
                "Joined boxes cannot be sharded over JAX processes. Use PadBoxes, or the AVA "
                'recipe\'s layout="padded".'
            )
        kept = np.flatnonzero(batch.get("valid", np.ones(len(step.rows))))
        for name in batch.keys() & {*self.boxes, *self.per_box}:
            parts = batch[name]
            # An empty list has no dtype or width of its own, so any other row's will serve.
            empty = next((part for part in parts if len(part)), parts[0])[:0]
            joined = np.concatenate([empty, *(parts[row] for row in kept if len(parts[row]))])
            if name in self.boxes:
                rows = np.repeat(kept, [len(parts[row]) for row in kept])
                joined = np.column_stack([rows.astype(np.float32), joined])
            batch[name] = joined
        return batch


@dataclass(frozen=True)
class PadBoxes(_OnBoxes):
    """Pad a sample's objects with zeros to one number of rows, so that they can be stacked.

    Their `labels`, `iscrowd`, `area`, masks and keypoints are padded too, and so is any field whose
    kind is "per_box".

    Args:
        count: The number of rows. A sample with more boxes is an error.
        boxes: The fields of boxes.
        per_box: Any other fields with a row for each box.
        mask: The name of a new boolean field, which is true on the rows that are objects.

    Examples:
        >>> padded = T.PadBoxes(3)({"boxes": [[0, 0, 4, 4]]})
        >>> padded["boxes"].shape, padded["box_mask"].tolist()
        ((3, 4), [True, False, False])
    """

    count: int
    _: KW_ONLY
    mask: str = "box_mask"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("count", self.count, 1)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        arrays, count = self._arrays(sample)
        kinds = rng.context.kinds
        for name in per_box_fields(sample, kinds, {self.boxes[0]: "boxes"}) if self.boxes else ():
            value = read_field(sample, name)
            if isinstance(value, Pixels):
                arrays[name] = value.render()
            elif name not in arrays and (value := np.asarray(value)).dtype.kind not in "OSUT":
                is_untyped = not count and value.ndim == 1 and value.dtype == np.float64
                arrays[name] = value.astype(np.int64) if is_untyped else value
        if count > self.count:
            raise PipelineError(
                f"A sample has {count} boxes. Give PadBoxes a count of at least {count}, and not "
                f"{self.count}."
            )
        for name, array in arrays.items():
            padded = np.zeros((self.count, *array.shape[1:]), array.dtype)
            padded[:count] = array
            write_field(sample, name, padded)
        sample[self.mask] = np.arange(self.count) < count
        return sample

    def effects(self) -> Effects:
        named = (*self.boxes, *self.per_box)
        return Effects(named, (*named, *USUAL_PER_BOX, self.mask), ANNOTATIONS, draws=False)

    def _batch_stage(self) -> BatchStage:
        return _EmptyInvalidRows(self.mask)


@dataclass(frozen=True)
class _EmptyInvalidRows(BatchStage):
    """Clears the field `mask` in the rows that are not `valid`, so that they have no objects."""

    mask: str
    name = "PadBoxes"

    def renamed(self, names: Mapping[str, str]) -> "_EmptyInvalidRows":
        return _EmptyInvalidRows(names.get(self.mask, self.mask))

    def finish(self, batch: Sample, step: StepView) -> Sample:
        if self.mask in batch and "valid" in batch:
            batch[self.mask] &= batch["valid"][:, None]
        return batch

    def finish_samples(self, samples: list[Sample]) -> list[Sample]:
        return samples  # Without filler rows, there is nothing left to do.
