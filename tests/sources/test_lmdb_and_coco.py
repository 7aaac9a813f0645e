"""VirTex's two sources: COCO's files, and LMDB files of pickles."""

import json
import pickle
import random

import lmdb
import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader._sources.unpickle import loads_plain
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


@pytest.mark.parametrize("spell", [str, float])
def test_an_id_is_the_same_however_the_number_is_written(tmp_path, spell):
    expected = al.coco_captions(*write_coco(tmp_path))
    content = json.loads((tmp_path / "captions.json").read_bytes())
    annotations = [each | {"image_id": spell(each["image_id"])} for each in content["annotations"]]
    images = [each | {"id": spell(each["id"])} for each in content["images"]]
    for changes in ({"annotations": annotations}, {"annotations": annotations, "images": images}):
        data = al.coco_captions(*write_coco(tmp_path, **changes))
        assert data._reader.identity == expected._reader.identity
        assert data.select("image_id", "captions")[0] == {"image_id": 9, "captions": ["NA"]}


def test_ids_that_are_no_plain_numbers_stay_as_written(tmp_path):
    ids = ["12e345", "007", 7, 2**70]
    images = [{"id": each, "file_name": f"{9:012}.jpg"} for each in ids]
    annotations = [{"image_id": each, "caption": f"of {each}"} for each in ids]
    data = al.coco_captions(*write_coco(tmp_path, images=images, annotations=annotations))
    assert data.source.column("image_id") == sorted(map(str, ids))
    assert [data[n]["captions"] for n in range(4)] == [
        [f"of {data[n]['image_id']}"] for n in range(4)
    ]


def write_karpathy(folder, splits, is_coco=True):
    rows = []
    for n, split in enumerate(splits):
        sentences = [{"raw": f"Caption {k} of {n}.", "tokens": ["caption"]} for k in range(2)]
        row = {"filename": f"{n}.jpg", "imgid": n, "split": split, "sentences": sentences}
        rows.append(row | ({"filepath": f"part{n % 2}", "cocoid": 90 - n} if is_coco else {}))
        (path := folder / rows[-1].get("filepath", "") / f"{n}.jpg").parent.mkdir(exist_ok=True)
        path.write_bytes(encode(picture(6, 8, n)))
    (folder / "dataset.json").write_text(json.dumps({"images": rows, "dataset": "coco"}))
    return folder / "dataset.json", folder


def test_karpathys_splits_of_coco(tmp_path):
    files = write_karpathy(tmp_path, ["test", "restval", "train", "val", "Train "])
    image = np.asarray(Image.open(tmp_path / "part1/3.jpg"))
    expected = {"image": image, "image_id": 87, "captions": ["Caption 0 of 3.", "Caption 1 of 3."]}
    assert_same(al.coco_captions(*files, split="val")[0], expected)
    for split, ids in (
        ("train", [86, 88]),
        ("train+restval", [86, 88, 89]),
        (["val", "test"], [87, 90]),
        ("all", [86, 87, 88, 89, 90]),
    ):
        assert al.coco_captions(*files, split=split).source.column("image_id").tolist() == ids
    with pytest.raises(ValueError, match=r"'train' \(2 images\).*split='train\+restval'"):
        al.coco_captions(*files)
    with pytest.raises(ValueError, match="Did you mean 'val'"):
        al.coco_captions(*files, split="valid")
    with pytest.raises(ValueError, match="has no splits"):
        al.coco_captions(*write_coco(tmp_path), split="train")


def test_karpathys_flickr_has_no_folders_and_no_coco_ids(tmp_path):
    data = al.coco_captions(*write_karpathy(tmp_path, ["train", "train"], is_coco=False))
    assert data[1]["image_id"] == 1
    assert np.array_equal(data[1]["image"], Image.open(tmp_path / "1.jpg"))


@pytest.mark.parametrize(
    "text",
    [
        '[{"caption": "a"}]',
        '{"caption": "a"}\n{"caption": "b"}\n',
        '{"images": [{"imgid": 0, "filename": "a", "sentences": [{"raw": "a"}]}]}',
        '{"images": [], "annotations": [{"image_id": 1, "caption": "a"}]}',
        '{"data": [{"caption": "a"}], "version": 1}',
    ],
)
def test_a_reader_that_an_error_recommends_opens_the_file(tmp_path, text):
    (path := tmp_path / "file.json").write_text(text)
    readers = {"table": al.table, "coco_captions": lambda path: al.coco_captions(path, tmp_path)}
    for name, other in (("table", "coco_captions"), ("coco_captions", "table")):
        try:
            readers[name](path)
        except ValueError as error:
            assert f"{other}(" not in str(error) or len(readers[other](path))


def test_image_files_in_lmdb_take_the_options_of_images(tmp_path):
    clear = encode(np.zeros((2, 2, 4), np.uint8), "PNG")
    write_lmdb(path := tmp_path / "a.lmdb", [(1, clear, ["a"])])
    assert al.lmdb(path)[0]["image"].min() == 255
    assert al.lmdb(path, background="red")[0]["image"][0, 0].tolist() == [255, 0, 0]
