"""Datasets that TFDS prepared, against what went in and against TFDS's own reader."""

import io
import json
import pickle
import random
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from tests.fuzzing import with_one_odd_value
from tests.helpers import assert_same, encode, picture, run_script
from tests.tars import write_tar
from tests.tfds_data import frame, import_tfds, prepare

tfds = import_tfds()
F = tfds.features
FORMATS = ("tfrecord", "array_record", "parquet")
JPEGS = [encode(picture(30 + n, 50 - n, n)) for n in range(23)]
TEXTS = [f'猫 número {n}, "NA"\n🐈' for n in range(23)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    features = {"image": F.Image(), "text": F.Text(), "label": F.ClassLabel(names=["b", "a"])}

    def rows(numbers):
        return [{"image": io.BytesIO(JPEGS[n]), "text": TEXTS[n], "label": n % 2} for n in numbers]

    return {
        each: prepare(
            tmp_path_factory.mktemp(each),
            each,
            features,
            {"train": rows(range(23)), "test": rows(range(4))},
        )
        for each in FORMATS
    }


def test_the_tests_frame_records_as_tensorflow_does():
    assert frame(b"anyloader").hex() == "090000000000000037f97139616e796c6f61646572f1308fe8"


@pytest.mark.parametrize("file_format", FORMATS)
def test_samples_are_what_went_in(prepared, file_format):
    data = al.tfds(prepared[file_format], "train")
    assert (len(data), data.classes) == (23, ["b", "a"])
    for n, jpeg in enumerate(JPEGS):
        image = np.asarray(Image.open(io.BytesIO(jpeg)))
        assert_same(data[n], {"image": image, "text": TEXTS[n], "label": n % 2})
    assert data.source.column("label").tolist() == [n % 2 for n in range(23)]
    assert data.select("text")[5] == {"text": TEXTS[5]}


@pytest.mark.parametrize(
    "split",
    [
        *("test", "all", "train[:10]", "train[5:-3]", "train[-4:]", "train[:50%]", "train[50%:]"),
        *("train[12.5%:-20%]", "train[1shard]", "train[1shard:]", "train[:-1shard]"),
        *("train[20:] + test[:2]+train[:1_0]", "train[10:90%]"),
    ],
)
def test_slices_take_the_records_that_tfds_takes(prepared, split):
    source = tfds.builder_from_directory(prepared["array_record"]).as_data_source(split)
    expected = [source[n]["text"].decode() for n in range(len(source))]
    for folder in prepared.values():
        assert al.tfds(folder, split).source.column("text") == expected


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train[:24]", "has 23 records"),
        ("train[:101%]", "past the end"),
        ("train[3:3]", "no records"),
        *((each, "is not a split") for each in ("train[3]", "train[]", "train[1%:2shard]", "")),
    ],
)
def test_a_wrong_split_is_refused(prepared, split, message):
    with pytest.raises(ValueError, match=message):
        al.tfds(prepared["tfrecord"], split)


def test_split_objects_take_the_records_that_tfds_takes(prepared):
    builder = tfds.builder_from_directory(prepared["array_record"])
    thirds = tfds.even_splits("train", 3)
    splits = [*thirds, *tfds.even_splits("train[10%:]+test", 2, drop_remainder=True)]
    splits += [tfds.even_splits(thirds[1], 2)[1] + "test[:1shard]", tfds.Split.TEST]
    splits += [tfds.core.ReadInstruction("train", to=50, unit="%"), tfds.even_splits("all", 5)[4]]
    for split in splits:
        source = builder.as_data_source(split)
        expected = [source[n]["text"].decode() for n in range(len(source))]
        data = al.tfds(prepared["tfrecord"], split)
        assert data.source.column("text") == expected
        assert b"tensorflow" not in pickle.dumps(data)  # Or every worker would import it.
    with pytest.raises(TypeError, match="one split"):
        al.tfds(prepared["tfrecord"], thirds)


