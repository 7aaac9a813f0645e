"""What a pack holds: the source's samples, without loss unless that is asked for."""

import datetime
import io
import itertools
import json
import random
import shutil
from decimal import Decimal
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader.testing import assert_parity
from tests.helpers import assert_same, augmented
from tests.media.jpeg_files import is_tiled
from tests.packing.helpers import pack, size
from tests.video_helpers import numbers_in, write_frame_list, write_video

pytestmark = pytest.mark.filterwarnings("ignore:jpegtran was not found")


def run(data):
    return list(al.Loader(augmented(data, 48), 5, True, num_epochs=2, num_workers=0))


@pytest.mark.parametrize("with_jpegtran", [True, False])
def test_a_pack_gives_the_sources_batches_and_state(photos, tmp_path, monkeypatch, with_jpegtran):
    data = al.image_folder(photos)
    if with_jpegtran:
        al.pack(data, tmp_path, num_workers=2)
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


def test_a_configs_dataset_can_be_packed(folder, tmp_path):
    data = al.from_config({"datasets": {"image_folder": {"root": str(folder)}}}).train
    assert_same(al.pack(data, tmp_path / "pack", num_workers=0)[5], data[5])
