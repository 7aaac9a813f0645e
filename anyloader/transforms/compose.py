"""Transforms in sequence, each with draws of its own."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anyloader.core import stopwatch
from anyloader.core.randomness import Rng, make_key
from anyloader.core.trees import Sample
from anyloader.transforms.after_mixing import note_mixing
from anyloader.transforms.base import Transform
from anyloader.transforms.functions import Function

TransformLike = Transform | Callable[..., Any]


class Compose(Transform):
    """Apply transforms, or functions of a sample, one after another.

    A transform's draws are keyed by its place: its class, and how many of that class came
    before it. So adding a different transform, or nesting in another `Compose`, changes no draw.
    `earlier` counts the classes that already ran on the sample, and records any mixing.
    """

    def __init__(
        self, transforms: Iterable[TransformLike], *, earlier: Counter[str] | None = None
    ) -> None:
        self.transforms = tuple(_flatten(transforms))
        self.places = Counter(earlier)
        self._salted = []
        for each in self.transforms:
            name = type(each).__name__
            stage = repr(each)[:60] if isinstance(each, Function) else name
            self._salted.append((each, make_key(name, self.places[name]), stage))
            self.places[name] += 1
            note_mixing(each, self.places)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        key, params, kind = rng.bits(), rng.params, type(rng)
        outer = None
        for each, salt, stage in self._salted:
            before = stopwatch.enter(stage)
            outer = outer or before
            sample = each.transform(sample, kind(key ^ salt, params))
        if outer:
            stopwatch.enter(outer)
        return sample

    def children(self) -> tuple[Transform, ...]:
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
