"""Buckets: every step holds samples of like length or like shape, on all ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.context import StepChoices
from anyloader._core.errors import check_integer
from anyloader._core.randomness import Rng
from anyloader._dataset.column_scans import field_values, find_follower
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.order import Order, bind
from anyloader._jobs.job import IfWorthIt, JobWorkers
from anyloader._orders.batch_interleave import BatchInterleave
from anyloader._orders.image_sizes import image_sizes
from anyloader._orders.shares import Shares
from anyloader._orders.strategies import SizeProportional
from anyloader._orders.sub_schedules import SubSchedule, member_seed
from anyloader._orders.token_counts import token_counts
from anyloader._orders.weighted import SystematicSampling
from anyloader.sampler.orders import Plain, Schedule, Setting
from anyloader.transforms._image.buckets import nearest_shape, sorted_shapes
from anyloader.transforms._text.tokens import Tokenize

# A bucket with fewer samples may have no good one to stand in for a bad one. So some of its
# substitutes come from other buckets.
_SUBSTITUTES = 32


class Bucket(NamedTuple):
    name: str
    choices: StepChoices
    scale: int = 1  # Its batches are this many times the loader's.


class Bucketed(BatchInterleave):
    """The schedule of a bucket order: the steps of all buckets, shuffled together."""

    def __init__(self, setting: Setting, members: Sequence[SubSchedule], only_grows: bool) -> None:
        super().__init__(setting, members, [member.name for member in members], SizeProportional())
        self._only_grows = only_grows

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"order": "buckets", "buckets": ", ".join(self._menu.names)}

    def substitute(self, index: int, rng: Rng) -> int:
        members = self._members
        own = next(n for n, member in enumerate(members) if member.place(index) is not None)
        if len(members[own].rows) < _SUBSTITUTES and rng.below(4) == 0:
            rows = members[rng.below(own + 1 if self._only_grows else len(members))].rows
            index = int(rows[0])
        return super().substitute(index, rng)


@dataclass(frozen=True, eq=False, kw_only=True)
class Buckets(ABC):
    """The base of the bucket orders. Samples keep any weights that `within` or a mix gives."""

    within: Order | None = None
    # Whether a sample fits the buckets after its own, but not those before it.
    _only_grows: ClassVar[bool] = False

    @abstractmethod
    def _sort(self, data: Dataset, workers: JobWorkers) -> tuple[list[Bucket], np.ndarray]:
        """The buckets, sorted so that similar ones are neighbours, and each sample's bucket."""

    def schedule(self, data: Dataset, setting: Setting) -> Bucketed:
        buckets, numbers = self._sort(data, IfWorthIt(setting.workers))
        inner = bind(data, setting, self.within)
        if not inner._has_equal_steps:
            raise ValueError(
                f"Buckets cannot follow the order {inner.identity()['order']!r}, because its steps "
                "differ in size. Use one of the two."
            )
        weights = inner.weights()
        if weights is None:
            counts = np.bincount(numbers, minlength=len(buckets))
        else:
            shares = np.bincount(numbers, weights, len(buckets))
            counts = np.maximum(Shares(shares.tolist()).counts(inner.samples(0)), shares > 0)
        if setting.batching.last_batch == "drop":
            numbers = self._merge_small(buckets, counts, setting.batching.size)[numbers]
        members = []
        for number in np.flatnonzero(counts).tolist():
            bucket, rows = buckets[number], np.flatnonzero(numbers == number)
            batching = replace(setting.batching, size=setting.batching.size * bucket.scale)
            own = replace(
                setting, size=len(rows), seed=member_seed(setting, number), batching=batching
            )
            schedule: Schedule = (
                Plain(own)
                if weights is None
                else SystematicSampling(own, weights[rows], int(counts[number]))
            )
            members.append(SubSchedule(f"bucket {bucket.name}", schedule, rows, bucket.choices))
        always_shuffled = isinstance(inner, SystematicSampling)
        setting = replace(setting, shuffle=setting.shuffle or always_shuffled)
        return Bucketed(setting, members, self._only_grows)

    def _merge_small(self, buckets: list[Bucket], counts: np.ndarray, size: int) -> np.ndarray:
        """For each bucket, the one that takes its samples. Usually that is the bucket itself.

        A bucket that cannot fill one batch would be dropped in every epoch, so it joins its
        neighbour. `counts` is changed in place to match.
        """
        targets = np.arange(len(buckets))
        while len(filled := np.flatnonzero(counts).tolist()) > 1:
            small = [at for at, n in enumerate(filled) if counts[n] < size * buckets[n].scale]
            if not small:
                break
            old, *others = filled[small[0] :]
            new = others[0] if others else filled[-2]
            if self._only_grows and new < old:
                old, new = new, old
            targets[targets == old] = new
            counts[new], counts[old] = counts[new] + counts[old], 0
        return targets


