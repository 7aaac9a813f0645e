"""Collating what differs in length between samples: lists of images, and per-token fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anyloader._batch.collate import Collator, Mismatch
from anyloader._core.errors import PipelineError
from anyloader._core.trees import IGNORED, Allocate, Sample, Several, sequence_length
from anyloader._media.conversion import for_user
from anyloader._media.pixels import Pixels

# The usual fields of tokens, each with its mask. Other fields of their length are padded alike.
_TOKEN_FIELDS = {"tokens": "mask", "input_ids": "attention_mask"}


def is_uneven(sample: Sample) -> bool:
    """Whether it has tokens or a list of images, so that a `SequenceCollator` is needed."""
    return any(name in _TOKEN_FIELDS or isinstance(v, Several) for name, v in sample.items())


class SequenceCollator:
    """A collator that keeps lists and per-token fields aside until it knows all their lengths.

    Args:
        rest: Collates the other fields.
        per_token: By default, the first sample's tokens and its other fields of their length.
        decodes_at_once: Whether `put` decodes, so that a bad file shows whose it is.
    """

    def __init__(
        self, rest: Collator, per_token: Sequence[str] | None, decodes_at_once: bool
    ) -> None:
        self._rest, self._given, self._decodes_at_once = rest, per_token, decodes_at_once
        self._per_token: Sequence[str] = ()
        self.held: list[Sample] = [{}] * rest.rows
        self.has_lists = False

    def put(self, place: int, sample: Sample) -> None:
        if not place:
            self._per_token = self._given or _like_tokens(sample)
        held: Sample = {}
        rest: Sample = {}
        for name, value in sample.items():
            is_list = isinstance(value, Several)
            (held if is_list or name in self._per_token else rest)[name] = value
            self.has_lists |= is_list
        self.held[place] = for_user(held) if self._decodes_at_once else held
        self._rest.put(place, rest)

    def overflows(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether the samples in it have more pictures than it has slots."""
        shares = [
            max(
                (len(v) / v.slots for v in held.values() if isinstance(v, Several) and v.slots),
                default=0,
            )
            for held in self.held
        ]
        return np.bincount(rows, shares) > 1 + 1e-9

    def rest(self) -> Sample:
        return self._rest.finish()

    def column(self, name: str) -> list[Any]:
        """A per-token field of every sample."""
        for place, held in enumerate(self.held):
            if name not in held:
                raise Mismatch("this field", None, (0, place), (name,))
        return [held[name] for held in self.held]

    def finish(self, is_shared: bool) -> Sample:
        """The batch, with a row for each sample and per-token fields padded to the longest.

        `is_shared` means that other processes hold rows of the same array, as in JAX.
        """
        batch, count = self.rest(), len(self.held)
        columns = {name: self.column(name) for name in self._per_token}
        lengths = {name: list(map(sequence_length, each)) for name, each in columns.items()}
        lead = next(iter(columns), "")
        for name, values in columns.items():
            own: list[Any] = lengths[name]
            if own != lengths[lead] or None in own or len(set(own)) == 1:
                batch |= self._stacked(name, values)
                continue
            if is_shared:
                raise PipelineError(
                    f"The rows of {lead!r} differ in length, and JAX's processes must agree on one "
                    "shape. Pad them in the pipeline, or pass order=al.PackedSequences(length)."
                )
            places = np.arange(count), np.zeros(count, int), np.array(own)
            fill = IGNORED if name == "labels" else 0
            batch[name] = lay_out(
                name, values, *places, (count, max(own)), fill, self._rest.allocate
            )
            if name == lead and not columns.keys() & _TOKEN_FIELDS.values():
                mask = np.arange(max(own)) < places[2][:, None]
                batch.setdefault(_TOKEN_FIELDS[lead], mask.astype(np.int64))
        return batch | self.lists(np.arange(count), count, is_shared)

    def _stacked(self, name: str, values: list[Any]) -> Sample:
        plain = Collator(len(values), self._rest.allocate)
        for place, value in enumerate(values):
            try:
                plain.put(place, {name: value})
            except Mismatch as mismatch:
                mismatch.rows = 0, place
                raise
        return plain.finish()

    def lists(
        self, rows: np.ndarray, count: int, is_shared: bool, segments: np.ndarray | None = None
    ) -> Sample:
        """Collate the lists of pictures into a batch of `count` rows.

        `rows` has the row of each sample, or -1 for one that is left out. In a packed batch,
        `segments` has each sample's number within its row.
        """
        batch: Sample = {}
        found = (n for held in self.held for n, v in held.items() if isinstance(v, Several))
        for name in dict.fromkeys(found) if self.has_lists else ():
            lists = {p: held[name] for p, held in enumerate(self.held) if name in held}
            places = np.array([p for p, each in lists.items() if rows[p] >= 0 for _ in each], int)
            items = [item for p, each in lists.items() if rows[p] >= 0 for item in each]
            first, owners = next(iter(lists.values())), rows[places]
            shape: tuple[int, ...]
            at: tuple[Any, ...]
            if (slots := first.slots) is None:
                if is_shared:
                    raise PipelineError(
                        f"The list {name!r} cannot be sharded over JAX processes. Give every row "
                        "one number of images with T.ListImages(count)."
                    )
                shape, at = (len(items),), (np.arange(len(items)),)
                batch[f"{first.group}_row"] = owners
            else:
                shape, at = (
                    (count, slots),
                    (owners, np.arange(len(items)) - owners.searchsorted(owners)),
                )
                if at[-1].max(initial=0) >= slots:
                    most = at[-1].max() + 1
                    raise PipelineError(
                        f"A row has {most} of {name!r}. Give ListImages a count of at least {most}."
                    )
                batch[f"{first.group}_mask"] = mask = np.zeros(shape, bool)
                mask[at] = True
            if segments is not None:
                batch[f"{first.group}_segment"] = numbers = np.zeros(shape, np.int64)
                numbers[at] = segments[places]
            model = items[0] if items else first[0] if first else first.blank
            if model is None and slots:
                raise PipelineError(
                    f"This batch has no {name!r} from which to take the shape of its empty slots. "
                    "Resize them all to one size, so that the shape is known."
                )
            model = np.empty((0, 0, 3), np.uint8) if model is None else model
            batch[name] = out = self._rest.allocate((*shape, *model.shape), model.dtype)
            if slots:
                out[~mask] = 0
            for item, place, *where in zip(items, places.tolist(), *at, strict=True):
                if (item.shape, item.dtype) != (model.shape, model.dtype):
                    described = f"shape {model.shape} and dtype {model.dtype}"
                    raise Mismatch(described, item, (int(places[0]), place), (name,))
                _write(item, out[(*where, ...)])
        return batch


