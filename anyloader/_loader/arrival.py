"""Finishing, on the trainer's CPU, the images that have crossed the network as bytes."""

import math

import numpy as np

from anyloader._batch.maker import MadeBatch
from anyloader._core.trees import Allocate, Path, map_leaves
from anyloader._media.unnormalized import PendingMix, Unnormalized


def finish_batch(made: MadeBatch, allocate: Allocate) -> MadeBatch:
    """The batch as a local worker would have made it."""

    def finish(_: Path, leaf: object) -> object:
        return _finished(leaf, allocate) if isinstance(leaf, Unnormalized) else leaf

    return made._replace(batch=map_leaves(finish, made.batch))


def _finished(field: Unnormalized, allocate: Allocate) -> np.ndarray:
    from anyloader._media.kernels.write import look_up

    images, axis = field.images, field.channel_axis % field.ndim
    is_moved = not images.flags.c_contiguous  # Channels come first, but lie last in memory.
    if is_moved:
        images, axis = np.ascontiguousarray(np.moveaxis(images, axis, -1)), field.ndim - 1
    out, bits = allocate(images.shape, field.dtype), f"u{field.dtype.itemsize}"
    shape = math.prod(images.shape[:axis]), images.shape[axis], -1
    table = np.array(field.table.view(bits), order="C")
    look_up(images.reshape(shape), table, out.view(bits).reshape(shape))
    pixels = np.moveaxis(out, axis, -1)
    for row, patch in field.patches.items():
        patch.paste(pixels[row])
    if field.mix is not None:
        _mix(pixels, np.moveaxis(field.mix.spare, field.channel_axis, -1), field.mix)
    return np.moveaxis(out, -1, field.channel_axis) if is_moved else out


def _mix(rows: np.ndarray, spare: np.ndarray, mix: PendingMix) -> None:
    """Mix in place, last row first. A partner is an earlier row or a spare one, so it is intact."""
    own, other = mix.weights
    for row, partner in reversed(list(enumerate(mix.partners.tolist()))):
        theirs = (spare if partner < 0 else rows)[partner]
        if mix.box is not None:
            mix.box.cut(rows[row])[...] = mix.box.cut(theirs)
        else:
            weighed = np.multiply(theirs, other, dtype=np.float32)
            rows[row] = np.add(np.multiply(rows[row], own, dtype=np.float32), weighed, out=weighed)
