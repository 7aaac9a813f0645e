"""A dataset: an immutable source, plus transforms."""

import operator
import os
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from anyloader.batch.collate import join_columns
from anyloader.core import stopwatch
from anyloader.core.digest import digest
from anyloader.core.errors import PipelineError
from anyloader.core.randomness import ENCLOSING, NO_PARAMS, Rng, preserved_globals, seed_globals
from anyloader.core.trees import Allocate, Sample
from anyloader.dataset.defaults import override
from anyloader.dataset.source import Source
from anyloader.media.conversion import for_user
from anyloader.media.image_cache import ImageCache
from anyloader.sampler.permutation import permute
from anyloader.sampler.plan import draw_keys
from anyloader.transforms.base import BatchStage, Transform
from anyloader.transforms.batch.mixup import mixings
from anyloader.transforms.compose import Compose, TransformLike
from anyloader.transforms.functions import Function, Rename, Select


class Dataset:
    """`data[i]` is one finished sample. Every method returns a new dataset."""

    def __init__(
        self,
        source: "Source | View",
        transforms: Iterable[TransformLike] = (),
        defaults: Mapping[str, Any] | None = None,
        image_cache: ImageCache | None = None,
    ) -> None:
        self.source = source
        self.defaults = dict(defaults or {})
        self.image_cache = image_cache
        self.parts: Sequence[Dataset] = source.parts if isinstance(source, View) else ()
        earlier: Counter[str] = reduce(
            operator.or_, (p.pipeline.places for p in self.parts), Counter()
        )
        self.pipeline: Compose = Compose(transforms, earlier=earlier)
        self._size = len(source)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Sample:
        """The sample as an unshuffled loader with seed 0 gives it in its first epoch.

        Inside a source or function that a loader is running, its draws follow that sample's.
        """
        if not -self._size <= operator.index(index) < self._size:
            raise IndexError(f"Index {index} is outside a dataset of {self._size} samples.")
        index = operator.index(index) % self._size
        rng = ENCLOSING.get()
        key = rng.bits() if rng else int(draw_keys(0, 0, index, index + 1)[0])
        with self.keep_globals():
            return for_user(self.load(index, key))

    def __repr__(self) -> str:
        steps = "".join(f"\n  {each!r}" for each in self.pipeline.transforms)
        classes = getattr(self.source, "classes", None)
        counts = f"{self._size:,} samples" + (f", {len(classes):,} classes" if classes else "")
        return f"Dataset({self.source!r}, {counts}){steps}"

    def map(self, *transforms: TransformLike, field: str | None = None) -> "Dataset":
        """Add transforms, or functions from a sample to a sample.

        With `field`, the functions get and return that field alone, and images in other fields
        stay undecoded.
        """
        if field is not None:
            if own := [each for each in transforms if isinstance(each, Transform)]:
                raise TypeError(f"Give field={field!r} to {own[0]} itself, not to map().")
            transforms = tuple(Function(each, field) for each in transforms)
        return Dataset(self.source, (self.pipeline, *transforms), self.defaults, self.image_cache)

    def random_map(
        self, function: Callable[[Any, np.random.Generator], Any], field: str | None = None
    ) -> "Dataset":
        """Add `function(sample, rng)`, whose generator is keyed by seed, epoch and position."""
        return self.map(Function(function, field, takes_rng=True))

    def select(self, *fields: str | Iterable[str]) -> "Dataset":
        """Keep only these fields. An image that is left out is never decoded."""
        names = tuple(n for each in fields for n in ([each] if isinstance(each, str) else each))
        source = self.source
        if not self.pipeline.transforms and hasattr(source, "narrow"):
            source = source.narrow(names)
        return Dataset(source, (self.pipeline, Select(names)), self.defaults, self.image_cache)

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> "Dataset":
        """Rename fields, old to new: `rename({"img": "image"})` or `rename(img="image")`."""
        return self.map(Rename({**(names or {}), **more}))

    def subset(
        self, rows: Any = None, *, fraction: float | None = None, seed: int = 0
    ) -> "Dataset":
        """Some samples: by indices, a slice, a boolean mask, or a random `fraction` (floored)."""
        if (rows is None) == (fraction is None):
            raise ValueError("subset takes either rows or a fraction.")
        if fraction is not None:
            if not 0 <= fraction <= 1:
                raise ValueError(f"fraction must be from 0 to 1, not {fraction!r}.")
            count = int(round(fraction * self._size, 6))
            rows = np.sort(permute(int(digest("subset", seed), 16), self._size, np.arange(count)))
        return Dataset(Subset(self, rows), (), self.defaults)

    def with_defaults(self, **options: Any) -> "Dataset":
        """Carry loader arguments, such as a recipe's batch size. A loader's own arguments win."""
        defaults = override(self.defaults, options)
        return Dataset(self.source, (self.pipeline,), defaults, self.image_cache)

    def cache(self, folder: str | os.PathLike[str], max_bytes: int | None = None) -> "Dataset":
        """Keep tiled copies of the images in `folder` as they are read. No batch changes.

        Later epochs, other ranks and other runs then decode only the tiles under each crop. The
        cache stops growing at `max_bytes`, or by default when a tenth of the disk is left.
        """
        return Dataset(self.source, (self.pipeline,), self.defaults, ImageCache(folder, max_bytes))

    @property
    def classes(self) -> list[str]:
        """The name of each label, in order, where the source has them."""
        if (classes := getattr(self.source, "classes", None)) is None:
            raise AttributeError(f"{self.source!r} has no class names.")
        return list(classes)

    # The rest is for loaders and for sources made of other datasets.

    def load(self, index: int, key: int, params: Mapping[str, Any] = NO_PARAMS) -> Sample:
        """One transformed sample, with its pixels still undecoded. Call inside `keep_globals`."""
        had_torch = "torch" in sys.modules
        outer = None
        try:
            if isinstance(self.source, View):
                sample = self.source.load(index, key, params)
            else:
                if self._source_is_users:
                    seed_globals(key)
                stage = stopwatch.enter(stopwatch.READ)
                sample = self.source[index]
                stopwatch.enter(stage)
        finally:
            if outer:
                pass
        sample = self.pipeline.transform(sample, Rng(key, params))
        if not had_torch and "torch" in sys.modules and self.runs_user_code:
            return self.load(index, key, params)  # Torch came too late to be seeded.
        return sample

    def load_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        """Whole columns of a `columnar` dataset."""
        columns = self.read_columns(indices, allocate)
        return self.pipeline.transform(columns, Rng(0)) if self.pipeline.transforms else columns

    def read_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        """The same before this dataset's own transforms."""
        stage = stopwatch.enter(stopwatch.READ)
        columns = self.source.read_columns(indices, allocate)  # type: ignore[union-attr]
        stopwatch.enter(stage)
        return columns

    def prefetch(self, indices: Iterable[int]) -> None:
        """Tell sources on slow storage which samples are about to be loaded, in that order."""
        if not self._prefetches:
            return
        wanted: dict[int, tuple[Any, list[int]]] = {}
        for source, there in map(self.origin, indices):
            wanted.setdefault(id(source), (source, []))[1].append(there)
        for source, upcoming in wanted.values():
            if hasattr(source, "prefetch"):
                source.prefetch(upcoming)

    def origin(self, index: int) -> tuple[Any, int]:
        """The source that holds a sample, and its index there."""
        if isinstance(self.source, View):
            part, index = self.source.find(index)
            return part.origin(index)
        return self.source, index

    def describe(self, index: int) -> str:
        """For messages: the sample's index, and its file or record where that is known."""
        source, there = self.origin(index)
        where = f" ({source.locate(there)})" if source.locate(there) else ""
        return f"sample {index}{where}"

    def locate(self, index: int) -> str:
        """A sample's file or record, or else its source and its index there."""
        source, there = self.origin(index)
        return source.locate(there) if source.locate(there) else f"{source!r}[{there}]"

    def walk(self) -> Iterator["Dataset"]:
        """The datasets that this one is made of, then itself."""
        for part in self.parts:
            yield from part.walk()
        yield self

    def keep_globals(self) -> AbstractContextManager[None]:
        return preserved_globals() if self.runs_user_code else nullcontext()

    @cached_property
    def identity(self) -> str:
        """Tells saved state whether this is the same data. Transforms are not part of it."""
        return self.source.identity() if hasattr(self.source, "identity") else "unnamed"

    @cached_property
    def columnar(self) -> bool:
        """Whether batches can be read and transformed whole, with no work for each sample."""
        return all(
            getattr(each.source, "columnar", False)
            and all(step.columnar for step in each.pipeline.transforms)
            for each in self.walk()
        )

    @cached_property
    def is_transformed(self) -> bool:
        """Whether it, or any dataset that it is made of, has a transform."""
        return any(each.pipeline.transforms for each in self.walk())

    @cached_property
    def runs_user_code(self) -> bool:
        return any(
            each._source_is_users or any(step.runs_user_code for step in each.pipeline.walk())
            for each in self.walk()
        )

    @cached_property
    def batch_stages(self) -> list[BatchStage]:
        stages: list[Any] = [stage for part in self.parts for stage in part.batch_stages]
        if any(mixings(a.batch_stages) != mixings(b.batch_stages) for a, b in pairwise(self.parts)):
            raise PipelineError(
                "MixUp and CutMix mix the rows of a batch whichever dataset they come from, but "
                "these datasets do not all have the same. Map them over the joined dataset."
            )
        for step in self.pipeline.walk():
            if isinstance(step, Rename):
                stages = [s.renamed(step.names) if hasattr(s, "renamed") else s for s in stages]
            elif (stage := step.batch_stage()) is not None:
                stages.append(stage)
        return [stage for number, stage in enumerate(stages) if stage not in stages[:number]]

    @cached_property
    def _prefetches(self) -> bool:
        return any(hasattr(each.source, "prefetch") for each in self.walk())

    @cached_property
    def _source_is_users(self) -> bool:
        return getattr(self.source, "runs_user_code", False)