def test_a_grey_image_keeps_its_channel_on_request(tmp_path):
    grey = picture(12, 14)[..., :1]
    rows = [{"image": io.BytesIO(encode(grey[..., 0], "PNG"))} for _ in range(2)]
    features = {"image": F.Image(shape=(12, 14, 1))}
    folder = prepare(tmp_path, "tfrecord", features, {"train": rows}, 1)
    assert np.array_equal(al.tfds(folder, "train")[0]["image"], grey.repeat(3, axis=2))
    data = al.tfds(folder, "train", keep_grey=True)
    assert_same(data[0], {"image": grey})
    steps = T.CenterCrop(8), T.RandomHorizontalFlip(1), T.Normalize(0.5, 0.25), T.ChannelsFirst()
    found = al.Loader(data.map(*steps), 2, num_workers=0).batch_at(0)["image"]
    assert found.shape == (2, 1, 8, 8)
    assert np.allclose(found[0, 0], (grey[2:10, 10:2:-1, 0] / 255 - 0.5) / 0.25, atol=1e-6)


def test_masks_and_depth_maps_keep_their_values(tmp_path, monkeypatch):
    encoder = tfds.core.features.image_feature._ImageEncoder  # It would import TensorFlow.
    monkeypatch.setattr(encoder, "_encode_image", lambda _, pixels: encode(pixels, "PNG"))
    ids = np.arange(20, dtype=np.uint8).reshape(4, 5)
    (palette := Image.fromarray(ids)).putpalette(picture(1, 20).tobytes())
    depth = (ids / 7).astype("<f4")
    features = {
        "image": F.Image(),
        "labels": F.LabeledImage(labels=None),
        "depth": F.Image(shape=(None, None, 1), dtype=np.float32),
        "boxes": F.BBoxFeature(),
    }
    row = {
        "image": io.BytesIO(encode(picture(4, 5), "PNG")),
        "labels": io.BytesIO(encode(palette, "PNG")),
        "depth": depth[..., None],
        "boxes": F.BBox(0.0, 0.25, 0.5, 1.0),
    }
    data = al.tfds(prepare(tmp_path, "tfrecord", features, {"train": [row]}, 1), "train")
    expected = {"image": picture(4, 5), "labels": ids[..., None], "depth": depth[..., None]}
    boxes = {"boxes": np.float32([0, 0.25, 0.5, 1])}
    assert_same(data[0], expected | boxes)
    flipped = {name: each[:, ::-1] for name, each in expected.items()}
    assert_same(data.map(T.RandomHorizontalFlip(1))[0], flipped | boxes)


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_missing_shard_is_named(prepared, tmp_path, file_format):
    folder = shutil.copytree(prepared[file_format], tmp_path / "copy")
    (shard := next(folder.glob("*train*00001-of*3"))).unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        al.tfds(folder, "train")
    assert al.tfds(folder, "train[:1shard]")[0]["text"] == TEXTS[0]


def test_class_names_saved_on_windows_are_the_same(prepared, tmp_path):
    folder = shutil.copytree(prepared["tfrecord"], tmp_path / "copy")
    (folder / "label.labels.txt").write_bytes(b"\xef\xbb\xbfb\r\na\r\n")
    assert al.tfds(folder, "test").classes == ["b", "a"]


