import copy
import json
import random
import threading
import time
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


def test_a_peek_leaves_even_the_only_remaining_batch():
    loader = make(batch_size=10)
    for number in range(2):
        assert indices([next(iter(loader))]) == indices(loader) == epoch(number, batch_size=10)
    loader = make()
    loader.load_state_dict(state := {**loader.state_dict(), "position": 8})
    next(iter(loader))
    assert loader.state_dict() == state and indices(loader) == epoch(0)[2:]


def test_a_pass_binds_at_its_first_next():
    loader = make()
    batches = iter(loader)
    loader.set_epoch(5)
    assert indices(batches) == epoch(5)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("num_epochs", [1, 2])
@pytest.mark.filterwarnings("ignore:Only the first batch")
def test_peeks_at_every_step_change_neither_batches_nor_states(keep, num_epochs):
    def run(loader, peek):
        seen = []
        for _ in range(3):
            peek(loader, False)
            for batch in loader:
                held = peek(loader, keep)
                seen.append((batch["index"].tolist(), loader.state_dict()))
                del held
            peek(loader, False)
            seen.append(loader.state_dict())
        return seen

    def peek(loader, keep):
        next(batches := iter(loader))
        return batches if keep else None

    expected = run(make(num_epochs=num_epochs), lambda *_: None)
    assert run(make(num_epochs=num_epochs), peek) == expected


def test_an_iterator_kept_for_showing_samples_never_moves_the_loader():
    loader = make(size=40)
    shown = iter(loader)
    for number in range(3):
        next(shown)
        assert indices(loader) == epoch(number, size=40)
    next(shown)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (2, 40)


def test_a_trainer_can_confirm_that_one_batch_was_a_loop():
    list(loader := make())
    for _ in loader:
        loader._progress.confirm()
        break
    assert loader.state_dict()["position"] == 4 and indices(loader) == epoch(2)


def test_the_only_batch_that_a_new_loader_has_given_is_saved():
    next(iter(loader := make()))
    assert loader.state_dict()["position"] == 4 and indices(loader) == epoch(0)


def test_a_copy_of_a_loader_in_a_loop_starts_the_next_epoch():
    batches = iter(loader := make())
    next(batches), next(batches)
    assert indices(copy.deepcopy(loader)) == epoch(1)


class Reader:
    """The model's iterator. Its place is an epoch and a number of steps."""

    at, asked, is_loop, ended = None, 0, False, False


class Model:
    """The rule: an iterator changes nothing until it is asked for two batches in a row."""

    def __init__(self, steps, saved=(0, 0)):
        self.steps, self.saved, self.loop, self.peeks = steps, saved, None, []
        self.start = (saved[0] + 1, 0) if saved[1] == steps else saved

    def next(self, it):
        epoch, step = it.at or self.start
        it.at, it.ended = (epoch, min(step + 1, self.steps)), step == self.steps
        it.asked += 1
        if it in self.peeks or (it.is_loop and not it.ended):
            it.is_loop, self.loop, self.saved, self.peeks = True, it, it.at, []
            self.start = max(self.start, (epoch + 1, 0))
        elif not it.ended:
            self.peeks.append(it)
        return None if it.ended else (epoch, step)

    def state(self, held):
        """What may be a loop's first step is saved, unless another loop is under way."""
        first = [it.at for it in self.peeks if it in held and it.asked == 1]
        return first[0] if first and (self.loop not in held or self.loop.ended) else self.saved


@pytest.mark.filterwarnings("ignore:Only the first batch")
@pytest.mark.parametrize(("steps", "workers"), [(1, 0), (2, 0), (5, 0), (4, 1)])
def test_any_mix_of_loops_peeks_and_restores_follows_the_model(steps, workers):
    reference = make(2 * steps, 2)
    with make(2 * steps, 2, num_workers=workers) as loader:
        first = loader.state_dict()
        for seed in range(4 if workers else 60):
            rng, model, held, saves = random.Random(seed), Model(steps), [], [first]
            loader.load_state_dict(first)
            for _ in range(40):
                action = rng.choice(["new", "new", "go on", "go on", "drop", "restore"])
                if action == "new" or (action == "go on" and held):
                    if action == "new":
                        held.append((iter(loader), Reader()))
                    which = -1 if action == "new" else rng.randrange(len(held))
                    for _ in range(rng.choice([1, 1, 2, 3, steps + 1])):
                        batch, due = next(held[which][0], None), model.next(held[which][1])
                        if due is None:
                            assert batch is None, seed
                            break
                        expected = reference.batch_at(due[1], due[0])
                        assert indices([batch]) == indices([expected]), seed
                    if due is None or (action == "new" and rng.random() < 0.5):
                        del held[which]
                elif action == "drop" and held:
                    del held[rng.randrange(len(held))]
                elif action == "restore" and rng.random() < 0.4:
                    held.clear()
                    loader.load_state_dict(state := rng.choice(saves))
                    model = Model(steps, (state["epoch"], state["position"] // 2))
                saves.append(state := loader.state_dict())
                found = state["epoch"], state["position"] // 2
                assert found == model.state([it for _, it in held]), seed


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_that_share_an_iterator_get_each_batch_once(workers):
    data = numbers(120).map(lambda sample: time.sleep(0.0002) or sample)
    with al.Loader(data, 4, True, num_workers=workers) as loader:
        batches, seen, positions = iter(loader), [], []

        def take():
            for batch in batches:
                seen.extend(batch["index"].tolist())
                positions.append(loader.state_dict()["position"])

        threads = [threading.Thread(target=take) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(seen) == list(range(120)) and max(positions) == 120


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
