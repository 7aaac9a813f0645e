"""Damage in the cache or a footer, files that change, and the limits."""

import os
import pickle
import random
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import anyloader as al
from anyloader._sources import windows
from anyloader._sources.tables import parquet, parquet_runs, reading, text_files
from anyloader._storage import index
from tests.helpers import run_script
from tests.sources.test_table_layouts import write_arrow
from tests.sources.test_table_rows import column
from tests.sources.test_tables import ROWS, as_lines, assert_holds, write

WRITERS = {
    "t.csv": lambda table, path: pyarrow.csv.write_csv(table, path),
    "t.parquet": lambda table, path: pq.write_table(
        table, path, use_dictionary=False, compression="none"
    ),
    "t.arrow": lambda table, path: write_arrow(path, table),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of the Arrow cache, which even the smallest table then uses."""
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parquet, "_SMALL_BYTES", 0)
    monkeypatch.setattr(text_files, "_SMALL_BYTES", 0)
    monkeypatch.setattr(index, "is_settled", lambda date: True)
    monkeypatch.setattr(index, "_WORTH_SECONDS", 0)
    return tmp_path / "cache/data1/tables1"


def in_a_worker(data):
    return pickle.loads(pickle.dumps(data))


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_one_wrong_bit_in_the_cache_is_never_served(tmp_path, cache, name):
    WRITERS[name](pa.table({"n": range(500)}), path := tmp_path / name)
    assert column(al.table(path), "n") == [*range(500)]
    rng = random.Random(0)
    for _ in range(20):
        (entry,) = cache.iterdir()
        content = bytearray(entry.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        entry.unlink()
        entry.write_bytes(content)
        assert column(al.table(path), "n") == [*range(500)]


def test_what_is_cached_depends_on_every_option(tmp_path):
    path = write(tmp_path / "t.csv", 'id,x;y\n"é",b;c\n')
    cases = [
        ({"delimiter": ","}, {"id": "é", "x;y": "b;c"}),
        ({"delimiter": ",", "quoted": False}, {"id": '"é"', "x;y": "b;c"}),
        ({"delimiter": ",", "encoding": "latin-1"}, {"id": "Ã©", "x;y": "b;c"}),
        ({"delimiter": ";", "quoted": False, "header": True}, {"id,x": '"é",b', "y": "c"}),
        ({"delimiter": ",", "names": ["p", "q"]}, {"p": "id", "q": "x;y"}),
        ({"delimiter": ",", "names": ["p", "q"], "skip_lines": 1}, {"p": "é", "q": "b;c"}),
    ]
    for options, row in cases * 2:
        assert in_a_worker(al.table(path, **options))[0] == row


@pytest.mark.parametrize("name", WRITERS)
def test_a_worker_on_another_machine_fills_its_own_cache(tmp_path, monkeypatch, name):
    WRITERS[name](pa.table({"n": range(500)}), path := tmp_path / name)
    data = al.table(path)
    assert column(data, "n") == [*range(500)]
    sent = pickle.dumps(data)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "other"))
    assert column(pickle.loads(sent), "n") == [*range(500)]
    assert not (tmp_path / "cache").exists()


def test_text_is_read_without_a_usable_cache(tmp_path, monkeypatch):
    path = write(tmp_path / "t.jsonl", as_lines(ROWS))
    monkeypatch.setenv("ANYLOADER_CACHE", str(path / "cache"))
    assert_holds(in_a_worker(al.table(path)), ROWS)


@pytest.mark.parametrize("is_hashed", [True, False])
@pytest.mark.parametrize("change", ["rewritten", "replaced", "removed"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_worker_never_reads_another_file(tmp_path, monkeypatch, name, change, is_hashed):
    """The other file has the same size and, as Parquet, the same footer."""
    monkeypatch.setattr(reading, "_HASHED_BYTES", 1 << 20 if is_hashed else 0)
    WRITERS[name](pa.table({"n": [1, 2, 3, 4]}), path := tmp_path / name)
    os.utime(path, (1e9, 1e9))
    data, other = al.table(path), path if change == "rewritten" else tmp_path / "other"
    path.chmod(0o600)
    assert len(al.table(path)) == 4
    WRITERS[name](pa.table({"n": [1, 3, 2, 4]}), other)
    if change == "replaced":
        os.utime(other, (1e9, 1e9))
        other.replace(path)
    elif change == "removed":
        path.unlink()
    with pytest.raises(al.PipelineError, match="after the dataset was opened"):
        in_a_worker(data)[1]
    assert change == "removed" or al.table(path)[1] == {"n": 3}


def test_opening_parquet_walks_its_columns_once(tmp_path, monkeypatch):
    walks, walk = [], parquet_runs.leaves_of
    for module in (parquet, parquet_runs):
        monkeypatch.setattr(module, "leaves_of", lambda footer: walks.append(1) or walk(footer))
    pq.write_table(pa.table({f"c{n}": [n] for n in range(50)}), tmp_path / "t.parquet")
    assert list(al.table(tmp_path / "t.parquet")[0].values()) == list(range(50))
    assert len(walks) == 2  # To open it, and to read it.


def test_a_damaged_footer_is_an_error_that_names_the_file(tmp_path):
    pq.write_table(
        pa.table({"n": np.arange(3)}), path := tmp_path / "t.parquet", store_schema=False
    )
    script = """
        import sys, warnings, anyloader as al

        warnings.simplefilter("ignore")
        good, refused = open(path := sys.argv[1], "rb").read(), 0
        for at in range(len(good) - 8 - int.from_bytes(good[-8:-4], "little"), len(good)):
            for bit in (2, 4):
                with open(path, "wb") as file:
                    file.write(good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :])
                try:
                    assert [list(row.values()) for row in al.table(path)] == [[0], [1], [2]]
                except ValueError as error:
                    assert path in str(error), error
                    refused += 1
        print(refused)
    """
    assert int(run_script(script, path)) > 50


@pytest.mark.skipif(sys.platform != "linux", reason="Reads Linux's counters.")
def test_an_endless_row_is_refused_in_little_memory(tmp_path):
    with pa.output_stream(path := tmp_path / "t.csv.zst") as stream:
        stream.writelines([b'a,b\n1,"', *[b"xy\n" * (1 << 20)] * 100])
    script = """
        import re, sys, anyloader as al

        try:
            al.table(sys.argv[1])
        except ValueError as error:
            assert "this row is over the limit" in str(error), error
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    assert int(run_script(script, path)) < 450_000


@pytest.mark.parametrize(
    ("name", "start", "cell"), [("t.csv", "a,b\n", '"x",'), ("t.json", "\n{", '"k": [1, {}],')]
)
def test_a_row_of_too_many_cells_is_refused_before_it_ends(
    tmp_path, monkeypatch, name, start, cell
):
    monkeypatch.setattr(windows, "_WINDOW_BYTES", 1000)
    monkeypatch.setattr(windows, "_GROWN_BYTES", 4000)
    with pytest.raises(ValueError, match="line 2: this row is over the limit of 10,000 columns"):
        al.table(write(tmp_path / name, start + cell * 40_000))
