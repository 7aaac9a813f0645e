"""MixUp and CutMix: each row of a global batch is mixed with the row before it."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anyloader._core.errors import PipelineError, check_integer
from anyloader._core.kinds import ANNOTATIONS, PIXEL_MAPS
from anyloader._core.randomness import Rng, make_key
from anyloader._core.trees import Sample
from anyloader._media import kernels
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import as_pixels, is_float
from anyloader._media.unnormalized import PendingMix, Unnormalized
from anyloader.transforms._base import Effects, Field, Transform, as_names, require_field
from anyloader.transforms._batch.labels import check_smoothing, one_hot, smoothed
from anyloader.transforms._image.targets import Targets, annotations_of, as_map, named_targets
from anyloader.transforms._stages import BatchStage, StepView

_COLUMNS = (np.ndarray, list, Unnormalized)


class Blend(NamedTuple):
    own: float  # The share of its own label that a row keeps.
    box: Box | None = None


class ImageAxes(NamedTuple):
    """The height and width of a column's images, and whether their channels come last."""

    size: tuple[int, ...] = ()
    channels_last: bool = False


class Partners(NamedTuple):
    """The partner of each row: an earlier row or, if its place is negative, a row of `spare`.

    A batch can therefore be mixed in place, from its last row to its first.
    """

    places: np.ndarray
    spare: np.ndarray


@dataclass(frozen=True, kw_only=True)
class RowMixer(Transform):
    """The base of `MixUp` and `CutMix`. It leaves samples alone, and mixes their batch."""

    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: str | None = "default"
    label_smoothing: float = 0.0
    field: Field = None
    _columnar = True
    # The kinds of annotation that it can mix along with their image.
    _mixes: ClassVar[frozenset[str]] = frozenset()

    def __post_init__(self) -> None:
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"alpha must be above 0, not {self.alpha!r}.")
        check_smoothing(self.label_smoothing)
        if self.num_classes is not None:
            check_integer("num_classes", self.num_classes, 1)
        if not isinstance(self.labels_getter, str | None):
            raise TypeError('labels_getter is the name of a field, as in labels_getter="target".')
        mixes_classes = self._label_field is not None and self.num_classes is not None
        object.__setattr__(self, "_makes_probabilities", mixes_classes)

    @abstractmethod
    def _draw(self, rng: Rng, size: tuple[int, ...]) -> Blend:
        """The parameters for a batch of images of this height and width."""

    @abstractmethod
    def _apply(
        self, name: str, images: np.ndarray, partners: Partners, drawn: Blend, axes: ImageAxes
    ) -> None:
        """Mix the contiguous column `name` in place."""

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        return sample

    def effects(self) -> Effects:
        return Effects((), (), draws=True)

    def _batch_stage(self) -> "Mixing":
        return Mixing.of([(1.0, self)])

    def __call__(self, value: Any, rng: np.random.Generator | int | None = None) -> Any:
        raise TypeError(f"{type(self).__name__} runs in a loader. Give it to data.map(...).")

    @property
    def _label_field(self) -> str | None:
        return "label" if self.labels_getter == "default" else self.labels_getter

    def _soft_labels(self, batch: Sample, name: str) -> np.ndarray:
        """float32 (rows, classes), from class numbers or from probabilities."""
        labels, classes = self._column(batch, name), self.num_classes
        if labels.ndim == 2 and classes in (None, labels.shape[1]):
            return labels.astype(np.float32, copy=False)
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or classes is None:
            raise PipelineError(
                f"{self} needs {name!r} to hold class numbers, with num_classes given, or rows of "
                f"num_classes probabilities. It holds {labels.dtype} of shape {labels.shape}."
            )
        return one_hot(labels, classes, self)

    def _column(self, batch: Sample, name: str) -> Any:
        column = require_field(batch, name, type(self).__name__)
        if not isinstance(column, np.ndarray | Unnormalized):
            raise PipelineError(f"{type(self).__name__} needs numbers in the field {name!r}.")
        return column

    def _share(self, rng: Rng) -> float:
        # Rounded, because the last bit of a float64 differs between maths libraries.
        return float(np.float32(rng.generator().beta(self.alpha, self.alpha)))


