"""Transforms that apply, or not, by chance."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from anyloader._core.errors import check_probability
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader.transforms._base import Effects, Transform
from anyloader.transforms._batch.mixup import Mixing, RowMixer
from anyloader.transforms._compose import Compose, TransformLike


class _Branching(Transform):
    """Takes at most one of its branches: for each sample or, if they mix, for each batch."""

    def __init__(self, branches: Sequence[Compose], chances: Sequence[float]) -> None:
        if not any(branch.transforms for branch in branches):
            raise ValueError(f"{type(self).__name__} needs at least one transform.")
        self._branches, self._chances = tuple(branches), tuple(chances)
        self._bounds = list(accumulate(chances))
        self._mixing = self._merged_mixing()
        # The mixers are then hidden from `_walk`, so this declares what they would.
        if self._mixing:
            self._columnar = True
            self._makes_probabilities = any(m._makes_probabilities for _, m in self._mixing.options)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        if self._mixing:  # The choice is made later, in the batch stage.
            return sample
        number = bisect_right(self._bounds, rng.random())
        if number == len(self._branches):
            return sample
        return self._branches[number].transform(sample, rng)

    def effects(self) -> Effects:
        return Effects._of_all(self._children(), draws=True)

    def _children(self) -> tuple[Transform, ...]:
        return () if self._mixing else self._branches

    def _batch_stage(self) -> Mixing | None:
        return self._mixing

    def _merged_mixing(self) -> Mixing | None:
        options: list[tuple[float, RowMixer]] = []
        for chance, branch in zip(self._chances, self._branches, strict=True):
            for step in branch.transforms:
                if isinstance(stage := step._batch_stage(), Mixing):
                    options += [(chance * share, mix) for share, mix in stage.options]
        if options and any(
            len(branch.transforms) > 1 or not isinstance(step._batch_stage(), Mixing)
            for branch in self._branches
            for step in branch.transforms
        ):
            raise ValueError(
                f"{self} would choose for whole batches, because it holds MixUp or CutMix. So "
                "each choice must be one of those and nothing else. Put the rest before it."
            )
        return Mixing.of(options) if options else None


class RandomApply(_Branching):
    """Apply some transforms to a random share of the samples.

    Args:
        transforms: The transforms, which are applied all in order or not at all. For `MixUp` or
            `CutMix`, the choice is made once for each step.
        p: The probability of applying them.

    Examples:
        >>> sometimes = T.RandomApply([T.CenterCrop(8)], p=0.5)
        >>> sorted({sometimes(image, seed).shape for seed in range(20)})
        [(8, 8, 3), (48, 64, 3)]
    """

    def __init__(self, transforms: Iterable[TransformLike], p: float = 0.5) -> None:
        check_probability(p)
        super().__init__([Compose(_listed(transforms))], [p])

    def __repr__(self) -> str:
        return f"RandomApply({list(self._branches[0].transforms)}, p={self._chances[0]})"


class RandomChoice(_Branching):
    """Apply one of several transforms, chosen at random for each sample.

    Args:
        transforms: The choices. Each is a transform or a list of them. Among `MixUp` and `CutMix`,
            the choice is made once for each step.
        p: A weight for each choice. By default they are equally likely.

    Examples:
        >>> either = T.RandomChoice([T.CenterCrop(8), T.CenterCrop(16)])
        >>> sorted({either(image, seed).shape for seed in range(20)})
        [(8, 8, 3), (16, 16, 3)]
    """

    def __init__(
        self, transforms: Iterable[TransformLike], p: Sequence[float] | None = None
    ) -> None:
        branches = [Compose([each]) for each in _listed(transforms)]
        weights = [1.0] * len(branches) if p is None else list(p)
        total = sum(weights)
        if p is not None and not (len(p) == len(branches) and min(p, default=0) >= 0 < total):
            raise ValueError(f"p must be {len(branches)} weights from 0 up, not all 0, but is {p}.")
        super().__init__(branches, [weight / total for weight in weights])

    def __repr__(self) -> str:
        return f"RandomChoice({[list(b.transforms) for b in self._branches]}, p={self._chances})"


def _listed(transforms: Iterable[TransformLike]) -> list[TransformLike]:
    if not isinstance(transforms, Iterable):
        raise TypeError(f"Expected a list of transforms: write [{transforms!r}].")
    return list(transforms)
