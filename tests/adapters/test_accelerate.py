"""The torch loader under Accelerate in one process. test_distributed_torch.py has two ranks."""

import gc
import weakref
from types import SimpleNamespace

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from accelerate.state import AcceleratorState, GradientState

import anyloader as al
from anyloader.adapters._trainers.internals import UnknownTrainerError
from anyloader.adapters.accelerate import prepare
from anyloader.adapters.torch import DataLoader
from tests.helpers import indices
from tests.jobs.common import samples


def make(kind=DataLoader, **options):
    return kind(samples(12), **{"batch_size": 4, "shuffle": True, "num_workers": 0, **options})


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(True), GradientState._reset_state()


def as_process(monkeypatch, index, count):
    monkeypatch.setattr(Accelerator, "process_index", index)
    monkeypatch.setattr(Accelerator, "num_processes", count)


def splitting():
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))


def test_accelerate_chooses_the_device_unless_told_otherwise(monkeypatch):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    loaders = [
        *accelerator.prepare(make(), make(device="cpu")),
        accelerator.prepare_data_loader(make()),
        *prepare(accelerator, make(), make(), device_placement=[False, None]),
        Accelerator(cpu=True, device_placement=False).prepare(make()),
    ]
    devices = [next(iter(each))["image"].device.type for each in loaders]
    assert devices == ["meta", "cpu", "meta", "cpu", "meta", "cpu"]


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("replace", [skip_first_batches, prepare_data_loader])
def test_a_stock_loader_is_never_built_from_ours(is_prepared, replace):
    loader = Accelerator(cpu=True).prepare(make()) if is_prepared else make()
    with pytest.raises(TypeError, match="load_state"):
        replace(loader)


def test_split_batches_makes_the_batch_size_global(monkeypatch):
    other, accelerator = Accelerator(cpu=True), splitting()
    as_process(monkeypatch, 1, 2)
    assert indices(accelerator.prepare(make())) == [rows[2:] for rows in indices(make(al.Loader))]
    assert indices(other.prepare(make())) == indices(make(al.Loader, rank=1, world_size=2))


@pytest.mark.skipif(not hasattr(Accelerator, "torch_device_mesh"), reason="needs device meshes")
def test_processes_that_share_a_model_get_the_same_rows(monkeypatch):
    accelerator = splitting()
    mesh = SimpleNamespace(mesh_dim_names=("dp_shard", "tp"), shape=(2, 2))
    monkeypatch.setattr(Accelerator, "torch_device_mesh", mesh)
    as_process(monkeypatch, 3, 4)
    assert indices(accelerator.prepare(make())) == [rows[2:] for rows in indices(make(al.Loader))]


def test_a_length_that_was_read_early_is_refused_only_beside_a_prepared_scheduler(monkeypatch):
    accelerator = Accelerator(cpu=True)
    as_process(monkeypatch, 0, 2)
    # The first has the stock loader's length, since there was no process group yet.
    as_stock, short = make(), make(batch_size=None, global_batch_size=8)
    assert (len(as_stock), len(short)) == (3, 2)
    accelerator.prepare(as_stock, short)
    assert indices(short) == indices(make(al.Loader, rank=0, world_size=2))
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
    accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer))
    assert len(list(as_stock)) == 2
    with pytest.raises(ValueError, match=r"len\(loader\) \* 2"):
        next(iter(short))


def test_an_accelerator_that_cannot_be_found_asks_for_the_helper():
    accelerator = Accelerator(cpu=True)
    gc.freeze()
    try:
        with pytest.raises(RuntimeError, match=r"adapters\.accelerate\.prepare"):
            accelerator.prepare(make())
        assert indices(prepare(accelerator, make())) == indices(make(al.Loader))
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("change", ["0.30.1", "2.0.0", "_add_dataloader"])
def test_an_unknown_accelerate_is_refused(monkeypatch, change):
    accelerator = Accelerator(cpu=True)
    if change.startswith("_"):
        monkeypatch.delattr(GradientState, change)
    else:
        monkeypatch.setattr(accelerate, "__version__", change)
    with pytest.raises(UnknownTrainerError, match="cannot drive accelerate"):
        accelerator.prepare(make())


def test_a_loader_is_freed_with_its_accelerator_and_keeps_its_settings_without_it(monkeypatch):
    as_process(monkeypatch, 1, 2)
    loader = splitting().prepare(make())
    assert indices(loader) == [rows[2:] for rows in indices(make(al.Loader))]
    alive = weakref.ref(loader)
    del loader
    assert alive() is None
