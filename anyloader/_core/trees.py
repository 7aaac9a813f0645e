"""Samples and batches as trees of dicts, lists and tuples."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Sample = dict[str, Any]
Path = tuple[Any, ...]
# Gives the memory for one array of a batch, from its shape and dtype, as `np.empty` does.
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
# The label that torch's and Hugging Face's losses pass over.
IGNORED = -100


def is_flat_list(value: Any) -> bool:
    """Whether it is a list of only strings and plain numbers. Such a list counts as one leaf."""
    return isinstance(value, list) and PLAIN_TYPES.issuperset(map(type, value))


def map_leaves(
    function: Callable[[Path, Any], Any], tree: Any, path: Path = (), whole: Any = np.ndarray
) -> Any:
    """A copy of `tree` with `function(path, leaf)` for each leaf. `whole` names leaf types."""
    if isinstance(tree, whole):
        return function(path, tree)
    if isinstance(tree, Several):
        return tree.like(map_leaves(function, v, (*path, i), whole) for i, v in enumerate(tree))
    if isinstance(tree, Mapping):
        mapped = {
            key: map_leaves(function, each, (*path, key), whole) for key, each in tree.items()
        }
        if type(tree) is dict or not isinstance(tree, MutableMapping):
            return mapped
        same_kind = copy.copy(tree)  # Such as a tokenizer's output, from a collate_fn.
        same_kind.update(mapped)
        return same_kind
    if isinstance(tree, list | tuple) and not is_flat_list(tree):
        items = [map_leaves(function, value, (*path, i), whole) for i, value in enumerate(tree)]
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


class Ragged(np.ndarray):
    """An array whose length differs between samples. The default collate makes a list of them."""


class Several(list[Any]):
    """A sample's pictures, or one value for each of them. Samples may differ in their number.

    Attributes:
        group: What the pictures are, such as "image". It names the batch's `image_row`.
        slots: How many a row of a batch is padded to. With None, a batch has them end to end.
        blank: In an empty list, a value of the shape and dtype that its items would have.
    """

    def __init__(self, items: Iterable[Any], group: str, slots: int | None = None) -> None:
        super().__init__(items)
        self.group, self.slots = group, slots
        self.blank: Any = None

    def like(self, items: Iterable[Any]) -> "Several":
        """Other values for the same pictures."""
        new = Several(items, self.group, self.slots)
        new.blank = self.blank
        return new


def sequence_length(value: Any) -> int | None:
    """The length of an array or of a list of numbers, and None for any other value."""
    if type(value) in (list, tuple):
        return None if value and isinstance(value[0], str | Mapping) else len(value)
    return next(iter(getattr(value, "shape", ())), None)  # Any value of the user's may come here.


class OtherBoxes(np.ndarray):
    """Boxes that are known not to be x1, y1, x2, y2, so that no transform may move them."""


class Record(dict[str, Any]):
    """A JSON object whose keys differ between samples, and whose values may be null.

    The default collate gives a batch every key that any of its samples has.
    """


@dataclass(frozen=True)
class Listed:
    """A value that the default collate keeps as it is, in a list with those of the other rows."""

    value: Any


def read_field(sample: Sample, name: str) -> Any:
    """`sample[name]`, where a dot reaches into a nested dict. Raises KeyError."""
    if name in sample:
        return sample[name]
    parent, rest = _split(sample, name)
    return read_field(sample[parent], rest)


def write_field(sample: Sample, name: str, value: Any) -> None:
    """Replace a field that `read_field` finds. Nested dicts are copied, not changed."""
    if name not in sample:
        name, rest = _split(sample, name)
        write_field(inner := _copied(sample[name]), rest, value)
        value = inner
    sample[name] = value


def remove_field(sample: Sample, name: str) -> None:
    """Remove a field that `read_field` finds. Nested dicts are copied, not changed."""
    if name in sample:
        del sample[name]
        return
    parent, rest = _split(sample, name)
    sample[parent] = _copied(sample[parent])
    remove_field(sample[parent], rest)


def _copied(nested: Mapping[str, Any]) -> Sample:
    return Record(nested) if isinstance(nested, Record) else dict(nested)


def _split(sample: Sample, name: str) -> tuple[str, str]:
    """The nested dict that `name` leads into, and the rest. A field's own name may hold dots."""
    for parent, value in sample.items():
        if isinstance(value, Mapping) and name.startswith(f"{parent}."):
            return parent, name[len(parent) + 1 :]
    raise KeyError(name)
