"""Tables as Hugging Face, Spark and Kaggle leave them, Arrow's files, and tables in memory."""

import gzip
import io
import math
import pickle
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader._media.pixels import Pixels
from tests.helpers import assert_same, encode, picture
from tests.servers import serve
from tests.sources.test_table_rows import column
from tests.sources.test_tables import ROWS, as_lines, assert_holds

JPEGS = [encode(picture(20, 30, n)) for n in range(4)]
PIXELS = [np.asarray(Image.open(io.BytesIO(each))) for each in JPEGS]
IDS = np.arange(600, dtype=np.uint16).reshape(20, 30) * 100


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_png(array):
    Image.fromarray(array).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def assert_photos(data, order=range(4), field="image"):
    """The same pixels as Pillow's, from files that are not decoded until they are cropped."""
    assert_same([data[n][field] for n in range(len(data))], [PIXELS[n] for n in order])
    image = data.source[0][field]
    assert isinstance(image, Pixels)
    assert image._source.data == JPEGS[order[0]]


@pytest.fixture(scope="module")
def hugging_face():
    import datasets

    label = datasets.ClassLabel(names=["z", "a"])
    features = datasets.Features(image=datasets.Image(), seg=datasets.Image(), label=label)
    images, masks = [{"bytes": each} for each in JPEGS], [{"bytes": as_png(IDS)}] * 4
    return datasets.Dataset.from_dict(
        {"image": images, "seg": masks, "label": [1, 0, 0, 1]}, features
    )


def test_a_folder_from_save_to_disk(tmp_path, hugging_face):
    import datasets

    hugging_face.save_to_disk(folder := tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"n": 1})
    assert list(folder.glob("cache-*.arrow"))
    data = pickle.loads(pickle.dumps(al.table(folder)))
    assert_photos(data)
    assert (data.classes, column(data, "label")) == (["z", "a"], [1, 0, 0, 1])
    assert_same(data.with_kinds(seg="mask")[0]["seg"], IDS)
    assert al.table(folder, image_column=None)[1]["image"]["bytes"] == JPEGS[1]
    with serve(tmp_path) as server:
        far = al.table(f"{server.url}/saved/data-0000{{0..1}}-of-00002.arrow")
        assert_photos(far)
        assert far._reader.identity == data._reader.identity
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="lacks data-00001"):
        al.table(folder)


def test_the_splits_of_a_dataset_dict_are_never_joined(tmp_path, hugging_face):
    import datasets

    parts = {"easy": hugging_face.select([2]), "hard": hugging_face.select([3, 0])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match=r"several splits: 'easy', 'hard'.*split='easy'"):
        al.table(tmp_path)
    assert_photos(al.table(tmp_path, split="hard"), [3, 0])
    assert_photos(al.table(tmp_path / "easy"), [2])
    with pytest.raises(ValueError, match=r"no split 'herd'\. Did you mean 'hard'"):
        al.table(tmp_path, split="herd")


def test_a_wrapped_hugging_face_dataset_is_on_the_fast_path(hugging_face):
    data = al.wrap(hugging_face.select([3, 1]).rename_column("image", "img"))
    assert_photos(data, [3, 1], "img")
    assert (data.classes, data[0]["label"], data.source.identity()) == (
        ["z", "a"],
        1,
        "wrap:Dataset",
    )
    assert_same(data.with_kinds(seg="mask")[0]["seg"], IDS)
    sized = hugging_face.with_transform(
        lambda rows: {"size": [each.width for each in rows["image"]]}
    )
    assert al.wrap(sized)[0] == {"size": 30}
    with pytest.raises(TypeError, match=r"wrap\(\)"):
        al.table(hugging_face)


CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: dev, path: [en/other.parquet]}
- config_name: fr
  data_files: fr/**/*.parquet
