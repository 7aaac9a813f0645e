"""Train a small Flax model to label each pixel of generated shapes."""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import jax
import optax
from annotated_shapes import COLOURS, write_shapes
from flax import nnx

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.grain import DataLoader

IGNORED = 255


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    counts = batch["mask"] != IGNORED

    def loss_of(model: nnx.Module) -> jax.Array:
        labels = (batch["mask"] * counts).astype(int)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), labels)
        return losses.mean(where=counts)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--workers", type=int)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    write_shapes(Path(scratch))
    data = al.paired_files(image=f"{scratch}/images", mask=f"{scratch}/masks").map(
        T.RandomShortSide(48, 128),
        T.RandomCrop(64, pad_if_needed=True, mask_fill=IGNORED),
        T.RandomHorizontalFlip(),
        T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD),
    )
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(3, 16, (3, 3), rngs=rngs), nnx.Conv(16, len(COLOURS) + 1, (3, 3), rngs=rngs)
    model = nnx.Sequential(layers[0], nnx.relu, layers[1])
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    options = {"num_epochs": None, "num_workers": arguments.workers, "with_index": False}
    with DataLoader(data, batch_size=8, shuffle=True, **options) as loader:
        for step, batch in enumerate(islice(loader, arguments.steps)):
            print(f"Step {step}: loss {train_step(model, optimizer, batch):.3f}")
