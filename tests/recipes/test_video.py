"""The TimeSformer and SlowFast recipes, against the original's arithmetic in torch."""

import numpy as np
import pytest
import torch

import anyloader as al
from anyloader import recipes
from anyloader.testing import assert_parity
from tests.helpers import indices
from tests.video_helpers import (
    decode_plainly,
    numbers_in,
    write_ava,
    write_kinetics,
    write_something,
)

SMALL = {"frames": 4, "jitter": (24, 32), "crop_size": 16, "test_crop_size": 24}
SLOWFAST = {**SMALL, "model": "slowfast", "alpha": 2}


@pytest.fixture(scope="module")
def kinetics(tmp_path_factory):
    return write_kinetics(tmp_path_factory.mktemp("kinetics"), train=140)


@pytest.fixture(scope="module")
def something(tmp_path_factory):
    return write_something(tmp_path_factory.mktemp("something"))


@pytest.fixture(scope="module")
def ava(tmp_path_factory):
    return write_ava(tmp_path_factory.mktemp("ava"))


def as_the_original(frames, size):
    """Normalise, lay out, then resize without antialiasing."""
    clip = ((torch.from_numpy(frames) / 255 - 0.45) / 0.225).permute(3, 0, 1, 2)
    return torch.nn.functional.interpolate(clip, size, mode="bilinear").numpy()


def as_bytes(clip):
    return np.moveaxis(clip * 0.225 + 0.45, 0, -1) * 255


def test_kinetics_test_and_val_equal_the_original(kinetics):
    recipe = recipes.kinetics(kinetics, rate=4, **SMALL | {"jitter": (27, 32)})
    frames, level = decode_plainly(kinetics / "clips/clip 1.mp4"), 1.01 / 255 / 0.225
    view = as_the_original(frames[[15, 20, 25, 30]], (24, 40))  # 47 frames, view 5 of 10.
    assert len(recipe.test) == 60
    for crop, left in enumerate((0, 8, 16)):
        sample = recipe.test[45 + crop]
        assert np.abs(sample["video"] - view[..., left : left + 24]).max() < level
        assert (sample["video"].dtype, sample["label"]) == (np.float32, 1)
    larger = as_the_original(frames[[15, 20, 25, 30]], (27, 45))
    assert np.abs(recipe.val[1]["video"] - larger[..., 6:22, 15:31]).max() < level
    one = recipes.kinetics(kinetics, rate=4, crops=1, **SMALL | {"jitter": (27, 32)}).test[15]
    assert np.abs(one["video"] - larger[..., 2:26, 11:35]).max() < level
    inferred = recipe.eval_transform(al.open_video(kinetics / "clips/clip 1.mp4"))
    assert np.array_equal(inferred, recipe.val[1]["video"])


def test_splits_carry_their_loader_arguments(kinetics):
    recipe = recipes.kinetics(kinetics, **SMALL, global_batch_size=6, views=3)
    train = al.Loader(recipe.train, rank=1, world_size=2, num_workers=0)
    assert (len(train), train.options.shuffle) == (23, True)
    assert train.batch_at(0)["video"].shape == (3, 3, 4, 16, 16)
    ranks = [al.Loader(recipe.test, rank=rank, world_size=2, num_workers=0) for rank in (0, 1)]
    steps = zip(*map(indices, ranks), strict=True)
    assert [index for step in steps for rank in step for index in rank] == list(range(18))
    val = al.Loader(recipe.val, num_workers=0)
    assert np.array_equal(val.batch_at(0)["video"], val.batch_at(0, epoch=1)["video"])