---
# A dataset
"""


def test_a_clone_of_a_hub_repository(tmp_path):
    write(tmp_path / "en/train-00000-of-00001.parquet", {"text": ["a", "b"]})
    write(tmp_path / "dataset_infos.json", '{"default": {"description": ""}}')
    assert column(al.table(tmp_path), "text") == ["a", "b"]
    write(tmp_path / "README.md", CARD)
    write(tmp_path / "labels.csv", "name\nx\n")
    write(tmp_path / "fr/all.parquet", {"text": ["d"]})
    assert column(al.table(tmp_path), "text") == ["a", "b"]
    path = write(tmp_path / "en/other.parquet", {"text": ["c"]})
    with pytest.raises(ValueError, match="several splits: 'train', 'dev', 'fr/train'"):
        al.table(tmp_path)
    found = [
        column(al.table(tmp_path, split=each), "text") for each in ("train", "dev", "fr/train")
    ]
    assert found == [["a", "b"], ["c"], ["d"]]
    write(path, "version https://git-lfs.example/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ValueError, match=r"other\.parquet is only Git's pointer.*git lfs pull"):
        al.table(tmp_path, split="dev")


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_an_image_folder_with_metadata(tmp_path, form):
    for split, numbers in (("train", [2, 0]), ("test", [1])):
        rows = [{"file_name": f"a/{n}.jpg", "mask_file_name": "m.png", "n": n} for n in numbers]
        lines = [",".join(map(str, each)) for each in (rows[0], *map(dict.values, rows))]
        forms = {"jsonl": as_lines(rows), "csv": "\n".join(lines)}
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        write(tmp_path / split / f"metadata.{form}", forms.get(form, columns))
        write(tmp_path / split / "m.png", as_png(IDS))
        write(tmp_path / split / "notes.json", "{}")
        for n in numbers:
            write(tmp_path / split / f"a/{n}.jpg", JPEGS[n])
    for data in (al.table(tmp_path / "train"), al.table(tmp_path, split="train")):
        assert_photos(data, [2, 0])
        assert_same(data[1], {"image": PIXELS[0], "mask": IDS, "n": 0})
    assert al.table(tmp_path / "test", columns=["image"]).source.fields == ["image"]
    with pytest.raises(ValueError, match="several splits"):
        al.table(tmp_path)


def test_a_folder_gives_every_part_and_nothing_else(tmp_path):
    write(tmp_path / "part-0.jsonl", '{"n": 0}\n')
    write(tmp_path / "part-1.jsonl.gz", gzip.compress(b'{"n": 1}\n'))
    write(tmp_path / "_temporary/0/task_1/part-1.jsonl", '{"n": 1}\n')
    write(tmp_path / "00000_stats.json", '{"count": 2}')
    for given in (tmp_path, tmp_path / "**/*.json*"):
        assert column(al.table(given), "n") == [0, 1]
    assert column(al.table(tmp_path / "_temporary"), "n") == [1]
    packed = write(tmp_path / "part-2.jsonl.zip", "PK")
    with pytest.raises(ValueError, match=r"part-2\.jsonl\.zip is packed.*Unpack it"):
        al.table(tmp_path)
    packed.unlink()
    write(tmp_path / "_delta_log/0.json", "{}")
    with pytest.raises(ValueError, match="Delta Lake table"):
        al.table(tmp_path)


def test_a_missing_numbered_part_is_named(tmp_path):
    for n in (0, 2):
        write(tmp_path / f"train-0000{n}-of-00003.parquet", {"n": [n]})
    for given in (tmp_path, tmp_path / "train-*"):
        with pytest.raises(FileNotFoundError, match="lacks train-00001-of-00003"):
            al.table(given)
    assert len(al.table(sorted(tmp_path.iterdir()))) == 2


def test_kaggles_captions(tmp_path):
    for n, jpeg in enumerate(JPEGS):
        write(tmp_path / f"Images/{n}.jpg", jpeg)
    path = write(tmp_path / "captions.txt", 'image,caption\n1.jpg,"A dog , wet ."\n1.jpg,A dog .\n')
    for given in (path, tmp_path):
        data = al.table(given, tmp_path / "Images")
        assert_photos(data, [1, 1])
        assert column(data, "caption") == ["A dog , wet .", "A dog ."]
    with pytest.raises(al.BadSampleError, match=r"pass image_root='.*/Images'"):
        al.table(path)[0]
    with pytest.raises(ValueError, match=r"no header of several columns.*names=\[\"text\"\]"):
        al.table(write(path, 'Hello\n"Well, no\n'))
    lines = al.table(path, names=["text"], delimiter="\t", quoted=False)
    assert column(lines, "text") == ["Hello", '"Well, no']


def test_a_table_of_image_ids(tmp_path):
    names = ["007.jpg", "12.JPEG", "a.b.jpg", unicodedata.normalize("NFD", "é.jpg")]
    for name, jpeg in zip(names, JPEGS, strict=True):
        write(tmp_path / "train" / name, jpeg)
    path = write(tmp_path / "t.csv", "id,label\n007,0\n12,1\na.b,2\né,3\né.jpg,3\n")
    data = al.table(path, tmp_path / "train", "id")
    assert_photos(data, [0, 1, 2, 3, 3])
    write(tmp_path / "train/007.png", as_png(IDS))
    with pytest.raises(al.PipelineError, match=r"line 2: '007' could be any.*image_suffix="):
        data[0]
    assert_same(
        al.table(path, tmp_path / "train", "id", image_suffix=".jpg")[0]["image"], PIXELS[0]
    )


def test_rows_with_no_image_or_several_are_not_called_damaged(tmp_path):
    write(tmp_path / "0.jpg", JPEGS[0])
    path = write(tmp_path / "t.jsonl", as_lines([{"image": "0.jpg", "n": 0}, {"n": 1}]))
    with pytest.raises(ValueError, match=r"line 2: there is no 'image'.*fill=\{'image': None\}"):
        al.table(path)
    data = al.table(path, fill={"image": None})
    with pytest.raises(al.BadSampleError, match=r"line 2.*subset.*image_column=None") as caught:
        data[1]
    assert "on_error" not in str(caught.value)
    assert len(data.subset([bool(path) for path in data.column("image")])) == 1
    data = al.table(write(path, as_lines([{"image": "0.jpg"}, {"image": ["0.jpg", "0.jpg"]}])))
    assert_same(data[0]["image"][0], PIXELS[0])
    assert al.Loader(data, 2).batch_at(0)["image_row"].tolist() == [0, 1, 1]


@pytest.mark.parametrize("kind", ["mask", "depth"])
def test_a_column_of_files_opens_once_its_kind_is_declared(tmp_path, kind):
    write(tmp_path / "0.jpg", JPEGS[0])
    png = write(tmp_path / "m.png", as_png(IDS)).read_bytes()
    for cell in ("m.png", png, {"bytes": png, "path": None}):
        data = al.table(write(tmp_path / "t.parquet", {"image": ["0.jpg"], "extra": [cell]}))
        assert data[0]["extra"] == cell
        flipped = data.with_kinds(extra=kind).map(T.RandomHorizontalFlip(1))[0]
        assert_same(flipped, {"image": PIXELS[0][:, ::-1], "extra": IDS[:, ::-1]})


def test_tables_in_memory(tmp_path, monkeypatch):
    import pandas as pd

    frame = pd.DataFrame(ROWS * 2).astype({"id": "category"}).iloc[[*range(10), 12]]
    for given in (frame, pa.Table.from_pylist([*ROWS, ROWS[2]])):
        assert_holds(al.table(given), [*ROWS, ROWS[2]])
    assert (
        al.table(frame)._reader.identity
        == al.table(frame.copy())._reader.identity
        != al.table(frame[1:])._reader.identity
    )
    gaps = pd.DataFrame({"n": pd.array([1, None]), "x": [0.5, math.nan]})
    assert_holds(
        al.table(gaps, fill={"n": -1, "x": 0.0}), [{"n": 1, "x": 0.5}, {"n": -1, "x": 0.0}]
    )
    with pytest.raises(ValueError, match=r"column that Arrow cannot hold.*mixed"):
        al.table(pd.DataFrame({"mixed": [1, "a"]}))
    monkeypatch.chdir(tmp_path)
    names = [write(tmp_path / f"{n}.jpg", jpeg).name for n, jpeg in enumerate(JPEGS)]
    with al.Loader(al.table(pd.DataFrame({"image": names})), 4, num_workers=1) as loader:
        assert_same(next(iter(loader))["image"], np.stack(PIXELS))


def write_arrow(path, table, **options):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)
    return path


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_arrow_files(tmp_path, compression):
    path = write_arrow(tmp_path / "t.feather", pa.Table.from_pylist(ROWS), compression=compression)
    assert_holds(data := al.table(path), ROWS)
    write(path, path.read_bytes()[:-40])
    with pytest.raises(al.PipelineError, match="after the dataset was opened"):
        data[0]
    with pytest.raises(ValueError, match=r"t\.feather: this is damaged or not Arrow"):
        al.table(path)


def test_fixed_shape_tensors_keep_their_shape_and_dtype(tmp_path):
    arrays = {
        "image": np.stack(PIXELS),
        "x": np.arange(24, dtype=np.float32).reshape(4, 2, 3).transpose(0, 2, 1),
    }
    table = pa.table({n: pa.FixedShapeTensorArray.from_numpy_ndarray(a) for n, a in arrays.items()})
    pq.write_table(table, tmp_path / "t.parquet")
    for given in (table, tmp_path / "t.parquet", write_arrow(tmp_path / "t.arrow", table)):
        (batch,) = al.Loader(al.table(given), 4, num_workers=0)
        assert_same(batch, arrays | {"index": np.arange(4)})
