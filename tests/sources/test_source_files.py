"""What all file sources share: which files a name stands for, and files that change or are odd."""

import io
import json
import os
import random

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyloader as al
from anyloader import _storage as storage
from anyloader import transforms as T
from anyloader._cli import main
from anyloader._sources import windows
from anyloader._sources.tables import parquet
from tests.fuzzing import with_one_odd_value
from tests.helpers import assert_same, encode, indices, picture
from tests.servers import serve
from tests.tars import write_tar


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def batches(data, **options):
    data = data.map(T.RandomResizedCrop(16))
    return list(al.Loader(data, batch_size=8, shuffle=True, num_workers=0, **options))


def test_a_folder_of_tables_with_several_splits_is_refused(tmp_path):
    write(tmp_path / "data/train-00000.csv", "n\n1\n")
    write(tmp_path / "data/test-00000.csv", "n\n2\n")
    with pytest.raises(ValueError, match=r"several splits.*train-0.*test-0.*\*\*/\*\.csv"):
        al.table(tmp_path)
    assert al.table(tmp_path / "data/train*").source.column("n").tolist() == [1]
    assert len(al.table(tmp_path / "**/*.csv")) == 2


@pytest.mark.parametrize("name", ["", "/*", "/*.csv", "/**/*.csv"])
def test_disks_and_stores_find_the_same_files(tmp_path, name):
    root = tmp_path / ".cache"
    wanted = ["a.csv", "b.csv/part-0.csv"]
    for each in [*wanted, "b.csv/_SUCCESS", "._a.csv", ".ipynb_checkpoints/a-checkpoint.csv"]:
        write(root / each, "n\n1\n")
        fsspec.filesystem("memory").pipe(f"{root}/{each}", b"n\n1\n")
    for folder in (str(root), f"memory:/{root}"):
        assert storage.expand(folder + name, (".csv",)) == [f"{folder}/{each}" for each in wanted]


@pytest.mark.parametrize("reader", [al.image_folder, al.lmdb])
def test_a_url_for_a_local_source_is_refused_without_its_credentials(reader):
    with pytest.raises(ValueError, match="reads only mounted files") as caught:
        reader("https://me:hush@127.0.0.1:1/data?token=hush")
    assert "hush" not in str(caught.value)


def test_a_point_that_may_group_thousands_is_not_guessed(tmp_path, monkeypatch):
    path = write(tmp_path / "t.csv", "a;n\nx;3\ny;1.250\n")
    with pytest.raises(ValueError, match=r"line 3: '1\.250' could have a decimal point"):
        al.table(path)
    assert al.table(path, types={"n": float})[1]["n"] == 1.25
    assert al.table(write(path, "a,n\nx,3\ny,1.250\n"))[1]["n"] == 1.25
    monkeypatch.setattr(windows, "_WINDOW_BYTES", 16)  # The cell that settles it comes late.
    assert al.table(write(path, "a;n\n" + "y;1.250\n" * 20 + "z;0.125\n"))[0]["n"] == 1.25


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", "large.parquet"])
def test_a_table_may_be_touched_but_not_rewritten_at_the_same_size(tmp_path, monkeypatch, name):
    path, repeats = tmp_path / name, 1
    if name == "large.parquet":  # Its values are read from the file itself.
        monkeypatch.setattr(parquet, "_SMALL_BYTES", 0)
        repeats = 1500

    def save(words, date):
        if path.suffix == ".parquet":
            columns = {"a": [word.encode() * repeats for word in words], "b": words}
            pq.write_table(pa.table(columns), path, compression="none")
        elif path.suffix == ".csv":
            write(path, "a,b\n" + "".join(f"{word},{word}\n" for word in words))
        else:
            write(path, "".join(json.dumps({"a": word, "b": word}) + "\n" for word in words))
        os.utime(path, (date, date))
        return path.stat().st_size

    size = save(["x", "y"], 1e9)
    data = al.table(path, columns=["a", "b"])
    os.utime(path, (2e9, 2e9))
    assert data.select("a")[1]["a"][:1] in ("y", b"y")
    assert save(["p", "q"], 3e9) == size
    for field in ["b"] if name == "t.parquet" else ["a", "b"]:
        with pytest.raises(ValueError, match="after the dataset was opened"):
            list(al.Loader(data.select(field), batch_size=2, on_error="mask", num_workers=0))


