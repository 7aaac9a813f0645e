"""How many tokens the text of every sample of a dataset has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np

from anyloader._core.digest import digest, fingerprint
from anyloader._core.errors import PipelineError
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader._dataset.column_scans import (
    Steps,
    follower_place,
    gather,
    is_function,
    stored_column,
)
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.jobs import Reading
from anyloader._jobs.job import IF_WORTH_IT, Job, JobWorkers, RowWork
from anyloader._storage.index import Index, cached_index
from anyloader._text.encoders import NeMo
from anyloader._workers.work import Heartbeat
from anyloader.transforms._base import Effects, Transform
from anyloader.transforms._text.captions import flat_texts
from anyloader.transforms._text.tokens import Tokenize

_TEXTS_AT_ONCE = 4096
_TITLE = "Counting tokens"


class _TextPath(NamedTuple):
    """How a stored field becomes the text that is tokenized."""

    stored: str | None  # The field's name, or None if a user's function may change it.
    edits: list[tuple[Transform, str]]  # The steps that edit it, each with the field's name there.
    picks: Effects | None  # Those of the step that chooses one of several captions, if any.
    is_exact: bool  # Whether nothing else can change the text.


@dataclass(frozen=True)
class _Counting(RowWork[np.ndarray]):
    """Counts the tokens of a stored column of texts, many at a time, without loading samples."""

    column: Sequence[Any] | np.ndarray
    edits: list[tuple[Transform, str]]
    tokenize: Tokenize
    first_only: bool  # Whether only the first of a sample's several texts is ever used.
    key: str | None = None  # A digest of all the above, once that is known.
    fewest_rows = _TEXTS_AT_ONCE

    def __len__(self) -> int:
        return len(self.column)

    def describe(self, index: int) -> str:
        return f"text {index}"

    def inputs(self) -> object:
        return self.key or self

    def stored(self, start: int, stop: int) -> list[Any]:
        chunk = self.column[start:stop]
        return chunk.tolist() if isinstance(chunk, np.ndarray) else list(chunk)

    def do(self, rows: range, heartbeat: Heartbeat) -> np.ndarray:
        starts = rows[::_TEXTS_AT_ONCE]
        return np.concatenate([self.count(at, min(at + starts.step, rows.stop)) for at in starts])

    def count(self, start: int, stop: int) -> np.ndarray:
        """For each of these samples, the tokens of its longest text."""
        most = 1 if self.first_only else None
        texts = [_texts(each)[:most] or [""] for each in self.stored(start, stop)]
        flat = list(chain.from_iterable(texts))
        for step, its_field in self.edits:
            flat = step.transform({its_field: flat}, Rng(0))[its_field]
        found = _counts(self.tokenize, self.tokenize.transform({self.tokenize.field: flat}, Rng(0)))
        starts = np.cumsum([0, *map(len, texts)])[:-1]
        return np.maximum.reduceat(found, starts).astype(np.int32)


def token_counts(
    data: Dataset, field: str | None, workers: JobWorkers = IF_WORTH_IT
) -> tuple[np.ndarray, bool]:
    """How many tokens each sample's text has, and whether it is certain never to have more."""
    certain = True

    def read(leaf: Dataset, steps: Steps) -> np.ndarray:
        nonlocal certain
        if (at := follower_place(steps, "length", field)) is None:
            raise PipelineError(
                f"LengthBuckets finds no Tokenize for the samples of {leaf.source!r}."
            )
        tokenize = cast(Tokenize, steps[at])
        name, edits, picks, is_exact = _text_path(tokenize.field, steps[:at])
        first_only = picks is not None and not picks.draws
        certain &= is_exact
        if name is None or (column := stored_column(leaf, name)) is None:
            certain &= picks is None or first_only
            certain &= not leaf.source.runs_user_code
            tokenized, longest = leaf._with_transforms(steps[: at + 1]), partial(_most, tokenize)
            reading = Reading(tokenized, range(len(leaf)), longest, bad=0, draws_alike=True)
            return np.array(reading.values(_TITLE, workers), np.int32)
        return _column_counts(_Counting(column, edits, tokenize, first_only), workers)

    return gather(data, read), certain


def _column_counts(counting: _Counting, workers: JobWorkers) -> np.ndarray:
    def count_all(counting: _Counting) -> np.ndarray:
        with Job(counting, _TITLE) as job:
            return np.concatenate([counts for _, counts in job.results(workers)])

    size, tokenize = len(counting), counting.tokenize
    if size <= _TEXTS_AT_ONCE:
        return counting.count(0, size) if size else np.zeros(0, np.int32)
    if isinstance(tokenize._tokenizer._encoder, NeMo):  # A cache key cannot describe users' code.
        return count_all(counting)
    texts = (counting.stored(at, at + _TEXTS_AT_ONCE) for at in range(0, size, _TEXTS_AT_ONCE))
    model = fingerprint(tokenize._tokenizer)
    key = digest(counting.edits, tokenize, model, counting.first_only, *map(digest, texts))
    keyed = replace(counting, key=key)
    return cached_index("tokens2", key, lambda _: Index({"counts": count_all(keyed)})).arrays[
        "counts"
    ]


def _counts(tokenize: Tokenize, sample: Sample) -> np.ndarray:
    """The length of each text of a tokenized sample."""
    return sample[tokenize.lengths] if tokenize.lengths else sample[str(tokenize.mask)].sum(-1)


def _most(tokenize: Tokenize, sample: Sample) -> int:
    return int(_counts(tokenize, sample).max(initial=0))


def _texts(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    with suppress(ValueError):  # A bad sample raises later, in its batch.
        return flat_texts(value, "text")[0]
    return []


def _text_path(name: str, steps: Steps) -> _TextPath:
    edits: list[tuple[Transform, str]] = []
    picks, is_exact = None, True
    for step in reversed(steps):
        effects = step.effects()
        if effects.picks and effects.picks[1] == name:
            name, picks = effects.picks[0], effects
        elif not effects._may_write(name):
            name = effects._name_before(name)
        elif is_function(step):
            return _TextPath(None, [], None, False)
        elif step._columnar and effects.reads == effects.writes == (name,):
            edits.insert(0, (step, name))
        else:
            is_exact = False
    return _TextPath(name, edits, picks, is_exact)
