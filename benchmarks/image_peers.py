"""The main job in other loaders, each set up as its documentation advises.

All of them shuffle, take a RandomResizedCrop(224) with antialiasing, flip and, unless the batches
are to be uint8, normalise. All give channels-first batches, and none waits at an epoch's end.
For validation, a Resize(256) and a CenterCrop(224) take the place of the crop and the flip.
"""

import itertools
import math
import os
import random
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader.transforms import IMAGENET_MEAN, IMAGENET_STD

MEAN, STD = (255 * np.array(values, np.float32) for values in (IMAGENET_MEAN, IMAGENET_STD))
RESIZED = 256  # The short side before a centre crop, and the side of a stored square.


@dataclass(frozen=True)
class Job:
    files: list[str]
    labels: list[int]
    batch_size: int
    workers: int
    uint8: bool = False
    device: str = "cpu"
    size: int = 224
    validation: bool = False


class _Files:
    def __init__(self, job: Job, load: Any) -> None:
        self.job, self.load = job, load

    def __len__(self) -> int:
        return len(self.job.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.load(self.job.files[index]), self.job.labels[index]


def _torch_loader(job: Job, load: Any, finish: Any = None) -> Iterator[int]:
    import torch

    files = _Files(job, load)
    loader = torch.utils.data.DataLoader(
        files,
        job.batch_size,
        sampler=torch.utils.data.RandomSampler(files, num_samples=10**9),
        num_workers=job.workers,
        pin_memory=job.device == "cuda",
    )
    for images, labels in loader:
        if job.device == "cuda":
            images = images.to("cuda", non_blocking=True)
            images = finish(images) if finish else images
            torch.cuda.synchronize()
        yield len(labels)


def stock_torch(job: Job) -> Iterator[int]:
    from PIL import Image
    from torchvision import transforms as tv

    last = [tv.PILToTensor()] if job.uint8 else [tv.ToTensor(), tv.Normalize(MEAN / 255, STD / 255)]
    transform = tv.Compose([tv.RandomResizedCrop(job.size), tv.RandomHorizontalFlip(), *last])
    return _torch_loader(job, lambda path: transform(Image.open(path).convert("RGB")))


def tuned_torchvision(job: Job) -> Iterator[int]:
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    normalize = v2.Compose([v2.ToDtype(torch.float32), v2.Normalize([*MEAN], [*STD], inplace=True)])
    steps = [v2.RandomResizedCrop(job.size), v2.RandomHorizontalFlip()]
    if job.validation:
        steps = [v2.Resize(RESIZED), v2.CenterCrop(job.size)]
    transform = v2.Compose(steps if job.uint8 or job.device == "cuda" else [*steps, normalize])
    finish = None if job.uint8 else normalize
    return _torch_loader(job, lambda path: transform(decode_image(path, mode="RGB")), finish)


def _crop(image: np.ndarray, job: Job) -> np.ndarray:
    height, width = image.shape[:2]
    if job.validation:  # Cutting before resizing is quicker, and nearly the same.
        side = min(height, width) * job.size // RESIZED
        top, left = (height - side) // 2, (width - side) // 2
        return image[top : top + side, left : left + side]
    for _ in range(10):
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return image[top : top + rows, left : left + columns]
    return image


def _opencv_sample(path: str, job: Job) -> np.ndarray:
    import cv2

    cv2.setNumThreads(0)
    image = _crop(cv2.imread(path, cv2.IMREAD_COLOR_RGB), job)
    image = cv2.resize(image, (job.size, job.size), interpolation=cv2.INTER_AREA)
    is_flipped = not job.validation and random.random() < 0.5
    planes = np.stack(cv2.split(cv2.flip(image, 1) if is_flipped else image))
    if job.uint8:
        return planes
    values = planes.astype(np.float32)
    values -= MEAN[:, None, None]
    values *= 1 / STD[:, None, None]
    return values


def spdl(job: Job) -> Iterator[int]:
    from spdl.pipeline import PipelineBuilder

    def shuffled() -> Iterator[str]:
        while True:
            yield from random.sample(job.files, len(job.files))

    pipeline = (
        PipelineBuilder()
        .add_source(shuffled())
        .pipe(lambda path: _opencv_sample(path, job), concurrency=job.workers + 1)
        .aggregate(job.batch_size)
        .pipe(np.stack)
        .add_sink(4)
        .build(num_threads=job.workers + 1)
    )
    with pipeline.auto_stop():
        yield from map(len, pipeline)


def grain(job: Job, processes: bool) -> Iterator[int]:
    import grain

    samples = grain.MapDataset.source(job.files).shuffle(0).repeat()
    samples = samples.map(lambda path: _opencv_sample(path, job))
    reading = grain.ReadOptions(0, 0) if processes else grain.ReadOptions(job.workers, 500)
    batches = samples.to_iter_dataset(reading).batch(job.batch_size)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(job.workers, 2))
    return map(len, batches)


