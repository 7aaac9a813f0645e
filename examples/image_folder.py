"""The main job: an image folder to the same batches in PyTorch and JAX, and how fast they come.

Run it with the path of an image folder, or without one to use generated images.
"""

import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import torch
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.grain import DataLoader as GrainLoader
from anyloader.adapters.torch import DataLoader as TorchLoader
from anyloader.testing import assert_parity

BATCH_SIZE, STEPS = 64, 30


def generate(root: Path) -> Path:
    """256 JPEGs of ImageNet's usual size, in 4 classes."""
    rng = np.random.default_rng(0)
    for number in range(256):
        blobs = Image.fromarray(rng.integers(0, 256, (40, 50, 3), np.uint8)).resize((500, 375))
        (folder := root / f"class{number % 4}").mkdir(exist_ok=True)
        blobs.save(folder / f"{number}.jpg", quality=95)
    return root


def main(root: Path) -> None:
    data = al.image_folder(root).map(
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD),
        T.ChannelsFirst(),
    )
    print(f"The pipeline: {data}\n\nComparing the loaders. The first run also compiles kernels...")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ways = assert_parity(data, device=device)
    print("The same bytes from:", ", ".join(ways))

    options = {"shuffle": True, "last_batch": "pad", "num_epochs": None}
    loaders = {
        f"torch on {device}": TorchLoader(data, BATCH_SIZE, device=device, **options),
        f"JAX on {jax.default_backend()}": GrainLoader(data, BATCH_SIZE, **options),
    }
    speeds = []
    for name, loader in loaders.items():
        with loader:
            batches = iter(loader)
            for batch in islice(batches, 4 * loader.num_workers):  # While the workers start.
                shape = tuple(batch["image"].shape)
            steps, start = STEPS * loader.num_workers, time.perf_counter()
            images = sum(int(batch["valid"].sum()) for batch in islice(batches, steps))
            speed = images / (time.perf_counter() - start)
        print(f"{name}: batches of {shape}, {speed:,.0f} images/s, {loader.num_workers} workers")
        speeds.append(f"{speed:,.0f} with {name}")

    print(
        f"\nIn short: anyloader read {len(data):,} images and augmented them.\n"
        f"All {len(ways)} ways of loading them gave the same batches, byte for byte, also after "
        "resuming.\n"
        f"Images a second on this machine: {' and '.join(speeds)}.\n"
        "To train on photos of your own, go on with docs/tutorial.md."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else generate(Path(scratch)))
