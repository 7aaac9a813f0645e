"""How many tokens the text of every sample of a dataset has."""

from collections.abc import Iterator
from contextlib import suppress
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
from anyloader._dataset.jobs import read_samples
from anyloader._storage.index import Index, cached_index
from anyloader._text.encoders import NeMo
from anyloader.transforms._base import Effects, Transform
from anyloader.transforms._text.captions import flat_texts
from anyloader.transforms._text.tokens import Tokenize

_TEXTS_AT_ONCE = 4096


class _TextPath(NamedTuple):
    """How a stored field becomes the text that is tokenized."""

    stored: str | None  # None if a user's function is in the way.
    edits: list[tuple[Transform, str]]  # Each with the name that the text has there.
    picks: Effects | None  # Of the step that chooses one of several captions.
    is_exact: bool  # Whether nothing else can change the text.


def token_counts(data: Dataset, field: str | None) -> tuple[np.ndarray, bool]:
    """How many tokens each sample's text has, and whether it is certain never to have more."""
    certain = True

    def read(leaf: Dataset, steps: Steps) -> np.ndarray:
        nonlocal certain
        if (at := follower_place(steps, "length", field)) is None:
            raise PipelineError(
                f"LengthBuckets finds no Tokenize for the samples of {leaf.source!r}."
            )
        tokenize = cast(Tokenize, steps[at])

        def counts(sample: Sample) -> np.ndarray:
            return (
                sample[tokenize.lengths] if tokenize.lengths else sample[str(tokenize.mask)].sum(-1)
            )

        name, edits, picks, is_exact = _text_path(tokenize.field, steps[:at])
        first_only = picks is not None and not picks.draws
        certain &= is_exact
        if name is None or (column := stored_column(leaf, name)) is None:
            certain &= picks is None or first_only
            certain &= not leaf.source.runs_user_code
            tokenized, rows = leaf._with_transforms(steps[: at + 1]), np.arange(len(leaf))
            longest = read_samples(tokenized, rows, lambda s: counts(s).max(initial=0), 0, True)
            return np.array(longest, np.int32)

        def count(values: list[Any]) -> np.ndarray:
            texts = [_texts(each)[: 1 if first_only else None] or [""] for each in values]
            flat = list(chain.from_iterable(texts))
            for step, its_field in edits:
                flat = step.transform({its_field: flat}, Rng(0))[its_field]
            found = counts(tokenize.transform({tokenize.field: flat}, Rng(0)))
            starts = np.cumsum([0, *map(len, texts)])[:-1]
            return np.maximum.reduceat(found, starts).astype(np.int32)

        def chunks() -> Iterator[list[Any]]:
            for start in range(0, len(column), _TEXTS_AT_ONCE):
                chunk = column[start : start + _TEXTS_AT_ONCE]
                yield chunk.tolist() if isinstance(chunk, np.ndarray) else list(chunk)

        if len(column) <= _TEXTS_AT_ONCE:
            return count(next(chunks())) if len(column) else np.zeros(0, np.int32)
        # A cache key cannot describe users' code.
        if isinstance(tokenize.tokenizer._encoder, NeMo):
            return np.concatenate([*map(count, chunks())])
        model = fingerprint(tokenize.tokenizer)
        key = digest(edits, tokenize, model, first_only, *map(digest, chunks()))
        return cached_index(
            "tokens2", key, lambda _: Index({"counts": np.concatenate([*map(count, chunks())])})
        ).arrays["counts"]

    return gather(data, read), certain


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
