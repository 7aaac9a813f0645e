"""Turning samples or batches into the inputs of a Hugging Face model.

Workers import this module, and so it does not import transformers.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from anyloader._core.trees import IGNORED, Path, is_flat_list, map_leaves

_LOADERS_FIELDS = ("index", "valid")


class Rows(NamedTuple):
    """A batch without filler. A process that has no sample keeps one row, and counts none."""

    inputs: Any
    samples: int


def collate_rows(collator: Callable[[list[Any]], Any], samples: list[Any]) -> Rows:
    """What a `data_collator` makes of the samples that are not filler."""
    if isinstance(samples[0], list):
        raise ValueError(
            "A data_collator would undo PackedSequences. Pass "
            "data_collator=transformers.default_data_collator, so that the loader collates."
        )
    real = [each for each in samples if not isinstance(each, Mapping) or each.get("valid", True)]
    return Rows(collator([_own_fields(each) for each in real or samples[:1]]), len(real))


def rows_of_batch(keep_used: Callable[[list[Any]], Any], batch: Mapping[str, Any]) -> Rows:
    """The loader's own batch, in the form that `default_data_collator` would have given it."""
    is_packed = batch["index"].ndim == 2
    fields = keep_used([_packed_inputs(batch) if is_packed else _own_fields(batch)])
    inputs = {n: v for n, v in fields.items() if not (isinstance(v, str) or is_flat_list(v))}
    if inputs.keys() <= {"label", "label_ids", "labels"}:
        raise ValueError(
            f"The model's forward takes no input from among the fields {list(_own_fields(batch))}. "
            'Give them its names, as in data.rename(image="pixel_values").'
        )
    for name in ("label_ids", "label"):
        if isinstance(labels := inputs.get(name), torch.Tensor):
            # Several values in a `label` are the targets of several yes-or-no questions.
            is_class = not labels.is_floating_point() and (labels.ndim == 1 or name == "label_ids")
            inputs["labels"] = inputs.pop(name).to(torch.long if is_class else torch.float)
    count, rows = len(batch["index"]), None
    if is_packed:  # Its filler has no labels, so it can stay.
        if not inputs.keys() & {"position_ids", "segment_ids", "cu_seqlens"}:
            raise ValueError(
                "The samples of a packed row would attend to each other. Let the model's forward "
                "take position_ids, segment_ids or cu_seqlens, or leave out PackedSequences."
            )
        if inputs.keys() >= {"input_ids", "position_ids"}:
            inputs["use_cache"] = False  # With a cache, language models ignore where samples end.
    elif "valid" in batch and len(kept := batch["valid"].nonzero()[:, 0]) < count:
        count, rows = len(kept), kept if len(kept) else slice(1)
        if batch.keys() & {"image_row", "video_row"}:  # These have no rows to leave out.
            rows = None
            if "labels" in inputs:
                inputs["labels"][~batch["valid"]] = IGNORED

    def finished(_: Path, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value if rows is None else value[rows]
        return value.to(torch.get_default_dtype()) if value.dtype == torch.float64 else value

    return Rows(map_leaves(finished, inputs), count)


def _packed_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Models keep samples apart by `position_ids`, and only if they get no `attention_mask`."""
    names = {"tokens": "input_ids", "positions": "position_ids"}
    fields = _own_fields(batch).items()
    return {names.get(name, name): value for name, value in fields if name != "attention_mask"}


def _own_fields(fields: Any) -> Any:
    if not isinstance(fields, Mapping):
        return fields
    return {name: value for name, value in fields.items() if name not in _LOADERS_FIELDS}
