import gzip
import io
import random
import zlib

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from tests.helpers import assert_same, encode, picture, run_script
from tests.servers import serve
from tests.tfds_data import example, frame, write_examples

FORMATS = ("tfrecord", "array_record")
JPEGS = [encode(picture(30 + n, 50 - n, n)) for n in range(9)]


def imagenet(number):
    """A record of the classic ImageNet shards, with up to two boxes."""
    return {
        "image/encoded": JPEGS[number],
        "image/class/label": 1 + number % 3,
        "image/class/text": f"猫 {number}",
        "image/format": "JPEG",
        "image/object/bbox/xmin": [0.25] * (number % 3),
        "image/object/bbox/label": [7] * (number % 3),
    }


def write_imagenet(folder, file_format="tfrecord", split="train"):
    for shard in range(3):
        rows = map(imagenet, range(3 * shard, 3 * shard + 3))
        write_examples(folder / f"{split}-{shard:05}-of-00003", rows, file_format)
    return folder


def opened(folder, rows, **options):
    return al.tfrecord(write_examples(folder / "rows.tfrecord", rows), **options)


def batches(data, num_workers=0):
    data = data.map(T.RandomResizedCrop(16), T.RandomHorizontalFlip())
    with al.Loader(data, 4, shuffle=True, num_workers=num_workers) as loader:
        return list(loader)


@pytest.mark.parametrize("file_format", FORMATS)
def test_imagenet_shards_give_the_batches_of_an_image_folder(tmp_path, file_format):
    (tmp_path / "folder").mkdir()
    for number, jpeg in enumerate(JPEGS):
        (tmp_path / f"folder/{number}.jpg").write_bytes(jpeg)
    data = al.tfrecord(write_imagenet(tmp_path / "shards", file_format), first_label=1)
    expected = batches(al.image_folder(tmp_path / "folder"))
    for found, batch in zip(batches(data, num_workers=1), expected, strict=True):
        boxes = (batch["index"] % 3)[:, None] > np.arange(2)
        more = {
            "label": batch["index"] % 3,
            "image/class/text": [f"猫 {number}" for number in batch["index"]],
            "image/format": ["JPEG"] * len(boxes),
            "image/object/bbox/xmin": np.where(boxes, 0.25, -1).astype(np.float32),
            "image/object/bbox/label": np.where(boxes, 7, -1),
        }
        assert_same(found, batch | more)
    assert data.column("label").tolist() == [0, 1, 2] * 3
    assert data.locate(4).endswith("train-00001-of-00003, record 1")


def test_a_label_is_renumbered_only_on_request(tmp_path):
    sample = al.tfrecord(write_imagenet(tmp_path))[2]
    assert sample["image/class/label"] == 3 and "label" not in sample
    with pytest.raises(ValueError, match="first_label=1 for the classic"):
        al.tfrecord(tmp_path).select("image", "label")
    data = al.tfrecord(tmp_path, first_label=2)
    with pytest.raises(ValueError, match="record 0 has the label 1, which is below first_label=2"):
        al.Loader(data.select("label"), 2, on_error="replace", num_workers=0).batch_at(0)
    with pytest.raises(ValueError, match="first_label needs"):
        opened(tmp_path, [{"label": "cat"}], first_label=0)


def test_a_field_has_one_form_that_all_the_records_decide(tmp_path):
    first = {"n": 2**62 + 1, "x": 0.1, "pair": [1, 2], "tokens": [5], "words": ["a"], "raw": b"ab"}
    first |= {"zeros": bytes(3), "name": "BMW", "jpeg": JPEGS[0]}
    second = first | {"tokens": [6, 7], "words": [], "raw": b"\xff", "extra": [1.5, 2.5]}
    data = opened(tmp_path, [first, second])
    expected = first | {"x": np.float32(0.1), "pair": np.int64([1, 2]), "tokens": np.int64([5])}
    expected["image"] = np.asarray(Image.open(io.BytesIO(expected.pop("jpeg"))))
    expected["extra"] = np.float32([])
    found = data[0]
    assert_same(found, expected)
    assert {name: type(found[name]) for name in found} == {n: type(v) for n, v in expected.items()}
    assert (data[1]["words"], data[1]["raw"], data[1]["tokens"].tolist()) == ([], b"\xff", [6, 7])


