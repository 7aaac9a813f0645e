"""The torch loader in one process: torch's arguments and attributes, and Lightning."""

import gc
import os
import pickle
import re
from types import SimpleNamespace

import lightning as L
import numpy as np
import psutil
import pytest
import torch

import anyloader as al
from anyloader.adapters._trainers.internals import UnknownTrainerError
from anyloader.adapters._trainers.lightning import Hooks
from anyloader.adapters.torch import DataLoader, gather, keep
from tests.helpers import ROOT, indices, numbers, run_script
from tests.jobs.common import samples
from tests.jobs.lightning_parts import Model, saving, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def make(count=12, batch_size=4, kind=DataLoader, **options):
    return kind(samples(count), batch_size, **{"shuffle": True, "num_workers": 0, **options})


def epochs(number, count=12, batch_size=4):
    return indices(make(count, batch_size, al.Loader, num_epochs=number))


def fit(loader, checkpoint=None, validation=None, **options):
    model = Model()
    trainer(**options).fit(model, loader, validation, ckpt_path=checkpoint)
    return indices(model.seen)


def test_torchs_attributes_describe_the_batches():
    loader = DataLoader(numbers(21), 4, True, rank=1, world_size=2, timeout=0, pin_memory=True)
    assert isinstance(loader.sampler, torch.utils.data.DistributedSampler)
    assert (len(loader.dataset), loader.batch_size, loader.drop_last) == (21, 4, False)
    assert (loader.collate_fn, loader.worker_init_fn, loader.num_workers) == (None, None, 0)
    for _ in range(2):
        foreseen, flat = list(loader.batch_sampler), list(loader.sampler)
        assert indices(loader) == foreseen and flat == np.concatenate(foreseen).tolist()
    assert (len(loader.sampler), len(loader.batch_sampler)) == (10, 3)
    loader.batch_sampler.sampler.set_epoch(1)
    assert indices(pickle.loads(pickle.dumps(loader))) == foreseen
    loader.collate_fn = len
    assert list(loader) == [4, 4, 2]
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 8


def test_the_dataset_attribute_is_the_object_that_was_given():
    assert DataLoader(given := [{"x": 1}], 1).dataset is given


@pytest.mark.parametrize(
    ("name", "advice"),
    [("sampler", "shuffle=True"), ("batch_sampler", "batch_size"), ("generator", "seed=")],
)
def test_arguments_that_cannot_work_say_what_to_write(name, advice):
    with pytest.raises(TypeError, match=advice):
        DataLoader(numbers(8), 4, **{name: torch.utils.data.SequentialSampler(range(8))})


@pytest.mark.parametrize("persistent", [True, False])
def test_workers_are_set_up_and_end_with_the_pass_or_with_the_loader(tmp_path, persistent):
    loader = DataLoader(
        numbers(8),
        4,
        num_workers=1,
        prefetch_factor=3,
        persistent_workers=persistent,
        worker_init_fn=lambda number: (tmp_path / str(number)).write_text(str(os.getpid())),
    )
    assert indices(loader) == list(loader.batch_sampler) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    worker = int((tmp_path / "0").read_text())
    assert psutil.pid_exists(worker) == persistent
    gc.disable()
    try:
        del loader
        assert not psutil.pid_exists(worker)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "when",
    [
        {"every_n_train_steps": 1},
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},  # After each validation.
    ],
)
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}])
def test_lightning_resumes_from_every_checkpoint(tmp_path, when, limit):
    run = {**limit, "val_check_interval": 1.0 if any(when.values()) else 1}
    saver = saving(tmp_path, **when)
    assert fit(make(), None, make(4), callbacks=[saver], **run) == epochs(3)
    steps = sorted(int(file.stem[5:]) for file in tmp_path.iterdir())
    assert len(steps) >= 3
    for step in steps[:6]:
        assert fit(make(), tmp_path / f"step={step}.ckpt", make(4), **run) == epochs(3)[step:]


@pytest.mark.parametrize("num_epochs", [1, None])
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("step", [4, 6])
def test_a_stopped_lightning_run_resumes_inside_its_epoch(tmp_path, num_epochs, validates, step):
    def loaders():
        return make(num_epochs=num_epochs), make(4) if validates else None

    def stopping(at):  # As max_time does.
        return Model(lambda model: setattr(model.trainer, "should_stop", model.global_step == at))

    stopped = trainer(max_epochs=4, callbacks=[saving(tmp_path)])
    stopped.fit(stopping(step), *loaders())
    stopped.save_checkpoint(tmp_path / "after.ckpt")
    for name in (f"step={step}.ckpt", "after.ckpt"):
        for limit in ({"max_steps": 12}, {"max_epochs": 4}):
            trainer(**limit).fit(model := stopping(12), *loaders(), ckpt_path=tmp_path / name)
            assert indices(model.seen) == epochs(4)[step:], (name, limit)


