"""A Flax run with Orbax checkpoints, and an evaluation, on any mesh."""

import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from anyloader.adapters.grain import DataLoader, gather
from tests.jobs.common import EPOCHS, RATE, SAVED_AT, TRAINING, initial_weights, samples

GRAPH, _ = nnx.split(nnx.eval_shape(lambda: nnx.Linear(48, 3, use_bias=False, rngs=nnx.Rngs(0))))


@jax.jit
def forward(weights, images):
    return nnx.merge(GRAPH, {"kernel": weights})(images.reshape(len(images), -1))


@jax.jit
def update(weights, batch):
    def loss_of(weights):
        logits = forward(weights, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - RATE * gradient, loss, batch["index"]


def replicated(mesh):
    weights = initial_weights()
    return jax.make_array_from_callback(weights.shape, NamedSharding(mesh, P()), lambda _: weights)


def train(mesh, folder, *, restore=None, workers=0):
    """Yields each step's indices and loss. Saves at SAVED_AT, or restores the item `restore`."""
    rows = NamedSharding(mesh, P("data"))
    loader = DataLoader(
        samples(40), sharding=rows, num_epochs=EPOCHS, num_workers=workers, **TRAINING
    )
    batches = iter(loader.map(lambda batch: {n: v for n, v in batch.items() if n != "name"}))
    weights = replicated(mesh)
    manager = ocp.CheckpointManager(folder)
    if restore:
        data = {
            "json": ocp.args.JsonRestore(),
            "grain": grain.checkpoint.CheckpointRestore(batches),
        }
        model = ocp.args.StandardRestore({"kernel": weights})
        restored = manager.restore(
            SAVED_AT, args=ocp.args.Composite(model=model, **{restore: data[restore]})
        )
        weights = restored["model"]["kernel"]
        if restore == "json":
            batches.set_state(restored["json"])
    everywhere = jax.jit(update, out_shardings=weights.sharding)
    for step, batch in enumerate(batches, 1):
        weights, loss, index = everywhere(weights, batch)
        yield np.asarray(index).tolist(), float(loss)
        if step == SAVED_AT and not restore:
            items = ocp.args.Composite(
                model=ocp.args.StandardSave({"kernel": weights}),
                json=ocp.args.JsonSave(batches.get_state()),
                grain=grain.checkpoint.CheckpointSave(batches),
            )
            manager.save(step, args=items)
            manager.wait_until_finished()


def evaluate(sharding):
    loader = DataLoader(
        samples(21), global_batch_size=8, last_batch="pad", sharding=sharding, num_workers=0
    )
    weights = replicated(sharding.mesh)
    return gather(
        (batch, {"logits": forward(weights, batch["image"]), "name": batch["name"]})
        for batch in loader
    )
