"""Each augmentation beside torchvision's and albumentations', then SimCLR and DINO end to end."""

import os
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

import anyloader as al
from anyloader import transforms as T
from anyloader._core.kinds import NO_KINDS
from anyloader._core.randomness import Rng
from anyloader.sampler._plan import Cursor, Plan
from benchmarks import harness, image_peers

PARTS = ("operations", "SimCLR", "DINO")
SIZES = (32, 224, 1024)
PEERS = ("torchvision, Pillow", "torchvision, tensor", "albumentations")

# The same call makes ours and torchvision's. The second is albumentations' nearest equal.
OPERATIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any] | None]] = {
    "ColorJitter": (
        lambda t: t.ColorJitter(0.4, 0.4, 0.4, 0.1),
        lambda a: a.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1),
    ),
    "ColorJitter, hue alone": (
        lambda t: t.ColorJitter(hue=0.1),
        lambda a: a.ColorJitter(0, 0, 0, 0.1, p=1),
    ),
    "RandAugment": (lambda t: t.RandAugment(), None),
    "RandAugment, bilinear": (lambda t: t.RandAugment(interpolation=Image.BILINEAR), None),
    "RandomGrayscale": (lambda t: t.RandomGrayscale(1), lambda a: a.ToGray(p=1)),
    "RandomSolarize": (lambda t: t.RandomSolarize(128, 1), lambda a: a.Solarize((0.5, 0.5), p=1)),
    "GaussianBlur(13)": (
        lambda t: t.GaussianBlur(13),
        lambda a: a.GaussianBlur((13, 13), (0.1, 2), p=1),
    ),
    "RandomErasing": (lambda t: t.RandomErasing(1), lambda a: a.Erasing(p=1)),
    "RandomVerticalFlip": (lambda t: t.RandomVerticalFlip(1), lambda a: a.VerticalFlip(p=1)),
}


def microseconds(call: Callable[[], Any] | None, seconds: float) -> float | None:
    """Mean CPU time of a call, after a warm-up long enough to compile every kernel it draws."""
    if call is None:
        return None
    for budget, most in ((10 * seconds, 100), (seconds, 10**9)):
        start, calls = time.process_time(), 0
        while time.process_time() - start < budget and calls < most:
            call()
            calls += 1
    return (time.process_time() - start) / calls * 1e6


def per_image(name: str, image: np.ndarray) -> list[Callable[[], Any] | None]:
    """Calls that each make a finished new image: ours, then those of `PEERS`."""
    import albumentations
    import torch
    from torchvision.transforms import v2

    make, make_other = OPERATIONS[name]
    ours, theirs, keys = make(T), make(v2), count()
    other = make_other and make_other(albumentations)
    for key in range(100):
        ours.transform({"image": image[:8, :8]}, Rng(key))["image"].render()
    tensor = torch.from_numpy(image.transpose(2, 0, 1).copy())
    return [
        lambda: ours.transform({"image": image}, Rng(next(keys)))["image"].render(),
        partial(theirs, Image.fromarray(image)),
        partial(theirs, tensor),
        other and (lambda: np.ascontiguousarray(other(image=image)["image"])),
    ]


def per_batch(name: str, image: np.ndarray, rows: int) -> list[Callable[[], Any] | None]:
    """The same for mixing a batch of float32 images."""
    import torch
    from torchvision.transforms import v2

    images = np.repeat(image.transpose(2, 0, 1)[None].astype(np.float32), rows, 0)
    labels, steps = np.arange(rows), count()
    stage = getattr(T, name)(num_classes=1000)._batch_stage()

    def ours() -> None:
        at = Cursor(0, next(steps))
        plan = Plan(0, at, labels, rows, {}, at, None)
        step = SimpleNamespace(rows=labels, plan=plan, kinds=NO_KINDS)
        stage.finish({"image": images, "label": labels}, step)

    ours()
    tensors = torch.from_numpy(images.copy()), torch.from_numpy(labels)
    return [ours, None, partial(getattr(v2, name)(num_classes=1000), *tensors), None]


