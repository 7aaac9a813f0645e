"""Parquet tables, as Arrow and Hugging Face write them."""

import io
import math
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import anyloader as al
from anyloader._sources.tables import arrow_cache, parquet, parquet_pages, parquet_runs
from tests.helpers import assert_same, encode, picture
from tests.sources.test_tables import ROWS, as_csv, assert_holds, write


def write_rows(path, rows, schema=None, **options):
    pq.write_table(pa.Table.from_pylist(rows, schema), path, **options)
    return path


@pytest.fixture
def large(monkeypatch, tmp_path):
    """Treats small files as large ones. Gives the cache, and how often each run was decoded."""
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parquet, "_SMALL_BYTES", 0)
    monkeypatch.setattr(arrow_cache, "RUN_BYTES", 64)
    monkeypatch.setattr(parquet_runs, "_STEP_ROWS", 3)
    monkeypatch.setattr(arrow_cache, "_OPEN_RUNS", 2)
    decoded, decode = Counter(), parquet_runs._decode
    monkeypatch.setattr(parquet_runs, "_decode", lambda run: decoded.update([run]) or decode(run))
    return tmp_path / "cache/data1/tables1", decoded


def test_rows_of_several_files_are_the_same_as_from_csv(tmp_path):
    write_rows(tmp_path / "0.parquet", ROWS[:5], row_group_size=2)
    write_rows(tmp_path / "1.parquet", [], pa.Table.from_pylist(ROWS).schema)
    write_rows(tmp_path / "2.parquet", ROWS[5:8], compression="zstd", write_statistics=False)
    write(tmp_path / "3.csv", as_csv(ROWS[8:]))
    data = al.table(tmp_path)
    assert data._reader.columnar
    assert_holds(data, ROWS)


def test_columns_keep_their_types(tmp_path):
    kinds = {
        "small": pa.int8(),
        "real": pa.float32(),
        "word": pa.dictionary(pa.int8(), pa.string()),
        "view": pa.string_view(),
        "vector": pa.list_(pa.float32()),
        "a.b": pa.list_(pa.string()),
        "a": pa.struct({"c": pa.int64()}),
    }
    row = dict(zip(kinds, (1, None, "x", "y", [0.5, 2], ["p", "q"], {"c": 3}), strict=True))
    data = al.table(write_rows(tmp_path / "t.parquet", [row] * 20, pa.schema(kinds)))
    numbers = {"small": np.int8(1), "real": np.float32("nan"), "vector": np.float32([0.5, 2])}
    assert repr(data[1]) == repr(row | numbers)
    flat = data.select("small", "real", "word", "view")
    assert flat._reader.columnar
    (batch,) = al.Loader(flat, batch_size=20)
    assert (batch["small"].dtype, batch["real"].dtype) == (np.int8, np.float32)
    assert (batch["word"], batch["view"]) == (["x"] * 20, ["y"] * 20)


@pytest.mark.parametrize("statistics", [True, False])
def test_one_null_decides_the_type_of_the_whole_column(tmp_path, statistics):
    rows = [{"n": 1, "id": 2**60 + 1}, {"n": 2, "id": 5}, {"n": None, "id": None}]
    path = write_rows(tmp_path / "t.parquet", rows, row_group_size=2, write_statistics=statistics)
    with pytest.warns(UserWarning, match="'n' is empty|'id' exactly"):
        data = al.table(path)
    pairs = [(1.0, str(2**60 + 1)), (2.0, "5"), (math.nan, None)]
    assert_holds(data, [{"n": n, "id": id_} for n, id_ in pairs])
    filled = al.table(path, fill={"n": 0, "id": 0})
    assert_holds(filled, [*rows[:2], {"n": 0, "id": 0}])


def test_hugging_faces_files(tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    jpegs = [encode(picture(20, 30, n)) for n in range(3)]
    write(tmp_path / "2.jpg", jpegs[2])
    images = [{"bytes": each, "path": f"{n}.jpg"} for n, each in enumerate(jpegs[:2])]
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["z", "a"]))
    columns = {"img": [*images, {"bytes": None, "path": "2.jpg"}, None], "label": [1, 0, 1, 0]}
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "t.parquet")
    data = al.table(tmp_path / "t.parquet", image_column="img")
    assert data.classes == ["z", "a"]
    for n, jpeg in enumerate(jpegs):
        assert_same(
            data[n], {"image": np.asarray(Image.open(io.BytesIO(jpeg))), "label": 1 - n % 2}
        )
    assert data.source.column("image") == ["0.jpg", "1.jpg", "2.jpg", None]
    with pytest.raises(al.BadSampleError, match=r"t\.parquet, row 3 .*expected an image"):
        data[3]