class View(ABC):
    """A source whose samples are those of other datasets, transforms included."""

    parts: Sequence[Dataset]
    columnar = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def find(self, index: int) -> tuple[Dataset, int]:
        """The part that holds a sample, and its index there."""

    def load(self, index: int, key: int, params: Mapping[str, Any]) -> Sample:
        part, index = self.find(index)
        return part.load(index, key, params)


class Subset(View):
    def __init__(self, data: Dataset, rows: Any) -> None:
        self.parts = (data,)
        self.classes = getattr(data, "classes", None)
        self.rows = _row_numbers(rows, len(data))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"subset of {self.parts[0].source!r}"

    def find(self, index: int) -> tuple[Dataset, int]:
        return self.parts[0], int(self.rows[index])

    def read_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        rows = self.rows
        found = rows.start + rows.step * indices if isinstance(rows, range) else rows[indices]
        return self.parts[0].load_columns(found, allocate)

    def identity(self) -> str:
        return f"subset:{digest(self.parts[0].identity, len(self.parts[0]), self.rows)}"


def _row_numbers(rows: Any, size: int) -> range | np.ndarray:
    if isinstance(rows, slice):
        return range(size)[rows]
    if isinstance(rows, range) and rows and 0 <= rows[0] < size and 0 <= rows[-1] < size:
        return rows
    array = np.asarray(rows)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"subset takes indices, a slice or a mask of {size} booleans, not {rows!r:.80}. "
            "For the first n samples, write subset(range(n))."
        )
    array = array.astype(np.int64)
    if (outside := array[(array < -size) | (array >= size)]).size:
        raise IndexError(f"Index {outside[0]} is outside a dataset of {size} samples.")
    return np.where(array < 0, array + size, array)


