"""Train, resume and evaluate with Flax and Orbax, on all devices of one process or of several."""

from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from captioned_shapes import CLASSES
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from shapes_task import BATCH, RATE, SAVE_EVERY, datasets, parser, summary

from anyloader.adapters.grain import DataLoader, gather


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 16, (3, 3), 2, padding="VALID", rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), padding="VALID", rngs=rngs)
        self.head = nnx.Linear(32, len(CLASSES), rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.first(images.transpose(0, 2, 3, 1)))
        return self.head(nnx.relu(self.second(x)).max((1, 2)))


ADAM = optax.adam(RATE)


def start() -> dict:
    model = Classifier(nnx.Rngs(0))
    return {"model": model, "adam": ADAM.init(model)}


@jax.jit
def score(model: Classifier, batch: dict) -> dict[str, jax.Array]:
    logits, labels = model(batch["image"]), batch["label"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": loss, "correct": logits.argmax(1) == labels}


@jax.jit
def train_step(state: dict, batch: dict) -> dict:
    gradients = jax.grad(lambda model: score(model, batch)["loss"].mean())(state["model"])
    updates, adam = ADAM.update(gradients, state["adam"])
    return {"model": optax.apply_updates(state["model"], updates), "adam": adam}


def main(folder: Path, steps: int) -> None:
    data, mesh = datasets(), Mesh(jax.devices(), ("data",))
    options = {"global_batch_size": BATCH, "sharding": NamedSharding(mesh, PartitionSpec("data"))}
    batches = iter(DataLoader(data["train"], shuffle=True, num_epochs=None, **options))
    state = jax.jit(start, out_shardings=NamedSharding(mesh, PartitionSpec()))()

    with ocp.CheckpointManager(folder.resolve()) as manager:
        if done := manager.latest_step() or 0:
            items = {"state": ocp.args.StandardRestore(state), "data": ocp.args.JsonRestore()}
            saved = manager.restore(done, args=ocp.args.Composite(**items))
            state = saved["state"]
            batches.set_state(saved["data"])
        for step, batch in zip(range(done + 1, steps + 1), batches, strict=False):
            state = jax.block_until_ready(train_step(state, batch))
            if step % SAVE_EVERY == 0:
                position = ocp.args.JsonSave(batches.get_state())  # Fits any number of processes.
                items = {"state": ocp.args.StandardSave(state), "data": position}
                manager.save(step, args=ocp.args.Composite(**items))

    test = DataLoader(data["test"], last_batch="pad", **options)
    found = gather((batch, score(state["model"], batch)) for batch in test)
    if jax.process_index() == 0:
        print(summary(found))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--job", nargs=3, metavar=("HOST:PORT", "PROCESSES", "NUMBER"))
    given = arguments.parse_args()
    if given.job:
        address, count, number = given.job
        jax.distributed.initialize(
            address,
            int(count),
            int(number),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    main(given.folder, given.steps)
