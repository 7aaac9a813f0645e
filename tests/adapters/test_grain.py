"""The JAX loader among Grain's own parts, and Grain's datasets as sources."""

from itertools import islice

import grain
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import anyloader as al
from anyloader.adapters.grain import DataLoader
from tests.helpers import numbers

OPTIONS = {"global_batch_size": 8, "shuffle": True, "num_epochs": 2, "num_workers": 0}
CHAINS = {
    "alone": lambda loader: loader,
    "map": lambda loader: loader.map(lambda batch: {"x": batch["x"] * 2}),
    "random_map": lambda loader: loader.seed(1).random_map(lambda _, rng: {"x": rng.random(1)}),
    "filter": lambda loader: loader.filter(lambda batch: batch["x"][0] != 3),
    "prefetch": lambda loader: grain.experimental.ThreadPrefetchIterDataset(
        loader, prefetch_buffer_size=2
    ),
}


def start(chain):
    return iter(CHAINS[chain](DataLoader(numbers(24), **OPTIONS)))


def values(batches):
    return [np.asarray(batch["x"]).tolist() for batch in batches]


def test_grains_map_gets_each_batch():
    expected = [(2 * batch["x"]).tolist() for batch in al.Loader(numbers(24), **OPTIONS)]
    assert values(start("map")) == expected


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_resumes_from_every_step(chain):
    expected = values(start(chain))
    for step in range(len(expected) + 1):
        before, after = start(chain), start(chain)
        assert values(islice(before, step)) == expected[:step]
        after.set_state(before.get_state())
        assert values(after) == expected[step:]


@pytest.mark.parametrize("chain", ["alone", "map"])
def test_both_of_orbaxs_interfaces_save_an_iterator(tmp_path, chain):
    before, old, new = start(chain), start(chain), start(chain)
    values(islice(before, 4))
    with ocp.CheckpointManager(tmp_path / "old") as manager:
        manager.save(4, args=grain.checkpoint.CheckpointSave(before))
        manager.wait_until_finished()
        manager.restore(4, args=grain.checkpoint.CheckpointRestore(old))
    v1.save_checkpointables(tmp_path / "new", {"data": before})
    if chain == "alone":  # As if two processes had saved it.
        (file,) = (tmp_path / "new").rglob("process_0-of-1.json")
        file.rename(file.with_name("process_0-of-2.json"))
    v1.load_checkpointables(tmp_path / "new", {"data": new})
    assert values(old) == values(new) == values(before) == values(start(chain))[4:]


@pytest.mark.parametrize(
    "source",
    [
        grain.sources.RangeDataSource(0, 48, 2),
        grain.MapDataset.range(24).map(lambda number: 2 * number),
        grain.MapDataset.source([{"x": number} for number in range(48)])[::2],
    ],
)
def test_a_grain_source_or_map_dataset_can_be_wrapped(source):
    assert values(DataLoader(al.wrap(source, "x"), **OPTIONS)) == values(start("map"))
