import json
import time

import grain
import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.grain import DataLoader as GrainLoader
from anyloader.adapters.torch import DataLoader as TorchLoader
from anyloader.testing import assert_parity
from tests.helpers import assert_same, augmented, join, numbers, run_script

CPUS = np.array(jax.devices("cpu"))
ROWS = NamedSharding(Mesh(CPUS, ("data",)), P("data"))
GRID = Mesh(CPUS.reshape(4, 2), ("data", "model"))
SHARDINGS = {
    "data": ROWS,
    "data x model": NamedSharding(GRID, P("data")),
    "model on height": NamedSharding(GRID, P("data", None, "model")),
    "both on rows": NamedSharding(GRID, P(("model", "data"))),
    "explicit axes": NamedSharding(
        jax.make_mesh((4, 2), ("data", "model"), devices=CPUS), P("data")
    ),
    "replicated": NamedSharding(GRID, P()),
}
RUN = {"global_batch_size": 16, "shuffle": True, "last_batch": "pad", "num_epochs": 2}


@pytest.fixture(scope="module")
def data(folder):
    return augmented(al.image_folder(folder))


@pytest.fixture(scope="module")
def expected(data):
    return list(al.Loader(data, num_workers=0, **RUN))


@pytest.mark.parametrize("kind", [al.Loader, TorchLoader])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("world", [1, 2, 4])
def test_ranks_join_to_the_one_process_batch(data, expected, kind, workers, world):
    ranks = [
        list(kind(data, num_workers=workers, rank=r, world_size=world, **RUN)) for r in range(world)
    ]
    assert_same([join(step) for step in zip(*ranks, strict=True)], expected)


@pytest.mark.parametrize("name", SHARDINGS)
@pytest.mark.parametrize(("workers", "on_device"), [(0, False), (0, True), (2, None)])
def test_jax_gives_the_same_bytes_under_any_sharding(data, expected, name, workers, on_device):
    options = {"sharding": SHARDINGS[name], "normalize_on_device": on_device}
    batches = list(GrainLoader(data, num_workers=workers, **options, **RUN))
    assert_same(batches, expected)
    assert batches[0]["image"].sharding.is_equivalent_to(SHARDINGS[name], 4)


@pytest.mark.parametrize("layout", [[], [T.ChannelsFirst()]])
@pytest.mark.parametrize("means", [[0.4], [0.4, 0.6]])
def test_normalising_on_the_device_gives_the_same_bits(folder, layout, means):
    resized = al.image_folder(folder).map(T.Resize((9, 7)))
    data = al.concat([resized.map(T.Normalize(mean, T.CLIP_STD), *layout) for mean in means])
    options = {"batch_size": 8, "shuffle": True, "drop_last": True, "num_workers": 0}
    expected = list(al.Loader(data, **options))
    assert_same(list(TorchLoader(data, normalize_on_device=True, **options)), expected)
    assert_same(
        list(GrainLoader(data, normalize_on_device=True, sharding=ROWS, **options)), expected
    )


def test_a_run_saved_at_any_step_continues_in_the_other_framework(data, expected):
    source = TorchLoader(data, num_workers=2, rank=1, world_size=2, **RUN)
    states = [source.state_dict(), *(source.state_dict() for _ in source)]
    for step, state in enumerate(states):
        batches = iter(GrainLoader(data, num_workers=0, sharding=ROWS, **RUN))
        batches.set_state(json.loads(json.dumps(state)))
        assert batches.get_state() == state
        assert_same(list(batches), expected[step:])
    batches = iter(GrainLoader(data, num_workers=2, sharding=ROWS, **RUN))
    for step in range(len(expected)):
        ranks = [TorchLoader(data, num_workers=0, rank=r, world_size=4, **RUN) for r in range(4)]
        for loader in ranks:
            loader.load_state_dict(batches.get_state())
        assert_same([join(rows) for rows in zip(*ranks, strict=True)], expected[step:])
        next(batches)


def test_the_torch_loader_is_a_dataloader_and_does_not_copy():
    big = numbers(4).map(lambda s: {"x": np.zeros(50_000), "name": "n"})
    with TorchLoader(big, 2, num_workers=1) as loader:
        batch = next(iter(loader))
        assert isinstance(loader, torch.utils.data.DataLoader) and batch["name"] == ["n", "n"]
        slot = np.frombuffer(loader._engine.pool.workers[0].mappings[1], np.uint8)
        assert np.shares_memory(batch["x"].numpy(), slot)


@pytest.mark.parametrize("kind", [TorchLoader, lambda *a, **k: GrainLoader(*a, sharding=ROWS, **k)])
def test_framework_batches_are_never_overwritten(kind):
    big = numbers(320).map(lambda s: {"x": np.full(4096, s["x"], np.float32)})
    with kind(big, 8, num_workers=1) as loader:
        kept = [batch["x"] for step, batch in enumerate(loader) if step % 3 == 0]
    assert [float(x.min()) for x in kept] == list(range(0, 320, 24))


def test_the_grain_loader_chains_and_spreads_rows_by_default():
    loader = GrainLoader(al.from_arrays({"x": np.arange(16), "s": list("ab" * 8)}), 8)
    assert isinstance(loader, grain.IterDataset) and isinstance(iter(loader), grain.DatasetIterator)
    batches = iter(loader.map(lambda batch: (batch["x"] * 2, batch["s"])))
    doubled, strings = next(batches)
    assert len(doubled.sharding.device_set) == jax.device_count() and strings == list("ab" * 4)
    assert batches.get_state()["position"] == 8


def test_shardings_by_field(data):
    sharding = {"image": SHARDINGS["model on height"], "label": SHARDINGS["replicated"]}
    batch = GrainLoader(data, 8, drop_last=True, sharding=sharding).batch_at(0)
    shapes = [batch[name].addressable_shards[0].data.shape for name in ("image", "label", "index")]
    assert shapes == [(2, 3, 8, 16), (8,), (2,)]


def test_what_jax_cannot_hold_is_refused():
    with pytest.raises(ValueError, match=r'8 device shards.*"pad".*"drop"'):
        next(iter(GrainLoader(numbers(21), 8, sharding=ROWS)))
    for values in (np.full(8, 2**40 + 5), np.full(8, 1e300)):
        with pytest.raises(OverflowError, match="'id' holds"):
            next(iter(GrainLoader(al.from_arrays({"id": values}), 8, sharding=ROWS)))


def test_assert_parity_passes_a_pure_pipeline_and_catches_a_stateful_one(data):
    assert "jax with 2 workers" in assert_parity(data)
    assert_parity(numbers(21), 4, last_batch="short", frameworks=["torch"], num_workers=0)
    with pytest.raises(AssertionError, match="'now'"):
        assert_parity(numbers(9).map(lambda s: {"now": time.perf_counter_ns()}), frameworks=[])


def test_a_missing_extra_names_the_install_command():
    code = """
        import sys
        sys.modules["torch"] = sys.modules["grain"] = None
        for name in ("torch", "grain"):
            try:
                __import__("anyloader.adapters." + name)
            except ImportError as error:
                print(error)
    """
    output = run_script(code)
    assert 'pip install ".[torch]"' in output and 'pip install ".[jax]"' in output
