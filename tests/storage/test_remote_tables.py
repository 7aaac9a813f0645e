"""Tables and TFDS datasets from a server on loopback."""

import io
import json

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._sources.tables import parquet
from tests.helpers import assert_same, encode
from tests.servers import serve
from tests.sources.test_parquet import write_rows
from tests.sources.test_tables import ROWS, as_csv, as_lines, assert_holds, write
from tests.tfds_data import import_tfds, prepare

NOISE = np.random.default_rng(0).integers(0, 256, (40, 160, 160, 3), np.uint8)
JPEGS = [encode(each, quality=100) for each in NOISE]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parquet, "_SMALL_BYTES", 0)
    with serve(tmp_path) as running:
        yield running


def batches(data, num_workers=0):
    with al.Loader(
        data.map(T.RandomCrop(8)), batch_size=16, shuffle=True, num_workers=num_workers
    ) as loader:
        return list(loader)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_parquet_is_downloaded_once(tmp_path, server, num_workers):
    rows = [{"image": {"bytes": jpeg, "path": None}, "n": n} for n, jpeg in enumerate(JPEGS)]
    files = [write_rows(tmp_path / f"{n}.parquet", rows[n::2], row_group_size=7) for n in range(2)]
    data = al.table(f"{server.url}/{{0..1}}.parquet?token=secret")
    assert_same(batches(data, num_workers), batches(al.table(files)))
    assert data._reader.identity == al.table(files)._reader.identity
    assert "secret" not in data._reader.describe(3)
    assert sum(server.sent) < 1.1 * sum(file.stat().st_size for file in files)


def test_text_tables_and_the_images_beside_them(tmp_path, server):
    write(tmp_path / "a.csv", as_csv(ROWS[:4]))
    write(tmp_path / "b.csv", as_csv(ROWS[4:]))
    write(tmp_path / "a.jsonl", as_lines(ROWS))
    for name in ("{a,b}.csv", "a.jsonl"):
        assert_holds(al.table(f"{server.url}/{name}"), ROWS)
    write(tmp_path / "a b.jpg", JPEGS[0])
    write(tmp_path / "rows.json", json.dumps([{"image": "a b.jpg"}] * 2))
    write(tmp_path / "urls.json", json.dumps([{"image": f"{server.url}/a%20b.jpg"}] * 2))
    expected = batches(al.table(tmp_path / "rows.json"))
    assert_same(batches(al.table(f"{server.url}/rows.json")), expected)
    assert_same(batches(al.table(tmp_path / "urls.json", image_root=server.url)), expected)


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_tfds(tmp_path, server, file_format):
    rows = [{"image": io.BytesIO(jpeg)} for jpeg in JPEGS]
    features = {"image": import_tfds().features.Image()}
    folder = prepare(tmp_path, file_format, features, {"train": rows})
    remote, local = al.tfds("toy:1.0.0", "train", data_dir=server.url), al.tfds(folder, "train")
    assert_same(batches(remote), batches(local))
    assert remote._reader.identity == local._reader.identity
