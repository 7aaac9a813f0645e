"""Samples and batches as trees of dicts, lists and tuples, to and from users' code."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from anyloader.media.pixels import Pixels

Sample = dict[str, Any]
Path = tuple[Any, ...]

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def is_flat_list(value: Any) -> bool:
    """A list of only strings and plain numbers is one value, not a branch."""
    return isinstance(value, list) and _PLAIN.issuperset(map(type, value))


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A copy of `tree` with `function(path, leaf)` for each leaf."""
    if isinstance(tree, np.ndarray):
        return function(path, tree)
    if isinstance(tree, Mapping):
        mapped = {key: map_leaves(function, value, (*path, key)) for key, value in tree.items()}
        if type(tree) is dict or not isinstance(tree, MutableMapping):
            return mapped
        same_kind = copy.copy(tree)  # Such as a tokenizer's output, from a collate_fn.
        same_kind.update(mapped)
        return same_kind
    if isinstance(tree, list | tuple) and not is_flat_list(tree):
        items = [map_leaves(function, value, (*path, i)) for i, value in enumerate(tree)]
        if isinstance(tree, list):
            return items
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return function(path, tree)


def leaves(tree: Any) -> Iterator[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    map_leaves(lambda path, leaf: found.append((path, leaf)), tree)
    return iter(found)


def field_name(path: Path) -> str:
    """For messages: 'image', or 'views'[0]."""
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "the batch"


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
    if type(leaf) in _PLAIN or isinstance(leaf, np.ndarray | np.generic):
        return leaf
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(leaf, pillow.Image):
        from anyloader.media.image import from_pillow

        return from_pillow(leaf, next((key for key in path[::-1] if isinstance(key, str)), ""))
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        # NumPy has no bfloat16, and float32 holds it exactly.
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    return np.asarray(leaf) if hasattr(leaf, "__array__") else leaf
