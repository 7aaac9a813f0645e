"""The loader's own interface, and the path on which batches go to a device one step early."""

import inspect
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._loader.options import Options
from anyloader.adapters._frameworks import loader_class
from tests.helpers import assert_same, augmented, indices, join, numbers


class SendsAhead(al.Loader):
    """Takes the path of a GPU loader, and always has the next batch sent ahead."""

    sent = 0

    def _sends_ahead(self):
        pool = self._engine.pool
        while pool._window[0].done is None:
            pool._collect(1)
        return True

    def _send(self, batch, width, memory):
        self.sent += 1
        return batch


@pytest.mark.filterwarnings("ignore:Only the first batch")
def test_a_batch_that_was_sent_ahead_is_delivered_only_where_it_belongs():
    def run(loader):
        seen = indices(islice(loader, 2))  # A break, after which the next epoch starts.
        state = loader.state_dict()
        seen += indices(islice(loader, 3))
        loader.set_epoch(7)
        seen += indices(loader)
        loader.load_state_dict(state)
        for batch in loader:
            seen += indices([batch, next(iter(loader))])
        return seen

    with SendsAhead(numbers(40), 4, True, num_workers=1) as loader:
        found = run(loader)
        assert found == run(al.Loader(numbers(40), 4, True, num_workers=0))
        assert loader.sent > len(found)


def test_an_error_that_was_met_ahead_waits_for_its_own_step():
    data = numbers(12).map(lambda sample: {"x": 1 // (int(sample["x"]) - 5)})
    with SendsAhead(data, 2, num_workers=1) as loader:
        assert indices(islice(loader, 2)) == [[0, 1], [2, 3]]
        batches = iter(loader)
        assert indices(islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_help_describes_every_argument():
    described = inspect.getdoc(al.Loader)
    for name in ["data", "rank", "world_size", *Options.__annotations__]:
        assert f"\n    {name}: " in described


def test_a_batch_that_was_sent_ahead_is_dropped_when_the_pipeline_changes():
    scale = [1]
    data = numbers(4).map(lambda sample: {"x": sample["x"] * scale[0]})
    with SendsAhead(data, 2, num_workers=1) as loader:
        for scale[0] in (1, 10, 100):
            assert join(list(loader))["x"].tolist() == [scale[0] * x for x in range(4)]


class Stopping:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": next(x for x in range(8) if x == index != 5)}


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (data, {**options, "num_workers": workers})
        for data, options in [
            (Stopping(), {}),
            (numbers(8).map(stop), {}),
            (numbers(8).map(stop, field="x"), {}),
            (numbers(8), {"collate_fn": stop}),
        ]
        for workers in (0, 1)
    ]
    + [(numbers(8), {"worker_init_fn": lambda _: next(iter(())), "num_workers": 1})],
)
def test_a_stop_iteration_in_users_code_is_an_error(data, options):
    with al.Loader(data, 4, **options) as loader:
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            list(loader)


def test_a_stop_iteration_names_its_sample_and_is_not_covered_by_on_error():
    with pytest.raises(RuntimeError, match="sample 5"):
        list(map(al.Loader(Stopping(), 4).batch_at, range(2)))
    with pytest.raises(RuntimeError, match="sample 5"):
        list(al.Loader(Stopping(), 4, on_error="mask", num_workers=0))


def test_loaders_in_several_threads_keep_their_own_draws():
    data = numbers(40).map(lambda _: time.sleep(0.0002) or {"x": random.random()})

    def run(seed):
        return join(list(al.Loader(data, 4, seed=seed, num_workers=0)))["x"].tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3))) == [run(seed) for seed in range(3)]


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
def test_with_index_false_leaves_only_the_index_out(folder, kind):
    make, options = loader_class(kind), {"global_batch_size": 8, "num_workers": 0}
    data = augmented(al.image_folder(folder)).map(T.MixUp(num_classes=3)).subset(range(12))
    expected = list(al.Loader(data, last_batch="pad", **options))
    found = list(make(data, last_batch="pad", with_index=False, **options))
    assert_same(found, [{n: v for n, v in batch.items() if n != "index"} for batch in expected])
    options["with_index"] = False
    ((x,),) = make(numbers(8), as_tuple=["x"], **options)
    assert np.asarray(x).tolist() == list(range(8))
    for source in (numbers(8), [{"x": 0}] * 8):
        (batch,) = make(source, collate_fn=lambda samples: {"names": list(samples[0])}, **options)
        assert batch == {"names": ["x"]}
    with pytest.raises(ValueError, match="with_index=False"):
        make(numbers(8), as_tuple=["x", "index"], **options)


def test_a_loader_without_an_index_can_be_previewed():
    assert len(al.preview(al.Loader(numbers(8), 4, with_index=False)).cards) == 4
