"""`BatchMaker.build`: any rows of a plan, as a batch.

A batch is read by whole columns where its dataset allows (columns.py), and otherwise sample by
sample (rows.py). It is then finished by the transforms' batch stages, or by a `collate_fn`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from anyloader._batch.collate import Collator, Mismatch
from anyloader._batch.columns import ColumnReader
from anyloader._batch.failures import Failure
from anyloader._batch.packed import PackedBatch
from anyloader._batch.rows import LoadSample, RowFiller
from anyloader._batch.sequences import SequenceCollator, is_uneven
from anyloader._core.context import Context
from anyloader._core.errors import OnError, PipelineError, is_samples_fault
from anyloader._core.kinds import FieldKinds
from anyloader._core.randomness import Rng, preserved_globals, seed_globals
from anyloader._core.stopwatch import Stopwatch
from anyloader._core.trees import Allocate, Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.reader import SampleReader
from anyloader._dataset.views import CollateFn, StepPart
from anyloader._dataset.wrapped import Wrapped
from anyloader._media.conversion import for_user
from anyloader._media.pixels import time_pixels
from anyloader._storage.retries import retrying
from anyloader._workers.work import Heartbeat
from anyloader.sampler._batching import Rows
from anyloader.sampler._plan import Plan
from anyloader.transforms._stages import BatchStage, mixing_stages


class MadeBatch(NamedTuple):
    batch: Any
    failures: list[Failure]
    seconds: dict[str, float]  # By stage.


class _Way(NamedTuple):
    """How the batches of one dataset are made. It is chosen once."""

    reader: SampleReader
    collate_fn: CollateFn | None
    columns: ColumnReader | None
    load: LoadSample
    defers_normalize: bool


@dataclass(frozen=True)
class _Item:
    """An item of a wrapped dataset that is no dict, kept as it is for the user's `collate_fn`."""

    value: Any


class BatchMaker:
    """All that a worker needs to make batches. `build` is a pure function of plan and rows.

    Args:
        data: The dataset.
        collate_fn: Makes a batch of a list of finished samples, in place of the default collate.
        on_error: What to do with a bad sample.
        with_valid: Whether batches get the field `valid`.
        defer_normalize: Whether to leave a trailing `Normalize` to the device.
        joined: Whether all processes' rows become one array, as in JAX.
        with_index: Whether batches, and the samples for `collate_fn`, get the field `index`.
        channels_last: Whether channels-first images keep their channels last in memory.
    """

    def __init__(
        self,
        data: Dataset,
        collate_fn: CollateFn | None = None,
        on_error: OnError = "raise",
        with_valid: bool = False,
        defer_normalize: bool = False,
        joined: bool = False,
        with_index: bool = True,
        channels_last: bool = False,
    ) -> None:
        self.data, self.on_error, self.with_valid, self.joined = data, on_error, with_valid, joined
        self.with_index, self.channels_last = with_index, channels_last
        view = data._reader.view
        parts = () if view is None else view.step_parts(data, collate_fn is not None)
        self._ways = [
            _choose_way(part.data._reader, part.collate_fn or collate_fn, defer_normalize)
            for part in parts or [StepPart(data, None)]
        ]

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
        way = self._ways[plan.choices.part or 0]
        stopwatch = Stopwatch()
        making = _Making(self, way, plan, rows, heartbeat, stopwatch, way.reader.batch_stages)
        if way.collate_fn is None:
            with way.reader.keep_globals():
                batch = making.collate(allocate, way.defers_normalize)
        else:
            with preserved_globals():
                samples, filler = making.samples(), making.filler
                seed_globals(Rng(int(filler.plan.keys[filler.sample_rows[0]])).bits())
                stopwatch.enter("collate_fn")
                batch = way.collate_fn(samples)
        return MadeBatch(batch, making.filler.failures, stopwatch.seconds())


