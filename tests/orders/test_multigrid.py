"""Multigrid's two cycles keep every promise of the sampler."""

import json
from itertools import cycle, islice

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._core.context import Context
from anyloader._core.randomness import Rng
from anyloader.sampler._batching import Batching
from anyloader.sampler._plan import Sampler
from anyloader.sampler.orders import Setting
from tests.helpers import assert_same, indices

LONG = {"long_cycle": True, "epochs": 30, "lr_steps": [0, 20]}


def clips(count):
    """Clips whose pixels are their frame's number."""
    clip = np.arange(70, dtype=np.uint8)[:, None, None, None]
    data = al.from_arrays({"video": np.broadcast_to(clip, (count, 70, 8, 8, 1))})
    return data.map(T.SampleClip(8, 2), T.RandomCrop(8))


def schedule(order, size, batch, last_batch="drop", least=1):
    return order.schedule(clips(1), Setting(size, True, 0, Batching(batch, last_batch, least)))


def plans(bound, epoch=0):
    sampler, position = Sampler(bound), 0
    while bound.step(epoch, position):
        yield (plan := sampler.plan(epoch, position))
        position = plan.following.position


def test_the_short_cycle():
    found = list(plans(schedule(al.Multigrid(224), 100, 8)))
    assert [plan.samples for plan in found] == [32, 16, 8, 32]
    for plan, crop, least in zip(found, (112, 158, 224), (128, 181, 256), strict=False):
        for cropping in (T.RandomCrop(224), T.RandomResizedCrop(224)):
            drawn = cropping.draw(Rng(0, Context(plan.choices)), 300, 300)
            assert (drawn.size or drawn.crop[2:]) == (crop, crop)
        jitter = T.RandomShortSide(256, 320)
        sides = [jitter.draw(Rng(key, Context(plan.choices)), 9, 9).size[0] for key in range(3000)]
        assert (min(sides), max(sides)) == (least, 320)


def test_the_long_cycle():
    order = al.Multigrid(224, 32, **LONG)
    assert order.stages == [
        (17, 8, 8, 158, 0),
        (26, 4, 16, 158, 0),
        (34, 2, 16, 224, 0),
        (37, 1, 32, 224, 0),
        (45, 1, 32, 224, 1),
    ]
    bound = schedule(order, 1000, 1)
    firsts = [[plan.samples for plan in islice(plans(bound, e), 3)] for e in (16, 17, 26, 99)]
    assert firsts == [[16, 8, 8], [8, 4, 4], [8, 4, 2], [4, 2, 1]]


def test_the_long_cycle_alone_varies_frames_and_rate():
    order = al.Multigrid(8, 8, short_cycle=False, **LONG)
    stages = al.Multigrid(224, 32, short_cycle=False, **LONG).stages
    assert [stage.end for stage in stages] == [21, 32, 37, 40, 45]
    loader = al.Loader(clips(70), 10, order=order, drop_last=True, num_workers=0)
    first = loader.batch_at(0)["video"]
    assert first.shape == (70, 2, 6, 6, 1)
    assert set(np.diff(first[:, :, 0, 0, 0]).ravel().tolist()) == {2 * r - 1 for r in range(2, 9)}
    assert loader.batch_at(0, epoch=41)["video"].shape == (10, 8, 8, 8, 1)


@pytest.mark.parametrize("last_batch", ["short", "pad", "drop"])
def test_steps_are_counted_and_found_exactly(last_batch):
    rng = np.random.default_rng(0)
    for _ in range(150):
        least = int(rng.choice([1, 2, 4]))
        batch = least * int(rng.integers(2, 4))
        size = int(rng.integers(4 * batch, 200))
        bound = schedule(al.Multigrid(224), size, batch, last_batch, least)
        bound.check(0, 0)
        found = list(plans(bound))
        assert [plan.at.position for plan in found] == [
            bound.position(0, step) for step in range(bound.steps(0))
        ]
        seen = np.concatenate([plan.indices[: plan.samples] for plan in found]).tolist()
        assert len(set(seen)) == len(seen)
        sizes = list(islice(cycle([4 * batch, 2 * batch, batch]), len(found) + 1))
        if last_batch == "short":
            assert len(seen) == size
            for plan in found:  # Never more rows than its crop allows.
                assert least <= plan.samples <= batch * round(plan.choices.crop_scale**-2)
        else:
            assert [len(plan.indices) for plan in found] == sizes[:-1]
            assert size - sizes[-1] < len(seen) if last_batch == "drop" else len(seen) == size


def test_seeking_does_not_walk():
    bound = schedule(al.Multigrid(224, 32, **LONG), 10**10, 8)
    before = sum(map(bound.steps, range(40)))
    assert bound.locate(0, before + 10**7) == (40, 10**7)
    assert bound.position(40, 3 * 10**7 + 1) == 56 * 10**7 + 32


def test_length_seeking_and_resuming_across_stages():
    order = al.Multigrid(8, 8, long_cycle=True, epochs=5, lr_steps=[4])

    def loader(**options):
        usual = {"global_batch_size": 2, "drop_last": True, "num_epochs": 8, "num_workers": 0}
        return al.Loader(clips(40), shuffle=True, order=order, **usual | options)

    whole, states, batches = loader(), [], []
    for batch in whole:
        batches.append(batch)
        states.append(json.loads(json.dumps(whole.state_dict())))
    assert len(batches) == len(loader())
    assert len({batch["video"].shape for batch in batches}) > 5
    for step, state in enumerate(states[:-1], 1):
        assert_same(whole.batch_at(step), batches[step])
        ranks = [loader(rank=rank, world_size=2) for rank in range(2)]
        for rank in ranks:
            rank.load_state_dict(state)
        halves = indices(next(iter(rank)) for rank in ranks)
        assert halves[0] + halves[1] == batches[step]["index"].tolist()
    with pytest.raises(ValueError, match="global_batch_size was 2 and is now 1"):
        loader(global_batch_size=1).load_state_dict(states[0])


def test_what_cannot_work_is_refused_at_the_start():
    with pytest.raises(ValueError, match="lr_steps"):
        al.Multigrid(224, 32, long_cycle=True, epochs=30)
    with pytest.raises(ValueError, match="a batch of 32, and the dataset has 20"):
        len(al.Loader(clips(20), 8, order=al.Multigrid(8), drop_last=True))
    with pytest.raises(ValueError, match="RandomCrop"):
        len(al.Loader(al.from_arrays({"x": np.arange(99)}), 2, order=al.Multigrid(8)))
