"""Turning a batch's arrays into tensors on a device, and finishing images there."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from anyloader._core.trees import Path, map_leaves
from anyloader._media.unnormalized import PendingMix, Unnormalized

Move = Callable[[Any], Any]

# A look-up needs an int32 for each value, so a large batch is done in this many parts.
_PARTS = 16
_LEAST_PART = 1 << 16  # Values.
RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def map_tensors(function: Callable[[Path, Any], Any], batch: Any) -> Any:
    """`map_leaves`, for which a `PackedSequence` is one value: its sizes must stay on the host."""
    return map_leaves(function, batch, whole=(np.ndarray, PackedSequence))


def as_tensor(array: np.ndarray) -> torch.Tensor | None:
    """A tensor on the array's own memory where that can be, or None if torch lacks its dtype."""
    # NumPy has bfloat16 and the 8-bit floats only through ml_dtypes, under torch's names for them.
    added = getattr(torch, array.dtype.name, None) if array.dtype.isbuiltin == 2 else None
    if not isinstance(added, torch.dtype) and array.dtype.kind not in "biufc":
        return None
    is_dense = array.flags.c_contiguous or (
        array.ndim > 3 and np.moveaxis(array, 1, -1).flags.c_contiguous
    )
    if not (is_dense and array.flags.writeable and min(array.strides, default=0) >= 0):
        array = array.copy()
    if added is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(added)


def to_device(
    batch: Any, move: Move, memory_format: torch.memory_format = torch.contiguous_format
) -> Any:
    """`batch` with each array as a tensor on the same memory, passed through `move`."""
    rank = RANKS.get(memory_format)

    def convert(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, Unnormalized):
            leaf = _finish(leaf, move, channels_last=leaf.ndim == rank)
        elif isinstance(leaf, np.ndarray):
            leaf = leaf if (tensor := as_tensor(leaf)) is None else move(tensor)
        elif callable(getattr(leaf, "to", None)):
            # What a collate_fn made: tensors, and objects such as packed sequences or graphs.
            leaf = move(leaf)
        fits = is_plain_tensor(leaf) and leaf.ndim == rank
        return leaf.contiguous(memory_format=memory_format) if fits else leaf

    return map_tensors(convert, batch)


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is a tensor with one block of memory, as a sparse or nested one is not."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _finish(field: Unnormalized, move: Move, channels_last: bool) -> torch.Tensor:
    axis, (flat, starts) = field.channel_axis, field.values()
    images, values = move(as_tensor(field.images)), move(as_tensor(flat))
    if channels_last:
        out = _look_up(images.movedim(axis, -1), values, field.ndim - 1, len(field.table))
        out = out.movedim(-1, axis)
    else:
        out = _look_up(images, values, axis, len(field.table))
    pixels: Any = out.movedim(axis, -1)
    for row, (box, patch) in field.patches.items():
        start = starts[row]
        box.cut(pixels[row])[...] = values[start : start + patch.size].view(patch.shape)
    if field.mix is not None:
        _mix(out, field.mix, axis, move)
    return out


def _look_up(images: torch.Tensor, table: torch.Tensor, axis: int, channels: int) -> torch.Tensor:
    """Finish a `Normalize`. A table gives the same bits everywhere; arithmetic would not."""
    offsets = torch.arange(0, channels * 256, 256, dtype=torch.int32, device=images.device)
    offsets = offsets.view(-1, *[1] * (images.ndim - 1 - axis))
    out = table.new_empty(images.shape)
    parts = max(min(_PARTS, images.numel() // _LEAST_PART, len(images)), 1)
    scratch = offsets.new_empty(images.chunk(parts)[0].shape)
    for part, finished in zip(images.chunk(parts), out.chunk(parts), strict=True):
        places = scratch[: len(part)].copy_(part).add_(offsets)
        torch.index_select(table, 0, places.view(-1), out=finished.view(-1))
    return out


def _mix(out: torch.Tensor, mix: PendingMix, axis: int, move: Move) -> None:
    """Mix the rows of `out` in place."""
    rows: Any = out.movedim(axis, -1)
    spare = move(as_tensor(mix.spare)).movedim(axis, -1)
    if mix.box is not None:
        rows, spare = mix.box.cut(rows), mix.box.cut(spare)
    theirs = rows[move(as_tensor(np.maximum(mix.partners, 0)))]
    for row in np.flatnonzero(mix.partners < 0).tolist():
        theirs[row] = spare[mix.partners[row]]
    if mix.box is not None:
        rows.copy_(theirs)
        return
    # Three steps that each round once. One fused step would round differently from the host.
    own, other = map(float, mix.weights)
    rows.copy_(rows.float().mul_(own).add_(theirs.float().mul_(other)))