def dali(job: Job, hardware_share: float = 0.65) -> Iterator[int]:
    """On a GPU, `hardware_share` of the images go to its JPEG engines, and the rest to CUDA."""
    from nvidia.dali import fn, pipeline_def, types

    gpu, decoder = (0, "mixed") if job.device == "cuda" else (None, "cpu")

    @pipeline_def(batch_size=job.batch_size, num_threads=job.workers, device_id=gpu)
    def define() -> Any:
        data, labels = fn.readers.file(files=job.files, labels=job.labels, random_shuffle=True)
        output = (
            {"dtype": types.UINT8} if job.uint8 else {"mean": MEAN.tolist(), "std": STD.tolist()}
        )
        if job.validation:
            images = fn.decoders.image(data, device=decoder)
            images = fn.resize(images, resize_shorter=RESIZED, interp_type=types.INTERP_LINEAR)
            return fn.crop_mirror_normalize(images, crop=[job.size, job.size], **output), labels
        images = fn.decoders.image_random_crop(
            data,
            device=decoder,
            random_area=[0.08, 1],
            random_aspect_ratio=[3 / 4, 4 / 3],
            num_attempts=10,
            hw_decoder_load=hardware_share,
        )
        images = fn.resize(images, size=[job.size, job.size], interp_type=types.INTERP_LINEAR)
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **output), labels

    pipeline = define()
    while True:
        yield len(pipeline.run()[0])


def write_tar(job: Job, path: str) -> None:
    """The files as TurboLoader reads them. They repeat, so that an epoch seldom ends."""
    batches = 32 * job.batch_size // len(job.files)
    repeats = max(min(batches, 250_000_000 // sum(map(os.path.getsize, job.files))), 1)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT, dereference=True) as tar:
        for number, file in enumerate(job.files * repeats):
            tar.add(file, f"{number:08}.jpg")


def write_tbl(job: Job, tar: str, path: str) -> None:
    """TurboLoader's raw file. All its images have one size, a little above that of the crops."""
    import turboloader

    turboloader.preprocess_to_tbl(tar, path, image_size=RESIZED, num_workers=job.workers)


def turboloader(job: Job, path: str, antialias: bool = False) -> Iterator[int]:
    """From a tar of JPEG files or a raw file. It gives only floats, and has no centre crop."""
    import turboloader

    loader = turboloader.DataLoader(
        path,
        batch_size=job.batch_size,
        num_workers=job.workers,
        image_size=job.size,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        shuffle=True,
        train_aug=True,
        antialias=antialias,
        pin_memory=path.endswith(".tar"),  # Which reuses its buffers. A raw file would need CUDA.
    )
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield from (len(images) for images, _ in loader)


def write_ffcv(job: Job, path: str, mode: str) -> None:
    """FFCV's own file, as JPEGs of quality 90 or as raw pixels."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from PIL import Image

    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    writer = DatasetWriter(path, fields, page_size=1 << 26, num_workers=job.workers)
    writer.from_indexed_dataset(_Files(job, lambda file: Image.open(file).convert("RGB")))


def ffcv(job: Job, path: str, shift: int = 0) -> Iterator[int]:
    """With `shift`, whole images are moved by up to so many pixels, as is usual for CIFAR."""
    from ffcv import transforms
    from ffcv.fields.decoders import (
        IntDecoder,
        RandomResizedCropRGBImageDecoder,
        SimpleRGBImageDecoder,
    )
    from ffcv.loader import Loader, OrderOption

    image = [
        RandomResizedCropRGBImageDecoder((job.size, job.size)),
        transforms.RandomHorizontalFlip(),
    ]
    if shift:
        image[:1] = SimpleRGBImageDecoder(), transforms.RandomTranslate(shift)
    if not job.uint8:
        image.append(transforms.NormalizeImage(MEAN, STD, np.float32))
    loader = Loader(
        path,
        job.batch_size,
        num_workers=job.workers,
        order=OrderOption.RANDOM,
        os_cache=True,
        indices=np.arange(1_000_000) % len(job.files),
        pipelines={
            "image": [*image, transforms.ToTensor(), transforms.ToTorchImage()],
            "label": [IntDecoder(), transforms.ToTensor()],
        },
    )
    while True:
        yield from (len(labels) for _, labels in loader)
