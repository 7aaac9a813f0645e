"""The key of a job changes with all that its results depend on, or else there is none."""

import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models

import anyloader as al
from anyloader import transforms as T
from anyloader._jobs.keys import UnkeyableError, VouchedFor, key_of
from tests.helpers import augmented, run_script
from tests.recipe_files import write_coco, write_virtex_lmdb
from tests.tars import write_shards
from tests.tfds_data import write_examples
from tests.video_helpers import write_frame_list, write_kinetics

PROGRAM = """
import dataclasses, functools, os.path, re
import numpy as np
import settings
LEAST, WORDS, TABLE = 3, {"cat", "dog"}, np.arange(4)

@dataclasses.dataclass
class Rule:
    margin: int
    most = 9
    def allows(self, x):
        return x < self.most + self.margin

@functools.lru_cache
def depth(x, step=1):
    return x and 1 + depth(x - step)

def make(bound, rule=Rule(2), pattern=re.compile("a+")):
    def test(s):
        if any(word in WORDS for word in os.path.basename(s["text"]).split()):
            return pattern.match(s["text"]) or np.sum(TABLE) > settings.LIMIT
        return LEAST < depth(s["x"]) < bound and rule.allows(s["x"])
    return test

function = make(7)
"""


def key(program, monkeypatch, is_vouched_for=False):
    (settings := types.ModuleType("settings")).LIMIT = 5
    monkeypatch.setitem(sys.modules, "settings", settings)
    exec(program, names := {"__name__": "__main__"})
    function = names["function"]
    return key_of(VouchedFor(function, "1") if is_vouched_for else function, 1 << 20)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LEAST <", "LEAST <="),
        ("= 3,", "= 3.0,"),
        ('"dog"', '"fox"'),
        ("arange(4)", "arange(1, 5)"),
        ("most = 9", "most = 8"),
        ("most + self", "most - self"),
        ("step=1", "step=2"),
        ("1 + depth", "2 + depth"),
        ("Rule(2)", "Rule(3)"),
        ('"a+"', '"b+"'),
        ("np.sum", "np.max"),
        ("make(7)", "make(8)"),
        ("function =", "settings.LIMIT = 6\nfunction ="),
    ],
)
def test_any_change_to_a_function_or_to_what_it_uses_changes_the_key(old, new, monkeypatch):
    unrelated = f"\n\n{PROGRAM}\nOTHER = open\nsettings.OTHER = 1"
    assert key(PROGRAM, monkeypatch) == key(unrelated, monkeypatch)
    assert key(PROGRAM, monkeypatch) != key(PROGRAM.replace(old, new), monkeypatch)


@pytest.mark.parametrize(
    "program",
    [
        "function = lambda s: s['id'] in open('ids.txt').read()",
        "import os; function = lambda s: os.path.exists(s['mask'])",
        "from os.path import getsize; function = lambda s: getsize(s['path']) > 9",
        "import os; function = lambda s: os.environ['LANGUAGE'] == s['language']",
        "import pathlib; ROOT = pathlib.Path(); function = lambda s: (ROOT / s['id']).is_file()",
        "import numpy as np; function = lambda s: np.load(s['path']).any()",
        "from numpy import load as read; function = lambda s: read(s['path']).any()",
        "from PIL import Image; function = lambda s: Image.open(s['path']).width > 9",
        "from datetime import datetime; function = lambda s: s['date'] < datetime.now()",
        "import time; function = lambda s: s['date'] < time.time()",
        "import settings; function = lambda s: vars(settings)['LIMIT'] > s['x']",
        "import pyarrow as pa; function = lambda s: pa.memory_map(s['path']).size() > 9",
        "import anyloader as al; function = lambda s: len(al.image_folder(s['path']))",
        "import functools; function = functools.partial(open)",
        "import random; function = lambda s: random.random() < 0.1",
        "import numpy as np; function = lambda s: np.random.rand() < 0.1",
        "function = lambda s: hash(s['id']) % 10",
        "def function(s):\n from .statistics import LIMIT\n return s['x'] < LIMIT",
        "import operator; function = operator.methodcaller('get', open)",
        "def function(s):\n import sqlite3\n return sqlite3.connect('ids')",
        "import functools, glob\nfunction = functools.cache(lambda s: glob.glob(s))",
    ],
)
def test_a_function_that_may_read_more_has_no_key_unless_it_is_vouched_for(program, monkeypatch):
    with pytest.raises(UnkeyableError, match="may read more"):
        key(program, monkeypatch)
    assert key(program, monkeypatch, is_vouched_for=True)


