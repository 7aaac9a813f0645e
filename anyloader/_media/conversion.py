"""Converting samples as they pass into users' code, and as they come back from it."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from anyloader._core.kinds import PIXEL_MAPS, FieldKinds, implied_kind
from anyloader._core.trees import (
    PLAIN_TYPES,
    Listed,
    OtherBoxes,
    Path,
    Sample,
    map_leaves,
    read_field,
    write_field,
)
from anyloader._media.pixels import Pixels

_FILE_KINDS = PIXEL_MAPS | {"image"}


def for_user(tree: Any) -> Any:
    """`tree` with its pixels decoded. Nothing in it is shared, so it is safe to write to."""

    def own(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, Pixels):
            return leaf.render()
        if isinstance(leaf, np.ndarray):
            return np.array(leaf)
        if isinstance(leaf, Listed):
            return for_user(leaf.value)
        return leaf.copy() if isinstance(leaf, list) else leaf

    return map_leaves(own, tree)


def from_user(tree: Any, path: Path = ()) -> Any:
    """A copy of `tree` with its Pillow images and framework tensors as arrays.

    A one-channel image in a field of unknown kind becomes `Pixels` instead, so that a later
    `with_kinds` can still decide whether it is a grey picture or a mask.
    """
    return map_leaves(_as_array, tree, path)


def _as_array(path: Path, leaf: Any) -> Any:
    if type(leaf) in PLAIN_TYPES or isinstance(leaf, np.ndarray | np.generic | Pixels):
        return leaf
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(leaf, pillow.Image):
        from anyloader._media.image import from_pillow

        return from_pillow(
            leaf, implied_kind(next((key for key in path[::-1] if isinstance(key, str)), ""))
        )
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        # NumPy has no bfloat16, and float32 holds it exactly.
        array = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
        vision = sys.modules.get("torchvision.tv_tensors")
        is_other = vision and isinstance(leaf, vision.BoundingBoxes) and leaf.format.name != "XYXY"
        return array.view(OtherBoxes) if is_other else array
    return np.asarray(leaf) if hasattr(leaf, "__array__") else leaf


def decode_by_kind(sample: Sample, kinds: FieldKinds) -> Sample:
    """`sample`, with each image file in it set to be decoded as the kind of its field asks.

    Plain bytes count as such a file if their field is declared to be an image, a mask or depth.
    """
    for name in _FILE_KINDS.intersection(sample) | {*kinds.declared}:
        with suppress(KeyError):  # It is declared for a field that a later step makes.
            value, kind = read_field(sample, name), kinds.of(name) or "plain"
            if isinstance(value, Pixels) and kind != "plain":
                write_field(sample, name, value._as_kind(kind))
            elif isinstance(value, bytes) and name in kinds.declared and kind in _FILE_KINDS:
                from anyloader._media.image import EncodedImage

                file = EncodedImage(value, f"The field {name!r}", kind=kind)
                write_field(sample, name, file.pixels())
    return sample
