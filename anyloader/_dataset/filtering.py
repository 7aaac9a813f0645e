"""Finding the samples that pass a user's test."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from anyloader._core.errors import BadSampleError, PipelineError, suggest
from anyloader._core.trees import PLAIN_TYPES, Sample, read_field
from anyloader._dataset.column_scans import holding_fields
from anyloader._dataset.jobs import Reading
from anyloader._jobs.job import JobWorkers
from anyloader._media.conversion import for_user
from anyloader._media.pixels import Pixels

if TYPE_CHECKING:
    from anyloader._dataset.dataset import Dataset

Test = Callable[[Mapping[str, Any]], Any]
_BAD = -1  # In place of the answer for a sample that cannot be read.
_MOST_NAMED = 5

logger = logging.getLogger("anyloader")


class _OnDemand(Mapping[str, Any]):
    """A sample whose images are decoded only if they are asked for. Dots reach into dicts."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def __getitem__(self, name: str) -> Any:
        try:
            value = read_field(self._sample, name)
        except KeyError:
            raise KeyError(f"The sample has no {name!r}. {suggest(name, self._sample)}") from None
        if isinstance(value, Pixels) and name in self._sample:
            value = self._sample[name] = value.render()
        return value if type(value) in PLAIN_TYPES else for_user(value)

    def __contains__(self, name: object) -> bool:
        return name in self._sample

    def __iter__(self) -> Iterator[str]:
        return iter(self._sample)

    def __len__(self) -> int:
        return len(self._sample)


def passing(
    data: Dataset,
    test: Test,
    fields: str | Sequence[str] | None,
    workers: JobWorkers,
    version: str | None,
    skip_bad: bool,
) -> np.ndarray:
    """For each sample, whether it passes."""
    if not callable(test):
        raise TypeError("filter takes a function of a sample. For a mask, use subset(mask).")
    if fields is not None and len(data):
        names = [fields] if isinstance(fields, str) else list(fields)
        data = data.select(holding_fields(data, names) or names)
    strict = Reading(data, range(len(data)), partial(_passes, test), version=version)
    # Any other error may be a mistake in the user's code, which must not cost them good samples.
    reading = replace(strict, bad=_BAD, covers=BadSampleError) if skip_bad else strict
    answers = np.zeros(len(data), np.int8)
    for rows, found in reading.runs("Filtering", workers):
        answers[rows.start : rows.stop] = found
    if len(skipped := np.flatnonzero(answers == _BAD)):
        first = ", ".join(map(reading.describe, skipped[:_MOST_NAMED].tolist()))
        details = f"They begin with {first}. `anyloader check` lists each with its cause."
        if len(skipped) == len(data):
            raise BadSampleError(f"None of the {len(data)} samples can be read. {details}")
        logger.warning("filter left out %d of %d samples. %s", len(skipped), len(data), details)
    return answers > 0


def _passes(test: Test, sample: Sample) -> bool:
    answer = test(_OnDemand(sample))
    if not isinstance(answer, bool) and (isinstance(answer, Mapping) or np.size(answer) != 1):
        raise PipelineError(f"filter's function must return true or false, not {answer!r:.80}.")
    return bool(answer)
