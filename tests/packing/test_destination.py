"""Packing into a folder that holds other files, or an unfinished, finished or stale pack."""

import errno
import json
import os
import shutil
import signal
import tarfile

import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._packing import chunks, comparing, shards, writer
from tests.helpers import assert_same, encode, numbers, picture, start_script
from tests.media.test_images import oriented
from tests.packing.helpers import files, pack

pytestmark = pytest.mark.filterwarnings("ignore:jpegtran was not found")


def test_other_data_is_never_overwritten(photos, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/shard-000000.tar").write_text("precious")
    with pytest.raises(FileExistsError, match="not empty"):
        pack(numbers(3), tmp_path / "mine")
    assert os.listdir(tmp_path / "mine") == ["shard-000000.tar"]
    pack(numbers(3), tmp_path / "pack")
    assert len(pack(numbers(3), tmp_path / "pack")) == 3
    with pytest.raises(FileExistsError, match="another pack"):
        pack(numbers(4), tmp_path / "pack")
    with pytest.raises(ValueError, match="would become a class"):
        pack(al.image_folder(photos), photos / "pack")


def test_a_killed_run_looks_unfinished_and_resumes_to_the_same_bytes(tmp_path):
    code = """
        import os, sys, anyloader as al
        from tests.helpers import numbers
        data = numbers(1500).map(lambda s: os.kill(os.getpid(), 9) if s["x"] == 1300 else s)
        al.pack(data, sys.argv[1], shard_bytes=400_000, num_workers=0)
    """
    with start_script(code, tmp_path / "killed") as process:
        assert process.wait(240) == -signal.SIGKILL
    for shard in (tmp_path / "killed").glob("*.tar"):
        with tarfile.open(shard) as archive:
            assert len(archive.getnames()) == 512
    with pytest.raises(ValueError, match="only 1,024 of 1,500"):
        al.webdataset(tmp_path / "killed")
    for name in ("killed", "whole"):
        pack(numbers(1500), tmp_path / name, shard_bytes=400_000)
    assert files(tmp_path / "killed") == files(tmp_path / "whole")


def test_a_full_disk_is_reported_and_leaves_no_half_shard(tmp_path, monkeypatch):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 5000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="is full"):
            pack(numbers(50), tmp_path)
    assert os.listdir(tmp_path) == ["anyloader-pack.json"]
    assert len(pack(numbers(50), tmp_path)) == 50


def as_version_1(folder):
    manifest = json.loads((path := folder / "anyloader-pack.json").read_text())
    for name in ("kinds", "keypoint_pairs", "category_ids"):
        del manifest[name]
    for shard in manifest["shards"]:
        del shard["inputs"], shard["source_samples"]
    path.write_text(json.dumps(manifest | {"version": 1}))


@pytest.mark.parametrize(
    ("version", "options"), [(1, {}), (1, {"max_side": 20}), (1, {"raw": True}), (2, {})]
)
def test_a_finished_pack_is_returned_made_again_or_in_version_1_refused(tmp_path, version, options):
    def write(value):
        (root / "b.jpg").write_bytes(encode(picture(40, 30, value), exif=oriented(6)))
        os.utime(root / "b.jpg", (1e9, 1e9))

    def dataset(weight=1, **decoding):
        return al.image_folder(root, **decoding).map(lambda sample: sample | {"weight": weight})

    def assert_noticed(data):
        if version == 1:
            with pytest.raises(FileExistsError, match=r"b\.jpg.* is not the same.*new folder"):
                pack(data, dest, **options)
        else:
            stale = shutil.copytree(dest, tmp_path / "stale")
            for folder in (stale, tmp_path / "fresh"):
                pack(data, folder, **options)
            assert files(stale) == files(tmp_path / "fresh") != files(dest)
            for name in ("stale", "fresh"):
                shutil.rmtree(tmp_path / name)

    (root := tmp_path / "photos").mkdir()
    (root / "a.jpg").write_bytes(b"damaged")
    write(0)
    dest, options = tmp_path / "pack", options | {"skip_bad": True}
    expected = pack(dataset(), dest, **options)[0]
    if version == 1:
        as_version_1(dest)
    before = files(dest), dest.stat().st_mtime_ns
    assert_same(pack(dataset(), dest, **options)[0], expected)
    for other in (dataset(2), dataset(1.0), dataset(exif=False), dataset().map(T.Resize(8))):
        assert_noticed(other)
    assert_noticed(dataset().with_kinds(weight="per_box"))
    write(1)
    assert_noticed(dataset())
    assert (files(dest), dest.stat().st_mtime_ns) == before
    (root / "b.jpg").write_bytes(b"damaged")
    with pytest.raises(FileExistsError if version == 1 else al.BadSampleError):
        pack(dataset(), dest, **options)
    assert files(dest) == before[0]  # A new pack that fails costs nothing of the old one.


