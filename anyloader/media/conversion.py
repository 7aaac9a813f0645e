"""Values on their way to users' code, and on their way back from it."""

import sys
from typing import Any

import numpy as np

from anyloader.core.kinds import implied_kind
from anyloader.core.trees import PLAIN_TYPES, Path, map_leaves
from anyloader.media.pixels import Pixels


def for_user(tree: Any) -> Any:
    """`tree` with its pixels decoded. Nothing in it is shared, so it is safe to write to."""

    def own(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, Pixels):
            return leaf.render()
        if isinstance(leaf, np.ndarray):
            return np.array(leaf)
        return leaf.copy() if isinstance(leaf, list) else leaf

    return map_leaves(own, tree)


def from_user(tree: Any, path: Path = ()) -> Any:
    """A copy of `tree` with its Pillow images and framework tensors as arrays."""
    return map_leaves(_as_array, tree, path)


def _as_array(path: Path, leaf: Any) -> Any:
    if type(leaf) in PLAIN_TYPES or isinstance(leaf, np.ndarray | np.generic):
        return leaf
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(leaf, pillow.Image):
        from anyloader.media.image import from_pillow

        return from_pillow(
            leaf, implied_kind(next((key for key in path[::-1] if isinstance(key, str)), ""))
        )
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        # NumPy has no bfloat16, and float32 holds it exactly.
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    return np.asarray(leaf) if hasattr(leaf, "__array__") else leaf
