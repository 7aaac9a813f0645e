"""Finishing images on a JAX device, with the bits that the host would have given them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anyloader._media.unnormalized import Unnormalized


def finish(field: Unnormalized, device: Any) -> jax.Array:
    """The rows of `field`, finished on `device`. Boxes are data here, so none compiles anew."""
    values, starts = field.values()
    boxes = None
    if field.patches:
        # For each row: the box, where its values start, and their steps down and across.
        boxes = np.zeros((len(field), 7), np.int32)
        for row, (box, patch) in field.patches.items():
            height, width, channels = patch.shape
            boxes[row] = *box, starts[row], (height > 1) * width * channels, (width > 1) * channels
        values = np.pad(values, (0, (1 << len(values).bit_length()) - len(values)))
    axis = field.channel_axis
    out = _look_up(*jax.device_put((field.images, values, boxes), device), axis)
    if (mix := field.mix) is None:
        return out
    partners = (mix.partners % (len(field) + len(mix.spare))).astype(np.int32)
    others = jax.device_put((mix.spare, partners), device)
    if mix.box is not None:
        return _paste(out, *others, np.array(mix.box, np.int32), axis)
    # Two programs, since one might fuse a product with the sum, and so round once less.
    return _add(*_weigh(out, *others, *mix.weights), out.dtype)


def _inside(shape: tuple[int, ...], axis: int, box: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Which values lie in the box, and how far down and across in it each one is."""
    top, left, height, width = box
    across_axis = len(shape) - 1 - (axis == len(shape) - 1)
    down = jax.lax.broadcasted_iota(np.int32, shape, across_axis - 1) - top
    across = jax.lax.broadcasted_iota(np.int32, shape, across_axis) - left
    return (down >= 0) & (down < height) & (across >= 0) & (across < width), down, across


@partial(jax.jit, static_argnums=3)
def _look_up(images: jax.Array, values: jax.Array, boxes: jax.Array | None, axis: int) -> jax.Array:
    """Normalise and erase. A table gives the same bits everywhere; arithmetic would not."""
    channels = jax.lax.broadcasted_iota(np.int32, images.shape, axis)
    places = channels * 256 + images.astype(np.int32)
    if boxes is not None:
        *box, start, line, pixel = boxes.T.reshape(7, -1, *[1] * (images.ndim - 1))
        inside, down, across = _inside(images.shape, axis, box)
        places = jnp.where(inside, start + down * line + across * pixel + channels, places)
    return values.at[places].get(mode="promise_in_bounds")


@partial(jax.jit, static_argnums=4)
def _paste(
    rows: jax.Array, spare: jax.Array, partners: jax.Array, box: jax.Array, axis: int
) -> jax.Array:
    theirs = jnp.concatenate([rows, spare])[partners]
    return jnp.where(_inside(rows.shape, axis, box)[0], theirs, rows)


@jax.jit
def _weigh(
    rows: jax.Array, spare: jax.Array, partners: jax.Array, own: jax.Array, other: jax.Array
) -> tuple[jax.Array, jax.Array]:
    theirs = jnp.concatenate([rows, spare])[partners]
    return rows.astype(np.float32) * own, theirs.astype(np.float32) * other


@partial(jax.jit, static_argnums=2)
def _add(own: jax.Array, theirs: jax.Array, dtype: np.dtype) -> jax.Array:
    return (own + theirs).astype(dtype)