def test_every_kind_of_feature(tmp_path):
    features = {
        "id": np.uint64,
        "a/b": np.bool_,
        "vector": F.Tensor(shape=(None, 2), dtype=np.float32),
        "packed": F.Tensor(shape=(None, None), dtype=np.float64, encoding="zlib"),
        "absent": F.Tensor(shape=(), dtype=np.int16, optional=True),
        "names": F.Tensor(shape=(2,), dtype=np.str_),
        "mask": F.Image(shape=(None, None, 1)),
        "depth": F.Image(shape=(None, None, 1), dtype=np.uint16),
        "objects": F.Sequence({"box": F.BBoxFeature(), "name": F.Text()}),
        "ragged": F.Sequence(F.Sequence(np.int32)),
        "views": F.Sequence(F.Image()),
        "pair": F.Translation(["de", "en"]),
    }
    grey = np.arange(12, dtype=np.uint8).reshape(3, 4, 1)
    for count in (0, 2):
        expected = {
            "id": np.uint64(2**64 - 1),
            "a/b": np.True_,
            "vector": np.full((count, 2), 0.5, np.float32),
            "packed": np.full((2, 3), 0.1),
            "absent": np.int16(-(2**15)),
            "names": ["é", ""],
            "mask": grey,
            "depth": grey * np.uint16(999),
            "objects": {"box": np.full((count, 4), 0.25, np.float32), "name": ["x"] * count},
            "ragged": [np.arange(n, dtype=np.int32) for n in range(count * 2)],
            "views": [picture(4, 5, n) for n in range(count)],
            "pair": {"de": "Bär", "en": "bear"},
        }
        row = expected | {
            "absent": None,
            "mask": io.BytesIO(encode(grey[..., 0], "PNG")),
            "depth": io.BytesIO(encode(expected["depth"][..., 0], "PNG")),
            "views": [io.BytesIO(encode(each, "PNG")) for each in expected["views"]],
            "objects": [{"box": F.BBox(*[0.25] * 4), "name": "x"}] * count,
        }
        folder = prepare(tmp_path / str(count), "array_record", features, {"train": [row]}, 1)
        found = al.tfds(folder, "train")[0]
        assert_same(found, expected)
        assert (found["id"].dtype, found["depth"].dtype) == (np.uint64, np.uint16)
    # The layout of features.json before TFDS 4.5, and a feature that is someone's own class.
    older = {
        "a/b": {"type": "x.Tensor", "content": {"shape": [], "dtype": "bool"}},
        "id": {"type": "theirs.Special", "content": {}},
    }
    (folder / "features.json").write_text(json.dumps({"type": "x.FeaturesDict", "content": older}))
    assert al.tfds(folder, "train").select("a/b")[0] == {"a/b": True}
    with pytest.raises(ValueError, match=r"'id' is a Special.*select"):
        al.tfds(folder, "train")[0]


def test_a_name_finds_the_config_and_the_newest_version(prepared, tmp_path, monkeypatch):
    for where in ("toy/a/1.9.0", "toy/a/1.10.0", "toy/a/2.0.0", "toy/b/1.0.0"):
        shutil.copytree(prepared["tfrecord"], tmp_path / where)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(ValueError, match=r"holds \['a', 'b'\]"):
        al.tfds("toy", "test")
    (tmp_path / "toy/.config").mkdir()
    (tmp_path / "toy/.config/metadata.json").write_text('{"default_config_name": "b"}')
    names = {"toy": "b/1.0.0", "toy/a": "a/2.0.0", "toy/a:1.*.*": "a/1.10.0"}
    for name, folder in (names | {"toy/a:1.9.0": "a/1.9.0"}).items():
        data = al.tfds(name, "test")
        assert data.source.folder == str(tmp_path / "toy" / folder)
        assert data._reader.identity == al.tfds(prepared["tfrecord"], "test")._reader.identity
    assert (
        al.tfds("toy", "train[:4]")._reader.identity
        != al.tfds("toy", "train[1:5]")._reader.identity
    )
    with pytest.raises(FileNotFoundError, match="no prepared dataset 'mnist'"):
        al.tfds("mnist", "train")


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_shard_that_is_cut_short_or_swapped_is_named(prepared, tmp_path, file_format):
    folder = shutil.copytree(prepared[file_format], tmp_path / "copy")
    shard = next(folder.glob("*train*00001-of*3"))
    for content in (shard.read_bytes()[:3000], next(folder.glob("*test*00000-of*3")).read_bytes()):
        shard.write_bytes(content)
        with pytest.raises(ValueError, match=shard.name):
            al.tfds(folder, "train")[10]


