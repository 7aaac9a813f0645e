"""What the train_*.py examples share: generated shapes to classify, and a command line.

A run stops at --steps. Run it again with the same folder and more steps, and it goes on from its
last checkpoint, on any number of processes, to the result of a run that was never stopped.
"""

import argparse
import io
import random
from pathlib import Path
from typing import Any

import numpy as np
from captioned_shapes import CLASSES, draw
from PIL import Image

import anyloader as al
from anyloader import transforms as T

BATCH, RATE = 32, 1e-2  # The batch of all processes together. An epoch has 16 of them.
SAVE_EVERY = 10  # Steps.


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="for checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    return parser


def shapes(count: int, seed: int) -> al.Dataset:
    rng, labels = random.Random(seed), np.arange(count) % len(CLASSES)
    images = [Image.open(io.BytesIO(draw(*CLASSES[label], rng))).reduce(2) for label in labels]
    return al.from_arrays({"image": np.stack(images), "label": labels})


def datasets() -> dict[str, al.Dataset]:
    finish = T.Normalize(0.5, 0.25), T.ChannelsFirst()
    return {
        "train": shapes(512, 0).map(T.RandomCrop(22), T.RandomHorizontalFlip(), *finish),
        "test": shapes(101, 1).map(T.CenterCrop(22), *finish),  # No batch size divides it.
    }


def summary(found: dict[str, Any]) -> str:
    """A line on the gathered `loss` and `correct` of each test image."""
    loss, correct = np.asarray(found["loss"]), np.asarray(found["correct"])
    return f"Loss {loss.mean():.4f}, accuracy {correct.mean():.1%} of {len(correct)} images"