def time_operations(file: str, seconds: float) -> list[str]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import cv2
    import torch

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    lines = [f"| Operation | Side | anyloader | {' | '.join(PEERS)} |", "|---|" + "---:|" * 5]
    for name in (*OPERATIONS, "MixUp", "CutMix"):
        for side in SIZES:
            image = np.array(Image.open(file).convert("RGB").resize((side, side)))
            rows = 1 if name in OPERATIONS else 16 if side > 500 else 64
            calls = per_image(name, image) if name in OPERATIONS else per_batch(name, image, rows)
            ours, *peers = (microseconds(call, seconds) for call in calls)
            cells = (f"{each / rows:,.0f} ({each / ours:.1f}x)" if each else "" for each in peers)
            lines.append(f"| {name} | {side} | {ours / rows:,.1f} | {' | '.join(cells)} |")
    return lines


def views(method: str, t: Any, blur: Callable[[int], Any]) -> dict[str, list[Any]]:
    """The published pipelines up to normalisation, from our transforms or torchvision's."""

    def view(side: int, scale: tuple[float, float], blurred: float, *more: Any) -> list[Any]:
        simclr = method == "SimCLR"
        jitter = t.ColorJitter(0.8, 0.8, 0.8, 0.2) if simclr else t.ColorJitter(0.4, 0.4, 0.2, 0.1)
        filter_ = Image.BILINEAR if simclr else Image.BICUBIC
        return [
            t.RandomResizedCrop(side, scale, interpolation=filter_),
            t.RandomHorizontalFlip(),
            t.RandomApply([jitter], 0.8),
            t.RandomGrayscale(0.2),
            t.RandomApply([blur(23)], blurred),
            *more,
        ]

    if method == "SimCLR":
        return {name: view(224, (0.08, 1), 0.5) for name in ("first", "second")}
    return {
        "global0": view(224, (0.4, 1), 1),
        "global1": view(224, (0.4, 1), 0.1, t.RandomSolarize(128, 0.2)),
        **{f"local{i}": view(96, (0.05, 0.4), 0.5) for i in range(8)},
    }


def our_pipeline(method: str, folder: str) -> al.Dataset:
    finish = [T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD), T.ChannelsFirst()]
    steps = {name: [*each, *finish] for name, each in views(method, T, T.GaussianBlur).items()}
    return al.image_folder(folder).map(T.Views(steps))


def torch_pipeline(method: str, job: image_peers.Job, tensors: bool) -> Iterator[int]:
    """On tensors with torchvision's blur, or on Pillow images with its own, as DINO has it."""
    import torch
    from torchvision import transforms as v1
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    def pillow_blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    if tensors:
        steps, scale = views(method, v2, v2.GaussianBlur), v2.ToDtype(torch.float32, scale=True)
    else:
        steps, scale = views(method, v1, lambda _: pillow_blur), v1.ToTensor()
    t = v2 if tensors else v1
    normalize = t.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD, inplace=True)
    pipelines = [t.Compose([*each, scale, normalize]) for each in steps.values()]

    def load(path: str) -> list[Any]:
        image = decode_image(path, mode="RGB") if tensors else Image.open(path).convert("RGB")
        return [each(image) for each in pipelines]

    return image_peers._torch_loader(job, load)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.set_defaults(rounds=2, seconds=3)
    options = parser.parse_args()

    source = al.image_folder(options.folder).source
    files, labels = [source.locate(i) for i in range(len(source))], source.labels.tolist()
    job = image_peers.Job(files, labels, options.batch_size, options.workers)
    for part in options.parts:
        if part == "operations":
            lines = harness.isolated(partial(time_operations, files[0], options.seconds / 30))
            print(f"\nMicroseconds for each image, on one core\n{harness.machine()}\n")
            print("\n".join(lines))
            continue
        peers = {
            "torch, Pillow, torchvision": partial(torch_pipeline, part, job, tensors=False),
            "torch, decode_image, v2": partial(torch_pipeline, part, job, tensors=True),
        }
        data = partial(our_pipeline, part, options.folder)
        ours = harness.everywhere(data, batch_size=options.batch_size, num_workers=options.workers)
        title = f"{part}: {len(files)} images, float32 batches of {options.batch_size}"
        harness.compare(title, ours, peers, options)


if __name__ == "__main__":
    main()