@dataclass(frozen=True, eq=False)
class LengthBuckets(Buckets):
    """An order that fills each step with texts of like length, so that little of it is padding.

    Each sample goes to the shortest length that it fits, or else to the longest.

    Args:
        lengths: The length of each bucket. By default, the `padding` of the pipeline's `Tokenize`.
        sizes: Each sample's length, or the name of a field that holds it. By default that
            `Tokenize` measures the texts.
        field: The text to measure, if several are tokenized.
        scale_batch: Whether a bucket n times shorter than the longest gets n times the rows.
        within: An order, such as `ClassBalanced()`, that decides how often each sample comes.

    Examples:
        >>> texts = al.from_arrays({"text": ["a dog", "a dog a cat", "a cat"]})
        >>> data = texts.map(T.Tokenize("tokenizer.json", 8, padding=[4, 8]))
        >>> [batch["tokens"].shape for batch in al.Loader(data, 2, order=al.LengthBuckets())]
        [(2, 4), (1, 8)]
    """

    lengths: Sequence[int] | None = None
    _: KW_ONLY
    sizes: ArrayLike | str | None = None
    field: str | None = None
    scale_batch: bool = False
    _only_grows = True

    def _sort(self, data: Dataset, workers: JobWorkers) -> tuple[list[Bucket], np.ndarray]:
        tokenize = cast(Tokenize | None, find_follower(data, "length", self.field))
        stage = tokenize._batch_stage() if tokenize else None
        declared = stage.widths if stage else None
        if (self.sizes is None and not stage) or not (self.lengths or declared):
            raise ValueError(
                "LengthBuckets needs a T.Tokenize whose padding is a list of lengths, such as "
                "padding=[16, 32, 64], or else its own lengths and sizes."
            )
        given = self.lengths or declared or ()
        lengths = sorted({check_integer("Each of lengths", each, 1) for each in given})
        if self.sizes is None:
            sizes, certain = token_counts(data, self.field, workers)
        else:
            sizes, certain = _given_sizes(data, self.sizes, (), workers), False
        buckets = []
        for length in lengths:
            # Where every text is certain to fit, no rank needs to look at the others' rows.
            fits = tokenize.tokens if certain and tokenize and tuple(lengths) == declared else None
            scale = lengths[-1] // length if self.scale_batch else 1
            buckets.append(Bucket(str(length), StepChoices(length=length, fitting=fits), scale))
        return buckets, np.searchsorted(lengths[:-1], sizes)


@dataclass(frozen=True, eq=False)
class AspectBuckets(Buckets):
    """An order that fills each step with images of like aspect ratio.

    Each image goes to the shape whose aspect ratio is nearest its own. `T.ResizeToBucket` then
    gives it that shape.

    Args:
        shapes: The (height, width) of each bucket. By default, those of the `ResizeToBucket`.
        sizes: Each sample's (height, width) as an array (samples, 2), or the names of those two
            fields. By default they are read from the files' headers.
        field: The image to measure, if there are several.
        within: An order, such as `ClassBalanced()`, that decides how often each sample comes.

    Examples:
        >>> data = al.image_folder("photos").map(T.ResizeToBucket([(16, 16), (16, 32)]))
        >>> loader = al.Loader(data, 12, order=al.AspectBuckets(), num_workers=0)
        >>> [batch["image"].shape for batch in loader]
        [(3, 16, 16, 3), (9, 16, 32, 3)]
    """

    shapes: Sequence[Sequence[int]] | None = None
    _: KW_ONLY
    sizes: ArrayLike | str | None = None
    field: str | None = None

    def _sort(self, data: Dataset, workers: JobWorkers) -> tuple[list[Bucket], np.ndarray]:
        resize = find_follower(data, "shape", self.field)
        if not (given := self.shapes or (resize and resize._bucket_shapes())):
            raise ValueError("AspectBuckets needs shapes, or a T.ResizeToBucket in the pipeline.")
        shapes = sorted_shapes(given)
        if self.sizes is None:
            resized = (resize and resize.effects().reads) or (None,)
            sizes = image_sizes(data, self.field or resized[0], workers)
        else:
            sizes = _given_sizes(data, self.sizes, (2,), workers)
        readable = (sizes > 0).all(1)
        numbers = nearest_shape(shapes, *np.maximum(sizes, 1).T)
        # An unreadable file goes to the largest bucket, which has the most substitutes for it.
        numbers[~readable] = np.bincount(numbers[readable], minlength=1).argmax()
        return [
            Bucket("{}x{}".format(*shape), StepChoices(shape=shape)) for shape in shapes
        ], numbers


def _given_sizes(
    data: Dataset, given: Any, shape: tuple[int, ...], workers: JobWorkers
) -> np.ndarray:
    if isinstance(given, str):
        given = field_values(data, given, workers)
    elif isinstance(given, list | tuple) and given and isinstance(given[0], str):
        given = np.stack([field_values(data, name, workers) for name in given], 1)
    sizes = np.asarray(given, np.float64)
    if sizes.shape != (len(data), *shape):
        raise ValueError(f"sizes must have the shape {(len(data), *shape)}, not {sizes.shape}.")
    if (wrong := np.argwhere(~np.isfinite(sizes))).size:
        raise ValueError(
            f"{data._reader.describe(int(wrong[0, 0]))} has no size. Give it a number in sizes=, "
            "or leave sizes= out to have it measured."
        )
    return sizes
