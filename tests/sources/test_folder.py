import os
import shutil

import numpy as np
import pytest
import torchvision

import anyloader as al
from anyloader import transforms as T
from anyloader._sources import class_folders as folder_module
from anyloader._storage import index
from tests.helpers import encode, picture, write_folder


def labels(data):
    return [data[i]["label"] for i in range(len(data))]


def test_samples_equal_torchvisions(folder):
    data, reference = al.image_folder(folder), torchvision.datasets.ImageFolder(folder)
    assert data.map(T.Resize(8)).subset([1]).classes == reference.classes
    for sample, (image, label) in zip(data, reference, strict=True):
        assert np.array_equal(sample["image"], image) and sample["label"] == label


def test_hidden_files_are_ignored_and_formats_come_from_the_bytes(tmp_path):
    write_folder(tmp_path, ["a", ".ipynb_checkpoints", "__MACOSX"], 1)
    (tmp_path / "a/._000.jpg").write_bytes(b"\0\5\26\7")
    (tmp_path / "a/notes.txt").write_text("not an image")
    (tmp_path / "a/déep er").mkdir()
    (tmp_path / "a/déep er/b.JPEG").write_bytes(encode(picture(5, 5), "PNG"))
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    data = al.image_folder(tmp_path)
    assert (data.classes, len(data)) == (["a"], 2)
    assert np.array_equal(data[1]["image"], picture(5, 5))


def test_splits_share_the_classes_of_train(tmp_path):
    write_folder(tmp_path / "train", "abc", 1)
    val = al.image_folder(write_folder(tmp_path / "val", "bc", 1))
    assert (val.classes, labels(val)) == (["a", "b", "c"], [1, 2])
    with pytest.raises(ValueError, match=r"'d' is not among .*train"):
        al.image_folder(write_folder(tmp_path / "test", "cd", 1))
    assert labels(al.image_folder(tmp_path / "test", classes=list("abcd"))) == [2, 3]
    with pytest.raises(ValueError, match="holds the splits"):
        al.image_folder(tmp_path)
    unrelated = al.image_folder(write_folder(tmp_path / "flowers", "xy", 1))
    assert unrelated.classes == ["x", "y"]
    with pytest.raises(ValueError, match="Label 0 is 'a' in one dataset and 'x'"):
        al.concat([val, unrelated])


def test_numbered_folders_are_in_numeric_order(tmp_path):
    assert al.image_folder(write_folder(tmp_path, ["0", "1", "2", "10"], 1)).classes == [
        "0",
        "1",
        "2",
        "10",
    ]


def test_a_missing_or_empty_folder_is_reported(tmp_path):
    with pytest.raises(FileNotFoundError):
        al.image_folder(tmp_path / "nothing")
    with pytest.raises(ValueError, match="no images"):
        al.image_folder(tmp_path)


def test_state_follows_a_moved_folder_but_not_a_changed_one(folder, tmp_path):
    state = al.Loader(al.image_folder(folder), 4).state_dict()
    moved = shutil.copytree(folder, tmp_path / "moved")
    al.Loader(al.image_folder(moved), 4).load_state_dict(state)
    (moved / "ant/000.jpg").rename(moved / "bee/new.jpg")
    with pytest.raises(ValueError, match="dataset was"):
        al.Loader(al.image_folder(moved), 4).load_state_dict(state)


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """Caches every index, in tmp_path/cache, and counts the scans."""
    monkeypatch.setattr("anyloader._storage.files.TICK_SECONDS", -1)
    monkeypatch.setattr(index, "_WORTH_SECONDS", -1)
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    calls, scan = [], folder_module._scan
    monkeypatch.setattr(folder_module, "_scan", lambda *given: calls.append(1) or scan(*given))
    return calls


def test_the_index_is_cached_and_rebuilt_when_stale_or_damaged(tmp_path, scans):
    root = write_folder(tmp_path / "data", "ab", 2)
    assert [len(al.image_folder(root)) for _ in range(2)] == [4, 4] and len(scans) == 1
    shutil.copy(root / "a/000.jpg", root / "b/new.jpg")
    os.utime(root / "b", (1, 1))
    assert labels(al.image_folder(root)) == [0, 0, 1, 1, 1] and len(scans) == 2
    for share in (0.9, 0.1, 0):
        cached = max((tmp_path / "cache").rglob("*.index"))
        os.truncate(cached, int(share * cached.stat().st_size))
        assert labels(al.image_folder(root)) == [0, 0, 1, 1, 1]


def test_an_unusable_cache_costs_only_time(tmp_path, scans):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert len(al.image_folder(write_folder(tmp_path / "data", "ab", 2))) == 4


def test_workers_keep_the_listing_that_the_dataset_was_opened_with(tmp_path, scans):
    root = write_folder(tmp_path / "data", "a", 1)
    for i in range(700):
        os.link(root / "a/000.jpg", root / f"a/{i:0120}.jpg")
    data = al.image_folder(root).subset([700, 5])
    expected = data[0]["image"]
    (root / "a/0.jpg").write_bytes(b"sorts first, and shifts the rest")
    os.utime(root / "a", (1, 1))
    assert len(al.image_folder(root)) == 702
    with al.Loader(data, 2, num_workers=1) as loader:
        assert np.array_equal(next(iter(loader))["image"][0], expected)
