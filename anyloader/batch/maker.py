"""`BatchMaker.build`: any rows of a plan, as a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anyloader.batch.collate import CollateError, Collator, Mismatch
from anyloader.batch.columns import load_stacked, stacked_fields
from anyloader.batch.failures import Failure
from anyloader.core import stopwatch
from anyloader.core.errors import (
    BadSampleError,
    OnError,
    PipelineError,
    cause_of,
    is_passing,
    is_samples_fault,
)
from anyloader.core.randomness import Rng, globals_were_drawn_from, preserved_globals, seed_globals
from anyloader.core.trees import Allocate, Sample
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.wrap import Wrapped
from anyloader.media.conversion import for_user
from anyloader.sampler.batching import Rows
from anyloader.sampler.plan import Plan
from anyloader.storage.retries import retrying
from anyloader.transforms.base import SKIP_PIXELS, BatchStage
from anyloader.transforms.batch.mixup import mixings

NO_SAMPLE = -1
_SUBSTITUTES = 100
_WORTH_STACKING = 4  # Rows.

# Told which sample is about to be loaded, and NO_SAMPLE after the last. It may raise.
Heartbeat = Callable[[int], None]


class MadeBatch(NamedTuple):
    batch: Any
    failures: list[Failure]
    seconds: dict[str, float]  # By stage.


@dataclass(frozen=True)
class BatchMaker:
    """All that a worker needs to make batches. `build` is a pure function of plan and rows."""

    data: Dataset
    collate_fn: Callable[[list[Any]], Any] | None = None
    on_error: OnError = "raise"
    with_valid: bool = False
    defer_normalize: bool = False
    joined: bool = False

    def __post_init__(self) -> None:
        if mixings(self.data.batch_stages) and self.collate_fn is not None:
            raise PipelineError(
                "MixUp and CutMix work on the loader's own batches, which collate_fn replaces. "
                "Leave out collate_fn, or mix inside it."
            )

    def build(
        self,
        plan: Plan,
        rows: Rows,
        allocate: Allocate = np.empty,
        heartbeat: Heartbeat = lambda index: None,
    ) -> MadeBatch:
        """The batch of `rows`, with its large arrays in memory from `allocate`."""
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop)
        step = _Step(self, plan, rows, heartbeat, self.data.batch_stages)
        with stopwatch.Stopwatch() as seconds:
            if self.collate_fn is None:
                with self.data.keep_globals():
                    batch = step.collate(allocate, self.defers)
            else:
                with preserved_globals():
                    samples = step.samples()
                    seed_globals(Rng(step.keys[step.model_rows[0]]).bits())
                    stopwatch.enter("collate_fn")
                    batch = self.collate_fn(samples)
        return MadeBatch(batch, step.failures, seconds)

    @cached_property
    def defers(self) -> bool:
        return self.defer_normalize and not any(s.reads_pixels for s in self.data.batch_stages)

    @cached_property
    def stacked(self) -> set[str]:
        """Emptied by the first batch that cannot be stacked, so that no other is read twice."""
        return stacked_fields(self.data)

    @cached_property
    def keeps_items(self) -> bool:
        """Whether `collate_fn` gets the tuples of a wrapped dataset as that dataset made them."""
        return self.collate_fn is not None and all(
            not each.pipeline.transforms and (each.parts or isinstance(each.source, Wrapped))
            for each in self.data.walk()
        )


class _Step:
    """The making of some rows of one plan. Batch stages see it as a `StepView`."""

    def __init__(
        self,
        builder: BatchMaker,
        plan: Plan,
        rows: np.ndarray,
        heartbeat: Heartbeat,
        stages: Sequence[BatchStage],
    ) -> None:
        self.builder, self.data, self.plan, self.rows = builder, builder.data, plan, rows
        self.heartbeat, self.stages, self.joined = heartbeat, stages, builder.joined
        self.failures: list[Failure] = []
        self.index = plan.indices[rows]
        self.valid = rows < plan.samples
        # Filler repeats the step's first sample: that is safe for any model, on any rank.
        self.model_rows = rows if plan.samples == len(plan.indices) else rows * self.valid

    @cached_property
    def keys(self) -> list[int]:
        return self.plan.keys.tolist()

    def collate(self, allocate: Allocate, defer: bool) -> Sample:
        batch = self._whole_columns(allocate, defer)
        if batch is None:
            batch = self._row_by_row(Collator(len(self.rows), allocate, defer))
        batch = self._labelled(batch, slice(None))
        stages = self.stages
        for number, stage in enumerate(stages):
            self.stages = stages[:number]
            outer = stopwatch.enter(type(stage).__name__)
            batch = stage.finish(batch, self)
            stopwatch.enter(outer)
        return batch

    def samples(self) -> list[Any]:
        """Finished samples, for a user's `collate_fn`."""
        made: list[Any] = [None] * len(self.rows)
        self._fill(lambda place, sample: made.__setitem__(place, _finished(sample)))
        if self.builder.with_valid and any(isinstance(each, _Item) for each in made):
            raise PipelineError(
                'A collate_fn that gets tuples cannot tell which rows last_batch="pad" or '
                'on_error="mask" made invalid. Add .map(lambda sample: sample), and read '
                'sample["valid"] from the dicts that it then gets.'
            )
        return [
            each.value if isinstance(each, _Item) else self._labelled(each, place)
            for place, each in enumerate(made)
        ]

    def sample(self, row: int, pixels: bool = True) -> Sample:
        plan = self.plan
        if not pixels and self.builder.on_error == "raise" and not self.data.runs_user_code:
            plan = plan._replace(params={**plan.params, SKIP_PIXELS: True})
        other = _Step(self.builder, plan, np.array([row]), self.heartbeat, ())
        found: list[Sample] = []
        # Only decoding shows whether the row's owner had to replace it.
        prepare = (lambda sample: sample) if self.builder.on_error == "raise" else for_user
        other._fill(lambda _, sample: found.append(prepare(sample)))
        return found[0]

    def batch(self, rows: np.ndarray) -> Sample:
        return _Step(self.builder, self.plan, rows, self.heartbeat, self.stages).collate(
            np.empty, False
        )

    def _whole_columns(self, allocate: Allocate, defer: bool) -> Sample | None:
        """The batch, if it can be made with no work for each sample."""
        try:
            return self._columns(allocate) if self.data.columnar else self._stacked(allocate, defer)
        except CollateError:  # The parts of a concat differ. Later transforms may make them alike.
            self.builder.stacked.clear()
        except Exception as error:
            if not is_passing(error) and not is_samples_fault(error):
                raise
        return None  # Sample by sample, a fault is retried or the bad one is found.

    def _columns(self, allocate: Allocate) -> Sample | None:
        data, indices = self.data, self.plan.indices[self.model_rows]
        if not data.runs_user_code:
            return data.load_columns(indices, allocate)
        # Draws for a whole batch would depend on which rows this process holds.
        seed_globals(0)
        batch = data.load_columns(indices, allocate)
        return None if globals_were_drawn_from(0) else batch

    def _stacked(self, allocate: Allocate, defer: bool) -> Sample | None:
        plan, rows = self.plan, self.model_rows
        if len(rows) < _WORTH_STACKING or not (fields := self.builder.stacked):
            return None
        indices, keys = plan.indices[rows], plan.keys[rows]
        batch = load_stacked(self.data, fields, indices, keys, plan.params, allocate, defer)
        if batch is None:
            fields.clear()
        return batch

    def _row_by_row(self, collator: Collator) -> Sample:
        try:
            self._fill(collator.put)
            return collator.finish()
        except Mismatch as mismatch:
            places = mismatch.rows or (0, self._place)
            indices = np.where(self.index < len(self.data), self.index, self.plan.indices[0])
            first, second = (self.data.describe(int(indices[place])) for place in places)
            raise mismatch.explain(first, second) from None

    def _fill(self, put: Callable[[int, Any], None]) -> None:
        """Load each row and hand it to `put`, which decodes it, under the `on_error` policy."""
        indices = self.plan.indices[self.model_rows].tolist()
        self.data.prefetch(indices)
        for place, row in enumerate(self.model_rows.tolist()):
            self._place = place
            key = self.keys[row]
            if (error := self._attempt(put, indices[place], key)) is None:
                continue
            if self.valid[place]:
                reason = f"{self.data.describe(indices[place])}: {cause_of(error)}"
                self.failures.append(Failure(indices[place], reason))
            substitute = self._substitute(put, indices[place], key, error)
            if self.builder.on_error == "mask":
                self.valid[place] = False
            elif self.valid[place]:
                self.index[place] = substitute
        self.heartbeat(NO_SAMPLE)

    def _substitute(
        self, put: Callable[[int, Any], None], failed: int, key: int, error: Exception
    ) -> int:
        rng = Rng(key ^ 1)
        for _ in range(_SUBSTITUTES):
            index = self.plan.substitute(failed, rng)
            if self._attempt(put, index, rng.bits()) is None:
                return index
        raise BadSampleError(
            f"A sample failed, and so did {_SUBSTITUTES} others tried in its place: {error}"
        ) from error

    def _attempt(self, put: Callable[[int, Any], None], index: int, key: int) -> Exception | None:
        """Put one sample, and return the error if it is one that `on_error` covers."""
        while True:
            try:
                self.heartbeat(index)
                retrying(lambda: put(self._place, self._load(index, key)))
                return None
            except Mismatch:
                raise
            except Exception as error:
                stopwatch.enter(stopwatch.COLLATE)
                if self.builder.on_error != "raise" and is_samples_fault(error):
                    return error
                error.add_note(f"While loading {self.data.describe(index)}.")
                raise

    def _load(self, index: int, key: int) -> Any:
        if not self.builder.keeps_items:
            return self.data.load(index, key, self.plan.params)
        wrapped, index = self.data.origin(index)
        seed_globals(key)
        item = wrapped.source[index]
        return wrapped.adopt(item) if hasattr(item, "keys") else _Item(item)

    def _labelled(self, fields: Sample, places: Any) -> Sample:
        for name in ("index", "valid"):
            if name in fields:
                raise PipelineError(
                    f"The loader writes the field {name!r} itself. Give yours another name: "
                    f'data.rename({name}="my_{name}").'
                )
        fields["index"] = self.index[places]
        if self.builder.with_valid:
            fields["valid"] = self.valid[places]
        return fields


@dataclass(frozen=True)
class _Item:
    """A wrapped dataset's own item, on its way to a `collate_fn`."""

    value: Any


def _finished(sample: Any) -> Any:
    return sample if isinstance(sample, _Item) else for_user(sample)
