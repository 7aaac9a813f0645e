"""What every order promises, on random sizes: length, ranks, resuming and seeking."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import anyloader as al
from anyloader._orders import blocks
from tests.helpers import numbers

EPOCHS = 3


def parts(rng):
    return {name: numbers(int(rng.integers(20, 45))) for name in "abc"}


def buckets(rng, size=70, **more):
    sizes = rng.permutation(np.arange(size) % 9)
    order = al.LengthBuckets([1, 4, 8], sizes=sizes, **more)
    return numbers(size).with_defaults(order=order)


def batches(rng, strategy, **params):
    datasets = parts(rng)
    datasets["a"] = datasets["a"].with_defaults(global_batch_size=16)
    if strategy not in ("size_proportional", "constant"):
        params["steps_per_epoch"] = 7
    return al.mix_batches(datasets, strategy, **params)


# Each gives a dataset that carries its order, and whether all its samples come once an epoch.
ORDERS = {
    "mix": lambda rng: (al.mix(parts(rng)), True),
    "weighted mix": lambda rng: (al.mix(parts(rng), {"a": 5, "b": 1, "c": rng.random()}), False),
    "weighted": lambda rng: (numbers(53).with_defaults(order=al.Weighted(rng.random(53))), False),
    "balanced": lambda rng: (numbers(41).with_defaults(order=al.ClassBalanced("x")), True),
    "size_proportional": lambda rng: (batches(rng, "size_proportional"), True),
    "constant": lambda rng: (batches(rng, "constant", idx=1), False),
    "round_robin": lambda rng: (batches(rng, "round_robin", start_idx=1), False),
    "random": lambda rng: (batches(rng, "random"), False),
    "ratios": lambda rng: (batches(rng, "ratios", sampling_ratios={"a": 1, "b": 4, "c": 2}), False),
    "buckets": lambda rng: (buckets(rng, int(rng.integers(60, 90))), True),
    "scaled buckets": lambda rng: (buckets(rng, 150, scale_batch=True), True),
    "weighted buckets": lambda rng: (buckets(rng, within=al.Weighted(1 + rng.random(70))), False),
    "buckets in a mix": lambda rng: (al.mix_batches({"a": buckets(rng), "b": numbers(25)}), True),
    "buckets in turn": lambda rng: (
        al.mix_batches({"a": buckets(rng), "b": numbers(25)}, "round_robin", steps_per_epoch=9),
        False,
    ),
}
ENDLESS = ("round_robin", "random", "ratios", "buckets in turn")


class World:
    """The ranks of one job."""

    def __init__(self, data, size, **options):
        options |= {"global_batch_size": 8, "num_epochs": EPOCHS, "world_size": size}
        self.size, self.ranks = len(data), [al.Loader(data, rank=r, **options) for r in range(size)]

    def steps(self, count=None):
        """The samples of each global step."""
        found = []
        for step in islice(zip(*self.ranks, strict=True), count):
            assert all(len(batch["index"]) for batch in step)
            rows = np.concatenate([batch["index"] for batch in step])
            if "valid" in step[0]:
                assert np.array_equal(np.concatenate([b["valid"] for b in step]), rows < self.size)
            assert len(rows) % 8 == 0 or self.ranks[0].options.last_batch_rule == "short"
            found.append(rows[rows < self.size].tolist())
        return found


def flat(steps):
    return [row for step in steps for row in step]


@pytest.mark.parametrize("last_batch", ["short", "pad", "drop"])
@pytest.mark.parametrize("name", ORDERS)
def test_promises(name, last_batch, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 32)
    for seed in range(3):
        rng = np.random.default_rng([seed, len(name), len(last_batch)])
        data, once = ORDERS[name](rng)
        options = {"last_batch": last_batch, "shuffle": seed > 0, "seed": seed}
        one = World(data, 1, **options)
        total, whole = len(one.ranks[0]), one.steps()
        assert total == len(whole)
        per_epoch = total // EPOCHS
        epochs = [flat(whole[at : at + per_epoch]) for at in range(0, total, per_epoch)]
        for epoch in epochs if once else ():
            assert len(set(epoch)) == len(epoch)
            assert len(epoch) == len(data) or last_batch == "drop"
        assert epochs[0] != epochs[1] or not seed

        fresh = pickle.loads(pickle.dumps(World(data, 1, **options).ranks[0]))
        for step in rng.permutation(total)[:8].tolist():
            assert fresh.batch_at(step)["index"][: len(whole[step])].tolist() == whole[step]

        for sizes in ((4, 2), (1, 4)):
            before, after = (World(data, size, **options) for size in sizes)
            first = before.steps(int(rng.integers(2, total)))
            state = json.loads(json.dumps(before.ranks[0].state_dict()))
            assert state == before.ranks[-1].state_dict()
            try:
                for loader in after.ranks:
                    loader.load_state_dict(state)
                rest = after.steps()
            except ValueError as error:  # A last few samples that the new ranks cannot share.
                assert last_batch == "short"
                assert ("short_batches" if name in ENDLESS else "cannot be dealt") in str(error)
                continue
            unbroken = World(data, sizes[0], **options).steps() if name in ENDLESS else whole
            assert flat(first + rest) == flat(unbroken)
            assert first + rest == whole or last_batch == "short"


def test_a_position_means_the_same_however_the_ranks_cut_a_tail():
    data = al.mix_batches({"a": numbers(17), "b": numbers(25), "c": numbers(10)})
    whole = World(data, 1, shuffle=True).steps()
    assert World(data, 4, shuffle=True).steps() != whole
    for stop in range(2, len(whole)):
        before, after = World(data, 4, shuffle=True), World(data, 2, shuffle=True)
        first = before.steps(stop)
        for loader in after.ranks:
            loader.load_state_dict(before.ranks[0].state_dict())
        assert flat(first + after.steps()) == flat(whole)
