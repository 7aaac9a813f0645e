"""VirTex's two sources: COCO's files, and LMDB files of pickles."""

import json
import pickle
import random

import lmdb
import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader.sources.unpickle import loads_plain
from tests.helpers import assert_same, encode, picture, run_script

RECORDS = [(100 + n, picture(6, 8, n), [f"número {n}", "NA"]) for n in range(12)]


def write_lmdb(path, records):
    with lmdb.open(str(path), subdir=False) as environment, environment.begin(write=True) as put:
        for key, record in records.items() if isinstance(records, dict) else enumerate(records):
            put.put(str(key).encode(), pickle.dumps(record))
    return path


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_pickles_load(protocol):
    array = np.arange(24, dtype=">i2").reshape(2, 3, 4)
    arrays = [array, array.T, array.transpose(1, 0, 2), array[:0], np.array(["é"]), np.float32(2)]
    value = {"arrays": arrays, 1: (None, b"", b"\xff", 2**70, [0.5, True])}
    data = pickle.dumps(value, protocol)
    assert_same(loads_plain(data, "here"), value)
    if protocol <= 2:  # As NumPy 1 names its modules.
        assert_same(loads_plain(data.replace(b"numpy._core", b"numpy.core"), "here"), value)


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(tmp_path):
    data = al.lmdb(write_lmdb(tmp_path / "d.lmdb", [RECORDS[0], (1, Writes(tmp_path / "x"), [])]))
    with pytest.raises(al.BadSampleError, match=r"d\.lmdb, key 1: .*asks for _?io\.open"):
        data[1]
    assert not (tmp_path / "x").exists()


def test_object_arrays_deep_nesting_and_false_sizes_are_refused():
    loop = []
    loop.append(loop)
    for data, message in (
        (pickle.dumps(np.array([1, None])), "dtype 'O8'"),
        (pickle.dumps(np.zeros(1, [("a", object)])), "dtype 'V8'"),
        (pickle.dumps(loop), "limit of 64 levels"),
        (pickle.dumps(np.dtype), "not plain data"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "memo"),
        (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".", "cut short"),
    ):
        with pytest.raises(al.BadSampleError, match=f"here: .*{message}"):
            loads_plain(data, "here")


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_damaged_pickles_give_an_error_or_plain_data():
    rng = random.Random(0)
    for _ in range(2000):
        data = bytearray(pickle.dumps((1, np.ones((1, 2, 3), np.uint8), ["a"]), rng.randint(2, 5)))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert "anyloader" not in repr(loads_plain(bytes(data), "here"))
        except al.BadSampleError as error:
            assert str(error).startswith("here: ")


def test_records_come_by_key_and_a_percentage_by_seed(tmp_path):
    path = write_lmdb(tmp_path / "data.mdb", RECORDS)
    data = al.lmdb(path)
    for n, (image_id, image, captions) in enumerate(RECORDS):
        assert_same(data[n], {"image": image, "image_id": image_id, "captions": captions})
    ids = [[each["image_id"] for each in al.lmdb(tmp_path, 45, seed)] for seed in (0, 0, 1)]
    assert ids[0] == ids[1] != ids[2]
    assert len(set(ids[0])) == 5


def test_a_wrong_file_or_record_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="typo"):
        al.lmdb(tmp_path / "typo")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="not under the keys"):
        al.lmdb(write_lmdb(tmp_path / "keys", {0: RECORDS[0], "length": 1}))
    data = al.lmdb(write_lmdb(tmp_path / "odd", [{"a": 1}, (1, np.ones((2, 2, 3)), [])]))
    for key, message in enumerate(("the record is not", "the image is neither")):
        with pytest.raises(al.BadSampleError, match=f"odd, key {key}: {message}"):
            data[key]
    whole = write_lmdb(tmp_path / "whole", RECORDS * 9).read_bytes()
    for content, message in ((whole[:-4096], "cut short"), (b"text" * 9999, "cannot be opened")):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            al.lmdb(tmp_path / "bad")


def test_handles_cross_processes_however_they_start(tmp_path):
    path = write_lmdb(tmp_path / "d.lmdb", RECORDS)
    (tmp_path / "link").symlink_to(path)
    script = """
        import multiprocessing, operator, sys, anyloader as al

        train, val = al.lmdb(sys.argv[1]), al.lmdb(sys.argv[2])
        print(train[0]["image_id"], val[1]["image_id"], flush=True)
        inherits = multiprocessing.get_context("fork").Process(target=val.__getitem__, args=(0,))
        inherits.start()
        inherits.join()
        print(inherits.exitcode, flush=True)
        for method in ("fork", "spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(operator.getitem, (train, 2))["image_id"], flush=True)
        with al.Loader(al.concat([train, val]), batch_size=24, num_workers=1) as loader:
            print(next(iter(loader))["image_id"][-1], train[3]["image_id"])
    """
    found = run_script(script, path, tmp_path / "link").split()
    assert found == ["100", "101", "0", "102", "102", "102", "111", "103"]


def write_coco(folder, **changes):
    content = {
        "images": [{"id": n, "file_name": f"{n:012}.jpg"} for n in (10, 9, 500)],
        "annotations": [
            {"image_id": n, "caption": text} for n, text in ((10, "é\n"), (9, "NA"), (10, "b"))
        ],
    }
    for n in (9, 10, 500):
        (folder / f"{n:012}.jpg").write_bytes(encode(picture(6, 8, n)))
    (folder / "captions.json").write_text(json.dumps(content | changes), "utf-8-sig")
    return folder / "captions.json", folder


def test_coco_gives_every_image_with_its_captions(tmp_path):
    data = al.coco_captions(*write_coco(tmp_path))
    expected = {9: ["NA"], 10: ["é\n", "b"], 500: []}
    for index, (n, captions) in enumerate(expected.items()):
        image = np.asarray(Image.open(tmp_path / f"{n:012}.jpg"))
        assert_same(data[index], {"image": image, "image_id": n, "captions": captions})
    assert data.source.column("image_id").tolist() == list(expected)
    assert data.source.column("captions") == list(expected.values())
    assert_same(al.coco_captions(*write_coco(tmp_path, images=None))[1], data[1])
    (tmp_path / f"{9:012}.jpg").unlink()
    with pytest.raises(al.BadSampleError, match=r"captions\.json, image 9: .*0009\.jpg"):
        data[0]
    assert data.select("captions")[0] == {"captions": ["NA"]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotations": None}, 'has no "annotations" list'),
        ({"annotations": [{"image_id": 9, "bbox": []}]}, r"annotations\[0\]: .*'caption'"),
        ({"annotations": [{"image_id": 1, "caption": ""}]}, "no image with the id 1"),
        ({"images": [{"id": 1, "file_name": name} for name in "ab"]}, "b has the id 1"),
    ],
)
def test_malformed_coco_annotations_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"captions\.json.*{message}"):
        al.coco_captions(*write_coco(tmp_path, **changes))
