"""Small images in arrays, taken through their transforms a batch at a time.

The transforms and their draws are those of the usual way, sample by sample, and so are the bytes.
"""

from collections.abc import Mapping
from itertools import dropwhile
from typing import Any

import numpy as np

from anyloader.batch.collate import Unnormalized
from anyloader.core.randomness import RowsRng
from anyloader.core.trees import Allocate, Sample
from anyloader.dataset.dataset import Dataset
from anyloader.media.image_batch import ImageBatch
from anyloader.media.pixels import lookup_table
from anyloader.transforms.base import ImageTransform
from anyloader.transforms.functions import Rename
from anyloader.transforms.image.output import ChannelsFirst, Normalize


def stacked_fields(data: Dataset) -> set[str]:
    """The fields that `load_stacked` would stack. Empty if the transforms rule it out."""
    steps = data.pipeline.transforms
    moving = [step for step in steps if not step.columnar]
    # Only the class itself vouches for this. A user's subclass may draw in any way.
    if not all(vars(type(step)).get("stackable") for step in moving):
        return set()
    if not (bare := Dataset(data.source)).columnar or bare.runs_user_code:
        return set()
    fields = {step.field or "image" for step in moving if isinstance(step, ImageTransform)}
    is_plain = all(isinstance(name, str) and "mask" not in name for name in fields)
    # With a rename on the way, a name may stand for another field.
    is_plain &= not any(isinstance(step, Rename) for step in steps)
    # Work after a Normalize is on floats, which a `ImageBatch` does not hold.
    from_normalize = list(dropwhile(lambda step: type(step) is not Normalize, moving))
    is_plain &= all(type(step) is ChannelsFirst for step in from_normalize[1:])
    return {str(name) for name in fields} if is_plain else set()


def load_stacked(
    data: Dataset,
    fields: set[str],
    indices: np.ndarray,
    keys: np.ndarray,
    params: Mapping[str, Any],
    allocate: Allocate,
    defer: bool,
) -> Sample | None:
    """The batch of `indices`, or None if its columns do not fit a `ImageBatch`.

    With `defer`, a pending `Normalize` is left to the device.
    """
    columns = data.read_columns(indices, np.empty)
    # Asked of each batch, since the parts of a concat may differ. Transforms also reach for
    # "boxes", and for "video" once the image is left out.
    if {"boxes", "video"} & columns.keys() or not all(
        ImageBatch.can_hold(columns.get(name)) for name in fields
    ):
        return None
    columns |= {name: ImageBatch.from_array(columns[name]) for name in fields}
    batch = data.pipeline.transform(columns, RowsRng(keys, params))
    for name in fields & batch.keys():
        images = batch[name]
        if defer and images.affine is not None:
            table, axis = lookup_table(images.affine), 1 if images.planar else 3
            batch[name] = Unnormalized(images.normalize(None).render_rows(allocate), table, axis)
        else:
            batch[name] = images.render_rows(allocate)
    return batch
