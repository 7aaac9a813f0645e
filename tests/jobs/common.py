"""The data of the distributed tests, and how their processes report."""

import os
import pickle
import signal
from pathlib import Path

import numpy as np

import anyloader as al
from anyloader import transforms as T

TRAINING = {"global_batch_size": 8, "shuffle": True, "seed": 5}
EPOCHS, STEPS_PER_EPOCH = 3, 5
SAVED_AT, KILLED_AT = 7, 9  # Steps. Both are in the middle of the second epoch.
RATE = 0.05


def samples(count):
    """Small augmented images with a label and a name."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (count, 6, 6, 3), np.uint8)
    names = [f"n°{i}" for i in range(count)]
    data = al.from_arrays({"image": images, "label": np.arange(count) % 3, "name": names})
    return data.map(T.RandomCrop(4), T.RandomHorizontalFlip(), T.Normalize(0.5, 0.25))


def initial_weights():
    return np.random.default_rng(1).normal(0, 0.1, (48, 3)).astype(np.float32)


def unbroken():
    """The global batches of the whole run, from one NumPy loader."""
    return list(al.Loader(samples(40), num_epochs=EPOCHS, num_workers=0, **TRAINING))


def reference_losses():
    """The loss at each step of softmax regression under plain SGD, worked out by hand."""
    weights, losses = initial_weights().astype(np.float64), []
    for batch in unbroken():
        x, wanted = batch["image"].reshape(8, -1), np.eye(3)[batch["label"]]
        chances = np.exp(x @ weights)
        chances /= chances.sum(1, keepdims=True)
        losses.append(-np.mean(np.log((chances * wanted).sum(1))))
        weights -= RATE * x.T @ (chances - wanted) / 8
    return losses


def error_of(function):
    try:
        function()
    except ValueError as error:
        return str(error)
    return None


def report(folder, rank, results):
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(results))


def reports(folder, output):
    files = [Path(folder, f"{rank}.pickle") for rank in range(2)]
    assert all(file.exists() for file in files), output
    return [pickle.loads(file.read_bytes()) for file in files]


def die():
    os.kill(os.getpid(), signal.SIGKILL)
