import json
from itertools import islice

import numpy as np
import pytest

import anyloader as al
from tests.helpers import indices, numbers


def make(size=10, batch_size=4, **options):
    return al.Loader(numbers(size), batch_size, shuffle=True, **options)


def epoch(number, **options):
    loader = make(**options)
    loader.set_epoch(number)
    return indices(loader)


def flat(batches):
    return [index for batch in batches for index in batch]


def test_epochs_advance_by_themselves():
    loader = make()
    passes = [indices(loader) for _ in range(3)]
    assert passes == [epoch(0), epoch(1), epoch(2)]
    assert passes[0] != passes[1]
    assert indices(make(num_epochs=3)) == flat(passes) == indices(islice(make(num_epochs=None), 9))
    assert indices(map(loader.batch_at, range(9))) == flat(passes)
    assert len(make(num_epochs=3)) == 9


def test_the_pass_after_a_break_or_exactly_len_batches_is_the_next_epoch():
    loader = make()
    list(islice(loader, 2))
    assert indices(islice(loader, len(loader))) == epoch(1)
    assert indices(loader) == epoch(2)


def test_a_peek_does_not_count_but_repeated_peeks_warn():
    loader = make()
    next(iter(loader))
    assert indices(loader) == epoch(0)
    next(iter(loader)), next(iter(loader))
    with pytest.warns(UserWarning, match="peek"):
        assert indices([next(iter(loader))]) == epoch(1)[:1]


def test_the_only_batch_of_an_epoch_is_no_peek():
    loader = make(batch_size=10)
    assert [indices([next(iter(loader))]) for _ in range(2)] == [
        epoch(e, batch_size=10) for e in (0, 1)
    ]


def test_a_pass_binds_at_its_first_next_and_old_ones_leave_the_state_alone():
    loader = make()
    old = iter(loader)
    loader.set_epoch(5)
    assert indices(islice(old, 2)) == epoch(5)[:2]
    next(iter(loader))
    state = loader.state_dict()
    assert indices(old) == epoch(5)[2:]
    assert loader.state_dict() == state


def test_set_epoch_replays_a_finished_epoch_and_keeps_a_restored_position():
    loader = make()
    list(islice(loader, 1))
    state = loader.state_dict()
    for _ in range(2):
        loader.set_epoch(0)
        assert indices(loader) == epoch(0)
    loader.load_state_dict(state)
    next(iter(loader))
    loader.set_epoch(0)
    assert indices(loader) == epoch(0)[1:]
    loader.load_state_dict(state)
    loader.set_epoch(3)
    assert indices(loader) == epoch(3)


def test_set_epoch_replays_an_epoch_that_was_restored_at_its_last_step():
    loader = make()
    loader.load_state_dict({**loader.state_dict(), "position": 8})
    assert indices(loader) == epoch(0)[2:]
    loader.set_epoch(0)
    assert indices(loader) == epoch(0)


@pytest.mark.parametrize("rule", ["short", "pad", "drop"])
@pytest.mark.parametrize("num_epochs", [1, 2])
def test_state_saved_at_every_step_continues_exactly(rule, num_epochs):
    options = {"size": 50, "last_batch": rule, "num_epochs": num_epochs}
    loader = make(**options)
    states, batches = [loader.state_dict()], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch["index"].tolist())
            states.append(json.loads(json.dumps(loader.state_dict())))
    for step, state in enumerate(states[: 2 * len(loader) + 1]):
        resumed = make(**options)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert indices(resumed) == batches[step : (step // len(loader) + 1) * len(loader)]


def test_an_iterator_restored_at_its_end_is_finished():
    finished = iter(make(num_epochs=2))
    list(finished)
    restored = iter(make(num_epochs=2))
    restored.set_state(finished.get_state())
    assert list(restored) == []


def test_resuming_with_other_world_and_batch_sizes_loses_and_repeats_nothing():
    saved = [make(64, 2, rank=rank, world_size=4) for rank in range(4)]
    for loader in saved:
        list(islice(loader, 3))
    assert all(loader.state_dict() == saved[0].state_dict() for loader in saved)
    for world, batch_size in [(1, 8), (2, 4), (8, 1), (3, 5)]:
        ranks = [make(64, batch_size, rank=rank, world_size=world) for rank in range(world)]
        for loader in ranks:
            loader.load_state_dict(saved[0].state_dict())
        rest = flat(flat(indices(step)) for step in zip(*ranks, strict=True))
        assert rest == flat(epoch(0, size=64))[24:]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (make(seed=1), "seed was 0 and is now 1"),
        (make(11), "samples was 10 and is now 11"),
        (al.Loader(numbers(10), 4), "order was 'shuffled' and is now 'sequential'"),
        (al.Loader(al.from_arrays({"x": -np.arange(10)}), 4, True), "dataset was"),
    ],
)
def test_state_from_another_loader_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(make().state_dict())


def test_damaged_state_is_refused():
    good = make().state_dict()
    for name in good:
        for value in (None, -1, "x", 1.5, [], {}):
            with pytest.raises(ValueError):
                make().load_state_dict({**good, name: value})
    with pytest.raises(ValueError, match="past the epoch"):
        make().load_state_dict({**good, "position": 11})


def test_state_of_version_1_opens():
    loader = make()
    loader.load_state_dict(
        {
            "version": 1,
            "epoch": 2,
            "position": 4,
            "phase": 0,
            "dataset": "from_arrays:b8d794aee435e80a",
            "samples": 10,
            "seed": 0,
            "order": "shuffled",
        }
    )
    assert indices(loader) == [[7, 3, 9, 5], [8, 0]]
