"""One of two JAX processes with two devices each: `first` is killed, and `second` resumes."""

import sys
from itertools import islice
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anyloader as al
from anyloader._loader import agreement
from anyloader.adapters.grain import DataLoader, gather
from tests.helpers import numbers
from tests.jobs import flax_parts
from tests.jobs.common import KILLED_AT, TRAINING, die, error_of, report, samples


def layouts():
    devices = np.array(jax.devices())
    across = Mesh(devices.reshape(2, 2).T, ("data", "model"))
    explicit = jax.make_mesh((2, 2), ("model", "data"))
    rows = {
        "plain": Mesh(devices, ("data",)),
        "reversed": Mesh(devices[::-1], ("data",)),
        "interleaved": Mesh(devices[[0, 2, 1, 3]], ("data",)),
        "model inside": Mesh(devices.reshape(2, 2), ("data", "model")),
        "model across": across,
        "explicit": explicit,
    }
    return {name: NamedSharding(mesh, P("data")) for name, mesh in rows.items()} | {
        "replicated": NamedSharding(across, P()),
        "both on rows": NamedSharding(across, P(("data", "model"))),
        "height across": NamedSharding(across, P("data", "model")),
    }


def load(sharding):
    """What each local device holds of each batch, and which samples were read for the first."""
    read = []
    noting = al.wrap(range(8), "x").map(lambda sample: read.append(sample["x"]) or sample)
    DataLoader(noting, 4, sharding=sharding, num_workers=0).batch_at(0)
    pieces = []
    for on_device in (False, True):
        options = {"sharding": sharding, "normalize_on_device": on_device, "num_workers": 0}
        for step, batch in enumerate(DataLoader(samples(40), **options, **TRAINING)):
            for name in ("image", "index"):
                shape, shards = batch[name].shape, batch[name].addressable_shards
                pieces += [(step, name, shape, s.index, np.array(s.data)) for s in shards]
    return {"read": read, "pieces": pieces, "names": batch["name"]}


def microbatched(sharding):
    """Each row's image and name, gathered from batches that are cut in two."""
    options = {"microbatches": 2, "normalize_on_device": True, "last_batch": "pad"}
    loader = DataLoader(samples(21), 4, sharding=sharding, num_workers=0, **options)
    return gather((batch, (batch["image"], batch["name"])) for batch in loader)


def disagreements(rank):
    def error(count=64, epoch=0, **options):
        loader = DataLoader(numbers(count), **{"batch_size": 4, "shuffle": True, **options})
        loader.set_epoch(epoch)
        return error_of(lambda: list(loader))

    agreement.PATIENCE_SECONDS = 60  # However busy the machine is.
    found = {
        "seed": error(seed=rank),
        "samples": error(64 + 8 * rank),
        "the global batch size": error(batch_size=4 + 4 * rank),
        "epoch": error(epoch=rank),
        "last_batch": error(drop_last=bool(rank)),
        "position": error(consumed_samples=8 * rank),
    }
    agreement.PATIENCE_SECONDS = 0.05
    return found | {"alone": error(seed=9) if rank == 0 else None}


def first(folder, rank):
    shardings = layouts()
    results = {
        "layouts": {name: load(sharding) for name, sharding in shardings.items()},
        "microbatched": microbatched(shardings["interleaved"]),
        "errors": disagreements(rank),
        "evaluations": [flax_parts.evaluate(shardings[n]) for n in ("interleaved", "model across")],
        "unsharded": np.asarray(next(iter(DataLoader(numbers(8), 8, shard=False)))["x"]).tolist(),
    }
    run = flax_parts.train(shardings["plain"].mesh, folder / "two", workers=1)
    report(folder, rank, results | {"steps": list(islice(run, KILLED_AT))})
    sync_global_devices("reported")
    die()


def second(folder, rank):
    mesh = layouts()["model across"].mesh
    results = {
        "two": list(flax_parts.train(mesh, folder / "two", restore="grain")),
        "one": list(flax_parts.train(mesh, folder / "one", restore="json")),
    }
    report(folder / "resumed", rank, results)


if __name__ == "__main__":
    part, place, address, number = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    {"first": first, "second": second}[part](Path(place), int(number))
