"""The side of a dataset that loaders use: it reads samples and takes them through transforms."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from anyloader._core.context import Context
from anyloader._core.errors import PipelineError
from anyloader._core.kinds import FieldKinds, Kind
from anyloader._core.randomness import Rng, preserved_globals, seed_globals
from anyloader._core.stopwatch import READ
from anyloader._core.trees import Allocate, Sample, map_leaves
from anyloader._dataset import prefetching
from anyloader._dataset.source import BuiltInSource
from anyloader._dataset.views import View
from anyloader._media.conversion import decode_by_kind
from anyloader._media.image_cache import ImageCache
from anyloader._media.pixels import Pixels
from anyloader.transforms._base import Transform
from anyloader.transforms._compose import Compose, TransformLike
from anyloader.transforms._stages import BatchStage, mixing_stages


@dataclass(frozen=True)
class ReadOptions:
    """What `Dataset.with_kinds` and `Dataset.cache` have said about reading a source."""

    kinds: Mapping[str, Kind] = field(default_factory=dict)
    cache: ImageCache | None = None


class SampleReader:
    """Loads the samples of one `Dataset`, which keeps it as `_reader`.

    If the source is a `View` of other datasets, such as a subset, their readers are its `parts`.
    """

    def __init__(
        self, source: BuiltInSource, transforms: Iterable[TransformLike], options: ReadOptions
    ) -> None:
        self.source, self.options, self.size = source, options, len(source)
        self.view = source if isinstance(source, View) else None
        datasets = () if self.view is None else self.view.parts
        self.parts: list[SampleReader] = [each._reader for each in datasets]
        self.pipeline: Compose = Compose(transforms, earlier=[p.pipeline for p in self.parts])
        self._kinds = FieldKinds({**source.kinds, **options.kinds}, {}, source.keypoint_pairs)
        self.is_remote: bool = source.is_remote or any(each.is_remote for each in self.parts)
        self.prefetches: bool = source.prefetches or any(each.prefetches for each in self.parts)

    def __len__(self) -> int:
        """The length that the source had when the dataset was made."""
        return self.size

    def load(self, index: int, key: int, context: Context | None = None) -> Sample:
        """One transformed sample, with its pixels still undecoded. Call inside `keep_globals`.

        Afterwards, `context` has the kinds of its fields.
        """
        had_torch, context = "torch" in sys.modules, context or Context()
        if self.view is not None:
            sample = self.view.load(index, key, context)
        else:
            if self.source.runs_user_code:
                seed_globals(key)
            context.kinds = self._kinds
            sample = self._read(self.source.index_in(context, index), context)
        if self.pipeline.transforms:
            sample = self.pipeline.transform(sample, Rng(key, context))
        if not had_torch and "torch" in sys.modules and self.runs_user_code:
            # The user's code imported torch just now, so torch's generator was not seeded.
            return self.load(index, key, context)
        return sample

    def load_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        """The transformed samples at `indices` as whole columns, if the dataset is `columnar`."""
        columns = self.read_columns(indices, allocate, context)
        if not self.pipeline.transforms:
            return columns
        return self.pipeline.transform(columns, Rng(0, context))

    def read_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        """As `load_columns`, but without this dataset's own transforms."""
        if self.view is not None:
            return self.view.load_columns(indices, allocate, context)
        context.kinds = self._kinds
        stage = context.stopwatch.enter(READ)
        columns = self.source.read_columns(indices, allocate)
        context.stopwatch.enter(stage)
        return columns

    def prefetch(self, indices: Iterable[int]) -> None:
        """Tell sources on slow storage which samples are about to be loaded, in that order."""
        prefetching.now(self, indices)

    def keep_globals(self) -> AbstractContextManager[None]:
        """A block after which the global generators, which `load` may seed, are as before."""
        return preserved_globals() if self.runs_user_code else nullcontext()

    def origin(self, index: int) -> tuple["SampleReader", int]:
        """The reader of the innermost dataset that holds a sample, and the sample's index there."""
        if self.view is None:
            return self, index
        part, index = self.view.find(index)
        return part._reader.origin(index)

    def describe(self, index: int) -> str:
        """For messages: the sample's index, and its file or record where that is known."""
        leaf, there = self.origin(index)
        where = leaf.source.locate(there)
        return f"sample {index} ({where})" if where else f"sample {index}"

    def walk(self) -> Iterator["SampleReader"]:
        """The readers of all the datasets that this one is made of, and then itself."""
        for part in self.parts:
            yield from part.walk()
        yield self

    def steps(self) -> Iterator[Transform]:
        """Every transform of this dataset and of its parts, nested ones included."""
        return (step for each in self.walk() for step in each.pipeline._walk())

    def obeys(self, choice: str) -> bool:
        """Whether a transform follows this part of the `Context`, such as "crop_scale"."""
        return any(choice in each.pipeline.effects().follows for each in self.walk())

    def with_transforms(self, transforms: Iterable[TransformLike]) -> "SampleReader":
        """A reader of the same source, under other transforms."""
        return SampleReader(self.source, transforms, self.options)

    @cached_property
    def identity(self) -> str:
        """Tells saved state whether this is the same data. Transforms are not part of it."""
        return self.source.identity()

    @cached_property
    def columnar(self) -> bool:
        """Whether batches can be read and transformed whole, with no work for each sample."""
        return all(
            each.source.columnar and all(step._columnar for step in each.pipeline.transforms)
            for each in self.walk()
        )

    @cached_property
    def is_transformed(self) -> bool:
        """Whether this dataset, or any that it is made of, has a transform."""
        return any(each.pipeline.transforms for each in self.walk())

    @cached_property
    def runs_user_code(self) -> bool:
        """Whether loading a sample calls a source, function or transform that users wrote."""
        sources = (each.source.runs_user_code for each in self.walk())
        return any(sources) or any(step._runs_user_code for step in self.steps())

    @cached_property
    def draws(self) -> bool:
        """Whether a sample may depend on the key that it is loaded with."""
        drawing = (each.pipeline.effects().draws is not False for each in self.walk())
        return self.runs_user_code or any(drawing)

    @cached_property
    def batch_stages(self) -> list[BatchStage]:
        """The work that its transforms leave for whole batches, in order and without repeats."""
        stages = [stage for part in self.parts for stage in part.batch_stages]
        if any(a != b for a, b in pairwise(mixing_stages(p.batch_stages) for p in self.parts)):
            raise PipelineError(
                "MixUp and CutMix mix the rows of a batch whichever dataset they come from, but "
                "these datasets do not all have the same. Map them over the joined dataset."
            )
        for step in self.pipeline._walk():
            if names := step.effects().renames:
                stages = [stage.renamed(names) for stage in stages]
            elif (own := step._batch_stage()) is not None:
                stages.append(own)
        return [stage for number, stage in enumerate(stages) if stage not in stages[:number]]

    def _read(self, index: int, context: Context) -> Sample:
        stage = context.stopwatch.enter(READ)
        source, cache = self.source, self.options.cache
        sample = source[index] if cache is None else source.read_cached(index, cache)
        if self.options.kinds or source.runs_user_code:
            sample = decode_by_kind(sample, self._kinds)
        if cache is not None:
            sample = map_leaves(lambda _, leaf: _through(cache, leaf), sample)
        context.stopwatch.enter(stage)
        return sample


def _through(cache: ImageCache, leaf: object) -> object:
    if not isinstance(leaf, Pixels) or not leaf._is_untouched:
        return leaf
    source = leaf._source.through(cache)
    return leaf if source is leaf._source else Pixels._of(source, leaf._flat)
