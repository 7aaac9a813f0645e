"""Small and large images, other formats, validation and batches of 1 to 4,096, beside the peers.

The images are made from those of the given folder.
"""

import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from benchmarks import harness, image_peers
from benchmarks.images import main_job, turboloaders


class Case(NamedTuple):
    size: tuple[int, int]
    format: str
    files: int
    batch_size: int
    crop: int = 224
    validation: bool = False


CASES = {
    "32 px JPEG, batches of 4,096": Case((32, 32), "jpg", 4096, 4096, 32),
    "32 px JPEG, batches of 1": Case((32, 32), "jpg", 4096, 1, 32),
    "32 px PNG, batches of 256": Case((32, 32), "png", 4096, 256, 32),
    "500 px JPEG, batches of 1": Case((500, 375), "jpg", 256, 1),
    "500 px JPEG, validation, batches of 64": Case((500, 375), "jpg", 256, 64, validation=True),
    "500 px PNG, batches of 32": Case((500, 375), "png", 128, 32),
    "500 px WebP, batches of 32": Case((500, 375), "webp", 128, 32),
    "12 megapixel JPEG, batches of 8": Case((4000, 3000), "jpg", 32, 8),
}
IN_MEMORY = "32 px in memory, padded, cropped and flipped, batches of 256"


def write_images(photos: al.Dataset, root: Path, case: Case, options: Any) -> image_peers.Job:
    (root / "all").mkdir(parents=True)
    files = [str(root / f"all/{number}.{case.format}") for number in range(case.files)]
    for number, file in enumerate(files):
        if number < len(photos):
            Image.fromarray(photos[number]["image"]).resize(case.size).save(file, quality=90)
        else:
            Path(file).hardlink_to(files[number % len(photos)])
    labels = [0] * len(files)
    return image_peers.Job(
        files, labels, case.batch_size, options.workers, size=case.crop, validation=case.validation
    )


def validation_job(data: al.Dataset, size: int) -> al.Dataset:
    normalize = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)
    return data.map(T.Resize(image_peers.RESIZED), T.CenterCrop(size), normalize, T.ChannelsFirst())


def from_files(title: str, photos: al.Dataset, root: Path, options: Any) -> None:
    case = CASES[title]
    job = write_images(photos, root / "images", case, options)
    pipeline = validation_job if case.validation else main_job
    make = partial(pipeline, al.image_folder(root / "images"), size=job.size)
    peers = {
        "torch, decode_image, v2": partial(image_peers.tuned_torchvision, job),
        "Grain threads, OpenCV": partial(image_peers.grain, job, processes=False),
        "DALI (CPU)": partial(image_peers.dali, job),
    }
    if case.format == "jpg" and not case.validation:  # All that TurboLoader's fast path can do.
        peers |= turboloaders(job, root / "files.tar", options)
    ours = harness.everywhere(make, batch_size=job.batch_size, num_workers=options.workers)
    if job.batch_size * job.size**2 < 10_000:  # Handing over so small a batch outweighs making it.
        ours |= harness.everywhere(make, ", no workers", batch_size=job.batch_size, num_workers=0)
    harness.compare(title, ours, peers, options)


def from_memory(title: str, photos: al.Dataset, root: Path, options: Any) -> None:
    job = write_images(photos, root, Case((32, 32), "png", 4096, 256, 32), options)
    images = np.stack([np.asarray(Image.open(file)) for file in job.files])
    steps = T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()
    steps += T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD), T.ChannelsFirst()

    def make() -> al.Dataset:
        many = np.tile(images, (12, 1, 1, 1))
        return al.from_arrays({"image": many, "label": np.zeros(len(many), int)}).map(*steps)

    peers = {"FFCV, raw": partial(image_peers.ffcv, job, str(root / "beton"), shift=4)}
    if harness.is_chosen(peers, options):
        with suppress(ImportError):  # Reported when it is to run.
            harness.isolated(partial(image_peers.write_ffcv, job, str(root / "beton"), "raw"))
    ours = harness.everywhere(make, batch_size=job.batch_size, num_workers=options.workers)
    harness.compare(title, ours, peers, options)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder")
    parser.add_argument("--jobs", default="", help="a pattern for the jobs to run, such as PNG")
    parser.set_defaults(seconds=3)
    options = parser.parse_args()
    photos = al.image_folder(options.folder)
    for title in filter(re.compile(options.jobs).search, [IN_MEMORY, *CASES]):
        with tempfile.TemporaryDirectory() as scratch:
            (from_files if title in CASES else from_memory)(title, photos, Path(scratch), options)


if __name__ == "__main__":
    main()