def test_models_get_their_own_inputs(kinetics):
    options = {**SMALL, "mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    bare = recipes.kinetics(kinetics, **options).val[0]["video"]
    (single,) = recipes.kinetics(kinetics, **options, model="x3d").val[0]["video"]
    two = recipes.kinetics(kinetics, **options, model="slowfast", alpha=2, reverse_channels=True)
    slow, fast = two.val[0]["video"]
    assert np.array_equal(single, bare)
    assert np.array_equal(fast, bare[::-1])
    assert np.array_equal(slow, bare[::-1, [0, 3]])
    with pytest.raises(TypeError, match="Did you mean 'crop_size'"):
        recipes.kinetics(kinetics, cropsize=3)


def test_precise_batch_norm_has_no_short_cycle_and_its_own_position(kinetics):
    grid = {"short_cycle": True, "long_cycle": True, "epochs": 30, "lr_steps": [0, 20]}
    recipe = recipes.kinetics(kinetics, **SMALL, **grid, global_batch_size=1)
    train, precise = (al.Loader(recipe[n], num_workers=0) for n in ("train", "precise_bn"))
    next(iter(train))
    state = train.state_dict()
    assert [stage.end for stage in recipe.multigrid.stages[1:3]] == [26, 34]
    precise.set_epoch(26)
    shapes = {precise.batch_at(step)["video"].shape for step in range(3)}
    assert (shapes, train.state_dict()) == ({(2, 3, 2, 16, 16)}, state)


def test_something_something(something):
    recipe = recipes.something_something(something, **SMALL | {"test_crop_size": 48})
    assert [len(recipe[name]) for name in ("train", "val", "test")] == [12, 12, 36]
    left, right = (as_bytes(recipe.test[crop]["video"]) for crop in (0, 2))
    assert numbers_in(np.concatenate([left, right[:, :, 16:]], axis=2)) == [1, 3, 6, 9]
    assert [recipe.val[index]["label"] for index in range(3)] == [0, 1, 0]
    names = [type(step).__name__ for step in recipe.train._reader.pipeline.transforms]
    assert "RandomHorizontalFlip" not in names


def test_ava_in_the_originals_layout(ava):
    recipe = recipes.ava(**ava, **SLOWFAST | {"test_crop_size": 48}, rate=4)
    assert [len(recipe[name]) for name in ("train", "val", "test")] == [14, 4, 14]
    assert recipe.video_names["test"] == ["filmB", "filmA"]
    batch = al.Loader(recipe.test, 2, num_workers=0).batch_at(0)
    assert batch.keys() == {"video", "label", "boxes", "ori_boxes", "metadata", "index"}
    assert numbers_in(as_bytes(batch["video"][1][0])) == [52, 56, 60, 64]
    assert batch["metadata"].tolist() == [[0, 902]] * 3 + [[0, 903]]
    assert np.allclose(batch["boxes"][[1, 3]], [[0, 16, 9.6, 56, 43.2], [1, 8, 9.6, 48, 43.2]])
    assert np.allclose(batch["ori_boxes"][3], [1, 0.1, 0.2, 0.6, 0.9])
    assert np.argwhere(batch["label"][:2]).tolist() == [[0, 0], [0, 79], [1, 1], [1, 79]]
    assert {batch[name].dtype for name in ("boxes", "ori_boxes", "label")} == {np.dtype("f4")}
    assert np.allclose(recipe.val[0]["boxes"], [[0, 9.6, 32, 43.2], [0, 9.6, 40, 43.2]])
    train = al.Loader(recipe.train, 14, num_workers=0).batch_at(0)["boxes"][:, 1:]
    assert (train.min(), train.max()) == (0, 15)
    assert len(recipes.ava(**ava, full_val=True).val) == 14


@pytest.mark.parametrize(
    "case",
    [
        "kinetics train",
        "kinetics test",
        "multigrid train",
        "something train",
        "something test",
        "joined train",
        "joined val",
        "padded train",
    ],
)
def test_parity(case, kinetics, something, ava):
    name, split = case.split()
    grid = {"short_cycle": True, "long_cycle": True, "epochs": 2, "lr_steps": [1]}
    recipe = {
        "kinetics": lambda: recipes.kinetics(kinetics, **SMALL, views=3),
        "multigrid": lambda: recipes.kinetics(kinetics, **SLOWFAST, **grid),
        "something": lambda: recipes.something_something(something, **SMALL),
        "joined": lambda: recipes.ava(**ava, **SLOWFAST),
        "padded": lambda: recipes.ava(**ava, **SLOWFAST, layout="padded"),
    }[name]()
    workers = 1 if case in ("kinetics test", "multigrid train", "joined train") else 0
    checked = assert_parity(recipe[split], 8, steps=2, world_sizes=(2,), num_workers=workers)
    assert {"jax with 0 workers", "torch on 2 ranks"} <= set(checked)


def test_options_that_cannot_work_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="crop_size=312"):  # Val would be padded with black.
        al.recipes.kinetics(tmp_path, crop_size=312)
    with pytest.raises(TypeError, match="Did you mean 'views'"):
        al.recipes.kinetics(tmp_path, view=3)
