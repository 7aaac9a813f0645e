import errno
import os
import shutil

import numpy as np
import pytest

import anyloader as al
from anyloader._media import image_cache
from anyloader._media.image import open_image
from anyloader._storage import files
from tests.helpers import assert_same, augmented, encode, picture
from tests.media.jpeg_files import is_tiled


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TICK_SECONDS", -1)
    (root := tmp_path / "photos").mkdir()
    for i in range(12):
        data = encode(picture(160, 256, i), quality=95, subsampling=i % 3, progressive=i == 5)
        (root / f"{i:02}.jpg").write_bytes(data)
    (root / "12.png").write_bytes(encode(picture(80, 80), "PNG"))
    return root


class InMemory:
    """A source that holds its images as bytes, as shards and Parquet files do."""

    def __init__(self, root):
        self.images = [path.read_bytes() for path in sorted(root.iterdir())]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"image": open_image(self.images[index], index)}


def run(data, workers=0):
    return list(al.Loader(augmented(data), 4, True, num_epochs=2, num_workers=workers))


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "used"]


@pytest.mark.parametrize("open_", [al.image_folder, lambda root: al.wrap(InMemory(root))])
def test_a_cache_changes_no_batch_and_survives_damage(photos, tmp_path, open_):
    data, folder = open_(photos), tmp_path / "cache"
    cached, expected = data.cache(folder).subset(range(13)), run(data)
    assert_same(run(cached), expected)
    image = cached._reader.load(0, 0)["image"]._source.data
    assert is_tiled(image) and len(entries(folder)) >= 12
    for number, path in enumerate(entries(folder)):
        content = path.read_bytes()
        path.write_bytes(content[:5000] if number % 2 else content[:5000] + b"?" + content[5001:])
    assert_same(run(cached), expected)


def test_a_hit_does_not_read_the_original_and_is_never_stale(photos, tmp_path, monkeypatch):
    data = al.image_folder(photos).cache(tmp_path / "cache")
    before = data[0]["image"]
    with monkeypatch.context() as patch:
        patch.setattr(image_cache, "read_file", None)
        assert np.array_equal(data[0]["image"], before)
    shutil.copy2(photos / "01.jpg", photos / "00.jpg")
    assert np.array_equal(data[0]["image"], al.image_folder(photos)[1]["image"])
    (photos / "00.jpg").unlink()
    with pytest.raises(al.BadSampleError, match=r"00\.jpg"):
        data[0]


def test_workers_share_one_cache_within_its_size(photos, tmp_path):
    for path in photos.iterdir():
        os.utime(path, (1, 1))
    data, folder = al.image_folder(photos), tmp_path / "cache"
    assert_same(run(data.cache(folder, max_bytes=200_000), workers=2), run(data))
    assert 100_000 < sum(path.stat().st_size for path in entries(folder)) <= 200_000


def test_a_full_or_unusable_disk_costs_only_time(photos, tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    data = al.image_folder(photos)
    assert_same(run(data.cache(photos / "00.jpg")), run(data))
    monkeypatch.setattr(os, "replace", full)
    assert_same(run(data.cache(tmp_path / "cache")), run(data))
    assert caplog.text.count("No space left") == 1


def test_the_cache_serves_only_the_version_that_it_was_made_from(photos, tmp_path, monkeypatch):
    cache, path = image_cache.ImageCache(tmp_path / "cache", 10**6), photos / "00.jpg"
    first, second = cache.of_file(str(path)), cache.of_bytes((photos / "01.jpg").read_bytes())
    assert is_tiled(first)
    with monkeypatch.context() as patch:
        patch.setattr(image_cache, "_recoded", None)
        assert cache.of_file(str(path)) == first
        assert cache.of_bytes((photos / "01.jpg").read_bytes()) == second
    shutil.copyfile(photos / "01.jpg", path)
    assert cache.of_file(str(path)) == second
    assert len(entries(tmp_path / "cache")) == 2