def test_an_unfinished_pack_goes_on_from_the_first_shard_that_differs(tmp_path):
    def packed(change, dest="pack"):
        data = numbers(600).map(lambda sample: {"x": change(int(sample["x"]))})
        return pack(data, tmp_path / dest, shard_bytes=1)

    with pytest.raises(al.BadSampleError):
        packed(lambda x: 1 // 0 if x == 599 else x)
    for path in tmp_path.glob("pack/*.tar"):  # So that no inode is used again.
        os.link(path, tmp_path / path.name)
    for dest in ("pack", "anew"):
        assert packed(lambda x: -1 if x == 300 else x, dest)[300]["x"] == -1
    assert files(tmp_path / "pack") == files(tmp_path / "anew")
    kept = [path.samefile(tmp_path / "pack" / path.name) for path in sorted(tmp_path.glob("*.tar"))]
    assert kept == [True, False]
    (tmp_path / "anew/shard-000002.tar").unlink()
    packed(lambda x: -1 if x == 300 else x, "anew")
    assert files(tmp_path / "pack") == files(tmp_path / "anew")


def test_a_pack_survives_a_source_that_is_itself_or_has_gone_bad(photos, tmp_path):
    shutil.copytree(photos / "c", tmp_path / "photos")
    data = al.image_folder(tmp_path / "photos")
    packed, before = pack(data, tmp_path / "pack"), files(tmp_path / "pack")
    with pytest.raises(ValueError, match="is what the dataset reads"):
        pack(packed.map(T.Resize(8)), tmp_path / "pack")
    (tmp_path / "photos/2.jpg").unlink()
    with pytest.raises(al.BadSampleError, match=r"2\.jpg"):
        pack(data, tmp_path / "pack")
    assert files(tmp_path / "pack") == before


def test_a_stale_packs_successor_is_resumed_and_leaves_the_users_files(tmp_path):
    def packed(change, dest="pack"):
        data = numbers(600).map(lambda sample: {"x": change(int(sample["x"]))})
        return pack(data, tmp_path / dest, shard_bytes=1)

    packed(lambda x: x)
    (tmp_path / "pack/.notes.partial").write_text("mine")
    with pytest.raises(al.BadSampleError):
        packed(lambda x: 1 // 0 if x == 599 else -x)
    assert al.webdataset(tmp_path / "pack")[5]["x"] == 5
    os.link(tmp_path / "pack/.next/shard-000001.tar", tmp_path / "second")
    for dest in ("pack", "anew"):
        packed(lambda x: -x, dest)
    assert files(tmp_path / "pack") == files(tmp_path / "anew") | {".notes.partial": b"mine"}
    assert (tmp_path / "second").samefile(tmp_path / "pack/shard-000001.tar")


def test_later_shards_are_cut_by_an_estimate_that_follows_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_EXACT_SHARDS", 2)
    monkeypatch.setattr(shards, "_LAG", 2)
    monkeypatch.setattr(chunks, "_CHUNK_SAMPLES", 6)

    def packed(dest, bad=-1):
        def grow(sample):  # The later samples are four times as large.
            return {"bin": bytes(1500 if sample["x"] < 660 else 7500 // int(sample["x"] != bad))}

        pack(numbers(1000).map(grow), tmp_path / dest, shard_bytes=200_000)

    packed("whole")
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("whole/*.tar"))]
    assert len(sizes) > 15 and all(200_000 <= each < 260_000 for each in sizes[:-1])
    for bad in (700, 900):
        with pytest.raises(al.BadSampleError):
            packed("resumed", bad)
        # The manifest lags while the pack is written, but catches up when that stops.
        listed = json.loads((tmp_path / "resumed/anyloader-pack.json").read_text())["shards"]
        assert len(listed) == len(list(tmp_path.glob("resumed/*.tar")))
    packed("resumed")
    assert files(tmp_path / "resumed") == files(tmp_path / "whole")


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_writer_that_has_lost_its_lock_removes_nothing(is_stale, tmp_path, monkeypatch):
    def taken_over(function):
        def call(*arguments):
            result = function(*arguments)
            if (dest / ".lock.owner").exists():  # Another process finishes the pack meanwhile.
                (dest / ".lock.owner").unlink()
                shutil.copytree(tmp_path / "other", dest, dirs_exist_ok=True)
            return result

        return call

    dest = tmp_path / "pack"
    pack(numbers(5), tmp_path / "other")
    if is_stale:
        pack(numbers(5), dest)
    monkeypatch.setattr(comparing, "count_fresh", taken_over(comparing.count_fresh))
    with pytest.raises(al.PipelineError, match="taken over"):
        pack(numbers(5).map(lambda sample: {"x": -sample["x"]}), dest)
    assert al.webdataset(dest).column("x").tolist() == list(range(5))


def test_a_pack_that_another_process_replaced_first_is_compared_again(tmp_path, monkeypatch):
    def packed(factor):
        return pack(numbers(5).map(lambda sample: {"x": sample["x"] * factor}), tmp_path / "pack")

    def overtaken(*arguments):
        monkeypatch.setattr(writer._Packer, "_replace", replace)
        packed(2)
        return replace(*arguments)

    packed(1)
    replace = writer._Packer._replace
    monkeypatch.setattr(writer._Packer, "_replace", overtaken)
    assert packed(3)[1]["x"] == 3