def _choose_way(reader: SampleReader, collate_fn: CollateFn | None, defer_normalize: bool) -> _Way:
    if collate_fn is None:
        defers = defer_normalize and not any(stage.reads_pixels for stage in reader.batch_stages)
        # A device can apply only one MixUp or CutMix.
        defers &= len(mixing_stages(reader.batch_stages)) < 2
        return _Way(reader, None, ColumnReader.choose(reader), reader.load, defers)
    if mixing_stages(reader.batch_stages):
        raise PipelineError(
            "MixUp and CutMix work on the loader's own batches, which collate_fn replaces. "
            "Leave out collate_fn, or mix inside it."
        )
    is_wrapped = all(each.parts or isinstance(each.source, Wrapped) for each in reader.walk())
    steps = (step for each in reader.walk() for step in each.pipeline.transforms)
    is_untouched = all(step._leaves_samples_alone for step in steps)
    load = _OwnItems(reader) if is_wrapped and is_untouched else reader.load
    return _Way(reader, collate_fn, None, load, False)


def _may_look_at_pixels(reader: SampleReader) -> bool:
    """Whether a field that is no image may depend on the images, so that they cannot be skipped."""
    sources = (each.source.runs_user_code for each in reader.walk())
    looks = (step._runs_user_code and not step.effects().kinds for step in reader.steps())
    # `Chat` and `Patchify` obey "packing", and their tokens depend on the images' sizes.
    return any(sources) or any(looks) or reader.obeys("packing")


@dataclass(frozen=True)
class _OwnItems:
    """Loads the items of untransformed wrapped datasets as those datasets made them."""

    reader: SampleReader

    def __call__(self, index: int, key: int, context: Context) -> Any:
        leaf, index = self.reader.origin(index)
        wrapped = cast(Wrapped, leaf.source)
        seed_globals(key)
        item = wrapped.source[wrapped.index_in(context, index)]
        return wrapped.adopt(item) if hasattr(item, "keys") else _Item(item)


