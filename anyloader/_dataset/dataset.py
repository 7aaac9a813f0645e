"""A dataset: an immutable source, plus transforms."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.context import Context
from anyloader._core.digest import digest
from anyloader._core.errors import PipelineError, check_choice, check_integer
from anyloader._core.kinds import KINDS, Kind
from anyloader._core.randomness import (
    ENCLOSING,
    fresh_key,
    hash_at,
)
from anyloader._core.trees import Sample
from anyloader._dataset.column_scans import field_values
from anyloader._dataset.defaults import override
from anyloader._dataset.filtering import Test, passing
from anyloader._dataset.reader import ReadOptions, SampleReader
from anyloader._dataset.source import BuiltInSource, Source
from anyloader._dataset.splitting import split_rows
from anyloader._dataset.views import Concat, Located, Subset
from anyloader._dataset.wrapped import Wrapped
from anyloader._jobs.job import asked_for
from anyloader._media.conversion import for_user
from anyloader._media.image_cache import ImageCache
from anyloader._storage import forget_files
from anyloader._workers.options import Workers
from anyloader.sampler._permutation import permute
from anyloader.sampler._plan import draw_keys
from anyloader.transforms._base import Transform
from anyloader.transforms._compose import TransformLike
from anyloader.transforms._fields import DeclareKinds, Rename, Select
from anyloader.transforms._functions import Function
from anyloader.transforms._stages import mixing_stages


class Dataset:
    """A sequence of samples, together with the transforms that they go through.

    A sample is a dict of fields, such as `image` and `label`. Get a dataset from a source function
    such as `al.image_folder`, or from `al.wrap`, and not by calling this class. No method changes a
    dataset: each returns a new one.

    Attributes:
        source: The `Source` that the samples come from.
        defaults: The loader arguments that `with_defaults` attached.

    Examples:
        >>> data = al.image_folder("photos").map(T.CenterCrop(32))
        >>> len(data), data[0]["image"].shape, int(data[0]["label"])
        (12, (32, 32, 3), 0)
    """

    source: BuiltInSource
    defaults: dict[str, Any]
    _reader: SampleReader
    _size: int

    def __init__(
        self,
        source: Source,
        transforms: Iterable[TransformLike] = (),
        defaults: Mapping[str, Any] | None = None,
        options: ReadOptions | None = None,
    ) -> None:
        if not isinstance(source, BuiltInSource):
            source = Wrapped(source, None)
        # `__setattr__` is for users, and would refuse these.
        vars(self).update(source=source, defaults=dict(defaults or {}), _size=len(source))
        vars(self).update(_reader=SampleReader(source, transforms, options or ReadOptions()))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Sample:
        """One finished sample, with new random draws at each call, as a torch dataset gives it.

        The draws follow `torch.manual_seed` or, if torch is not loaded, `random.seed`. Inside a
        source or function that a loader runs, they follow that loader's seed. For the same draws
        at every call, use `sample`.
        """
        if mixing_stages(self._reader.batch_stages):
            raise PipelineError(
                "MixUp and CutMix work on whole batches, so data[i] would leave them out. Load "
                "this dataset with one of anyloader's loaders, or map them over the dataset that "
                "you give to one. For a look at an unmixed sample, call data.sample(i)."
            )
        index = self._checked(index)
        if ENCLOSING.get():
            return self._finished(index, fresh_key(), Context())
        # Threads that share the global generator may draw the same key. Mixing in the index keeps
        # their samples' draws apart.
        return self._finished(
            index, hash_at(fresh_key(), index) if self._reader.draws else 0, Context()
        )

    def __iter__(self) -> Iterator[Sample]:
        """Each sample in turn."""
        return (self[index] for index in range(self._size))

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute of the wrapped dataset, as in `loader.dataset.size = 64`, or raise."""
        if name in vars(self) or not hasattr(wrapped := self.source.users_object(), name):
            raise AttributeError(
                f"Setting {name!r} on an anyloader dataset would have no effect. Set it on your "
                "own dataset or transform, or make a new dataset and a new loader."
            )
        setattr(wrapped, name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            source = None if name.startswith("_") else vars(self).get("source")
            if source is None or (wrapped := source.users_object()) is None:
                return object.__getattribute__(self, name)  # This raises the usual error.
            return getattr(wrapped, name)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """The samples of one batch. torch's own DataLoader calls this."""
        if any(each.view is not None and each.view.needs_order for each in self._reader.walk()):
            raise PipelineError(
                "Only anyloader's own loaders follow the weights or strategy of a mix. Load this "
                "dataset with anyloader.adapters.torch.DataLoader."
            )
        samples = [self[index] for index in indices]
        for stage in self._reader.batch_stages:
            samples = stage.finish_samples(samples)
        return samples

    def sample(self, index: int, seed: int = 0, epoch: int = 0) -> Sample:
        """One finished sample, the same at every call.

        It is the sample that an unshuffled loader gives, before any work that needs a whole batch,
        such as MixUp.

        Args:
            index: The sample's position in the dataset.
            seed: That loader's seed.
            epoch: That loader's epoch.

        Examples:
            >>> data = al.image_folder("photos").map(T.RandomResizedCrop(16))
            >>> np.array_equal(data.sample(3)["image"], data.sample(3)["image"])
            True
        """
        index = self._checked(index)
        seed, epoch = check_integer("seed", seed), check_integer("epoch", epoch)
        key = int(draw_keys(seed, epoch, index, index + 1)[0])
        return self._finished(index, key, Context(epoch=epoch, order="sequential"))

    def __repr__(self) -> str:
        steps = "".join(f"\n  {each!r}" for each in self._reader.pipeline.transforms)
        classes = self.source.classes
        counts = f"{self._size:,} samples" + (f", {len(classes):,} classes" if classes else "")
        return f"Dataset({self.source!r}, {counts}){steps}"

    def map(self, *transforms: TransformLike, field: str | None = None) -> "Dataset":
        """Add steps to the pipeline. They run later, each time that a sample is loaded.

        Args:
            *transforms: Transforms, or functions from a sample to a sample, in order.
            field: Functions then get and return this field alone, and images in other fields stay
                undecoded.

        Examples:
            >>> data = al.image_folder("photos").map(T.CenterCrop(16))
            >>> int(data.map(lambda label: label + 1, field="label")[0]["label"])
            1
        """
        if field is not None:
            if own := [each for each in transforms if isinstance(each, Transform)]:
                raise TypeError(f"Give field={field!r} to {own[0]} itself, not to map().")
            transforms = tuple(Function(each, field) for each in transforms)
        return self._with_transforms((self._reader.pipeline, *transforms))

    def random_map(
        self, function: Callable[[Any, np.random.Generator], Any], field: str | None = None
    ) -> "Dataset":
        """Add a function that draws random numbers, in a way that resumes exactly.

        Args:
            function: Gets a sample and a NumPy generator, and returns the new sample. The generator
                depends only on the loader's seed, the epoch and the sample's position.
            field: The function then gets and returns this field alone.

        Examples:
            >>> data = al.wrap(range(3), "x").random_map(lambda x, rng: x + rng.random(), "x")
            >>> bool(2 <= data[2]["x"] < 3)
            True
        """
        return self.map(Function(function, field, takes_rng=True))

    def select(self, *fields: str | Iterable[str]) -> "Dataset":
        """Keep only some fields. An image that is left out is never decoded.

        Args:
            *fields: Their names.

        Examples:
            >>> list(al.image_folder("photos").select("label")[0])
            ['label']
        """
        names = tuple(n for each in fields for n in ([each] if isinstance(each, str) else each))
        source = self.source if self._reader.pipeline.transforms else self.source.narrow(names)
        return Dataset(
            source, (self._reader.pipeline, Select(names)), self.defaults, self._reader.options
        )

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> "Dataset":
        """Give fields other names.

        A field keeps its kind. But if the new name is that of a kind, such as "mask", it takes that
        kind, unless it was declared plain.

        Args:
            names: The new name of each old one.
            **more: The same, as keywords.

        Examples:
            >>> sorted(al.image_folder("photos").rename(image="pixel_values")[0])
            ['label', 'pixel_values']
        """
        return self.map(Rename({**(names or {}), **more}))

    def with_kinds(self, kinds: Mapping[str, Kind] | None = None, /, **more: Kind) -> "Dataset":
        """Say what fields hold: `with_kinds(seg="mask")` or `with_kinds({"seg.png": "mask"})`.

        The kind decides how a file in the field is decoded, and what each transform does to it,
        also in the transforms that were mapped before. A field whose name is exactly that of a
        kind needs no declaration.

        | Kind | Holds |
        |---|---|
        | `"image"`, `"video"` | (H, W, C) and (T, H, W, C), which every image transform acts on |
        | `"mask"`, `"masks"`, `"depth"` | (H, W), (N, H, W) and (H, W), which only ever move |
        | `"boxes"` | (N, 4): x1, y1, x2, y2 in pixels |
        | `"keypoints"` | (..., 2): x, y in pixels. Or (..., 3), with visibility |
        | `"per_box"` | A row for each box, which is dropped together with that box |
        | `"plain"` | Anything that transforms leave alone unless `field=` names it |

        Args:
            kinds: The kind of each field, by its name.
            **more: The same, as keywords.

        Examples:
            >>> data = al.wrap([{"image": image, "seg": np.ones((48, 64), np.uint8)}])
            >>> data.with_kinds(seg="mask").map(T.CenterCrop(8))[0]["seg"].shape
            (8, 8)
        """
        kinds = {**(kinds or {}), **more}
        for name, kind in kinds.items():
            check_choice(name, kind, KINDS)
        return self._declared_from_start(kinds).map(DeclareKinds(kinds))

    def subset(
        self, rows: ArrayLike | slice | None = None, *, fraction: float | None = None, seed: int = 0
    ) -> "Dataset":
        """Keep some of the samples. For parts that share no sample, use `split`.

        Args:
            rows: Indices, a slice or a boolean mask.
            fraction: In place of `rows`, the share to keep at random, rounded down.
            seed: Chooses that share. Two fractions with one seed overlap.

        Examples:
            >>> data = al.image_folder("photos")
            >>> len(data.subset([0, 5])), len(data.subset(fraction=0.5))
            (2, 6)
        """
        if (rows is None) == (fraction is None):
            raise ValueError(
                "subset takes either rows or a fraction. Give exactly one, as in subset([0, 5]) "
                "or subset(fraction=0.1)."
            )
        if fraction is not None:
            if not 0 <= fraction <= 1:
                raise ValueError(f"fraction must be from 0 to 1, not {fraction!r}.")
            count = int(round(fraction * self._size, 6))
            rows = np.sort(permute(int(digest("subset", seed), 16), self._size, np.arange(count)))
        return Dataset(Subset(self, rows), (), self.defaults)

    def column(self, name: str, *, workers: Workers | None = None) -> np.ndarray:
        """One field of all samples, as the transforms leave it, without decoding any image.

        Dots reach into nested fields: `data.column("json.similarity")`. Numbers give an array of
        numbers, with NaN where one is missing. Text gives one of strings, and the rest objects.
        A field that has to be read from every sample is read in parallel, and from tar shards once.
        After a failure, the same call goes on from where it stopped.

        Args:
            name: The field.
            workers: The number of processes that read, or an `al.RayWorkers`. By default there is
                one for each core, unless this process would need under two seconds.

        Examples:
            >>> np.bincount(al.image_folder("photos").column("label")).tolist()
            [4, 4, 4]
        """
        return field_values(self, name, asked_for(workers))

    def filter(
        self,
        function: Test,
        fields: str | Sequence[str] | None = None,
        *,
        workers: Workers | None = None,
        version: str | None = None,
        skip_bad: bool = False,
    ) -> "Dataset":
        """The samples for which `function(sample)` is true, in their order.

        They are found now, in parallel, so that `len()` stays exact. The answers are kept only
        until all are found: after a failure, the same call goes on from where it stopped. It starts
        over if the data, the function or a value that it uses has changed, or if the function may
        depend on more than those, as one does that opens files or runs a model.

        Args:
            function: Gets a read-only sample. An image in it is decoded only if it is asked for.
            fields: The only fields that it needs, so that no other file has to be read.
            workers: The number of processes that run it, or an `al.RayWorkers`. By default there
                is one for each core, unless this process would need under two seconds. Give 0
                for a function that remembers earlier samples, as one does that drops duplicates.
            version: Your own name for the state of the files and models that the function uses.
                With it, such a function resumes too. Change it whenever they change.
            skip_bad: Whether to leave out the samples that cannot be read, with a warning that
                counts them. By default the first of them raises its error. An error from your own
                code is raised either way, unless it is an `al.BadSampleError`.

        Examples:
            >>> len(al.image_folder("photos").filter(lambda sample: sample["label"] > 0, "label"))
            8
        """
        return self.subset(passing(self, function, fields, asked_for(workers), version, skip_bad))

    def with_paths(self, field: str = "path") -> "Dataset":
        """Add a field with each sample's file, or its record in a table or a shard, as text.

        Args:
            field: The name of the new field.

        Examples:
            >>> al.image_folder("photos").with_paths()[0]["path"]
            '...photos/ant/000.jpg'
        """
        return Dataset(Located(self, field), (), self.defaults)

    def split(
        self,
        *,
        seed: int = 0,
        by: str | ArrayLike | None = None,
        stratify: str | ArrayLike | None = None,
        **fractions: float,
    ) -> dict[str, "Dataset"]:
        """Random parts that share no sample and cover the dataset: `split(train=0.8, val=0.2)`.

        The parts depend on the whole dataset. After a file is added or removed they are drawn
        anew, and samples that were trained on can land in "val". So while a model is in training,
        leave bad files where they are and use `on_error`, or filter each part after the split.

        Args:
            seed: The same seed gives the same parts on any machine.
            by: A field, or a value for each sample, such as a patient's id. Samples with one
                value stay together, so the sizes are only as near to the fractions as that allows.
            stratify: A field, or a value for each sample, such as the label. Each value is then
                divided by the fractions on its own.
            **fractions: The share of each part, by its name. They must add up to 1.

        Returns:
            A dataset for each name, with its samples in their original order.

        Examples:
            >>> parts = al.image_folder("photos").split(train=0.75, val=0.25, stratify="label")
            >>> len(parts["train"]), parts["val"].column("label").tolist()
            (9, [0, 1, 2])
        """
        groups, strata = (
            field_values(self, v) if isinstance(v, str) else v for v in (by, stratify)
        )
        parts = split_rows(self._size, fractions, check_integer("seed", seed), groups, strata)
        return {name: self.subset(rows) for name, rows in parts.items()}

    def with_defaults(self, **options: Any) -> "Dataset":
        """Attach loader arguments, such as a batch size, to the dataset.

        Args:
            **options: Arguments of `al.Loader`. Those given to the loader itself take precedence.

        Examples:
            >>> len(al.Loader(al.image_folder("photos").with_defaults(batch_size=4)))
            3
        """
        defaults = override(self.defaults, options)
        return Dataset(self.source, (self._reader.pipeline,), defaults, self._reader.options)

    def cache(self, folder: str | os.PathLike[str], max_bytes: int | None = None) -> "Dataset":
        """Keep copies of the images that are quicker to decode. The batches stay the same.

        Each image is stored in tiles when it is first read. Later epochs, other ranks and other
        runs then decode only the tiles under each crop.

        Args:
            folder: Where to keep the copies, best on a local disk.
            max_bytes: The size at which the cache stops growing. By default it stops when a tenth
                of the disk is left.

        Examples:
            >>> al.image_folder("photos").cache("tiles")[0]["image"].shape
            (40, 70, 3)
        """
        return self._cached(ImageCache(folder, max_bytes))

    @property
    def classes(self) -> list[str]:
        """The name of each label, in order, where the source has them."""
        if self.source.classes is None:
            raise AttributeError(
                f"{self.source!r} has no class names. "
                "Open it with classes=, if its source takes that."
            )
        return list(self.source.classes)

    @property
    def category_ids(self) -> np.ndarray:
        """For each label, the id of its category in COCO's files: `data.category_ids[labels]`."""
        found = [each.source.category_ids for each in self._reader.walk() if not each.parts]
        if found[0] is None or any(each != found[0] for each in found):
            raise AttributeError(
                f"{self.source!r} has no one list of category ids. Only coco_detection gives them, "
                "and datasets that are joined must have the same ones."
            )
        return np.array(found[0])

    def locate(self, index: int) -> str:
        """Where a sample comes from: its file or record, or else its source and its index there.

        Args:
            index: The sample's position in the dataset.

        Examples:
            >>> al.image_folder("photos").locate(0)
            '...photos/ant/000.jpg'
        """
        leaf, there = self._reader.origin(self._checked(index))
        return leaf.source.locate(there) or f"{leaf.source!r}[{there}]"

    def _with_transforms(self, transforms: Iterable[TransformLike]) -> "Dataset":
        """The same source, read in the same way, under other transforms."""
        return Dataset(self.source, transforms, self.defaults, self._reader.options)

    def _checked(self, index: Any) -> int:
        if isinstance(index, str):
            raise TypeError(f"data[i] is one sample. For a field of all, use column({index!r}).")
        if isinstance(index, slice) or np.ndim(index):
            raise TypeError(f"data[i] is one sample. For several, use subset({index!r:.60}).")
        if not -self._size <= operator.index(index) < self._size:
            raise IndexError(f"Index {index} is outside a dataset of {self._size} samples.")
        return operator.index(index) % self._size

    def _finished(self, index: int, key: int, context: Context) -> Sample:
        if self._reader.is_remote and not ENCLOSING.get():
            forget_files()  # A batch that failed leaves the rest of its files waiting.
        with self._reader.keep_globals():
            return for_user(self._reader.load(index, key, context))

    def _declared_from_start(self, kinds: Mapping[str, Kind]) -> "Dataset":
        """The same dataset, with these kinds declared on its sources, before any renames."""
        for step in reversed(self._reader.pipeline.transforms):
            effects = step.effects()
            gone = effects.renames.keys() - effects.renames.values()
            kinds = {effects._name_before(n): kind for n, kind in kinds.items() if n not in gone}
        if self._reader.view is not None:
            view = self._reader.view.with_parts(lambda part: part._declared_from_start(kinds))
            return Dataset(view, [self._reader.pipeline], self.defaults)
        options = replace(self._reader.options, kinds={**self._reader.options.kinds, **kinds})
        return Dataset(
            self.source.with_kinds(kinds), [self._reader.pipeline], self.defaults, options
        )

    def _cached(self, cache: ImageCache) -> "Dataset":
        """The same dataset, whose sources read through `cache` unless they have one already."""
        if self._reader.view is None:
            options = replace(self._reader.options, cache=cache)
            return Dataset(self.source, [self._reader.pipeline], self.defaults, options)
        view = self._reader.view.with_parts(
            lambda p: p if p._reader.options.cache else p._cached(cache)
        )
        return Dataset(view, [self._reader.pipeline], self.defaults)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join datasets, one after another. Each keeps its own transforms.

    Args:
        datasets: The datasets, in order.

    Examples:
        >>> data = al.concat([al.wrap(range(2), "x"), al.wrap(range(3), "x")])
        >>> data.column("x").tolist()
        [0, 1, 0, 1, 2]
    """
    parts = tuple(datasets)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise TypeError("Expected a list of datasets. Turn other sources into one with wrap().")
    return Dataset(Concat(parts))
