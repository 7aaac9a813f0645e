"""`PackedSequences`: measuring every sample, so that rows can be planned before any is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.context import Context, Packing, StepChoices
from anyloader._core.digest import fingerprint
from anyloader._core.errors import PipelineError, check_integer, is_samples_fault
from anyloader._core.kinds import renamed_field
from anyloader._core.trees import Sample, Several, leaves, sequence_length
from anyloader._dataset.column_scans import Steps, field_values, stored_name
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.jobs import Reading
from anyloader._dataset.order import Order, bind
from anyloader._jobs.job import IfWorthIt, JobWorkers
from anyloader._media.pixels import Pixels
from anyloader._orders.image_sizes import own_file
from anyloader._orders.packed_rows import Costs, PackedRows, ShuffledRows
from anyloader._orders.token_counts import token_counts
from anyloader._storage.index import DependOn, Index, cached_index
from anyloader._storage.retries import retrying
from anyloader.sampler._permutation import permute
from anyloader.sampler.orders import Schedule, Setting
from anyloader.transforms._base import require_field

_PROBES = 64
_UNLIMITED = 1 << 62


@dataclass(frozen=True, eq=False)
class PackedSequences:
    """Each row of a batch holds several whole samples, end to end. Batch sizes count rows.

    Every field with a value for each token is packed alike, into (B, length, ...). Any other
    field, and `index` and `valid`, has a slot for each sample of a row: (B, max_samples, ...).
    Slot k holds segment k + 1. Images come as `T.ListImages` describes. A batch gains:

    | Field | Shape | Holds |
    |---|---|---|
    | `segment_ids` | (B, length) | Each token's sample in its row, from 1, and 0 for padding |
    | `positions` | (B, length) | Each token's place in its sample, from 0 |
    | `cu_seqlens` | (B, max_samples + 1) | int32: 0, and then where each sample ends |
    | `labels` | (B, length) | The tokens, not shifted, with -100 where nothing is to be learnt |

    Args:
        length: The tokens, or patches, in a row. A longer sample is an error.
        field: The field to pack, such as "tokens", "input_ids" or "patches".
        sizes: Each sample's length, or a field that holds it. By default every sample is loaded
            once, without decoding, and the result is cached unless your own code is involved.
        max_samples: The most samples in a row. By default it is enough to keep rows full.
        per_token: The fields to pack along with `field`. By default these are the ones that
            have its length in each of 64 samples, and a later sample that differs is an error.
        within: The order whose samples are packed, such as `Weighted`. A mix keeps its weights.

    Examples:
        >>> data = al.wrap([{"tokens": np.arange(1, n + 1)} for n in (3, 4, 2)])
        >>> next(iter(al.Loader(data, 2, order=al.PackedSequences(5))))["segment_ids"].tolist()
        [[1, 1, 1, 2, 2], [1, 1, 1, 1, 0]]
    """

    length: int
    field: str = "tokens"
    _: KW_ONLY
    sizes: ArrayLike | str | None = None
    max_samples: int | None = None
    per_token: Sequence[str] | None = None
    within: Order | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", check_integer("length", self.length, 1))
        if self.max_samples is not None:
            check_integer("max_samples", self.max_samples, 1)

    def schedule(self, data: Dataset, setting: Setting) -> Schedule:
        """The rows of `data`, under a loader's `setting`."""
        inner = bind(data, setting, self.within)
        if not inner._has_equal_steps:
            raise ValueError(
                f"Rows cannot be packed in the order {inner.identity()['order']!r}. "
                "That order arranges whole steps itself, so use one of the two."
            )
        packing, texts = self._packing(data)
        step = StepChoices(packing=packing)
        probes = _probes(data, step)
        packing = packing._replace(per_token=self._per_token(list(probes.values())))
        lists = [v for sample in probes.values() for v in sample.values() if isinstance(v, Several)]
        max_images = min((each.slots for each in lists if each.slots), default=_UNLIMITED)
        images, workers = np.zeros(len(data), np.uint16), IfWorthIt(setting.workers)
        if self.sizes is not None:
            sizes = self._given_sizes(data, workers)
            if max_images != _UNLIMITED:
                images = self._count_lengths(data, step, workers)[1]
        elif texts and all(texts) and not lists:
            sizes = token_counts(data, texts[0], workers)[0]  # The longest, of several captions.
        else:
            # The samples are measured under other draws than the probes had.
            sizes, images = self._count_lengths(data, step, workers)
            for row, sample in probes.items():
                if self._size(sample) != sizes[row]:
                    raise PipelineError(
                        f"The length of {data._reader.describe(row)} depends on random draws, "
                        "so rows cannot be planned. Pass sizes= with the longest that each can be."
                    )
        for what, counts, most in (
            (self.field, sizes, self.length),
            ("images", images, max_images),
        ):
            if (longest := int(counts.max())) > most:
                raise ValueError(
                    f"{data._reader.describe(int(counts.argmax()))} has {longest} {what}, "
                    f"and a row has room for {most}. Make rows larger, cut samples in the "
                    "pipeline (as max_length does), or leave such samples out with filter()."
                )
        sizes = np.require(sizes, np.int32, ["C", "W"])
        # By default, a row has enough slots for samples of half the 10th percentile's length.
        some = np.sort(sizes[:: len(sizes) // 10_000 + 1])
        slots = self.length // max(int(some[len(some) // 10]) // 2, int(sizes.min()), 1)
        costs = Costs(sizes, images, int(self.max_samples or slots), max_images)
        is_weighted = self.within or (
            data._reader.view is not None and data._reader.view.needs_order
        )
        kind = ShuffledRows if setting.shuffle and not is_weighted else PackedRows
        return kind(inner, packing, costs)

    def _packing(self, data: Dataset) -> tuple[Packing, list[str | None]]:
        """How batches are to be packed, and for each source the text that gives its lengths.

        That is the field which its `Tokenize` reads. It is None where a sample's length cannot be
        found from one text alone.
        """
        origins, names, pad = set(), ["loss_mask", "labels"], 0
        texts: list[str | None] = []
        for steps in _pipelines(data):
            origins.add(origin := stored_name(self.field, steps))
            texts.append(None)
            for at, maker in enumerate(steps):
                if (made := maker._token_fields()) is None or made.tokens != origin:
                    continue
                pad, names = made.pad_id, ["loss_mask", made.labels or "labels"]
                own, *later = (step.effects() for step in steps[at:])
                for effects in later:
                    names = [renamed_field(name, effects.renames) for name in names]
                is_final = not any(effects._may_write(origin) for effects in later)
                if is_final and own.reads and "length" in own.follows:
                    texts[-1] = own.reads[0]
                break
        return Packing(self.length, self.field, frozenset(origins), (), pad, *names), texts

    def _size(self, sample: Sample) -> int:
        value = require_field(sample, self.field, "PackedSequences")
        if (size := sequence_length(value)) is None:
            raise PipelineError(
                f"PackedSequences needs one array or list of numbers in {self.field!r}, not "
                f"{value!r:.60}. Tokenize first, or name another field with field=."
            )
        return size

    def _per_token(self, probes: list[Sample]) -> tuple[str, ...]:
        def fits(name: str) -> bool:
            return all(sequence_length(each.get(name)) == self._size(each) for each in probes)

        others = (name for name in probes[0] if name not in ("image", "video") and fits(name))
        given = [self.per_token] if isinstance(self.per_token, str) else self.per_token
        return tuple(dict.fromkeys([self.field, *(others if given is None else given)]))

    def _given_sizes(self, data: Dataset, workers: JobWorkers) -> np.ndarray:
        given = self.sizes
        sizes = np.asarray(field_values(data, given, workers) if isinstance(given, str) else given)
        if sizes.shape != (len(data),) or sizes.dtype.kind not in "iu" or sizes.min() < 0:
            raise ValueError(f"sizes must be {len(data)} whole numbers from 0 up, not {sizes!r}.")
        return sizes

    def _cost(self, sample: Sample) -> tuple[int, int, list[str]]:
        """A sample's length, its number of images, and the files on which those depend."""
        size = self._size(sample)
        lists = {v.group: len(v) for v in sample.values() if isinstance(v, Several)}
        found = leaves(sample) if lists or isinstance(sample[self.field], Pixels) else ()
        files = (own_file(value) for _, value in found if isinstance(value, Pixels))
        return size, sum(lists.values()), list(filter(None, files))

    def _count_lengths(
        self, data: Dataset, step: StepChoices, workers: JobWorkers
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's length, and its number of images."""

        def fill(found: dict[str, np.ndarray], depend_on: DependOn = lambda _: None) -> Index:
            """Measure the samples that have no length yet."""
            is_left = found["sizes"] < 0
            left = range(len(data)) if is_left.all() else np.flatnonzero(is_left)
            reading = Reading(data, left, self._cost, bad=(-1, 0, []), step=step)
            for run, costs in reading.runs("Measuring lengths", workers):
                rows = np.asarray(left[run.start : run.stop])
                found["sizes"][rows], found["images"][rows], files = zip(*costs, strict=True)
                for location in chain.from_iterable(files):
                    depend_on(location)
            return Index(found)

        found: dict[str, np.ndarray] = {
            "sizes": np.full(len(data), -1, np.int32),
            "images": np.zeros(len(data), np.uint16),
        }
        if not data._reader.runs_user_code:
            key = fingerprint(
                (data.source, data._reader.options, data._reader.pipeline.transforms, step)
            )
            stored = cached_index("lengths1", key, partial(fill, found)).arrays
            found = {name: np.array(stored[name]) for name in found}
        # Samples that could not be read are tried again. One that still fails gets the median
        # length, which leaves room for a substitute.
        sizes, images = fill(found).arrays.values()
        if (is_bad := sizes < 0).any():
            sizes[is_bad] = min(int(np.median(sizes[~is_bad])), self.length)
        return sizes, images


def _pipelines(data: Dataset, later: Steps = ()) -> Iterator[Steps]:
    """For each innermost dataset, the transforms that its samples go through."""
    steps = (*data._reader.pipeline.transforms, *later)
    if (view := data._reader.view) is None:
        yield steps
        return
    for part in view.parts:
        yield from _pipelines(part, steps)


def _probes(data: Dataset, step: StepChoices) -> dict[int, Sample]:
    """A few samples from all over the dataset, by index. Bad ones are passed over here."""
    probes: dict[int, Sample] = {}
    failure: Exception = ValueError(f"PackedSequences finds no samples in {data.source!r}.")
    with data._reader.keep_globals():
        for row in permute(0, len(data), np.arange(min(len(data), 16 * _PROBES))).tolist():
            try:
                probes[row] = retrying(data._reader.load, row, row, Context(step))
            except Exception as error:
                (failure := error).add_note(f"While measuring {data._reader.describe(row)}.")
                if not is_samples_fault(error):
                    raise
            if len(probes) == _PROBES:
                break
    if not probes:
        raise failure
    return probes
