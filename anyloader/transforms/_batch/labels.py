"""Labels as probabilities, and the fields that the library adds to samples and batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, check_integer
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, write_field
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._stages import BatchStage, StepView


def one_hot(labels: np.ndarray, classes: int, user: object) -> np.ndarray:
    """float32 (..., classes) from class numbers."""
    if (outside := labels[(labels < 0) | (labels >= classes)]).size:
        raise PipelineError(
            f"{user} met the label {outside[0]}. Labels must be from 0 to num_classes - 1, so "
            "check num_classes."
        )
    return (labels[..., None] == np.arange(classes)).astype(np.float32)


def smoothed(labels: np.ndarray, share: float) -> np.ndarray:
    """Probabilities of which `share` is spread evenly over all classes."""
    return labels * np.float32(1 - share) + np.float32(share / labels.shape[-1])


def check_smoothing(share: float) -> None:
    if not 0 <= share <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {share!r}.")


@dataclass(frozen=True)
class OneHot(Transform):
    """Turn a class number into float32 probabilities of shape (num_classes,).

    Args:
        num_classes: The number of classes. A label outside them is an error.
        label_smoothing: The share of the probability that is spread evenly over all classes.
        field: The field of the label.

    Examples:
        >>> T.OneHot(3)({"label": 1})["label"].tolist()
        [0.0, 1.0, 0.0]
    """

    num_classes: int
    label_smoothing: float = 0.0
    field: str = "label"
    _columnar = _makes_probabilities = True

    def __post_init__(self) -> None:
        check_integer("num_classes", self.num_classes, 1)
        check_smoothing(self.label_smoothing)

    def effects(self) -> Effects:
        return Effects((self.field,), (self.field,), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        labels = np.asarray(require_field(sample, self.field, self))
        if labels.dtype.kind not in "iu":
            raise PipelineError(
                f"{self} needs class numbers, not {labels.dtype} values. "
                "Turn the labels into integers first."
            )
        soft = one_hot(labels, self.num_classes, self)
        write_field(sample, self.field, smoothed(soft, self.label_smoothing))
        return sample


def add_field(sample: Sample, name: str, value: Any) -> Sample:
    if name in sample:
        raise PipelineError(
            f"The field {name!r} is written for you. Give the dataset's own another name first: "
            f'data.rename({name}="my_{name}").'
        )
    sample[name] = value
    return sample


@dataclass(frozen=True)
class Label(Transform, BatchStage):
    """Gives every batch one plain string in `field`. Samples are left as they are.

    The labels of joined datasets are joined too, as in "train+val", unless this `replaces` them.
    """

    field: str
    text: str
    replaces: bool = False
    _columnar = _leaves_samples_alone = True
    shapes_batch = False

    def effects(self) -> Effects:
        return Effects((), (), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        return sample

    def _batch_stage(self) -> "Label":
        return self

    def finish(self, batch: Sample, step: StepView) -> Sample:
        return self._labelled(batch)

    def finish_packed(self, batch: Sample, field: str) -> Sample:
        return self._labelled(batch)

    def finish_samples(self, samples: list[Sample]) -> list[Sample]:
        return [self._labelled(each) for each in samples]

    def _labelled(self, fields: Sample) -> Sample:
        if isinstance(earlier := fields.get(self.field), str):
            return fields | {self.field: self.text if self.replaces else f"{earlier}+{self.text}"}
        return add_field(fields, self.field, self.text)
