"""Joining the outputs of an evaluation's steps: each sample once, in dataset order."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from anyloader._core.trees import Path, field_name, is_flat_list, leaves, map_leaves


class Kept(NamedTuple):
    """A step's valid rows on the host. It holds on to no batch, and `gather` takes it as a step."""

    batch: dict[str, np.ndarray]
    outputs: Any


def labels(batch: Any) -> dict[str, Any]:
    """The fields of a batch that say which samples its rows are."""
    if not isinstance(batch, Mapping) or "index" not in batch:
        raise TypeError(
            'gather takes a (batch, outputs) pair for each step, and reads batch["index"]. Leave '
            "out with_index=False. With as_tuple or a collate_fn, pass "
            '{"index": index, "valid": valid} as the batch.'
        )
    return {name: batch[name] for name in ("index", "valid") if name in batch}


def valid_rows(batch: Mapping[str, np.ndarray], outputs: Any) -> Kept:
    """Copies of the rows of `outputs`, a tree of arrays and flat lists, that are samples."""
    index = batch["index"]
    rows = np.flatnonzero(batch.get("valid", np.ones(len(index))))
    if index.ndim == 2:
        return _valid_slots(index, rows, outputs)

    def pick(path: Path, leaf: Any) -> Any:
        shape = (len(leaf),) if is_flat_list(leaf) else np.shape(leaf)
        if shape[:1] != index.shape:
            raise ValueError(
                f"{field_name(path) if path else 'The output'} has the shape {shape}, and the "
                f"batch has {len(index)} rows. Give gather one row for each sample, not a mean."
            )
        return _take(leaf, rows)

    return Kept({"index": index[rows]}, map_leaves(pick, outputs))


def _valid_slots(index: np.ndarray, slots: np.ndarray, outputs: Any) -> Kept:
    """The same for packed rows, whose outputs have a value for each slot."""

    def pick(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, list):  # A list for each row, as the batch has its strings.
            return [
                leaf[row][slot] for row, slot in zip(*divmod(slots, index.shape[1]), strict=True)
            ]
        if np.shape(leaf)[:2] != index.shape:
            raise ValueError(
                f"{field_name(path) if path else 'The output'} has the shape {np.shape(leaf)}. "
                f"For packed rows, give gather a value for each slot of `index`, {index.shape}."
            )
        return leaf.reshape(-1, *leaf.shape[2:])[slots]

    return Kept({"index": index.ravel()[slots]}, map_leaves(pick, outputs, whole=np.ndarray | list))


def join(steps: Sequence[Kept]) -> Any:
    """The outputs of `steps` by ascending index. A sample met again keeps its first row."""
    if not steps:
        raise ValueError("gather got no steps. A generator of them can be used only once.")
    steps = [step for step in steps if len(step.batch["index"])] or steps[:1]
    _, rows = np.unique(np.concatenate([s.batch["index"] for s in steps]), return_index=True)
    fields = [dict(leaves(step.outputs)) for step in steps]
    if any(each.keys() != fields[0].keys() for each in fields):
        raise ValueError("The outputs that gather gets must have the same fields at every step.")

    def joined(path: Path, first: Any) -> Any:
        parts = [each[path] for each in fields]
        if isinstance(first, list):
            return _take(list(chain.from_iterable(parts)), rows)
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The rows of {field_name(path) if path else 'the output'} have the shapes "
                f"{sorted(shapes)[:3]}. Pad them to one shape for gather."
            )
        return np.concatenate(parts)[rows]

    return map_leaves(joined, steps[0].outputs)


def _take(column: Any, rows: np.ndarray) -> Any:
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]
