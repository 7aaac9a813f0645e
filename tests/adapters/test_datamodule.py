"""The Lightning DataModule over datasets, a recipe, a config and a builder."""

import json

import pytest

import anyloader as al
from anyloader.adapters.lightning import DataModule
from anyloader.recipes import Recipe
from tests.helpers import indices
from tests.jobs.common import samples
from tests.jobs.lightning_parts import Model, saving, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

SIZES = {"train": 14, "val": 7, "test": 5}
OPTIONS = {"batch_size": 4, "drop_last": True, "num_workers": 0}


@al.register_builder("three splits")
class Splits(al.Builder):
    def load(self, config, split):
        return samples(SIZES[split])


def splits():
    return {name: samples(count) for name, count in SIZES.items()}


def config_file(folder):
    config = {"datasets": {"three splits": {}}, "tags": False}
    (path := folder / "data.json").write_text(json.dumps(config))
    return path


SOURCES = {
    "dict": lambda _: splits(),
    "recipe": lambda _: Recipe(splits()),
    "function": lambda _: splits,
    "builder": lambda _: Splits,
    "name": lambda _: "three splits",
    "config": config_file,
}


def epochs(count):
    return indices(al.Loader(samples(14), shuffle=True, num_epochs=count, **OPTIONS))


@pytest.mark.parametrize("source", SOURCES)
def test_training_shuffles_and_drops_while_evaluation_sees_every_sample(source, tmp_path):
    module, model = DataModule(SOURCES[source](tmp_path), **OPTIONS), Model()
    run = trainer(max_epochs=2, num_sanity_val_steps=0)
    run.fit(model, module)
    run.test(model, module, verbose=False)
    assert indices(model.seen) == epochs(2)
    assert model.evaluations == [list(range(7))] * 2 + [list(range(5))]
    assert run.predict(model, module) == [[0, 1, 2, 3], [4]]


def test_a_run_resumes_in_mid_epoch_with_no_validation_split(tmp_path):
    def fit(checkpoint=None, **options):
        module, model = DataModule({"train": samples(14)}, **OPTIONS), Model()
        trainer(max_epochs=3, **options).fit(model, module, ckpt_path=checkpoint)
        return indices(model.seen)

    assert fit(callbacks=[saving(tmp_path, every_n_train_steps=1)]) == epochs(3)
    assert fit(tmp_path / "step=4.ckpt") == epochs(3)[4:]


def test_a_stage_has_its_own_options_and_splits():
    own = {"split": ["val", "test"], "global_batch_size": 3}
    module = DataModule(splits(), val=own, train={"shuffle": False}, **OPTIONS)
    assert [len(loader) for loader in module.val_dataloader()] == [3, 2]
    assert indices(module.train_dataloader())[0] == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="no split for the stage 'test'"):
        DataModule({"train": samples(4)}, **OPTIONS).test_dataloader()