@dataclass(frozen=True, kw_only=True)
class MixUp(RowMixer):
    """Average each image of a batch with the one before it, and their labels likewise.

    Give it to `data.map`, after the other transforms. The loader applies it to whole batches.
    Images keep their shape and dtype, and labels become float32 (B, num_classes).

    Args:
        alpha: The weight is drawn from Beta(alpha, alpha), once for each step.
        num_classes: The number of classes. It is needed if labels are class numbers.
        labels_getter: The field of the labels. "default" means "label", and None mixes no labels.
        label_smoothing: The share of each label that is spread evenly over all classes, also in the
            steps that `RandomApply` leaves unmixed.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> data = al.image_folder("photos").map(T.CenterCrop(32), T.MixUp(num_classes=3))
        >>> al.Loader(data, batch_size=4, shuffle=True).batch_at(0)["label"].shape
        (4, 3)
    """

    def _draw(self, rng: Rng, size: tuple[int, ...]) -> Blend:
        return Blend(self._share(rng))

    def _apply(
        self, name: str, images: np.ndarray, partners: Partners, drawn: Blend, axes: ImageAxes
    ) -> None:
        if images.dtype != np.uint8 and not is_float(images.dtype):
            raise PipelineError(
                f"MixUp cannot average {name!r} ({images.dtype}). It takes uint8 or float images."
            )
        if images.itemsize == 2:  # Mixed in float32, and rounded once.
            wide, spare = images.astype(np.float32), partners.spare.astype(np.float32)
            self._apply(name, wide, partners._replace(spare=spare), drawn, axes)
            images[...] = wide
            return
        real = np.float64 if images.dtype == np.float64 else np.float32
        half = 0.5 if images.dtype == np.uint8 else -0.0  # Adding -0.0 changes no float's bits.
        weights = real(drawn.own), real(1 - drawn.own), real(half)
        rows, spare = (each.reshape(len(each), -1) for each in (images, partners.spare))
        kernels.color.mix(rows, spare, partners.places, *weights)


@dataclass(frozen=True, kw_only=True)
class CutMix(RowMixer):
    """Paste into each image of a batch a box of the one before it, and mix their labels by area.

    Give it to `data.map`, after the other transforms. The loader applies it to whole batches.
    Images keep their shape and dtype, and labels become float32 (B, num_classes).

    Args:
        alpha: The weight is drawn from Beta(alpha, alpha), once for each step.
        num_classes: The number of classes. It is needed if labels are class numbers.
        labels_getter: The field of the labels. "default" means "label", and None mixes no labels.
        label_smoothing: The share of each label that is spread evenly over all classes, also in the
            steps that `RandomApply` leaves unmixed.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> data = al.image_folder("photos").map(T.CenterCrop(32), T.CutMix(num_classes=3))
        >>> al.Loader(data, batch_size=4, shuffle=True).batch_at(0)["label"].shape
        (4, 3)
    """

    _mixes = PIXEL_MAPS

    def _draw(self, rng: Rng, size: tuple[int, ...]) -> Blend:
        height, width = size
        reach = math.sqrt(1 - self._share(rng)) / 2
        y, x, down, across = rng.below(height), rng.below(width), reach * height, reach * width
        top, left = max(y - int(down), 0), max(x - int(across), 0)
        rows, columns = min(y + int(down), height) - top, min(x + int(across), width) - left
        return Blend(1 - rows * columns / (height * width), Box(top, left, rows, columns))

    def _apply(
        self, name: str, images: np.ndarray, partners: Partners, drawn: Blend, axes: ImageAxes
    ) -> None:
        assert drawn.box is not None
        top, left, height, width = drawn.box
        channels = (slice(None),) if axes.channels_last else ()
        box: Any = (..., slice(top, top + height), slice(left, left + width), *channels)
        patches, spare = images[box], partners.spare[box]
        for row, at in reversed(list(enumerate(partners.places.tolist()))):
            patches[row] = spare[at] if at < 0 else patches[at]


