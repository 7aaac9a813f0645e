"""The check that processes agree, with their steps taken in turn by one thread."""

import random
from collections import Counter

import pytest

from anyloader._loader import agreement
from anyloader._loader.agreement import Agreement
from anyloader.sampler._plan import Cursor

TRAIN = {"dataset": "a", "samples": 64, "seed": 0, "order": "shuffled", "the global batch size": 8}
VALIDATION = TRAIN | {"dataset": "b", "samples": 16, "order": "sequential"}


class Process:
    store_ended = ()

    def __init__(self, rank, count, values, counts):
        self.name, self.count, self.leads = f"rank {rank}", count, rank == 0
        self.values, self.counts = values, counts

    def first(self, key, value):
        # Real processes have a ledger each, and these share a module.
        return self.values.setdefault((key, self.name) if key == "job" else key, value)

    def add(self, key, amount):
        self.counts[key] += amount
        return self.counts[key]

    def collectives(self):
        return 0

    def steps(self, settings, epoch=0, loader=None):
        loader = loader or Agreement()
        for step in (0, 1, 2, 4, 8):
            yield loader.check(self, settings, Cursor(epoch, 0), step, False)


def job(count=2):
    shared = {}, Counter()
    return [Process(rank, count, *shared) for rank in range(count)]


def together(*passes):
    """Take a step of each pass in turn, and return each one's error."""
    errors = [None] * len(passes)
    for _ in range(5):
        for place, each in enumerate(passes):
            try:
                next(each, None)
            except ValueError as error:
                errors[place] = str(error)
    return errors


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(agreement, "PATIENCE_SECONDS", 0)


@pytest.mark.parametrize("change", [{"seed": 1}, {"dataset": "c", "samples": 65, "seed": 1}])
@pytest.mark.parametrize("extra_on", [0, 2])
def test_half_of_a_job_that_differs_is_found_after_other_loaders(change, extra_on):
    ranks = job(4)
    assert not any(together(*(each.steps(TRAIN) for each in ranks)))
    list(ranks[extra_on].steps(TRAIN | {"seed": 9}))
    halves = [TRAIN, TRAIN, TRAIN | change, TRAIN | change]
    for error in together(*map(Process.steps, ranks, halves)):
        assert "seed is 0 on rank 0 and 1 on rank 2" in error


def test_a_loader_that_falls_behind_in_a_later_pass_is_found():
    ranks, loaders = job(), [Agreement(), Agreement()]
    assert not any(together(*map(Process.steps, ranks, [TRAIN] * 2, (0, 0), loaders)))
    for error in together(*map(Process.steps, ranks, [TRAIN] * 2, (1, 0), loaders)):
        assert "epoch is 1 on rank 0 and 0 on rank 1" in error


@pytest.mark.parametrize("alone", [0, 1])
def test_one_process_may_walk_other_data_while_the_rest_train(alone):
    ranks = job()
    training = ranks[1 - alone].steps(TRAIN)
    assert not any(together(ranks[alone].steps(VALIDATION), training))
    assert not any(together(ranks[alone].steps(TRAIN)))


@pytest.mark.parametrize("seed", range(20))
def test_processes_that_agree_never_raise_however_they_overtake_each_other(seed):
    def program(process):
        training, validation = Agreement(), Agreement()
        for epoch in range(4):
            yield from process.steps(TRAIN, epoch, training)
            yield from process.steps(VALIDATION, 0, validation)
            yield from process.steps(TRAIN | {"order": "sequential"})

    rng, ranks = random.Random(seed), job(3)
    running, speeds = list(map(program, ranks)), [rng.random() + 0.1 for _ in ranks]
    while any(speeds):
        (rank,) = rng.choices(range(3), speeds)
        if next(running[rank], "over") == "over":
            speeds[rank] = 0
    counts = ranks[0].counts
    assert counts["listed"] == 12 and not any(n for key, n in counts.items() if "objections" in key)