class _Making:
    """The making of some rows of one plan. Batch stages see it as a `StepView`."""

    def __init__(
        self,
        maker: BatchMaker,
        way: _Way,
        plan: Plan,
        rows: np.ndarray,
        heartbeat: Heartbeat,
        stopwatch: Stopwatch,
        stages: Sequence[BatchStage],
    ) -> None:
        self._maker, self._way, self._stages = maker, way, stages
        self.plan, self.rows, self.joined = plan, rows, maker.joined
        self._packed = None
        if packing := plan.choices.packing:
            self._packed = packed = PackedBatch(plan, rows, packing, len(maker.data))
            plan, rows = packed.plan, packed.places
        self.filler = RowFiller(
            way.reader, plan, rows, maker.on_error, heartbeat, way.load, stopwatch
        )

    def collate(self, allocate: Allocate, defers_normalize: bool) -> Sample:
        if packing := self.plan.choices.packing:
            batch = self._by_rows(allocate, defers_normalize)
            for stage in self._stages:
                batch = stage.finish_packed(batch, packing.field)
            if not self._maker.with_index:
                del batch["index"]
                if not self._maker.with_valid:
                    del batch["valid"]
            return batch
        batch = self._labelled(self._read(allocate, defers_normalize), slice(None))
        stages = self._stages
        for number, stage in enumerate(stages):
            # A stage that asks for other rows gets them after the stages before it.
            self._stages = stages[:number]
            outer = self.filler.stopwatch.enter(stage.name)
            batch = stage.finish(batch, self)
            self.filler.stopwatch.enter(outer)
        return batch

    def samples(self) -> list[Any]:
        """Finished samples, for a user's `collate_fn`. A packed row is a list of them."""
        made: list[Any] = [None] * len(self.filler.rows)

        def put(place: int, sample: Any) -> None:
            is_item = isinstance(sample, _Item)
            made[place] = (
                sample if is_item else for_user(time_pixels(sample, self.filler.stopwatch))
            )

        self.filler.fill(put)
        if self._maker.with_valid and any(isinstance(each, _Item) for each in made):
            raise PipelineError(
                'A collate_fn that gets tuples cannot tell which rows last_batch="pad" or '
                'on_error="mask" made invalid. Add .map(lambda sample: sample), and read '
                'sample["valid"] from the dicts that it then gets.'
            )
        samples = [
            each.value if isinstance(each, _Item) else self._labelled(each, place)
            for place, each in enumerate(made)
        ]
        return self._packed.by_row(samples) if self._packed else samples

    @property
    def kinds(self) -> FieldKinds:
        return self.filler.kinds

    def sample(self, row: int, pixels: bool = True) -> Sample:
        filler = self._other(np.array([row])).filler
        # The process that holds this row replaces it if it is bad, and only decoding shows that.
        decodes = self._maker.on_error != "raise"
        filler.skips_pixels = not (pixels or decodes or _may_look_at_pixels(self._way.reader))
        found: list[Sample] = []
        filler.fill(lambda _, sample: found.append(for_user(sample) if decodes else sample))
        return found[0]

    def batch(self, rows: np.ndarray) -> Sample:
        return self._other(rows).collate(np.empty, False)

    def _other(self, rows: np.ndarray) -> "_Making":
        heartbeat, stopwatch = self.filler.heartbeat, self.filler.stopwatch
        return _Making(self._maker, self._way, self.plan, rows, heartbeat, stopwatch, self._stages)

    def _read(self, allocate: Allocate, defers_normalize: bool) -> Sample:
        if (columns := self._way.columns) is not None:
            rows = self.filler.sample_rows
            context = Context(self.plan.choices, stopwatch=self.filler.stopwatch, is_batch=True)
            try:
                given = self.plan, rows, allocate, defers_normalize, context, self.filler.heartbeat
                batch = retrying(columns.read, *given)
            except Exception as error:
                return self._find_bad_sample(error, allocate, defers_normalize)
            if batch is not None:
                self.filler.kinds = context.kinds
                return batch
        return self._by_rows(allocate, defers_normalize)

    def _find_bad_sample(self, error: Exception, allocate: Allocate, defers: bool) -> Sample:
        """After whole columns failed with `error`, load sample by sample to find the bad one."""
        if not is_samples_fault(error):
            raise error
        batch = self._by_rows(allocate, defers)
        if self._way.reader.runs_user_code and not self.filler.met_bad_sample:
            error.add_note("read_batch raised this, although each of its samples loads alone.")
            raise error
        return batch

    def _by_rows(self, allocate: Allocate, defers: bool, decodes_at_once: bool = False) -> Sample:
        packed, filler, packing = self._packed, self.filler, self.plan.choices.packing
        plain = Collator(
            len(filler.rows), allocate, defers and not packed, self._maker.channels_last
        )
        uneven = SequenceCollator(plain, packing and packing.per_token, decodes_at_once)
        is_shared, is_plain = self.joined and len(self.rows) < len(self.plan.indices), True

        def put(place: int, sample: Sample) -> None:
            nonlocal is_plain
            time_pixels(sample, filler.stopwatch)
            if not place:
                is_plain = not packed and not is_uneven(sample)
            (plain if is_plain else uneven).put(place, packed.listed(sample) if packed else sample)

        try:
            if samples := packed and packed.read_at_once(filler):
                for place, sample in enumerate(samples):
                    put(place, sample)
            else:
                filler.fill(put)
            if is_plain:
                return plain.finish()
            try:
                if packed:
                    return packed.finish(uneven, filler, allocate, is_shared)
                return uneven.finish(is_shared)
            except (OSError, ValueError) as error:
                if decodes_at_once or isinstance(error, PipelineError):
                    raise
        except Mismatch as mismatch:
            reader, index = self._way.reader, filler.index
            indices = np.where(index < len(reader), index, filler.plan.indices[0])
            first, second = (reader.describe(int(indices[place])) for place in mismatch.rows or ())
            raise mismatch.explain(first, second) from None
        # Lists of images are decoded after all samples are loaded, so an error there does not say
        # which sample is bad. Load the rows again, and this time decode each one at once.
        self.filler = replace(filler)
        return self._by_rows(allocate, defers, decodes_at_once=True)

    def _labelled(self, fields: Sample, places: int | slice) -> Sample:
        """Add `index` and `valid` to a batch, or to one sample of it."""
        for name in ("index", "valid"):
            if name in fields:
                raise PipelineError(
                    f"The loader writes the field {name!r} itself. Give yours another name: "
                    f'data.rename({name}="my_{name}").'
                )
        if self._maker.with_index:
            fields["index"] = self.filler.index[places]
        if self._maker.with_valid:
            fields["valid"] = self.filler.valid[places]
        return fields