def test_types_and_fill(tmp_path):
    rows = [{"jpeg": JPEGS[0], "id": "a", "tags": 3, "tokens": [1], "score": 0.5}]
    rows.append({"jpeg": JPEGS[1], "id": "b", "tags": 4, "tokens": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"record 1 lacks the feature 'score'.*record 0.*fill="):
        opened(tmp_path, rows)
    assert opened(tmp_path, rows, fields=["id"])[1] == {"id": "b"}
    types = {"jpeg": bytes, "id": "bytes", "tags": list}
    data = opened(tmp_path, rows, types=types, fill={"score": -1, "tokens": 0})
    expected = {"jpeg": JPEGS[:2], "id": [b"a", b"b"], "tags": np.int64([[3], [4]])}
    expected |= {"tokens": np.int64([[1, 0, 0], [1, 2, 3]]), "score": np.float32([0.5, -1])}
    assert_same(al.Loader(data, 2, num_workers=0).batch_at(0), expected | {"index": np.arange(2)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["imgae"]}, "Did you mean 'image'"),
        ({"fill": {"m": 0}}, "has no 'm'"),
        ({"fill": {"n": 0.5}}, "takes int"),
        ({"fill": {"image": b""}}, "no fill"),
        ({"types": {"n": str}}, "holds numbers"),
        ({"types": {"n": "video"}}, "is unknown"),
    ],
)
def test_a_wrong_argument_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        opened(tmp_path, [{"n": 1, "image": JPEGS[0]}], **options)


def test_records_that_disagree_on_a_type_are_refused(tmp_path):
    rows = [{"n": 1, "m": 1}, {"n": 1.5, "m": 2}]
    with pytest.raises(ValueError, match="record 1 stores 'n' as another type"):
        opened(tmp_path, rows)
    assert opened(tmp_path, rows, fields=["m"])[1] == {"m": 2}


def test_a_mask_keeps_its_ids(tmp_path):
    ids = np.arange(30 * 50, dtype=np.uint16).reshape(30, 50)
    found = opened(tmp_path, [{"photo": JPEGS[0], "mask": encode(ids, "PNG")}])[0]
    assert found["photo"].shape == (30, 50, 3) and np.array_equal(found["mask"], ids)


def test_a_count_of_channels_is_no_depth_map(tmp_path):
    data = opened(tmp_path, [{"image_raw": JPEGS[0], "depth": 3}]).map(T.RandomCrop(8))
    assert (data[0]["image"].shape, data[0]["depth"]) == ((8, 8, 3), 3)


def test_a_bad_record_is_one_bad_sample(tmp_path):
    sound = example({"image": JPEGS[0], "n": 1})
    bad = [example({"image": b"<html>", "n": 1}), example({"n": 1}), b"\xff\xff", b""]
    wrong_checksum = frame(sound)[:-1] + b"\0"
    path = tmp_path / "rows.tfrecord"
    path.write_bytes(b"".join([*map(frame, bad), wrong_checksum, frame(sound)]))
    data = al.tfrecord(path)
    assert len(data) == 6 and data[5]["image"].shape == (30, 50, 3)
    for row in range(5):
        with pytest.raises(al.BadSampleError, match=rf"rows\.tfrecord, record {row}"):
            data[row]


def test_a_sequence_example_is_refused_and_not_read_in_part(tmp_path):
    sequences = b"\x12\x07\x0a\x05\x0a\x01a\x12\x00"
    (tmp_path / "a").write_bytes(frame(example({"n": 1}) + sequences))
    with pytest.raises(ValueError, match="SequenceExample"):
        al.tfrecord(tmp_path / "a")


