"""Grain's `repeat` rewinds an iterator, and must still get new epochs."""

from itertools import islice

import grain
import pytest

import anyloader as al
from anyloader.adapters.grain import DataLoader
from tests.helpers import indices, numbers

OPTIONS = {"global_batch_size": 8, "shuffle": True, "num_workers": 0}
BETWEEN = {
    "nothing": lambda loader: loader,
    "map": lambda loader: loader.map(dict),
    "prefetch": lambda loader: grain.experimental.ThreadPrefetchIterDataset(
        loader, prefetch_buffer_size=2
    ),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_repeat_gives_new_epochs_and_resumes_from_every_step(between):
    def start():
        loader = BETWEEN[between](DataLoader(numbers(16), **OPTIONS))
        return iter(grain.experimental.RepeatIterDataset(loader, 3))

    expected = indices(al.Loader(numbers(16), num_epochs=3, **OPTIONS))
    for step in range(len(expected) + 1):
        before, after = start(), start()
        assert indices(islice(before, step)) == expected[:step]
        after.set_state(before.get_state())
        assert indices(after) == indices(before) == expected[step:]


def test_restoring_the_first_state_by_hand_still_replays():
    batches = iter(DataLoader(numbers(16), **OPTIONS))
    state = batches.get_state()
    first = indices(batches)
    batches.set_state(state)
    assert indices(batches) == first


def test_a_peek_at_the_grain_loader_is_not_saved():
    list(loader := DataLoader(numbers(16), **OPTIONS))
    state = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == state
