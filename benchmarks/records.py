"""The main job from TFRecord, ArrayRecord and Karpathy's JSON, against the same photos as files."""

import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

import anyloader as al
from benchmarks import harness
from benchmarks.images import main_job
from tests.tfds_data import write_examples

SHARDS = 4


def imagenet_record(file: Path, label: int) -> dict[str, Any]:
    """All fifteen features of the classic ImageNet shards, with up to two boxes."""
    with Image.open(file) as image:
        width, height = image.size
    boxes = {side: [0.5] * (label % 3) for side in ("xmin", "xmax", "ymin", "ymax")}
    features = {f"object/bbox/{name}": each for name, each in boxes.items()}
    features |= {"object/bbox/label": [label + 1] * (label % 3), "class/label": label + 1}
    features |= {"class/synset": file.parent.name, "class/text": file.stem, "filename": file.name}
    features |= {"height": height, "width": width, "channels": 3, "colorspace": "RGB"}
    features |= {"format": "JPEG", "encoded": file.read_bytes()}
    return {f"image/{name}": value for name, value in features.items()}


def write(folder: Path, photos: str) -> None:
    data = al.image_folder(photos)
    files = [Path(data.locate(index)) for index in range(len(data))]
    records = [imagenet_record(file, number) for number, file in enumerate(files)]
    for each in ("tfrecord", "array_record"):
        for shard in range(SHARDS):
            name = f"{each}/train-{shard:05}-of-{SHARDS:05}"
            write_examples(folder / name, records[shard::SHARDS], each)
    images = [
        {"filepath": str(file.parent), "filename": file.name, "cocoid": number, "split": "train"}
        | {"sentences": [{"raw": f"A photo of {file.stem}."}] * 5}
        for number, file in enumerate(files)
    ]
    (folder / "dataset_coco.json").write_text(json.dumps({"images": images}))


def first_open(folder: Path) -> float:
    al.tfrecord(next(folder.iterdir()))  # Leaves the imports out of the timing.
    os.environ["ANYLOADER_CACHE"] = f"{folder}-cache"  # One that has no index yet.
    start = time.perf_counter()
    size = len(al.tfrecord(folder))
    return (time.perf_counter() - start) / size * 1e6


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.set_defaults(seconds=3)
    parser.add_argument("folder", help="an image folder of JPEG files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ANYLOADER_CACHE"] = f"{name}/cache"
        harness.isolated(partial(write, folder, options.folder))
        tfrecord = partial(al.tfrecord, folder / "tfrecord", first_label=1)
        array_record = partial(al.tfrecord, folder / "array_record", first_label=1)
        sources = {
            "image_folder": partial(al.image_folder, options.folder),
            "TFRecord, 15 features": tfrecord,
            "TFRecord, image and label": partial(tfrecord, fields=("image", "label")),
            "ArrayRecord, 15 features": array_record,
            "ArrayRecord, image and label": partial(array_record, fields=("image", "label")),
            "Karpathy's JSON": partial(al.coco_captions, folder / "dataset_coco.json", folder),
        }
        settings = {"batch_size": 64, "num_workers": options.workers}
        ours = {
            label: harness.through("NumPy", lambda data=data: main_job(data()), **settings)
            for label, data in sources.items()
        }
        files = {"image_folder": ours.pop("image_folder")}
        harness.compare("The main job", ours, files, options)
        for each in ("tfrecord", "array_record"):
            print(f"\nFirst opening of {each}: {first_open(folder / each):.0f} µs a record")


if __name__ == "__main__":
    main()