def test_a_folder_gives_its_shards_whatever_they_are_called(tmp_path):
    for number, name in enumerate(["a/part_0", "a/part_1", "b.tfrec", "a/_temporary/0/part_1"]):
        write_examples(tmp_path / name, [{"n": number}])
    for name, text in {
        "_SUCCESS": "",
        "c.tfrec": "",
        "b.tfrec.idx": "0 35\n",
        "x.txt": "a",
    }.items():
        (tmp_path / name).write_text(text)
    assert al.tfrecord(tmp_path).column("n").tolist() == [0, 1, 2]
    assert al.tfrecord([tmp_path / "b.*", tmp_path / "a/part_{1,0}"]).column("n")[1] == 1
    with pytest.raises(ValueError, match=r"x\.txt is damaged, or is neither"):
        al.tfrecord(tmp_path / "x.txt")
    with pytest.raises(ValueError, match="named twice"):
        al.tfrecord([tmp_path, tmp_path / "b.tfrec"])
    (tmp_path / "a/part_1").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="part_1 is damaged"):
        al.tfrecord(tmp_path)


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_a_compressed_shard_is_refused_with_the_remedy(tmp_path, compress):
    write_examples(tmp_path / "a", [{"n": 1}])
    (tmp_path / "b").write_bytes(compress((tmp_path / "a").read_bytes()))
    with pytest.raises(ValueError, match=r"/b is compressed.*gzip"):
        al.tfrecord(tmp_path)


def test_two_splits_or_formats_in_one_folder_are_refused(tmp_path):
    write_imagenet(write_imagenet(tmp_path), "array_record", "validation")
    with pytest.raises(ValueError, match="several splits"):
        al.tfrecord(tmp_path)
    with pytest.raises(ValueError, match="is ArrayRecord"):
        al.tfrecord(tmp_path / "*-of-*")
    assert len(al.tfrecord(tmp_path / "train-*")) == 9


@pytest.mark.parametrize("missing", [0, 1, 2])
def test_a_missing_shard_is_named(tmp_path, missing):
    (write_imagenet(tmp_path) / f"train-0000{missing}-of-00003").unlink()
    (tmp_path / f"train-0000{missing}-of-00003.idx").write_text("0 35\n")
    for given in (tmp_path, tmp_path / "train-*"):
        with pytest.raises(FileNotFoundError, match=f"lacks train-0000{missing}-of-00003"):
            al.tfrecord(given)
    assert len(al.tfrecord(sorted(tmp_path.glob("*3")))) == 6


def test_the_identity_follows_the_records_and_not_their_place(tmp_path):
    one, other = (al.tfrecord(write_imagenet(tmp_path / each, each)) for each in FORMATS)
    assert one._reader.identity == other._reader.identity
    assert (
        opened(tmp_path, [{"n": 1}])._reader.identity
        != opened(tmp_path, [{"n": 2}])._reader.identity
    )


def test_array_records_in_groups_are_read_with_a_warning(tmp_path, caplog):
    rows = [{"n": number} for number in range(10)]
    path = write_examples(tmp_path / "a", rows, "array_record", group_size=4)
    assert al.tfrecord(path).column("n").tolist() == list(range(10))
    assert "group_size:1" in caplog.text


@pytest.mark.parametrize("file_format", FORMATS)
def test_damage_gives_an_error_or_the_right_samples(tmp_path, file_format):
    rows = [{"n": number, "text": f"row {number}"} for number in range(6)]
    whole = write_examples(tmp_path / "whole", rows, file_format).read_bytes()
    rng, used = random.Random(0), len(whole) if file_format == "tfrecord" else 900
    for trial in range(60):
        data, at = bytearray(whole), rng.randrange(used)
        data[at] ^= rng.randrange(1, 256)
        cut = whole[:at] + b"\1"
        (path := tmp_path / f"shard{trial}").write_bytes(data if trial % 4 else cut)
        try:
            found = al.tfrecord(path)
            assert [found[row] for row in range(len(found))] == rows
        except ValueError as error:
            assert path.name in str(error)


def test_shards_are_read_from_a_server(tmp_path):
    write_imagenet(tmp_path)
    with serve(tmp_path) as server:
        data = al.tfrecord(f"{server.url}/train-{{00000..00002}}-of-00003")
        assert_same(batches(data), batches(al.tfrecord(tmp_path)))


def test_a_config_and_the_command_line_open_shards(tmp_path):
    write_imagenet(tmp_path / "shards")
    config = {"data_dir": str(tmp_path), "paths": "shards/train-*", "first_label": 1}
    assert al.from_builder("tfrecord", config).train[2]["label"] == 2
    script = """
        import sys
        from anyloader._cli import main
        for source in sys.argv[1:]:
            assert main(["check", source, "--workers", "0"]) == 0
        assert not [name for name in sys.modules if name.startswith("tensorflow")]
    """
    out = run_script(script, tmp_path / "shards", tmp_path / "shards/train-*")
    assert out.count("9 samples: 9 good") == 2