class Concat(View):
    def __init__(self, parts: Iterable[Dataset]) -> None:
        self.parts = tuple(parts)
        if not self.parts or not all(isinstance(part, Dataset) for part in self.parts):
            raise TypeError("Expected a list of datasets. Turn other sources into one with wrap().")
        self.starts = [0, *accumulate(map(len, self.parts))]
        names = [getattr(part, "classes", None) for part in self.parts]
        self.classes = names[0] if all(each == names[0] for each in names) else None

    def __len__(self) -> int:
        return self.starts[-1]

    def __repr__(self) -> str:
        return f"concat({[part.source for part in self.parts]})"

    def find(self, index: int) -> tuple[Dataset, int]:
        number = bisect_right(self.starts, index) - 1
        return self.parts[number], index - self.starts[number]

    def read_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        numbers = np.searchsorted(self.starts, indices, side="right") - 1
        pieces = []
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            rows = np.flatnonzero(numbers == number)
            columns = self.parts[number].load_columns(indices[rows] - self.starts[number], np.empty)
            pieces.append((rows, columns))
        return join_columns(pieces, allocate)

    def identity(self) -> str:
        return f"concat:{digest(*[(part.identity, len(part)) for part in self.parts])}"


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The datasets one after another, each with its own transforms."""
    source = Concat(datasets)
    named = [part.classes for part in source.parts if hasattr(part, "classes")]
    for other in named[1:]:
        for label, (first, second) in enumerate(zip(named[0], other, strict=False)):
            if first != second:
                raise ValueError(
                    f"Label {label} is {first!r} in one dataset and {second!r} in another. Open "
                    "them all with one list of names, as in image_folder(root, classes=names)."
                )
    return Dataset(source)
