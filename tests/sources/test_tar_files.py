"""Which shards a path names, and shards that change."""

import json
import os
import pickle
import shutil

import pytest

import anyloader as al
from anyloader._core.errors import PipelineError
from anyloader._sources.tar import scanning
from anyloader._storage import index as indexes
from tests.helpers import assert_same, augmented
from tests.tars import Trap, labels, write_shards, write_tar


def test_every_way_to_name_the_shards(tmp_path):
    paths = write_shards(tmp_path / "data", [2, 0, 3], images=False)
    folder = paths[0].parent
    (folder / "._000.tar").write_bytes(b"\0\5\26\7")
    (folder / "000_stats.json").write_text("{}")
    named = [folder, paths, f"{folder}/*.tar", f"{folder}/{{000..002}}.tar", f"file://{folder}"]
    for shards in named:
        assert labels(al.webdataset(shards)) == [0, 1, 2, 3, 4]
    assert labels(al.webdataset(["00{2,1}.tar", "000.tar"], root=folder)) == [2, 3, 4, 0, 1]
    with pytest.raises(FileNotFoundError, match=r"003\.tar"):
        al.webdataset(f"{folder}/{{000..003}}.tar")
    with pytest.raises(ValueError, match=r"000\.tar is named 2 times"):
        al.webdataset([folder, paths[0]])
    with pytest.raises(ValueError, match="do not pair up"):
        al.webdataset(f"{folder}/{{000..003.tar")


def test_a_folder_of_several_splits_is_refused(tmp_path):
    write_tar(tmp_path / "set-train-0.tar", {"a.cls": "1"})
    write_tar(tmp_path / "set-validation-0.tar", {"b.cls": "2"})
    with pytest.raises(ValueError, match="several splits"):
        al.webdataset(tmp_path)
    assert labels(al.webdataset(f"{tmp_path}/**/*.tar")) == [1, 2]


def test_nemo_manifests_are_read_without_running_them(tmp_path):
    write_shards(tmp_path / "data", [2, 1, 2], images=False)
    for name, shards in {"a": ["data/002.tar"], "b": ["data/{000..001}.tar"]}.items():
        manifest = {"tar_files": shards, "total_key_count": 2000, "chunk_size": 1000}
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(manifest))
    assert labels(al.webdataset(f"{tmp_path}/*.pkl")) == [3, 4, 0, 1, 2]
    (tmp_path / "moved").mkdir()
    (tmp_path / "data").rename(tmp_path / "moved/data")
    assert labels(al.webdataset(tmp_path / "a.pkl", root=tmp_path / "moved")) == [3, 4]
    with pytest.raises(FileNotFoundError, match=r"listed in .*a\.pkl.*root="):
        al.webdataset(tmp_path / "a.pkl")
    (tmp_path / "c.pkl").write_bytes(pickle.dumps({"tar_files": [Trap(tmp_path / "ran")]}))
    with pytest.raises(ValueError, match=r"c\.pkl"):
        al.webdataset(tmp_path / "c.pkl")
    assert not (tmp_path / "ran").exists()


def test_a_missing_shard_is_refused_unless_the_others_are_named(tmp_path):
    first, second, third = write_shards(tmp_path, [1, 1, 1], images=False)
    second.unlink()
    for shards in (tmp_path, f"{tmp_path}/*.tar"):
        with pytest.raises(FileNotFoundError, match=r"lacks 001\.tar"):
            al.webdataset(shards)
    assert labels(al.webdataset([first, third])) == [0, 2]


@pytest.mark.parametrize("name", ["001.tar.zstd", "001.TAR.GZ", "001.tbz2", "001.tar.part"])
def test_a_compressed_or_unfinished_last_shard_is_not_passed_over(tmp_path, name):
    (path,) = write_shards(tmp_path, [2], images=False)
    (tmp_path / "000.tar.idx").write_text("An index of another library.")
    assert labels(al.webdataset(tmp_path)) == [0, 1]
    (tmp_path / name).write_bytes(path.read_bytes()[:1024] if "part" in name else b"\x1f\x8b")
    with pytest.raises(ValueError, match=f"{name}.*(compressed|cut short)"):
        al.webdataset(tmp_path)


def test_the_index_is_cached_and_rebuilt_when_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_WORTH_SECONDS", 0)
    paths = write_shards(tmp_path, [2, 2], images=False)
    al.webdataset(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(scanning, "scan_shard", None)
        before = al.webdataset(tmp_path)
    write_tar(paths[1], {"x.txt": "", "x.cls": "8", "y.txt": "", "y.cls": "9"})
    assert labels(al.webdataset(tmp_path)) == [0, 1, 8, 9]
    assert sorted(tmp_path.iterdir()) == paths
    with pytest.raises(PipelineError, match=r"001\.tar, member '000002\.txt'.*changed"):
        list(al.Loader(before, 4, num_workers=0, on_error="replace"))


@pytest.mark.parametrize("how", ["written", "replaced with its date", "removed"])
def test_a_shard_that_changes_during_a_run_is_never_read(tmp_path, how):
    path = write_tar(tmp_path / "a.tar", {"a.cls": "1"})
    other = write_tar(tmp_path / "other", {"a.cls": "2"})
    data = al.webdataset(path)
    if how == "written":
        assert labels(data) == [1]
        path.write_bytes(other.read_bytes())
    elif how == "removed":
        path.unlink()
    else:
        while other.stat().st_ctime_ns == path.stat().st_ctime_ns:
            other.chmod(0o644)
        other.replace(path)
    with pytest.raises(PipelineError, match=r"a\.tar was changed or removed"):
        list(al.Loader(data, 1, num_workers=0, on_error="mask"))


def test_a_new_mode_or_link_does_no_harm(tmp_path):
    data = al.webdataset(path := write_tar(tmp_path / "a.tar", {"a.cls": "1"}))
    path.chmod(0o444)
    os.link(path, tmp_path / "backup")
    assert labels(data) == [1]


def test_workers_resume_from_state_saved_on_another_copy(tmp_path):
    write_shards(tmp_path / "here", [5, 7])
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    first = al.Loader(augmented(al.webdataset(tmp_path / "here")), 3, True, num_workers=0)
    batches = iter(first)
    next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    with al.Loader(augmented(al.webdataset(tmp_path / "there")), 3, True, num_workers=1) as second:
        second.load_state_dict(state)
        assert_same(list(second), list(batches))
    other = al.webdataset([tmp_path / "here/001.tar", tmp_path / "here/000.tar"])
    with pytest.raises(ValueError, match="dataset was"):
        al.Loader(other, 3, True).load_state_dict(state)
