"""Whole ImageNet and diffusion pipelines, beside timm, torchvision v2 and albumentations."""

import os
import random
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader.recipes import imagenet
from benchmarks import harness, image_peers
from benchmarks.image_peers import Job

MEAN, STD = T.IMAGENET_MEAN, T.IMAGENET_STD
SIDE = 512  # Of diffusion's images, whose files are half as large again.


def pillow(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def loader(job: Job, load: Callable[[str], Any], mix: Any = None) -> Iterator[int]:
    """A stock torch loader, whose workers also `mix` the images and labels of each batch."""
    from torch.utils.data import DataLoader, RandomSampler, default_collate

    files = image_peers._Files(job, load)
    batches = DataLoader(
        files,
        job.batch_size,
        sampler=RandomSampler(files, num_samples=10**9),
        num_workers=job.workers,
        collate_fn=mix and (lambda rows: mix(*default_collate(rows))),
    )
    return (len(labels) for _, labels in batches)


def timm_mixing(part: str) -> Any:
    from timm.data import Mixup

    return Mixup(0.8, 1.0, label_smoothing=0.1) if part == "deit" else None


def with_timm(part: str, job: Job) -> Iterator[int]:
    from timm.data import create_transform

    options: dict[str, Any] = {"color_jitter": None}
    if part == "deit":
        options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
        options["interpolation"] = "bicubic"
    transform = create_transform(224, is_training=True, **options)
    return loader(job, lambda path: transform(pillow(path)), timm_mixing(part))


def with_torchvision(part: str, job: Job) -> Iterator[int]:
    """On tensors. Its RandAugment warps only bilinearly, so it gets one operation for timm's two
    at half the chance."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    flip, scale = v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)
    if part == "diffusion":
        resize = v2.Resize(SIDE, v2.InterpolationMode.LANCZOS)
        steps = v2.Compose(
            [resize, v2.RandomCrop(SIDE), flip, scale, v2.Normalize([0.5], [0.5], True)]
        )
        return loader(job, lambda path: (steps(decode_image(path, mode="RGB")), caption(path)))
    filter_ = Image.BICUBIC if part == "deit" else Image.BILINEAR
    steps = [
        v2.RandomResizedCrop(224, interpolation=filter_),
        flip,
        scale,
        v2.Normalize(MEAN, STD, True),
    ]
    if part == "deit":
        steps.insert(2, v2.RandAugment(1, 27, interpolation=Image.BILINEAR))
        steps.append(v2.RandomErasing(0.25, value="random", inplace=True))
    transform = v2.Compose(steps)
    return loader(job, lambda path: transform(decode_image(path, mode="RGB")), timm_mixing(part))


def with_albumentations(part: str, job: Job) -> Iterator[int]:
    """OpenCV's resizes do not antialias, and RandAugment is put together from the nearest parts."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2
    from albumentations.pytorch import ToTensorV2

    cv2.setNumThreads(0)
    filter_ = cv2.INTER_CUBIC if part == "deit" else cv2.INTER_LINEAR
    steps = [
        a.RandomResizedCrop((224, 224), interpolation=filter_),
        a.HorizontalFlip(),
        a.Normalize(),
    ]
    if part == "diffusion":
        resize = a.SmallestMaxSize(SIDE, interpolation=cv2.INTER_LANCZOS4)
        steps = [resize, a.RandomCrop(SIDE, SIDE), a.HorizontalFlip(), a.Normalize(0.5, 0.5)]
    elif part == "deit":
        moves = {"rotate": (-27, 27), "shear": (-15, 15), "translate_percent": (-0.4, 0.4)}
        warps = [a.Affine(**{k: v}, interpolation=filter_, fill=128) for k, v in moves.items()]
        choices = [*warps, *warps[1:], a.AutoContrast(), a.Equalize(), a.InvertImg(), a.Sharpen()]
        choices += [a.Posterize(1), a.Solarize(), a.Solarize(), a.ColorJitter(0, 0, 0.8, 0)]
        choices += [a.RandomBrightnessContrast(0.8, 0), a.RandomBrightnessContrast(0, 0.8)]
        steps[2:2] = a.OneOf(choices), a.OneOf(choices)
        steps.append(a.Erasing(fill="random", p=0.25))
    transform = a.Compose([*steps, ToTensorV2()])

    def load(path: str) -> Any:
        image = transform(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"]
        return (image, caption(path)) if part == "diffusion" else image

    return loader(job, load, timm_mixing(part))


def caption(path: str) -> str:
    return "" if random.random() < 0.1 else Path(path).with_suffix(".txt").read_text()


def classification(style: str, folder: str) -> al.Dataset:
    return imagenet(train=al.image_folder(folder), style=style, num_classes=1000).train


def diffusion(folder: str) -> al.Dataset:
    geometry = [T.Resize(SIDE, "lanczos"), T.RandomCrop(SIDE), T.RandomHorizontalFlip()]
    steps = T.SizeConditioning(geometry), T.Normalize(0.5, 0.5), T.ChannelsFirst()
    return al.paired_files(image=folder, text=folder).map(*steps, T.CaptionDropout(0.1))


def captioned(files: list[str], folder: str) -> list[str]:
    """Larger copies of some of the photos, with grain and a caption file each."""
    rng, copies = np.random.default_rng(0), []
    for number, file in enumerate(files[:: len(files) // 48 or 1]):
        large = T.Resize(SIDE * 3 // 2, "bicubic")(pillow(file))
        large = (large + rng.integers(-4, 5, (*large.shape[:2], 1))).clip(0, 255).astype(np.uint8)
        copies.append(f"{folder}/{number}.jpg")
        Image.fromarray(large).save(copies[-1], quality=92)
        Path(folder, f"{number}.txt").write_text(f"A photo of {Path(file).stem}.")
    return copies


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--jobs", default="", help="a pattern: torchvision, deit, diffusion")
    parser.set_defaults(rounds=2, seconds=3)
    options = parser.parse_args()

    source = al.image_folder(options.folder).source
    photos = [source.locate(i) for i in range(len(source))]
    for part in filter(partial(re.search, options.jobs), ("torchvision", "deit", "diffusion")):
        with tempfile.TemporaryDirectory() as scratch:
            peers = {"torchvision v2": with_torchvision, "albumentations": with_albumentations}
            if part == "diffusion":
                files, size, data = captioned(photos, scratch), 8, partial(diffusion, scratch)
            else:
                files, size, peers["timm"] = photos, 64, with_timm
                data = partial(classification, part, options.folder)
            job = Job(files, [0] * len(files), size, options.workers)
            ours = harness.everywhere(data, batch_size=size, num_workers=options.workers)
            theirs = {name: partial(peer, part, job) for name, peer in peers.items()}
            harness.compare(f"{part}, float32 batches of {size}", ours, theirs, options)


if __name__ == "__main__":
    main()