def blobs(count):
    """Noise, long repeats, an empty value, a null and a duplicate."""
    rng = random.Random(0)
    made = [
        rng.randbytes(rng.randrange(60_000)) + b"ab" * rng.randrange(9000) for _ in range(count)
    ]
    return [*made[:5], b"", None, made[2], *made[5:]]


@pytest.mark.parametrize(
    ("options", "in_place"),
    [
        ({}, True),
        ({"compression": "none"}, True),
        ({"use_dictionary": False, "data_page_version": "2.0"}, True),
        ({"dictionary_pagesize_limit": 99_999, "write_batch_size": 2, "data_page_size": 9}, True),
        ({"compression": "zstd"}, False),
        ({"use_dictionary": False, "column_encoding": {"file.bytes": "DELTA_BYTE_ARRAY"}}, False),
    ],
)
def test_shuffled_rows_decode_each_row_group_once(tmp_path, large, monkeypatch, options, in_place):
    rows = [{"file": {"bytes": blob, "path": f"{n}"}, "n": n} for n, blob in enumerate(blobs(57))]
    path = write_rows(tmp_path / "t.parquet", rows, row_group_size=20, **options)
    sizes, read = [], parquet_runs.read_range
    monkeypatch.setattr(parquet_runs, "read_range", lambda *a: sizes.append(a[2]) or read(*a))
    data = al.table(path)
    for index in random.Random(0).sample(range(len(rows)), len(rows)):
        assert data[index] == rows[index]
    cache, decoded = large
    assert list(decoded.values()) == [1] * 9
    cached = sum(file.stat().st_size for file in cache.iterdir())
    assert (cached < path.stat().st_size / 50) == in_place
    assert sum(sizes) < 4 * sum(len(row["file"]["bytes"] or "") for row in rows)


def test_a_column_is_read_without_the_images(tmp_path, large):
    rows = [{"image": blob, "text": f"{n}"} for n, blob in enumerate(blobs(37))]
    data = al.table(write_rows(tmp_path / "t.parquet", rows, row_group_size=30))
    assert_holds(data.select("text"), [{"text": row["text"]} for row in rows])
    assert {run.column for run in large[1]} == {"text"}


def test_the_cache_may_be_cut_short_full_or_unusable(tmp_path, large, monkeypatch):
    data = al.table(write_rows(tmp_path / "t.parquet", ROWS, row_group_size=3))
    assert_holds(data, ROWS)
    for file in large[0].iterdir():
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content[:-16])
    assert_holds(data, ROWS)
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "t.parquet" / "cache"))
    monkeypatch.setattr(arrow_cache, "_OPEN_RUNS", 100)
    monkeypatch.setattr(arrow_cache, "_MEMORY_BYTES", 100)
    assert_holds(data, ROWS)
    assert 0 < data.source._parts[0]._open.memory <= 100


def test_snappy_is_cut_only_where_nothing_reaches_back():
    # 65,536 literal bytes, then either 4 more or a copy of 4 from before the cut.
    start = b"\x84\x80\x04\xf4\xff\xff" + bytes(65_536)
    for ending, cuts in ((b"\x0cabcd", [0, 65_536, 65_540]), (b"\x01\x04", [0, 65_540])):
        assert len(pa.decompress(start + ending, 65_540, "snappy")) == 65_540
        found = parquet_pages.snappy_blocks(np.frombuffer(start + ending, np.uint8))
        assert found[1].tolist() == cuts


def test_damaged_pages_give_an_error_or_the_right_rows(tmp_path, large):
    rng = random.Random(0)
    rows = [{"data": rng.randbytes(2000) + bytes(50)} for _ in range(4)]
    whole = write_rows(tmp_path / "t.parquet", rows, write_page_checksum=True).read_bytes()
    for trial in range(150):
        content = bytearray(whole)
        content[rng.randrange(40 if trial % 2 else 8000)] ^= rng.randrange(1, 256)
        path = write(tmp_path / f"{trial}.parquet", bytes(content) if trial % 9 else whole[:-trial])
        try:
            assert al.table(path).source.column("data") == [row["data"] for row in rows]
        except ValueError as error:
            assert path.name in str(error)


def test_all_the_columns_of_a_file_share_one_opening(tmp_path, monkeypatch):
    pq.write_table(pa.table({f"c{n}": [n, -n] for n in range(50)}), tmp_path / "t.parquet")
    data, opened, real = al.table(tmp_path / "t.parquet"), [], pq.ParquetFile.__init__
    monkeypatch.setattr(pq.ParquetFile, "__init__", lambda *a, **k: opened.append(real(*a, **k)))
    assert (list(data[1].values()), len(opened)) == ([-n for n in range(50)], 1)
