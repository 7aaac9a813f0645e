"""A pack's files: other readers, damage, copies, and the format as it is described."""

import io
import json
import random
import shutil
import tarfile

import numpy as np
import pytest
import webdataset

import anyloader as al
from tests.helpers import assert_same, encode, picture
from tests.media.test_images import oriented, pillow
from tests.packing.helpers import files, pack

pytestmark = pytest.mark.filterwarnings("ignore:jpegtran was not found")


def test_the_webdataset_library_and_pillow_read_a_pack(photos, tmp_path):
    data = al.image_folder(photos)
    pack(data, tmp_path)
    shards = [str(path) for path in sorted(tmp_path.glob("*.tar"))]
    for sample, theirs in zip(data, webdataset.WebDataset(shards, shardshuffle=False), strict=True):
        assert np.array_equal(pillow(theirs.get("jpg") or theirs["png"]), sample["image"])
        assert int(theirs["cls"]) == sample["label"]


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


def test_an_index_that_is_made_on_disk_is_the_one_that_a_scan_gives(tmp_path, monkeypatch):
    rows = [{"text": "x" * n} | ({"label": n} if n % 300 > 280 else {}) for n in range(600)]
    pack(rows, tmp_path / "memory", shard_bytes=1)
    monkeypatch.setattr("anyloader._sources.tar.index._ARRAY_BYTES_IN_MEMORY", 3000)
    pack(rows, tmp_path / "disk", shard_bytes=1)
    assert files(tmp_path / "disk") == files(tmp_path / "memory")
    (tmp_path / "memory/anyloader.index").unlink()
    indexed, scanned = (al.webdataset(tmp_path / name) for name in ("disk", "memory"))
    assert list(indexed) == list(scanned) == rows
    assert indexed.source.layouts == [(("txt",), 562, 0), (("txt", "cls"), 38, 281)]
