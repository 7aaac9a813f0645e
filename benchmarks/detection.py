"""Detection and segmentation pipelines beside torchvision v2 and albumentations, and filtering.

The annotations are made up: each photo gets seven polygons, as COCO's have on average.
"""

import io
import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import anyloader as al
from anyloader import transforms as T
from benchmarks import harness

BATCH, SIDE = 8, 512
MEAN, STD = T.IMAGENET_MEAN, T.IMAGENET_STD
FINISH = T.Normalize(MEAN, STD), T.ChannelsFirst()


def prepare(photos: str, root: Path) -> None:
    rng, images, objects = np.random.default_rng(0), [], []
    for name in ("images", "masks"):
        (root / name).mkdir()
    for number, path in enumerate(sorted(Path(photos).resolve().glob("*/*"))):
        (root / f"images/{number}.jpg").symlink_to(path)
        width, height = size = Image.open(path).size
        mask = Image.new("L", size)
        for label in range(1, 8):
            turns = np.linspace(0, 2 * np.pi, 24, endpoint=False)
            rays = (
                rng.uniform(0.05, 0.25) * rng.uniform(0.7, 1, 24) * [np.cos(turns), np.sin(turns)]
            )
            points = ((rays.T + rng.uniform(0.25, 0.75, 2)) * size).round(2)
            ImageDraw.Draw(mask).polygon(points.ravel().tolist(), label)
            box = [*points.min(0).tolist(), *np.ptp(points, 0).tolist()]
            shape = {"bbox": box, "segmentation": [points.ravel().tolist()], "iscrowd": 0}
            objects.append({"id": len(objects), "image_id": number, "category_id": label, **shape})
        mask.save(root / f"masks/{number}.png")
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": width, "height": height}
        )
    categories = [{"id": label, "name": str(label)} for label in range(1, 8)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (root / "instances.json").write_text(json.dumps(content))


def ours(job: str, root: Path) -> al.Dataset:
    flip = T.RandomHorizontalFlip()
    if job == "segmentation":
        data = al.paired_files(image=root / "images", mask=root / "masks")
        crop = T.RandomCrop(SIDE, pad_if_needed=True, mask_fill=255)
        return data.map(T.RandomShortSide(256, 1024), crop, flip, *FINISH)
    data = al.coco_detection(root / "instances.json", root / "images", masks=job == "instances")
    if job == "instances":
        return data.map(T.RandomShortestSize(800, 1333), flip, *FINISH, T.ListTargets())
    distort = T.RandomPhotometricDistort(), T.RandomZoomOut(), T.RandomIoUCrop()
    return data.map(*distort, T.Resize((300, 300)), flip, *FINISH, T.ListTargets())


class _Samples:
    """An image with its label map, or with its objects, as arrays for a peer's `transform`."""

    def __init__(self, job: str, root: Path, transform: Callable[..., Any]) -> None:
        from pycocotools.coco import COCO

        self.job, self.root, self.transform = job, root, transform
        self.coco = COCO()
        self.coco.dataset = json.loads((root / "instances.json").read_text())
        self.coco.createIndex()

    def __len__(self) -> int:
        return len(self.coco.imgs)

    def __getitem__(self, index: int) -> Any:
        path, objects = f"{self.root}/images/{index}.jpg", self.coco.imgToAnns[index]
        if self.job == "segmentation":
            return self.transform(path, mask=np.array(Image.open(self.root / f"masks/{index}.png")))
        boxes = np.array([each["bbox"] for each in objects], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        target = {"boxes": boxes, "labels": np.array([each["category_id"] for each in objects])}
        if self.job == "instances":
            target["masks"] = np.stack([self.coco.annToMask(each) for each in objects])
        return self.transform(path, **target)


def torchvision(job: str) -> Callable[..., Any]:
    import torch
    from torchvision import tv_tensors
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    fills = {tv_tensors.Mask: 255, "others": 0}
    steps = {
        "segmentation": [v2.RandomResize(256, 1024), v2.RandomCrop(SIDE, None, True, fills)],
        "instances": [v2.RandomShortestSize(800, 1333)],
        "ssd": [
            *(v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop()),
            *(v2.Resize((300, 300)), v2.SanitizeBoundingBoxes()),
        ],
    }[job]
    finish = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    pipeline = v2.Compose([*steps, v2.RandomHorizontalFlip(), *finish])

    def transform(path: str, **target: Any) -> Any:
        image = tv_tensors.Image(decode_image(path, "RGB"))
        boxes = partial(tv_tensors.BoundingBoxes, format="XYXY", canvas_size=image.shape[1:])
        kinds = {"boxes": boxes, "labels": torch.as_tensor}
        return pipeline(image, {n: kinds.get(n, tv_tensors.Mask)(v) for n, v in target.items()})

    return transform


def albumentations(job: str) -> Callable[..., Any]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2
    from albumentations.pytorch import ToTensorV2

    cv2.setNumThreads(0)
    steps = {
        "segmentation": [
            A.SmallestMaxSize(list(range(256, 1025))),
            A.RandomCrop(SIDE, SIDE, pad_if_needed=True, fill_mask=255),
        ],
        "instances": [A.SmallestMaxSize(800)],
        # It has no zooming out or overlap crop. This does less work than they do.
        "ssd": [A.ColorJitter(0.125, 0.5, 0.5, 0.05), A.RandomSizedBBoxSafeCrop(300, 300)],
    }[job]
    boxes = None if job == "segmentation" else A.BboxParams("pascal_voc", ["labels"], clip=True)
    pipeline = A.Compose([*steps, A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()], boxes)

    def transform(path: str, **target: Any) -> Any:
        if "boxes" in target:
            target["bboxes"] = target.pop("boxes")
        return pipeline(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB), **target)

    return transform


def peer(library: Callable[[str], Any], job: str, root: Path, workers: int) -> Iterator[int]:
    import torch

    data = _Samples(job, root, library(job))
    options: dict[str, Any] = {} if job == "segmentation" else {"collate_fn": list}
    sampler = torch.utils.data.RandomSampler(data, num_samples=10**9)
    for _ in torch.utils.data.DataLoader(
        data, BATCH, sampler=sampler, num_workers=workers, **options
    ):
        yield BATCH


def filtering(root: Path, samples: int) -> None:
    """Each sample is a stand-in image of one block, and a record like img2dataset's."""
    rng = np.random.default_rng(0)
    Image.new("L", (8, 8)).save(image := io.BytesIO(), "JPEG", optimize=True)
    for shard, keys in enumerate(np.array_split(np.arange(samples), 100)):
        with tarfile.open(path := root / f"{shard:03}.tar", "w", format=tarfile.GNU_FORMAT) as tar:
            for key in keys.tolist():
                record = {"url": f"{key:060}", "similarity": rng.random(), "width": 512, "key": key}
                for name, data in (
                    (f"{key}.jpg", image.getvalue()),
                    (f"{key}.json", json.dumps(record).encode()),
                ):
                    (member := tarfile.TarInfo(name)).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        os.utime(path, (0, 0))

    def timed(label: str, work: Callable[[], Any]) -> None:
        started = time.perf_counter()
        print(f"{label}: {len(work()):,} samples in {time.perf_counter() - started:.2f} s")

    shards = partial(al.webdataset, f"{root}/*.tar")
    timed("Indexing", shards)
    timed("filter", lambda: shards().filter(lambda s: s["json"]["similarity"] > 0.3, ["json"]))
    for label in ("column, the first time", "column, after that"):
        timed(label, lambda: (data := shards()).subset(data.column("json.similarity") > 0.3))


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument(
        "--jobs", default="", help="a pattern: segmentation, instances, ssd, filter"
    )
    parser.add_argument("--samples", type=int, default=1_000_000, help="to filter")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.folder, root := Path(scratch))
        for job in ("segmentation", "instances", "ssd"):
            if re.search(options.jobs, job):
                settings = {"batch_size": BATCH, "num_workers": options.workers}
                contenders = harness.everywhere(partial(ours, job, root), **settings)
                if job != "segmentation":  # Lists of targets are not for JAX.
                    del contenders["anyloader Grain"]
                libraries = {"torchvision v2": torchvision, "albumentations": albumentations}
                peers = {
                    n: partial(peer, f, job, root, options.workers) for n, f in libraries.items()
                }
                harness.compare(f"{job}, batches of {BATCH}", contenders, peers, options)
        if re.search(options.jobs, "filter"):
            filtering(root, options.samples)


if __name__ == "__main__":
    main()
