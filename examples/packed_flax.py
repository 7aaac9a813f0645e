"""Train a small vision-language model on packed conversations, in Flax. It compiles once.

It then shows that the loss of a packed batch is that of its samples, taken one at a time.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from chat_task import IMAGE_ID, MAX_LENGTH, PATCH_SIZE, recipe
from flax import nnx

import anyloader as al
from anyloader.adapters.grain import DataLoader

WORDS = 1021  # To keep the model small, tokens whose ids are equal modulo this share an embedding.


class Model(nnx.Module):
    """One layer of attention, in which each image token stands for one patch."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(WORDS, 32, rngs=rngs)
        self.places = nnx.Embed(MAX_LENGTH, 32, rngs=rngs)
        self.vision = nnx.Linear(3 * PATCH_SIZE**2, 32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)

    def __call__(self, batch: dict) -> tuple[jax.Array, jax.Array]:
        """The sum of the answers' losses, and their number."""
        tokens, segments = batch["tokens"], batch["segment_ids"]
        rows, is_image = len(tokens), tokens == IMAGE_ID
        # The nth image token of a row gets the nth of its patches that is not padding.
        real = jnp.argsort(-batch["patch_mask"].reshape(rows, -1), stable=True)
        nth = jnp.take_along_axis(real, jnp.maximum(is_image.cumsum(1) - 1, 0), 1)
        patches = batch["patches"].reshape(rows, real.shape[1], -1)
        seen = self.vision(jnp.take_along_axis(patches, nth[..., None], 1))
        x = jnp.where(is_image[..., None], seen, self.words(tokens % WORDS))
        x += self.places(batch["positions"])
        own = nnx.make_attention_mask(segments, segments, jnp.equal)
        x += self.attention(x, mask=nnx.combine_masks(own, nnx.make_causal_mask(tokens)))
        labels = batch["labels"][:, 1:]
        logits = self.words.attend(x[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels % WORDS)
        return (losses * (labels >= 0)).sum(), (labels >= 0).sum()


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, batch: dict) -> None:
    optimizer.update(model, nnx.grad(lambda model: jnp.divide(*model(batch)))(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--samples", type=int, default=256)
    options = parser.parse_args()
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    with tempfile.TemporaryDirectory() as folder:
        data = recipe(Path(folder), options.samples, max_images=4).train
        loader = DataLoader(data, max(2, jax.device_count()), num_epochs=None, num_workers=0)
        for batch in islice(loader, options.steps):
            train_step(model, optimizer, batch)

        losses, batch = nnx.jit(Model.__call__), jax.device_get(loader.batch_at(0))
        total = count = 0
        for index in batch["index"][batch["valid"]]:
            one = al.Loader(data.subset([index]), 1, order=None).batch_at(0)
            one |= {"segment_ids": one["mask"], "positions": jnp.arange(MAX_LENGTH)[None]}
            loss, answers = losses(model, one)
            total, count = total + loss, count + answers
    print(f"Loss packed {jnp.divide(*losses(model, batch)):.6f}, one at a time {total / count:.6f}")


if __name__ == "__main__":
    main()
