import datetime
import errno
import io
import itertools
import json
import os
import random
import shutil
import signal
import tarfile
from decimal import Decimal
from fractions import Fraction

import av
import numpy as np
import pytest
import webdataset
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader._cli import main
from anyloader.testing import assert_parity
from tests.helpers import assert_same, augmented, encode, numbers, picture, start_script
from tests.media.jpeg_files import is_tiled
from tests.media.test_images import oriented, pillow
from tests.video_helpers import numbers_in, write_frame_list, write_video

pytestmark = pytest.mark.filterwarnings("ignore:jpegtran was not found")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("pack") / "photos"
    for i in range(16):
        (folder := root / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        options = {"subsampling": i % 3, "progressive": i == 4, "exif": oriented(i % 8 + 1)}
        (folder / f"{i}.jpg").write_bytes(encode(picture(300, 384, i), quality=97, **options))
    (root / "a/png.jpg").write_bytes(encode(picture(90, 70), "PNG"))
    (root / "b/cmyk.jpg").write_bytes(encode(Image.fromarray(picture(90, 70)).convert("CMYK")))
    return root


def pack(data, dest, **options):
    return al.pack(data, dest, **{"num_workers": 0, **options})


def run(data):
    return list(al.Loader(augmented(data, 48), 5, True, num_epochs=2, num_workers=0))


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("with_jpegtran", [True, False])
def test_a_pack_gives_the_sources_batches_and_state(photos, tmp_path, monkeypatch, with_jpegtran):
    data = al.image_folder(photos)
    if with_jpegtran:
        pack(data, tmp_path, num_workers=2)
    else:
        monkeypatch.setenv("PATH", "")
        with pytest.warns(UserWarning, match="apt install libjpeg-turbo-progs"):
            pack(data, tmp_path)
    packed = al.webdataset(tmp_path)
    assert_same(run(packed), run(data))
    assert list(packed[0]) == list(data[0]) and packed.classes == data.classes
    assert al.Loader(packed, 5).state_dict() == al.Loader(data, 5).state_dict()
    images = [packed._reader.load(i, 0)["image"]._source.data for i in range(len(packed))]
    assert sum(map(is_tiled, images)) >= 14
    assert size(tmp_path) <= 1.05 * size(photos)


def test_the_webdataset_library_and_pillow_read_a_pack(photos, tmp_path):
    data = al.image_folder(photos)
    pack(data, tmp_path)
    shards = [str(path) for path in sorted(tmp_path.glob("*.tar"))]
    for sample, theirs in zip(data, webdataset.WebDataset(shards, shardshuffle=False), strict=True):
        assert np.array_equal(pillow(theirs.get("jpg") or theirs["png"]), sample["image"])
        assert int(theirs["cls"]) == sample["label"]


def test_an_ignored_orientation_stays_ignored(photos, tmp_path):
    data = al.image_folder(photos, exif=False)
    assert_same(run(pack(data, tmp_path)), run(data))


def test_every_kind_of_value_comes_back_with_its_type(tmp_path):
    sample = {
        "text": "\ufeffends in a line end\n",
        "Odd.Name é/x": np.arange(6, dtype=np.float16).reshape(2, 3).T,
        "label": np.uint8(3),
        "jpg": b"bytes",
        "json": {"$": 1, 2: (None, [np.ones(2, bool), b"x"]), "nan": float("inf")},
        "when": [datetime.datetime(2027, 1, 2, 3), datetime.date(2027, 1, 2), Decimal("0.10")],
        "part-0": np.array(1.5, np.float32),
    }
    packed = pack([sample, {}, {"label": 2**70, "text": 7}], tmp_path)
    assert repr(packed[0]) == repr(al.wrap([sample])[0])
    assert [packed[1], packed[2]] == [{}, {"label": 2**70, "text": 7}]
    with pytest.raises(ValueError, match=r"'x' holds a set"):
        pack([{"x": {1}}], tmp_path / "other")


def test_raw_pixels_are_mapped_and_equal(photos, tmp_path):
    data = al.image_folder(photos)
    packed = pack(data, tmp_path, raw=True)
    assert_same(run(packed), run(data))
    assert np.shares_memory(packed._reader.load(3, 0)["image"], packed._reader.load(3, 0)["image"])
    assert_parity(augmented(packed), frameworks=[], num_workers=1)


def test_lossy_choices(photos, tmp_path):
    data = al.image_folder(photos)
    small = pack(data, tmp_path / "small", max_side=128)
    for sample, original in zip(small, data, strict=True):
        expected = Image.fromarray(original["image"])
        expected.thumbnail((128, 128), reducing_gap=None)
        assert np.abs(sample["image"].astype(int) - expected).mean() < (
            5 if max(expected.size) == 128 else 1e-9
        )
    pack(data, tmp_path / "coarse", quality=30)
    assert size(tmp_path / "coarse") < size(photos) / 4
    with pytest.raises(ValueError, match="but not 'boxes'"):
        pack(data.map(lambda s: {**s, "boxes": np.zeros(4)}), tmp_path / "boxes", max_side=128)
    for step in (T.RandomCrop(8), lambda sample: {"noise": random.random()}):
        with pytest.raises(ValueError, match="freeze"):
            pack(data.map(step), tmp_path / "frozen")


def test_damage_that_a_crop_may_miss_is_found(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    whole = (root / "b/1.jpg").read_bytes()
    (root / "b/1.jpg").write_bytes(whole[:-2000] + whole[-2:])
    data = al.image_folder(root)
    with pytest.raises(al.BadSampleError, match=r"b/1\.jpg.*--skip-bad"):
        pack(data, tmp_path / "pack")
    packed = pack(data, tmp_path / "pack", skip_bad=True)
    (skipped,) = json.loads((tmp_path / "pack/anyloader-pack.json").read_text())["skipped"]
    assert len(packed) == len(data) - 1 and "b/1.jpg" in skipped["reason"]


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


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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


def test_a_damaged_pack_is_refused_or_right(tmp_path):
    pack([{"x": np.arange(3), "y": (1, np.float32(2))}] * 2, tmp_path, raw=True)
    rng, originals, outcomes = random.Random(0), files(tmp_path), set()
    for _ in range(300):
        name = rng.choice(["anyloader-pack.json", "shard-000000.tar"])
        damaged = bytearray(originals[name])
        at = rng.choice([i for i, byte in enumerate(damaged) if byte])
        damaged[at] = rng.choice(b'0x"{[,\0\xff')
        (tmp_path / name).write_bytes(damaged)
        try:
            outcomes.add(len(list(al.webdataset(tmp_path))))
        except ValueError as error:
            outcomes.add(str(tmp_path) in str(error))
        (tmp_path / name).write_bytes(originals[name])
    assert outcomes == {2, True}


def test_a_pack_of_version_1_opens(tmp_path):
    """Written from the format's description, so that it cannot follow a change in the writer."""
    np.save(array := io.BytesIO(), np.arange(3))
    rest = {
        "f": {"$": "float32", "value": 0.5},
        "t": {"$": "tuple", "value": [1, {"$": "member", "value": "part-3.bin"}]},
    }
    image = encode(picture(9, 9), exif=oriented(6))
    members = {
        "jpg": image,
        "cls": b"1",
        "txt": b"hi",
        "part-3.bin": b"b",
        "%41.npy": array.getvalue(),
        "json": json.dumps(rest).encode(),
    }
    with tarfile.open(tmp_path / "shard-000000.tar", "w") as archive:
        for extension, content in members.items():
            member = tarfile.TarInfo(f"000000000.{extension}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    manifest = {
        "version": 1,
        "source": "image_folder:0",
        "source_samples": 1,
        "settings": {"max_side": None, "quality": None, "raw": False},
        "fields": ["image", "label", "text", "A", "f", "t"],
        "classes": ["a", "b"],
        "shards": [{"name": "shard-000000.tar", "samples": 1, "bytes": 10240}],
        "skipped": [],
        "complete": True,
    }
    (tmp_path / "anyloader-pack.json").write_text(json.dumps(manifest))
    expected = [pillow(image), 1, "hi", np.arange(3), np.float32(0.5), (1, b"b")]
    assert repr(al.webdataset(tmp_path)[0]) == repr(
        dict(zip(manifest["fields"], expected, strict=True))
    )


def test_tables_and_frame_folders(photos, tmp_path):
    rows = [
        {"image": f"a/{i}.jpg", "text": "NA", "id": "007", "tags": [i], "w": 0.1} for i in (0, 3)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    table = al.table(tmp_path / "rows.json", photos)
    assert_same(run(pack(table, tmp_path / "table")), run(table))
    frames = al.frame_list(write_frame_list(tmp_path / "frames.csv", {"a": 9, "b": 12}), tmp_path)
    for name, raw in (("frames.pack", False), ("frames.raw", True)):
        packed = pack(frames, tmp_path / name, raw=raw)
        assert_same(*(run(each.map(T.SampleClip(3, 2))) for each in (packed, frames)))


def test_videos_are_kept_or_shrunk_with_their_frames_and_times(tmp_path):
    times = np.cumsum(np.random.default_rng(0).integers(20, 70, 50))
    write_video(tmp_path / "steady.mp4", 70, Fraction(30000, 1001), size=(96, 160))
    write_video(tmp_path / "uneven.mkv", size=(96, 160), times=times)
    (tmp_path / "list.csv").write_text("steady.mp4 0\nuneven.mkv 1\n")
    data = al.video_list(tmp_path / "list.csv", tmp_path)
    clips = T.SampleClip(6, 4)
    assert_same(run(pack(data, tmp_path / "same").map(clips)), run(data.map(clips)))
    small = pack(data, tmp_path / "small", max_side=120)
    for index, key in itertools.product(range(2), range(8)):
        found, original = (
            each.map(clips)._reader.load(index, key)["video"].render() for each in (small, data)
        )
        assert found.shape == (6, 72, 120, 3) and numbers_in(found) == numbers_in(original)
        assert np.abs(found.mean((0, 1, 2)) - original.mean((0, 1, 2))).max() < 2.5
    with av.open(io.BytesIO(small.source.members(0)["mp4"])) as container:
        assert sum(packet.is_keyframe for packet in container.demux()) >= 70 // 8
    with pytest.raises(ValueError, match="freeze"):
        pack(data.map(clips), tmp_path / "frozen")


def test_a_stretch_of_a_video_stays_a_video(tmp_path):
    write_video(tmp_path / "a.mp4", 60, Fraction(30), size=(96, 160))
    (tmp_path / "list.csv").write_text("video,start,end\na.mp4,0.5,1.5\n")
    data = al.video_list(tmp_path / "list.csv", tmp_path)
    assert_same(pack(data, tmp_path / "same")[0], data[0])
    for name, options in {"same": {}, "small": {"max_side": 120}}.items():
        video = pack(data, tmp_path / name, **options)._reader.load(0, 0)["video"]
        assert numbers_in(video.render()) == list(range(15, 45))
        assert np.allclose(np.diff(video._source.times()), 1 / 30)
        assert size(tmp_path / name) < data[0]["video"].nbytes / 5


def test_the_command(photos, tmp_path, capsys):
    assert main(["pack", str(photos), str(tmp_path), "--json", "--workers", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 18
    assert main(["pack", str(photos), str(tmp_path), "--raw"]) == 2
    assert "another pack" in capsys.readouterr().err


def test_a_copy_of_a_pack_opens_without_a_scan(photos, tmp_path, monkeypatch):
    packed = al.pack(al.image_folder(photos), tmp_path / "pack", num_workers=0)
    copy = shutil.copytree(tmp_path / "pack", tmp_path / "copy")
    monkeypatch.setattr("anyloader._sources.tar.scanning.scan_shard", None)
    assert_same(al.webdataset(copy)[3], packed[3])


def test_packs_side_by_side_keep_to_their_own_indexes(tmp_path):
    texts = [["x" * 600 if row == long else "a" for row in range(60)] for long in (0, 1)]
    for name, column in zip("ab", texts, strict=True):
        al.pack(al.from_arrays({"text": column}), tmp_path / name, num_workers=0)
    both = al.webdataset(f"{tmp_path}/*/shard-*.tar")
    assert [sample["text"] for sample in both] == texts[0] + texts[1]


def test_a_configs_dataset_can_be_packed(folder, tmp_path):
    data = al.from_config({"datasets": {"image_folder": {"root": str(folder)}}}).train
    assert_same(al.pack(data, tmp_path / "pack", num_workers=0)[5], data[5])


def as_version_1(folder):
    manifest = json.loads((path := folder / "anyloader-pack.json").read_text())
    for name in ("kinds", "keypoint_pairs", "category_ids"):
        del manifest[name]
    for shard in manifest["shards"]:
        del shard["inputs"], shard["source_samples"]
    path.write_text(json.dumps(manifest | {"version": 1}))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("options", [{}, {"max_side": 20}, {"raw": True}])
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