@pytest.mark.parametrize(("before", "after"), [(2, 8), (8, 2), (4, 5)])
def test_lightning_resumes_under_another_batch_size_with_nothing_lost(tmp_path, before, after):
    step = 16 // before
    fit(make(40, before), max_steps=step, callbacks=[saving(tmp_path, every_n_train_steps=step)])
    model = Model()
    trainer(max_epochs=2).fit(
        model, make(40, after), make(4), ckpt_path=tmp_path / f"step={step}.ckpt"
    )
    assert np.concatenate(indices(model.seen)).tolist() == np.ravel(epochs(2, 40))[16:].tolist()
    assert len(model.evaluations) == 2


@pytest.mark.parametrize(
    ("loader", "run", "expected"),
    [
        (lambda: make(num_epochs=None), {"max_steps": 12}, epochs(4)),
        (lambda: make(num_epochs=None), {"max_epochs": 2, "limit_train_batches": 6}, epochs(4)),
        (lambda: make(num_epochs=2), {"max_epochs": 2}, epochs(4)),
        (make, {"max_epochs": 6, "limit_train_batches": 1}, epochs(6)[::3]),
        (
            lambda: [make(24), make()],  # Lightning goes through the shorter one twice.
            {"max_epochs": 2},
            [a + b for a, b in zip(epochs(2, 24), epochs(4), strict=True)],
        ),
    ],
)
def test_no_epoch_comes_twice_however_lightning_counts_them(tmp_path, loader, run, expected):
    saver = saving(tmp_path, every_n_train_steps=1)
    assert fit(loader(), callbacks=[saver], **run) == expected
    for step in (3, 4):
        assert fit(loader(), tmp_path / f"step={step}.ckpt", **run) == expected[step:]


