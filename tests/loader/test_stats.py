"""`loader.stats()` names the stage that was slowed on purpose, and `repr` says what a loader is."""

import json
import time

import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._loader.stats import Meter
from anyloader.adapters._frameworks import FRAMEWORKS, loader_class
from tests.helpers import augmented, numbers

PAUSE = 0.01  # Sleeping is never shorter than this, however busy the machine is.


def dawdle(value):
    time.sleep(PAUSE)
    return value


class SlowStorage:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return dawdle({"x": index})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stage", ["read", "dawdle", "collate_fn"])
def test_the_slowed_stage_is_the_bottleneck(stage, workers):
    data = {"read": al.wrap(SlowStorage()), "dawdle": numbers(24).map(dawdle)}.get(stage)
    collate_fn = None if data else lambda samples: [dawdle(each) for each in samples]
    with al.Loader(data or numbers(24), 2, num_workers=workers, collate_fn=collate_fn) as loader:
        list(loader)
    stats = loader.stats()
    assert stats.bottleneck == stage and stats.stages[stage] >= PAUSE
    assert (stats.batches, stats.samples) == (12 - max(workers, 1), 24 - 2 * max(workers, 1))
    assert stats.startup_seconds >= 2 * PAUSE and f"Bottleneck: {stage}." in str(stats)
    assert json.loads(json.dumps(stats.as_dict()))["workers"] == workers


@pytest.mark.parametrize("kind", FRAMEWORKS)
def test_training_time_is_told_from_waiting_and_from_time_between_passes(kind, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + 1)
    loader = loader_class(kind)(numbers(32), 8)
    assert loader.stats().bottleneck is None
    for _ in range(2):
        for _ in loader:
            now[0] += 2
        now[0] += 100  # Validation.
    stats = loader.stats(reset=True)
    assert (stats.seconds, stats.waited_seconds, stats.bottleneck) == (12, 0, "training")
    assert loader.stats().batches == 0


def test_decoding_for_a_users_function_counts_as_decoding(folder):
    loader = al.Loader(augmented(al.image_folder(folder).map(dict)), 8, num_workers=0)
    list(loader)
    assert {"read", "decode", "dict", "resize and write"} <= loader.stats().stages.keys()


def test_work_that_a_transform_leaves_for_later_is_charged_to_it(folder):
    class SlowJitter(T.ColorJitter):
        def _edit(self, frames, drawn):
            return dawdle(frames)

    data = al.image_folder(folder).subset(range(4)).map(SlowJitter(0.5), T.Resize((8, 8)))
    list(loader := al.Loader(data, 4, num_workers=0))
    assert loader.stats().stages["SlowJitter"] >= PAUSE


@pytest.mark.parametrize("kind", FRAMEWORKS)
def test_repr_has_the_arguments_the_position_and_the_pipeline(kind, folder):
    loader = loader_class(kind)(
        augmented(al.image_folder(folder)), 8, True, drop_last=True, num_workers=0
    )
    next(batches := iter(loader)), next(batches)
    for part in ("batch_size=8, shuffle=True", "sample 16 of epoch 0", "42 samples, 3 classes"):
        assert part in repr(loader) == str(loader)
    assert "RandomResizedCrop(size=16" in repr(loader) and "timeout" not in repr(loader)


@pytest.mark.parametrize(("waited", "bottleneck"), [(0.1, "decode"), (1.0, "delivery")])
def test_a_wait_that_the_work_does_not_explain_is_not_blamed_on_a_stage(waited, bottleneck):
    meter = Meter()
    meter.record(8, 0.1, waited, {"decode": 0.4})
    assert meter.stats(4, "", is_columnar=False, is_remote=True).bottleneck == bottleneck
