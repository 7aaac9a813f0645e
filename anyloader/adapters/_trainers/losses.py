"""Cross entropy for the Hugging Face classifiers, which take all float labels for multi-label."""

from typing import Any

import torch

from anyloader._dataset.dataset import Dataset


def needs_cross_entropy(model: Any, data: Dataset) -> bool:
    """Whether `data` turns classes into probabilities, for a model whose own loss misreads them."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # Under PEFT.
    return (
        type(model).__module__.startswith("transformers.")
        and getattr(model.config, "problem_type", None) in (None, "single_label_classification")
        and any(step._makes_probabilities for step in data._reader.steps())
    )


def cross_entropy(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> Any:
    """A Trainer's `compute_loss_func` for class numbers, or for rows of probabilities."""
    if labels.is_floating_point() and ((labels.sum(1) - 1).abs() > 0.01).any():
        raise ValueError(
            "These labels do not sum to 1 in each row. If a sample can have several classes, give "
            'the model problem_type="multi_label_classification".'
        )
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
    mean = torch.nn.functional.cross_entropy(logits.float(), labels)
    if num_items_in_batch is None:
        return mean
    # The Trainer counts every entry of the labels, in all the batches that it accumulates.
    return mean * labels.ne(-100).sum() / num_items_in_batch
