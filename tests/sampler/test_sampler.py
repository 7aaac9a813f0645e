import itertools
import random
from collections import Counter

import numpy as np
import pytest

import anyloader as al
from anyloader._core.randomness import Rng, hash_at, make_key
from anyloader.sampler._permutation import permute, permute_range
from tests.helpers import indices, numbers


def order(size, seed=0, epoch=0):
    loader = al.Loader(numbers(size), size, shuffle=True, seed=seed)
    return loader.batch_at(0, epoch)["index"]


class Virtual:
    """A source of any size that records what is read."""

    def __init__(self, size):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return {"x": index}


def test_hash_is_the_published_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [hash_at(0, i) for i in range(3)] == published
    assert hash_at(0, np.arange(3, dtype=np.uint64)).tolist() == published


def test_golden_orders_and_draws():
    """Stored state refers to these. They may change only with a new state version."""
    assert order(10).tolist() == [4, 2, 9, 8, 7, 0, 3, 5, 1, 6]
    assert order(10, seed=1, epoch=2).tolist() == [4, 2, 9, 3, 7, 5, 0, 6, 8, 1]
    assert order(100_000)[:4].tolist() == [90295, 82763, 98, 67016]
    huge = al.Loader(Virtual(10**10), 2, shuffle=True, num_workers=0)
    assert huge.batch_at(4_000_000_000)["index"].tolist() == [9470579529, 3488748586]
    rng = Rng(make_key("draws", 0, 0))
    assert [rng.below(1000) for _ in range(4)] == [712, 673, 891, 366]


def test_permutation_is_a_bijection_for_any_size():
    rng = random.Random(0)
    sizes = [
        *range(1, 70),
        4095,
        4096,
        4097,
        4225,
        4226,
        *(rng.randrange(5000, 90_000) for _ in range(25)),
    ]
    for size in sizes:
        key = rng.getrandbits(64)
        values = permute(key, size, np.arange(size))
        assert np.array_equal(np.sort(values), np.arange(size))
        start = rng.randrange(size)
        assert np.array_equal(permute_range(key, size, start, size), values[start:])


@pytest.mark.parametrize("size", [2, 3, 4])
def test_tiny_shuffles_are_uniform_over_neighbouring_seeds(size):
    counts = Counter(tuple(order(size, seed)) for seed in range(1200))
    orders = list(itertools.permutations(range(size)))
    expected = 1200 / len(orders)
    chi_square = sum((counts[each] - expected) ** 2 / expected for each in orders)
    assert chi_square < len(orders) + 5 * (2 * len(orders)) ** 0.5


@pytest.mark.parametrize("size", [1000, 4097, 50_000])
def test_orders_are_unrelated_to_position_neighbours_and_each_other(size):
    orders = [order(size, seed, epoch) for seed in range(3) for epoch in range(3)]
    series = [np.arange(size), *orders, *(np.roll(each, 1) for each in orders)]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 4.5 / size**0.5
    # Gaps between neighbours are as varied as random ones: 1 - 1/e of all values occur.
    assert len(np.unique(np.diff(orders[0]) % size)) / size == pytest.approx(0.632, abs=0.04)


def test_batches_mix_a_dataset_that_is_sorted_by_class():
    data = al.from_arrays({"label": np.arange(10_000) // 100})
    classes = [len(set(batch["label"])) for batch in al.Loader(data, 100, shuffle=True)]
    assert np.mean(classes) == pytest.approx(100 * (1 - 0.99**100), abs=1.5)


def test_every_sample_comes_once_in_equal_steps_under_each_rule():
    rng = random.Random(1)
    for _ in range(250):
        size, world, batch = rng.randint(1, 60), rng.randint(1, 5), rng.randint(1, 6)
        rule = rng.choice(["short", "pad", "drop"])
        whole, steps = batch * world, -(-size // (batch * world))
        loaders = [
            al.Loader(numbers(size), batch, True, last_batch=rule, rank=rank, world_size=world)
            for rank in range(world)
        ]
        if (rule == "short" and size < steps * world) or (rule == "drop" and size < whole):
            with pytest.raises(ValueError, match=r'"pad".*"drop"|no batch'):
                next(iter(loaders[0]))
            continue
        ranks = [list(loader) for loader in loaders]
        assert {len(each) for each in ranks} == {len(loaders[0])}
        assert all(0 < len(b["index"]) <= batch for each in ranks for b in each)
        seen = [i for step in zip(*ranks, strict=True) for rows in indices(step) for i in rows]
        expected = order(size).tolist()
        if rule == "pad":
            expected += [size] * (-size % whole)
            assert all((b["valid"] == (b["index"] < size)).all() for each in ranks for b in each)
        assert seen == (expected[: size - size % whole] if rule == "drop" else expected)
        assert indices(map(loaders[-1].batch_at, range(len(ranks[-1])))) == indices(ranks[-1])


def test_three_samples_are_evaluated_once_on_eight_ranks():
    ranks = [
        list(al.Loader(numbers(3), 1, last_batch="pad", rank=r, world_size=8)) for r in range(8)
    ]
    assert [[b["valid"].tolist() for b in each] for each in ranks] == [[[True]]] * 3 + [
        [[False]]
    ] * 5


def test_unsharded_ranks_get_every_row():
    loader = al.Loader(numbers(5), 3, shard=False, rank=1, world_size=2)
    assert indices(loader) == [[0, 1, 2], [3, 4]]


def test_seeking_reads_no_earlier_sample():
    source = Virtual(10**9)
    loader = al.Loader(source, 4, shuffle=True, num_workers=0)
    loader.load_state_dict({**loader.state_dict(), "position": 4_000_000})
    batch = next(iter(loader))
    assert source.reads == batch["index"].tolist() == loader.batch_at(10**6)["index"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size"),
        ({"batch_size": 2, "global_batch_size": 2}, "either batch_size"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2, "max_failure_rate": float("nan")}, "from 0 to 1"),
        ({"batch_size": 2, "timeout": "soon"}, "timeout must be a number"),
        ({"batch_size": 2, "last_batch": "padd"}, "Did you mean 'pad'"),
        ({"batch_size": 2, "last_batch": "pad", "drop_last": True}, "contradicts"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "outside"),
        ({"batch_size": 2, "suffle": True}, "Did you mean 'shuffle'"),
        ({"global_batch_size": 3, "rank": 0, "world_size": 2}, "multiple of 2"),
        ({"batch_size": 2, "last_batch": "pad", "as_tuple": ["x"]}, 'Add "valid"'),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        len(al.Loader(numbers(8), **options))
