"""Transforms in sequence, each with draws of its own."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

from anyloader._core.randomness import Rng, make_key, seed_globals
from anyloader._core.trees import Sample
from anyloader._media.pixels import time_pixels
from anyloader.transforms._after_mixing import MixingRecord
from anyloader.transforms._base import Effects, Transform
from anyloader.transforms._functions import Function

TransformLike = Transform | Callable[..., Any]
# Keeps the global generators' seeds apart from a transform's own draws.
_FOR_GLOBALS = make_key("globals")


class Compose(Transform):
    """Apply transforms, or functions of a sample, one after another.

    A transform's draws are keyed by its class, and by how many of that class came before it. So
    adding a different transform, or nesting in another `Compose`, changes no draw.

    Args:
        transforms: The steps, in order. Lists among them are flattened.
        earlier: For datasets: the pipelines that a sample may have been through before this one.

    Examples:
        >>> T.Compose([T.Resize(32), T.CenterCrop(32), T.ChannelsFirst()])(image).shape
        (3, 32, 32)
    """

    def __init__(
        self, transforms: Iterable[TransformLike], *, earlier: Sequence["Compose"] = ()
    ) -> None:
        self.transforms = tuple(_flatten(transforms))
        self._counts: Counter[str] = reduce(operator.or_, (e._counts for e in earlier), Counter())
        self._mixing: MixingRecord = MixingRecord(each._mixing for each in earlier)
        self._salted = []
        for each in self.transforms:
            name = type(each).__name__
            stage = repr(each)[:60] if each._runs_user_code and not each._is_users_class else name
            self._salted.append((each, make_key(name, self._counts[name]), stage))
            self._counts[name] += 1
            self._mixing.add(each)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        key, context, rng_type = rng.bits(), rng.context, type(rng)
        stopwatch = context.stopwatch
        outer = stopwatch.stage
        for each, salt, stage in self._salted:
            stopwatch.enter(stage)
            if each._is_users_class:
                seed_globals(key ^ salt ^ _FOR_GLOBALS)
            if each._uses_pixels or each._runs_user_code:
                time_pixels(sample, stopwatch)
            sample = each.transform(sample, rng_type(key ^ salt, context))
        stopwatch.enter(outer)
        return sample

    def effects(self) -> Effects:
        return Effects._of_all(self.transforms, draws=False)

    def _children(self) -> tuple[Transform, ...]:
        return self.transforms

    def __repr__(self) -> str:
        return f"Compose({list(self.transforms)})"


def _flatten(steps: Iterable[TransformLike]) -> Iterator[Transform]:
    for step in steps:
        if isinstance(step, Compose):
            yield from step.transforms
        elif isinstance(step, list | tuple):
            yield from _flatten(step)
        else:
            yield step if isinstance(step, Transform) else Function(step)
