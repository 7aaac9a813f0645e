"""Samples with any number of images or clips."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, check_integer
from anyloader._core.kinds import NO_KINDS
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, Several
from anyloader._media.pixels import Pixels
from anyloader.transforms._base import Effects, Names, Transform

# The fields that may hold a list without being named, and what their items are.
LIST_FIELDS = {"image": "image", "video": "video", "images": "image", "videos": "video"}
_BLANK_SHAPES = {"image": (512, 512, 3), "video": (64, 512, 512, 3)}


def as_several(value: Any, name: str) -> Several:
    """The value of the field `name`, which is None, one picture or a list of them, as a list."""
    if isinstance(value, Several):
        return value
    items = [] if value is None else value if isinstance(value, list) else [value]
    return Several(items, LIST_FIELDS.get(name, name))


def map_items(function: Callable[[Any], Any], items: Several) -> Several:
    """Apply `function` to each picture.

    If there is none, it is applied to a blank picture, to learn the shape that they would have.
    """
    result = items.like(map(function, items))
    if not items:
        result.blank = None
        shape = _BLANK_SHAPES.get(items.group, _BLANK_SHAPES["image"])
        blank = Pixels.from_array(np.broadcast_to(np.uint8(0), shape))
        with suppress(ValueError):  # For example, a crop may be larger than the blank picture.
            result.blank = function(blank if items.blank is None else items.blank)
    return result


def listed_targets(sample: Sample, names: Names) -> list[str]:
    """The fields that hold a list, if the first of `names` or the sample's main picture is one."""
    given = names or [name for name in LIST_FIELDS if name in sample]
    lists = [name for name in given if isinstance(sample.get(name), list)]
    return lists if lists[:1] == [*given[:1]] else []


def transform_each(step: Transform, sample: Sample, names: list[str], rng: Rng) -> Sample:
    """Apply `step` to each picture in the lists `names`, with a draw of its own."""
    context = replace(rng.context, kinds=NO_KINDS)
    for name in names:
        alone = name if name in (step.effects().reads or ()) else LIST_FIELDS[name]

        def one(item: Any, alone: str = alone) -> Any:
            return step.transform({alone: item}, Rng(rng.bits(), context))[alone]

        sample[name] = map_items(one, as_several(sample[name], name))
    return sample


@dataclass(frozen=True)
class ListImages(Transform):
    """Make `image` a list, whether a sample has one image, several, None or no such field.

    A batch has its M images one after another, (M, H, W, C), and in `image_row` the int64 row
    that each belongs to. With `count` it has a fixed shape, as JAX needs: (B, count, H, W, C),
    filled up with zeros, and the boolean `image_mask` of (B, count).

    Args:
        count: The most images in one row of a batch. `PackedSequences` keeps to it too.
        field: The field of images, or "video" for clips, which gives `video_row` or `video_mask`.

    Examples:
        >>> data = al.wrap([{"image": [image, image]}, {"image": [image]}]).map(T.ListImages())
        >>> batch = al.Loader(data, 2).batch_at(0)
        >>> batch["image"].shape, batch["image_row"].tolist()
        ((3, 48, 64, 3), [0, 0, 1])
    """

    count: int | None = None
    _: KW_ONLY
    field: str = "image"

    def __post_init__(self) -> None:
        if self.count is not None:
            check_integer("count", self.count, 1)

    def effects(self) -> Effects:
        return Effects((self.field,), (self.field,), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        if self.field not in sample and (others := sample.keys() & {"patches", f"{self.field}s"}):
            raise PipelineError(
                f"{self} finds {min(others)!r} and no {self.field!r}. Put it before Patchify, and "
                "name the field of images with field=."
            )
        sample[self.field] = items = as_several(sample.get(self.field), self.field)
        if self.count:
            sample[self.field] = items = items.like(items)
            items.slots = self.count
        return sample