def lay_out(
    name: str,
    values: list[Any],
    rows: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    shape: tuple[int, int],
    fill: int,
    allocate: Allocate,
) -> np.ndarray:
    """Write each value into its row from its start, in a new array that is filled with `fill`.

    `shape` gives the rows and their length. Any further axes are those of the values.
    """
    arrays = [each if isinstance(each, Pixels) else np.asarray(each) for each in values]
    first = int(lengths.argmax())  # An empty list has no dtype of its own.
    form = arrays[first].shape[1:], arrays[first].dtype
    dtype = np.dtype(np.int64) if fill < 0 and form[1].kind == "u" else form[1]
    out = allocate((*shape, *form[0]), dtype)
    out[...] = fill
    places = zip(arrays, rows.tolist(), starts.tolist(), lengths.tolist(), strict=True)
    for place, (array, row, start, length) in enumerate(places):
        if length and (array.shape[1:], array.dtype) != form:
            described = f"rows of shape {form[0]} and dtype {form[1]}"
            raise Mismatch(described, array, (first, place), (name,))
        if length:
            _write(array, out[row, start : start + length])
    return out


def _write(value: np.ndarray | Pixels, out: np.ndarray) -> None:
    if isinstance(value, Pixels):
        value.render(out)
    else:
        out[...] = value


def _like_tokens(sample: Mapping[str, Any]) -> list[str]:
    for lead in _TOKEN_FIELDS:
        if (length := sequence_length(sample.get(lead))) is not None:
            others = (n for n, v in sample.items() if n != lead and not isinstance(v, Pixels))
            return [lead, *(name for name in others if sequence_length(sample[name]) == length)]
    return []