def test_shard_local_reads_an_indexed_pack_alike_from_a_disk_and_a_server(folder, tmp_path):
    source = al.image_folder(folder)
    packed = al.pack(source, tmp_path / "packed", num_workers=0)
    order = al.ShardLocal(lanes=2, streams=4, run_length=5)
    expected = batches(source, order=order)
    assert sorted(n for batch in indices(expected) for n in batch) == list(range(42))
    assert not main(["index", str(tmp_path / "packed")])
    assert_same(batches(packed, order=order), expected)
    with serve(tmp_path) as server, pytest.MonkeyPatch.context() as patch:
        patch.delattr("anyloader._sources.tar.scanning.scan_shard")
        for ending in ("", "/", "?token=abc"):
            far = al.webdataset(f"{server.url}/packed{ending}")
            assert_same(batches(far, order=order), expected)


def test_a_cache_changes_no_batch_of_a_table_coco_or_tar(tmp_path):
    jpegs = {f"{n}.jpg": encode(picture(120, 160, n)) for n in range(4)}
    for name, data in jpegs.items():
        (tmp_path / name).write_bytes(data)
        os.utime(tmp_path / name, (1e9, 1e9))
    pq.write_table(pa.table({"image": list(jpegs.values())}), tmp_path / "t.parquet")
    images = [{"id": n, "file_name": name} for n, name in enumerate(jpegs)]
    coco = write(tmp_path / "coco.json", json.dumps({"images": images, "annotations": []}))
    sources = [
        al.table(write(tmp_path / "t.csv", "\n".join(["image", *jpegs]))),
        al.table(tmp_path / "t.parquet"),
        al.coco_captions(coco, tmp_path).select("image"),
        al.webdataset(write_tar(tmp_path / "t.tar", jpegs)),
    ]
    for number, data in enumerate(sources):
        cache = tmp_path / f"cache{number}"
        for _ in range(2):
            assert_same(batches(data.cache(cache)), batches(sources[0]))
        assert len(list(cache.glob("*/*/*"))) == len(jpegs)
    with serve(tmp_path) as server:
        far = al.coco_captions(f"{server.url}/coco.json", server.url).select("image")
        assert_same(batches(far.cache(tmp_path / "far")), batches(sources[0]))


def saved(save, *arrays):
    save(stream := io.BytesIO(), *arrays)
    return stream.getvalue()


@pytest.mark.filterwarnings("ignore")  # NumPy's, about headers that look old.
@pytest.mark.parametrize(
    ("extension", "whole"),
    [
        ("npy", saved(np.save, np.arange(6).reshape(2, 3))),
        ("npz", saved(np.savez_compressed, np.arange(6))),
        ("json", b'{"a": [1, 2.5, "x"], "b": {"c": null}}'),
        ("cls", b"1234567\n"),
    ],
    ids=["npy", "npz", "json", "cls"],
)
def test_fuzzed_tar_members_are_read_or_are_bad_samples(tmp_path, extension, whole):
    rng = random.Random(0)
    members = [whole.replace(b"(2, 3), }" + b" " * 12, b"(10000000000000,), }".ljust(21))]
    for _ in range(1000):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"(['\\9-\1\14\16"])
        members.append(bytes(data if rng.randrange(8) else data[: rng.randrange(len(data))]))
    path = write_tar(tmp_path / "t.tar", {f"{n}.{extension}": m for n, m in enumerate(members)})
    data, refused = al.webdataset(path), 0
    for n in range(len(data)):
        try:
            data[n]
        except al.BadSampleError as error:
            refused += 1
            assert f"member '{n}.{extension}'" in str(error)
    assert 0 < refused < len(data)


def test_fuzzed_coco_annotations_are_right_or_refused(tmp_path):
    whole = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in (4, 2)],
        "annotations": [{"image_id": n, "caption": f"of {n}"} for n in (2, 4, 2)],
    }
    rng, read = random.Random(0), 0
    for trial in range(300):
        changed = with_one_odd_value(rng, whole)
        path = write(tmp_path / f"{trial}.json", json.dumps(changed))
        try:
            data = al.coco_captions(path, tmp_path).select("image_id", "captions")
        except ValueError as error:
            assert str(path) in str(error)
            continue
        found = [(each["image_id"], text) for each in data for text in each["captions"]]
        assert sorted(found) == sorted(
            (a["image_id"], a["caption"]) for a in changed["annotations"]
        )
        read += 1
    assert read > 20
