"""Class numbers agree between the splits of image folders and of video lists."""

import pytest

import anyloader as al
from tests.helpers import write_folder

SPLITS = [
    ("train", "val"),
    ("Training", "Validation"),
    ("training_set", "test_set"),
    ("train2017", "val2017"),
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("train/all", "valid/all"),
    ("train/all", "later/all"),
    ("train_images", "calibration"),
    ("k400_train", "k400_mini"),
    ("train", "train_small"),
]


def as_folder(path, names):
    return al.image_folder(write_folder(path, names, 1))


def as_list(path, names):
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".txt").write_text("".join(f"1.mp4 {name}\n" for name in names))
    return al.video_list(path.with_suffix(".txt"))


@pytest.mark.parametrize("opened", [as_folder, as_list])
@pytest.mark.parametrize(("train", "other"), SPLITS)
def test_a_split_numbers_its_classes_as_training_does(tmp_path, opened, train, other):
    assert opened(tmp_path / train, "abc").classes == ["a", "b", "c"]
    data = opened(tmp_path / other, "bc")
    assert (data.classes, data.source.column("label").tolist()) == (["a", "b", "c"], [1, 2])


@pytest.mark.parametrize("opened", [as_folder, as_list])
def test_other_data_beside_a_training_split_keeps_its_own_classes(tmp_path, opened):
    opened(tmp_path / "train", "abc")
    opened(tmp_path / "trains", "vwx")
    assert opened(tmp_path / "flowers", "xy").classes == ["x", "y"]
    with pytest.raises(ValueError, match=r"'x' is not among the classes of .*train"):
        opened(tmp_path / "test", "xy")


@pytest.mark.parametrize("val", ["there/second", "here/second"])
def test_the_splits_of_a_config_agree_wherever_they_lie(tmp_path, val):
    write_folder(tmp_path / "here/first", "abc", 1)
    write_folder(tmp_path / val, "bc", 1)
    splits = {"val": {"root": val}, "train": {"root": "here/first"}}
    recipe = al.from_builder("image_folder", {"splits": splits}, data_dir=tmp_path)
    assert (recipe.val.classes, recipe.val[0]["label"]) == (["a", "b", "c"], 1)