@dataclass(frozen=True)
class Mixing(BatchStage):
    """The batch stage: one of the `options`, or none, by its probability, for a whole step.

    `names` has every field that it may change, and what later renames have made of it.
    """

    options: tuple[tuple[float, RowMixer], ...]
    names: Mapping[str, str]

    @classmethod
    def of(cls, options: Sequence[tuple[float, RowMixer]]) -> "Mixing":
        if len({mix.label_smoothing for _, mix in options}) > 1:
            raise ValueError("Give the same label_smoothing to every MixUp and CutMix of a choice.")
        names: list[str | None] = []
        for _, mix in options:
            names += as_names(mix.field) or ("image", "video")
            names.append(mix._label_field)
        return cls(tuple(options), {name: name for name in names if name is not None})

    def renamed(self, names: Mapping[str, str]) -> "Mixing":
        return Mixing(self.options, {old: names.get(now, now) for old, now in self.names.items()})

    def mixed_fields(self) -> tuple[str, ...]:
        return tuple(self.names)

    def finish(self, batch: Sample, step: StepView) -> Sample:
        kinds = (f"{type(mix).__name__} {float(mix.alpha)}" for _, mix in self.options)
        rng = Rng(make_key("mixing", step.plan.seed, *map(int, step.plan.at), *kinds))
        fields = self._fields(batch)
        # Labels become probabilities in unmixed steps too, so that their shape never changes.
        for _, mix in self.options:
            if (name := mix._label_field) is not None:
                fields[name] = batch[self.names[name]] = mix._soft_labels(fields, name)
        left = rng.random()
        for probability, mix in self.options:
            if (left := left - probability) < 0:
                mixed = self._mixed(mix, fields, self._targets(mix, fields, step), step, rng)
                batch = batch | {self.names.get(name, name): new for name, new in mixed.items()}
                break
        if share := self.options[0][1].label_smoothing:
            for name in {
                self.names[mix._label_field] for _, mix in self.options if mix._label_field
            }:
                batch[name] = smoothed(batch[name], share)
        return batch

    def _fields(self, batch: Sample) -> Sample:
        """The batch under the names that its fields had when the mixing was asked for."""
        others = {name: column for name, column in batch.items() if name not in self.names}
        return others | {old: batch[now] for old, now in self.names.items() if now in batch}

    def _targets(self, mix: RowMixer, fields: Sample, step: StepView) -> Targets:
        """The images to mix, and the annotations that go with them."""
        user = type(mix).__name__
        kinds = step.kinds.renamed({now: old for old, now in self.names.items() if now != old})
        row = {n: c[0] if isinstance(c, _COLUMNS) else None for n, c in fields.items()}
        names = as_names(mix.field)
        targets: Targets = {name: kinds.of(name) or "image" for name in names or ()}
        targets = targets or named_targets(user, None, row, kinds, moves=True)
        targets |= annotations_of(user, targets, row, kinds, None)
        for name, kind in targets.items():
            if kind in ANNOTATIONS - mix._mixes:
                raise PipelineError(
                    f"{user} cannot mix {name!r}, whose kind is {kind}, so it would no longer fit "
                    "its image. Leave it out with select(), or declare "
                    f'data.with_kinds({{"{name}": "plain"}}) to keep each row\'s own.'
                )
        return targets

    def _mixed(
        self, mix: RowMixer, ours: Sample, targets: Targets, step: StepView, rng: Rng
    ) -> Sample:
        """The mixed columns. A filler row is nobody's partner, and copies the first row."""
        rows, samples = step.rows, step.plan.samples
        partners = (np.where(rows < samples, rows, 0) - 1) % samples
        foreign = np.setdiff1d(partners, rows)
        theirs = self._fields(step.batch(foreign)) if len(foreign) else {}
        known = {row: place for place, row in enumerate([*rows.tolist(), *foreign.tolist()])}
        places = np.array([known[row] for row in partners.tolist()])
        later = places >= np.arange(len(rows))
        set_aside, numbers = np.unique(places[later], return_inverse=True)
        earlier = places.copy()
        earlier[later] = numbers - len(set_aside)

        mixed = {name: mix._column(ours, name) for name in targets}
        size = _image_axes(mix, mixed, targets, next(iter(mixed)), None).size
        axes = {name: _image_axes(mix, mixed, targets, name, size) for name in mixed}
        for name, images in mixed.items():
            _check_alike(mix, name, images, axes[name].size == size, theirs.get(name, images))
        drawn = mix._draw(rng, size)
        for name, images in mixed.items():
            spare = [
                images[at] if at < len(rows) else theirs[name][at - len(rows)] for at in set_aside
            ]
            if isinstance(images, Unnormalized):
                mixed[name] = replace(images, mix=PendingMix(earlier, np.array(spare), *drawn))
                continue
            mixed[name] = images = np.ascontiguousarray(images)
            mix._apply(name, images, Partners(earlier, np.array(spare)), drawn, axes[name])
        if (label := mix._label_field) is not None:
            own = ours[label]
            labels = np.concatenate([own, mix._soft_labels(theirs, label)]) if theirs else own
            mixed[label] = own * np.float32(drawn.own) + labels[places] * np.float32(1 - drawn.own)
        return mixed


def _image_axes(
    mix: RowMixer, columns: Sample, targets: Targets, name: str, size: Any
) -> ImageAxes:
    """Where a column's height and width are. Only CutMix needs to know."""
    if not mix._mixes or columns[name].ndim < 2:
        return ImageAxes()
    user, first, kind = type(mix).__name__, columns[name][0], targets[name]
    if kind in PIXEL_MAPS:
        pixels = as_map(user, name, first, kind, size)
    else:
        pixels = as_pixels(first, f"{user} on {name!r}")
    return ImageAxes(pixels.size, not (pixels._planar or pixels._flat))


def _check_alike(
    mix: RowMixer, name: str, images: np.ndarray, has_size: bool, theirs: np.ndarray
) -> None:
    if images.ndim < 2:
        problem = "holds single numbers"
    elif (images.shape[1:], images.dtype) != (theirs.shape[1:], theirs.dtype):
        problem = f"differs between ranks: {images.shape[1:]} and {theirs.shape[1:]}"
    elif not has_size:
        problem = "has another size than the first field"
    else:
        return
    raise PipelineError(
        f"{type(mix).__name__} needs images of one size, but {name!r} {problem}. "
        "Crop or resize them alike first, and name only images in field=."
    )
