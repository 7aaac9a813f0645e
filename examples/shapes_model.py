"""The model of the four PyTorch train_*.py examples."""

import torch
from captioned_shapes import CLASSES
from torch import nn
from torch.nn import functional as F


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(CLASSES)),
    )


def score(model: nn.Module, batch: dict) -> dict[str, torch.Tensor]:
    """Each row's loss, and whether it was classified correctly."""
    logits, labels = model(batch["image"]), batch["label"]
    loss = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": loss, "correct": logits.argmax(1) == labels}
