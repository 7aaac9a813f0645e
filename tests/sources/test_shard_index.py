"""`anyloader index`, and the index that is cached without it."""

import json
import os
import random
import shutil

import pytest

import anyloader as al
from anyloader._cli import main
from anyloader._sources.tar import scanning
from anyloader._sources.tar.shards import TarShards
from tests.helpers import run_script, start_script
from tests.tars import everything, labels, write_shards, write_tar


def run_index(*words):
    assert main(["index", *map(str, words)]) == 0


@pytest.fixture
def scanned(monkeypatch):
    """The names of the shards that opening a dataset has scanned."""
    names, scan = [], scanning.scan_shard

    def counted(location, stamp, rule):
        names.append(os.path.basename(location))
        return scan(location, stamp, rule)

    monkeypatch.setattr(scanning, "scan_shard", counted)
    return names


def test_a_copy_needs_no_scan_for_any_choice_of_shards(tmp_path, scanned, capsys):
    write_shards(tmp_path / "here/train", [3, 0, 2], images=False)
    write_tar(tmp_path / "here/val/000.tar", {"._a": "", "a.cls": "7", "b.txt": "", "b.cls": "8"})
    choices = [["train/002.tar", "val/000.tar", "train/001.tar", "train/000.tar"], ["val/000.tar"]]
    expected = [TarShards(tmp_path / "here" / name for name in each) for each in choices]
    run_index(tmp_path / "here", "--json", "--workers", 2)
    assert json.loads(capsys.readouterr().out) == {
        "index": str(tmp_path / "here/anyloader.index"),
        "shards": 4,
        "samples": 7,
        "ignored_members": 1,
        "bytes": 40960,
    }
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    scanned.clear()
    for names, reference in zip(choices, expected, strict=True):
        tars = TarShards(tmp_path / "there" / name for name in names)
        assert everything(tars) == everything(reference)
        assert (tars.digest, tars.layouts) == (reference.digest, reference.layouts)
    assert not scanned


def test_only_new_and_changed_shards_are_scanned(tmp_path, scanned):
    paths = write_shards(tmp_path, [2, 2, 2], images=False)
    run_index(paths[0])
    run_index(paths[1])
    size = paths[1].stat().st_size
    write_tar(paths[1], {"x.txt": "", "x.cls": "9"})
    assert paths[1].stat().st_size == size
    assert labels(al.webdataset(tmp_path)) == [0, 1, 9, 4, 5]
    assert sorted(scanned) == ["001.tar", "002.tar"]


def test_read_only_data(tmp_path, scanned, monkeypatch, capsys):
    folder = write_shards(tmp_path / "data", [2, 1], images=False)[0].parent
    folder.chmod(0o555)
    access = os.access  # Root may write anywhere.
    monkeypatch.setattr(os, "access", lambda path, mode: path != str(folder) and access(path, mode))
    assert main(["index", str(folder)]) == 2
    assert "--output" in capsys.readouterr().err
    precious = write_tar(tmp_path / "precious.tar", {"a.txt": ""})
    assert main(["index", str(folder), "--output", str(precious)]) == 2
    assert "is no index" in capsys.readouterr().err
    run_index(folder, "--output", tmp_path / "my.index")
    assert labels(al.webdataset(folder, index=tmp_path / "my.index")) == [0, 1, 2]
    assert not scanned
    assert labels(al.webdataset(folder)) == [0, 1, 2]
    assert sorted(os.listdir(folder)) == ["000.tar", "001.tar"]
    with pytest.raises(ValueError, match="built with --key first_dot"):
        al.webdataset(folder, index=tmp_path / "my.index", key="last_dot")


def test_the_hosts_of_a_job_do_not_each_scan_a_large_dataset(tmp_path, scanned, monkeypatch):
    write_shards(tmp_path, [2, 1], images=False)
    monkeypatch.setattr(scanning, "_EACH_HOST_BYTES", 15000)
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(ValueError, match=r"2 shards .* every host .* `anyloader index"):
        al.webdataset(tmp_path)
    run_index(tmp_path)
    assert len(al.webdataset(tmp_path)) == 3
    assert not scanned


def test_of_two_jobs_one_scans_and_a_killed_one_blocks_nobody(tmp_path):
    folder = write_shards(tmp_path / "data", [2, 1], images=False)[0].parent
    code = """
        import sys, time
        import anyloader as al
        from anyloader._sources.tar import scanning

        def slow(location, stamp, rule, scan=scanning.scan_shard):
            print("scan", flush=True)
            time.sleep(float(sys.argv[2]))
            return scan(location, stamp, rule)

        scanning.scan_shard = slow
        print([sample["label"] for sample in al.webdataset(sys.argv[1])])
    """
    with start_script(code, folder, 600) as killed:
        assert killed.stdout.readline() == "scan\n"
        killed.kill()
    with start_script(code, folder, 0.5) as first:
        assert first.stdout.readline() == "scan\n"
        assert run_script(code, folder, 0) == "[0, 1, 2]\n"
        assert first.stdout.read().endswith("[0, 1, 2]\n")


def test_a_fuzzed_index_is_refused_or_right(tmp_path, caplog):
    paths = write_shards(tmp_path, [3, 2], images=False)
    expected = everything(TarShards(paths))
    run_index(tmp_path)
    whole, rng = (path := tmp_path / "anyloader.index").read_bytes(), random.Random(0)
    for trial in range(300):
        data = bytearray(whole[: rng.randrange(len(whole))] if trial % 4 == 0 else whole)
        for _ in range(rng.randint(1, 3) if data else 0):
            data[rng.randrange(len(data))] = rng.choice(b'\0\xff\n 019[{"-')
        path.write_bytes(data)
        try:
            assert everything(TarShards(paths, index=path)) == expected
        except ValueError as error:
            assert str(error).startswith(str(path)) and "anyloader index`" in str(error)
    path.write_bytes(whole[:-1])
    assert everything(TarShards(paths)) == expected
    assert "anyloader.index is damaged" in caplog.text
    run_index(tmp_path)
    assert path.read_bytes() == whole