@pytest.mark.parametrize("in_hook", [False, True])
def test_predict_and_overfit_keep_the_loaders_settings(in_hook):
    class Writer(L.pytorch.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices

    class Module(L.LightningDataModule):
        def train_dataloader(self):
            loader = DataLoader(samples(10), 4, True, seed=3, drop_last=True, num_workers=0)
            assert len(loader) == 2
            return loader

        predict_dataloader = train_dataloader

    given, writer = Module() if in_hook else Module().train_dataloader(), Writer("epoch")
    predicted = trainer(callbacks=[writer]).predict(Model(), given)
    assert predicted == writer.indices[0] == indices(make(10, kind=al.Loader, seed=3))
    assert fit(given, overfit_batches=1, max_epochs=3) == [[0, 1, 2, 3]] * 3


def test_lightnings_seeding_of_workers_is_left_out(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    assert fit(loader := make(), max_epochs=1) == epochs(1)
    assert loader.worker_init_fn is None


@pytest.mark.parametrize("num_epochs", [1, None])
def test_lightning_resumes_after_a_model_has_asked_for_the_number_of_steps(tmp_path, num_epochs):
    """That makes Lightning set the loader up before it has read the checkpoint."""

    class Asking(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 9
            return super().configure_optimizers()

    fit(
        make(num_epochs=num_epochs),
        max_steps=9,
        callbacks=[saving(tmp_path, every_n_train_steps=4)],
    )
    loader, model = make(num_epochs=num_epochs), Asking()
    trainer(max_steps=9).fit(model, loader, ckpt_path=tmp_path / "step=4.ckpt")
    assert indices(model.seen) == epochs(3)[4:]


def test_a_run_that_stopped_after_one_batch_of_an_epoch_goes_on_with_the_second(tmp_path):
    stopped = trainer(max_steps=4)
    stopped.fit(Model(), make())
    stopped.save_checkpoint(tmp_path / "after.ckpt")
    assert fit(make(), tmp_path / "after.ckpt", max_epochs=2) == epochs(2)[4:]


def test_both_of_lightnings_packages_add_the_callback():
    import pytorch_lightning

    for package in (L.pytorch, pytorch_lightning):
        made = package.Trainer(accelerator="cpu", logger=False)
        (found,) = [each for each in made.callbacks if isinstance(each, Hooks)]
        assert isinstance(pickle.loads(pickle.dumps(found)), package.Callback)


class Uneven(al.Schedule):
    """Its epochs have 3, 5, 2 and 4 batches of four."""

    def identity(self):
        return {"order": "uneven"}

    def samples(self, epoch):
        return (12, 20, 8, 16)[epoch % 4]

    def indices(self, epoch, start, stop):
        return np.arange(start, stop) + epoch


@pytest.mark.parametrize("reload", [0, 1])
def test_lightning_follows_epochs_that_differ_in_length(tmp_path, reload):
    order = SimpleNamespace(schedule=lambda data, setting: Uneven(setting))
    expected = indices(make(24, 4, al.Loader, order=order, num_epochs=4))
    run = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": reload, "num_sanity_val_steps": 0}
    model, saver = Model(), saving(tmp_path, every_n_train_steps=1)
    trainer(callbacks=[saver], **run).fit(model, make(24, order=order), make(4))
    assert indices(model.seen) == expected and len(expected) == 14
    assert len(model.evaluations) == 4
    for step in range(3, 12):
        resumed = fit(make(24, order=order), tmp_path / f"step={step}.ckpt", make(4), **run)
        assert resumed == expected[step:], step
    half = fit(make(24, order=order), max_epochs=4, limit_train_batches=0.5)
    assert half == [expected[step] for step in (0, 3, 4, 8, 10, 11)]


def test_the_callback_imports_no_loader():
    run_script("""
        import sys
        import anyloader.adapters._trainers.lightning
        assert not {"numpy", "torch", "anyloader._loader"} & sys.modules.keys()
    """)


def test_a_trainer_without_the_callback_is_refused():
    bare = trainer(max_epochs=1)
    bare.callbacks = [each for each in bare.callbacks if not isinstance(each, Hooks)]
    with pytest.raises(RuntimeError, match="LoaderCallback"):
        bare.fit(Model(), make())


@pytest.mark.parametrize("change", ["version", "private name"])
def test_an_unknown_lightning_is_refused_only_with_our_loader(tmp_path, monkeypatch, change):
    def run(loader):
        made = trainer(max_epochs=1, callbacks=[saving(tmp_path)])
        if change == "private name":
            del made.fit_loop._combined_loader_states_to_load
        made.fit(model := Model(), loader)
        return indices(model.seen)

    if change == "version":
        monkeypatch.setattr(L, "__version__", "3.0.0")
    with pytest.raises(UnknownTrainerError, match="cannot drive lightning"):
        run(make())
    assert run(torch.utils.data.DataLoader(list(make()), batch_size=None)) == epochs(1)


def test_nothing_reads_call_frames():
    files = [*(ROOT / "anyloader/adapters").rglob("*.py"), ROOT / "anyloader/_loader/agreement.py"]
    for file in files:
        assert not re.search(r"_getframe|f_back|_stack\(|inspect\.stack", file.read_text()), file


def test_gather_sorts_and_leaves_out_bad_samples_and_filler():
    data = numbers(10).map(lambda s: {"x": 12 // int(s["x"] - 4), "name": str(s["x"])})
    loader = DataLoader(data, 4, True, last_batch="pad", on_error="mask", num_workers=0)
    kept = [keep(batch, (batch["x"].bfloat16(), {"name": batch["name"]})) for batch in loader]
    values, more = gather(kept)
    assert values.tolist() == [-3, -4, -6, -12, 12, 6, 4, 3, 2]
    assert more == {"name": list("012356789")}


def test_gather_refuses_what_has_no_row_for_each_sample():
    batch = {"index": torch.arange(4)}
    with pytest.raises(ValueError, match="'loss' has the shape"):
        gather([(batch, {"loss": torch.tensor(1.0)})])
    with pytest.raises(ValueError, match="Pad"):
        gather([(batch, torch.zeros(4, 2)), (batch, torch.zeros(4, 3))])
    with pytest.raises(TypeError, match="as_tuple"):
        gather([((torch.zeros(4),), torch.zeros(4))])
    with pytest.raises(ValueError, match="no steps"):
        gather([])


def test_ranks_share_the_cores_when_their_launcher_does_not_count_them(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("anyloader._workers.resources.usable_cores", lambda: 64)
    loader = DataLoader(samples(64).map(dict), 4, rank=0, world_size=16)
    monkeypatch.setattr("anyloader.adapters.torch._loader.is_distributed", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert len(loader) == 1 and loader.num_workers == 7