@pytest.mark.parametrize("value", ["argparse.Namespace(least={})", "pathlib.Path('ids{}.txt')"])
def test_a_function_that_is_vouched_for_still_has_another_key_with_other_values(value, monkeypatch):
    program = f"import argparse, pathlib; VALUE = {value}; function = lambda s: VALUE"
    keys = [key(program.format(n), monkeypatch, is_vouched_for=True) for n in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_a_value_that_many_rows_share_is_not_hashed_without_end():
    shared = [*map(str, range(1000))]
    with pytest.raises(UnkeyableError, match="too large"):
        key_of([{"names": shared}] * 1000, 1 << 16)


def test_data_that_cannot_be_compared_has_no_key():
    class Chunked:  # As an array of Zarr or Dask is, whose files anyloader never sees.
        chunks, shape, dtype = (1,), (3,), "uint8"

        def __getitem__(self, index):
            return np.fromfile("chunks", np.uint8)[index]

    for column in (Chunked(), np.zeros(200)):
        with pytest.raises(UnkeyableError):
            key_of(al.from_arrays({"x": column}), 1000)


def test_each_source_has_one_key_in_any_process_and_after_any_reading(
    folder, tmp_path, monkeypatch
):
    write_shards(tmp_path / "tars", [2, 1])
    write_coco(tmp_path / "coco", "train", [["a"], ["b"]])
    write_virtex_lmdb(tmp_path, "train", [["a"], ["b"]])
    write_examples(tmp_path / "a.tfrecord", [{"x": [1]}, {"x": [2]}])
    write_kinetics(tmp_path / "videos", 2, 2)
    write_frame_list(tmp_path / "frames.csv", {"a": 3})
    (tmp_path / "rows.csv").write_text("image,text\nant/000.jpg,a\nbee/001.jpg,b\n")
    pq.write_table(pa.table({"x": [1, 2], "text": ["a", "b"]}), tmp_path / "rows.parquet")
    Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "[PAD]")).save(
        str(tmp_path / "tokenizer.json")
    )
    al.pack(al.image_folder(folder).subset([0, 1]), tmp_path / "pack", workers=0)
    monkeypatch.chdir(tmp_path)
    code = "import sys, tests.jobs.test_keys as test; print(*test.keys_of_sources(sys.argv[1]))"
    here = keys_of_sources(folder)
    assert run_script(code, folder).split() == here and len(set(here)) == len(here)


def keys_of_sources(folder):
    photos, keys = al.image_folder(folder), []
    for data in [
        augmented(photos).subset([3, 1]).with_paths(),
        al.mix({"a": photos.cache("tiles"), "b": al.webdataset("pack")}),
        al.webdataset("tars").with_kinds(text="plain"),
        al.coco_captions("coco/annotations/captions_train2017.json", "coco/train2017"),
        al.lmdb(*Path().glob("*.lmdb")),
        al.tfrecord("a.tfrecord"),
        al.video_list("videos/train.csv", "videos").map(T.SampleClip(2, 2)),
        al.frame_list("frames.csv", "."),
        al.table("rows.csv", folder),
        al.table("rows.parquet").map(T.Tokenize("tokenizer.json", 4)),
        al.paired_files(image=f"{folder}/ant", other=f"{folder}/bee"),
        al.wrap([{"x": 1}]).map(lambda s: {"x": s["x"] + 1}),
    ]:
        keys.append(key_of(data, 1 << 24))
        assert data._reader.identity and data._reader.load(0, 0) is not None
        assert key_of(data, 1 << 24) == keys[-1], data
    return keys
