"""Each source's files, and the way that people read them with a torch DataLoader."""

import gzip
import json
import pickle
import random
import shutil
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from PIL import Image

from tests.tfds_data import import_tfds, prepare

IMAGES = 1200


def write_captions(path: Path, rows: int) -> Path:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(5000)]
    captions = [" ".join(rng.choices(words, k=rng.randint(6, 16))) for _ in range(10_007)]
    with open(path, "w") as file:
        file.writelines(
            f'{{"caption": "{captions[n % 10_007]} {n}", "image_id": {n // 5}}}\n'
            for n in range(rows)
        )
    return path


def convert_captions(path: Path) -> None:
    table = pyarrow.json.read_json(path)
    pyarrow.csv.write_csv(table, path.with_suffix(".csv"))
    pq.write_table(table, path.with_suffix(".parquet"))


def write_parquet(path: Path, files: list[str]) -> Path:
    """As Hugging Face writes images: bytes and a path, with Snappy, 100 rows to a group."""
    import datasets

    features = datasets.Features(image=datasets.Image(), caption=datasets.Value("string"))
    rows = [
        {"image": {"bytes": Path(file).read_bytes()}, "caption": Path(file).stem} for file in files
    ]
    pq.write_table(pa.Table.from_pylist(rows, features.arrow_schema), path, row_group_size=100)
    return path


def write_layouts(folder: Path, files: list[str]) -> None:
    """The same photos as an image folder, and as Hugging Face and Kaggle lay them out."""
    import datasets

    (folder / "Images/all").mkdir(parents=True)
    for number, file in enumerate(files):
        shutil.copy(file, folder / f"Images/all/{number}.jpg")
    (folder / "listed").mkdir()
    (folder / "listed/all").symlink_to(folder / "Images/all")
    numbers = range(len(files))
    rows = (json.dumps({"file_name": f"all/{n}.jpg", "text": "A photo"}) for n in numbers)
    (folder / "listed/metadata.jsonl").write_text("\n".join(rows))
    lines = (f"all/{n}.jpg,A photo" for n in numbers)
    (folder / "captions.txt").write_text("\n".join(["image,caption", *lines]))
    ids = "\n".join(["id,label", *(f"{n},0" for n in numbers)])
    (folder / "ids.csv.gz").write_bytes(gzip.compress(ids.encode()))
    (folder / "clone/data").mkdir(parents=True)
    parquet = write_parquet(folder / "clone/data/train-00000-of-00001.parquet", files)
    datasets.disable_progress_bars()
    datasets.Dataset(pq.read_table(parquet)).save_to_disk(folder / "saved")


def write_images(folder: Path, files: list[str]) -> None:
    """The same captioned photos as a table, COCO, Parquet, LMDB and TFDS."""
    import lmdb

    rows = [{"image": file, "caption": Path(file).stem} for file in files]
    (folder / "images.json").write_text(json.dumps(rows))
    coco = {
        "images": [{"id": n, "file_name": file} for n, file in enumerate(files)],
        "annotations": [{"image_id": n, "caption": row["caption"]} for n, row in enumerate(rows)],
    }
    (folder / "coco.json").write_text(json.dumps(coco))
    write_parquet(folder / "images.parquet", files)
    store = lmdb.open(str(folder / "images.lmdb"), subdir=False, map_size=1 << 36)
    with store, store.begin(write=True) as transaction:
        for n, row in enumerate(rows[: IMAGES // 4]):
            image = np.asarray(Image.open(row["image"]).convert("RGB"))
            transaction.put(b"%d" % n, pickle.dumps((n, image, [row["caption"]])))
    tfds = import_tfds()
    for each in ("array_record", "tfrecord"):
        described = {"image": tfds.features.Image(), "caption": tfds.features.Text()}
        prepare(folder / each, each, described, {"train": rows})


class Rows:
    """A map-style dataset: `finish` of each row of whatever `load` gives in each process."""

    def __init__(self, size: int, load: Callable[[], Any], finish: Callable[[Any, int], Any]):
        self.size, self.load, self.finish = size, load, finish

    @cached_property
    def loaded(self) -> Any:
        return self.load()

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.finish(self.loaded, index)


def stream(data: Any, batch_size: int, workers: int) -> Iterable[int]:
    from torch.utils.data import DataLoader

    options = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
    loader = DataLoader(data, batch_size, shuffle=True, **options)
    while True:
        for _ in loader:
            yield batch_size


def in_memory(path: Path) -> Any:
    with open(path) as file:
        return list(map(json.loads, file))


def by_offsets(path: Path) -> Any:
    offsets = np.flatnonzero(np.fromfile(path, np.uint8) == ord("\n")) + 1
    offsets = np.concatenate([[0], offsets])

    def read(file: Any, index: int) -> Any:
        start, stop = offsets[index : index + 2].tolist()
        file.seek(start)
        return json.loads(file.read(stop - start))

    return Rows(len(offsets) - 1, lambda: path.open("rb", buffering=0), read)


def by_row_groups(file: Any) -> Callable[[int], Any]:
    reader = pq.ParquetFile(file)
    return lambda row: reader.read_row_group(row // 100, use_threads=False)["image"][row % 100]


def hugging_face(path: Path) -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_parquet(str(path), cache_dir=str(path.parent / "hugging_face"))


def _finisher() -> Callable[[Any], Any]:
    from torchvision import transforms as V

    normalize = V.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = V.Compose([V.RandomResizedCrop(224), V.RandomHorizontalFlip(), V.ToTensor(), normalize])
    return lambda image: steps(image.convert("RGB"))


def image_table(path: Path) -> Any:
    rows, finish = json.loads(path.read_text()), _finisher()

    def read(_: None, index: int) -> Any:
        return finish(Image.open(rows[index]["image"])), rows[index]["caption"]

    return Rows(len(rows), lambda: None, read)


def image_parquet(path: Path) -> Any:
    finish = _finisher()
    return hugging_face(path).with_transform(lambda b: b | {"image": [*map(finish, b["image"])]})


def image_lmdb(path: Path) -> Any:
    import lmdb

    finish = _finisher()

    def read(transaction: Any, index: int) -> Any:
        image_id, image, captions = pickle.loads(transaction.get(b"%d" % index))
        return finish(Image.fromarray(image)), image_id, captions

    options = {"subdir": False, "readonly": True, "lock": False, "readahead": False}
    return Rows(IMAGES // 4, lambda: lmdb.open(str(path), **options).begin(), read)


def image_tfds(folder: Path) -> Any:
    import cv2

    cv2.setNumThreads(1)
    source = import_tfds().builder_from_directory(folder).as_data_source("train")
    finish = _finisher()

    def read(_: None, index: int) -> Any:
        row = source[index]
        return finish(Image.fromarray(row["image"])), row["caption"]

    return Rows(len(source), lambda: None, read)
