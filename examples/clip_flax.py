"""Train a small CLIP model in Flax, then classify images from prompts alone."""

import tempfile
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from captioned_shapes import VOCABULARY, arguments, make_recipe, report
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anyloader.adapters.grain import DataLoader
from anyloader.recipes import Recipe

WIDTH = 64


def unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class Clip(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        sizes = ((3, 16), (16, 32), (32, WIDTH))
        self.convolutions = nnx.List(
            [nnx.Conv(*each, (3, 3), 2, padding=1, rngs=rngs) for each in sizes]
        )
        self.image_head = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        )
        self.words = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.text_head = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    @nnx.jit
    def images(self, batch: dict) -> jax.Array:
        x = batch["images"].transpose(0, 2, 3, 1)
        for convolution in self.convolutions:
            x = nnx.relu(convolution(x))
        return unit(self.image_head(x.max((1, 2))))

    @nnx.jit
    def texts(self, batch: dict) -> jax.Array:
        words = self.words(batch["captions"]) * batch["caption_mask"][..., None]
        return unit(self.text_head(words.sum(1)))


@nnx.jit
def train_step(model: Clip, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    def contrastive(model: Clip) -> jax.Array:
        logits = 10 * model.images(batch) @ model.texts(batch).T
        return -sum(nnx.log_softmax(logits, axis).diagonal().mean() for axis in (0, 1)) / 2

    loss, gradients = nnx.value_and_grad(contrastive)(model)
    optimizer.update(model, gradients)
    return loss


def train(model: Clip, recipe: Recipe, steps: int, workers: int) -> None:
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    with DataLoader(recipe.train, num_epochs=None, num_workers=workers) as loader:
        for step, batch in enumerate(islice(loader, steps)):
            loss = train_step(model, optimizer, batch)
            if step % 50 == 0:
                print(f"Step {step}: loss {loss:.3f}")


def evaluate(model: Clip, recipe: Recipe) -> None:
    everywhere = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec())
    prompts = DataLoader(recipe.zero_shot_texts, sharding=everywhere)  # One class in each batch.
    classes = unit(jnp.stack([model.texts(batch).mean(0) for batch in prompts]))
    correct = 0
    for batch in DataLoader(recipe.zero_shot_images, num_workers=0):
        guesses = (model.images(batch) @ classes.T).argmax(1)
        correct += int(((guesses == batch["labels"]) & batch["valid"]).sum())
    report(correct, len(recipe.zero_shot_images))


if __name__ == "__main__":
    options = arguments(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        recipe, model = make_recipe(Path(scratch), options.pairs), Clip(nnx.Rngs(0))
        train(model, recipe, options.steps, options.workers)
        evaluate(model, recipe)