def test_damaged_tfrecords_give_an_error_or_the_right_sample(prepared, tmp_path):
    folder = shutil.copytree(prepared["tfrecord"], tmp_path / "copy")
    shard = next(folder.glob("*train*00000-of*"))
    whole, rng = shard.read_bytes(), random.Random(0)
    second = 16 + int.from_bytes(whole[:8], "little")
    for trial in range(200):
        data = bytearray(whole)
        at = rng.choice([rng.randrange(len(data)), rng.randrange(12), second + rng.randrange(12)])
        data[at] ^= rng.randrange(1, 256)
        shard.write_bytes(data if trial % 4 else whole[:at])
        with pytest.raises(ValueError, match=shard.name):
            al.tfds(folder, "train[:1shard]").source.column("text")
    for _ in range(200):  # Sound frames around damaged examples.
        record = bytearray(whole[12 : second - 4])
        record[rng.choice([rng.randrange(40), -rng.randrange(1, 90)])] = rng.randrange(256)
        shard.write_bytes(frame(bytes(record)) + whole[second:])
        try:
            assert al.tfds(folder, "train[:1]")[0].keys() == {"image", "label", "text"}
        except al.BadSampleError as error:
            assert f"{shard.name}, record 0" in str(error)


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
def test_fuzzed_descriptions_give_an_error_or_the_right_text(prepared, tmp_path, name):
    folder = shutil.copytree(prepared["tfrecord"], tmp_path / "copy")
    whole, rng = json.loads((folder / name).read_text()), random.Random(0)
    for _ in range(400):
        (folder / name).write_text(json.dumps(with_one_odd_value(rng, whole)))
        try:
            assert al.tfds(folder, "train")[0].get("text", TEXTS[0]) == TEXTS[0]
        except (ValueError, FileNotFoundError) as error:
            assert re.search(f"{re.escape(str(folder))}|no split|select", str(error))


def test_one_dataset_gives_equal_batches_from_every_format(prepared, tmp_path):
    rows = [{"image": f"{n}.jpg", "text": text, "label": n % 2} for n, text in enumerate(TEXTS)]
    members = {}
    for n, row in enumerate(rows):
        (tmp_path / row["image"]).write_bytes(JPEGS[n])
        members |= {f"{n}.jpg": JPEGS[n], f"{n}.txt": row["text"], f"{n}.cls": str(row["label"])}
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    inside = [row | {"image": {"bytes": JPEGS[n], "path": None}} for n, row in enumerate(rows)]
    pq.write_table(pa.Table.from_pylist(inside), tmp_path / "rows.parquet", row_group_size=5)

    def batches(data, num_workers=0):
        data = data.map(T.RandomResizedCrop(16), T.RandomHorizontalFlip())
        with al.Loader(data, batch_size=6, shuffle=True, num_workers=num_workers) as loader:
            return list(loader)

    expected = batches(al.table(tmp_path / "rows.json"))
    assert sorted(text for batch in expected for text in batch["text"]) == sorted(TEXTS)
    others = [
        al.table(tmp_path / "rows.parquet"),
        al.webdataset(write_tar(tmp_path / "rows.tar", members)),
        *(al.tfds(folder, "train") for folder in prepared.values()),
    ]
    for data in others:
        assert_same(batches(data), expected)
    assert_same(batches(al.concat(others), num_workers=1), batches(al.concat(others)))


def test_neither_tfds_nor_tensorflow_is_imported(prepared):
    script = """
        import sys, anyloader as al
        print(*(al.tfds(folder, "train").select("label")[3]["label"] for folder in sys.argv[1:]))
        print(*(name for name in sys.modules if name.startswith(("tensorflow", "pandas"))))
    """
    assert run_script(script, *prepared.values()).split() == ["1"] * 3
