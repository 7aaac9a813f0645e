import random

import numpy as np
import pytest

import anyloader as al
from anyloader._orders.shard_local import ShardLocal
from anyloader.sampler._batching import Batching
from anyloader.sampler.orders import Setting
from tests.helpers import indices, numbers


def loader(size, batch, order, **options):
    return al.Loader(numbers(size), global_batch_size=batch, shuffle=True, order=order, **options)


def flat(steps):
    return [index for step in steps for index in step]


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_comes_once_on_any_ranks_and_across_a_resume(seed):
    rng = random.Random(seed)
    lanes, ranks = rng.choice([1, 2, 3, 8]), rng.choice([1, 2, 4])
    size, batch = (
        rng.choice([rng.randint(8, 60), rng.randint(60, 900)]),
        4 * lanes * rng.randint(1, 3),
    )
    order = ShardLocal(lanes, rng.choice([1, 10, 256]), rng.choice([1, 7, 50, 5000]))
    whole = loader(size, batch, order, seed=seed, last_batch="pad")
    steps = indices(whole)
    assert sorted(flat(steps))[:size] == list(range(size))
    assert len(steps) == len(whole) == -(-size // batch)
    assert whole.batch_at(len(steps) - 1)["index"].tolist() == steps[-1]
    options = {"seed": seed, "last_batch": "pad", "world_size": ranks}
    parts = [indices(loader(size, batch, order, rank=r, **options)) for r in range(ranks)]
    assert [flat(each) for each in zip(*parts, strict=True)] == steps

    first = loader(size, batch, order, seed=seed)
    batches = iter(first)
    before = [next(batches)["index"].tolist() for _ in range(rng.randrange(len(steps)))]
    second = loader(size, lanes * rng.randint(1, 9), order, seed=seed)
    second.load_state_dict(first.state_dict())
    assert sorted(flat(before + indices(second))) == list(range(size))


def test_the_order_is_fixed_by_seed_and_epoch():
    order = ShardLocal(2, 4, 16)
    two_epochs = loader(100, 8, order)
    first, second = indices(two_epochs), indices(two_epochs)
    assert first[0] == [67, 68, 7, 6, 54, 53, 92, 93]
    assert first != second != indices(loader(100, 8, order, seed=1)) != first
    assert flat(indices(al.Loader(numbers(9), 4, order=order))) == list(range(9))


def test_state_names_the_lanes():
    state = loader(1000, 256, ShardLocal()).state_dict()
    assert (state["order"], state["lanes"]) == ("shard-local", 64)
    loader(1000, 128, ShardLocal()).load_state_dict(state)
    with pytest.raises(ValueError, match="lanes was 64 and is now 100"):
        loader(1000, 100, ShardLocal()).load_state_dict(state)
    with pytest.raises(ValueError, match="100 rows does not divide over 64 lanes"):
        len(loader(1000, 100, ShardLocal(64)))
    with pytest.raises(ValueError, match="order was 'shard-local'"):
        loader(1000, 256, None).load_state_dict(state)


def test_batches_mix_a_hundred_shards_of_one_class_each():
    def classes(order):
        steps = indices(loader(10_000, 100, order))
        return np.mean([len({index // 100 for index in step}) for step in steps])

    assert classes(ShardLocal(run_length=100)) > 0.95 * classes(None)


class Announced(al.Source):
    """Counts the samples that were read without having been announced in an earlier step."""

    def __init__(self):
        self.known, self.late = set(), 0

    def __len__(self):
        return 6400

    def prefetch(self, indices):
        if len(indices) > 8:
            self.known.update(indices)

    def __getitem__(self, index):
        self.late += index not in self.known
        return {}


def test_a_host_keeps_to_its_runs_and_announces_them():
    source, order = Announced(), ShardLocal(8, 16, 100)
    host = al.Loader(al.Dataset(source), 8, True, order=order, rank=1, world_size=4, num_workers=0)
    mine = sorted(flat(indices(host)))
    assert len(mine) == 1600
    assert np.count_nonzero(np.diff(mine) > 1) <= 18
    assert source.late == 0
    assert len(source.known) <= 1600 + 4 * 13  # And the first piece of the next epoch.


def test_ten_billion_samples_need_no_memory():
    size = 10**10
    schedule = ShardLocal(run_length=150).schedule(
        None, Setting(size, True, 0, Batching(4096, "drop"))
    )
    step = schedule.indices(3, size - 4096, size)
    assert len(set(step.tolist())) == 4096
    assert 0 <= step.min() < size // 10 < size - size // 10 < step.max() < size
