"""Samples and batches as trees of dicts, lists and tuples."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

Sample = dict[str, Any]
Path = tuple[Any, ...]
# Gives the memory for one array of a batch, from its shape and dtype, as `np.empty` does.
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None)})


def is_flat_list(value: Any) -> bool:
    """A list of only strings and plain numbers is one value, not a branch."""
    return isinstance(value, list) and PLAIN_TYPES.issuperset(map(type, value))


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
