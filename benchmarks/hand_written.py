"""What the hand-written parts gain over a library or plain code, on one core.

Each line gives the microseconds for one item, as the median of rounds that take turns.
"""

import argparse
import os
import pickle
import pickletools
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import numba
import numpy as np
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader._core.randomness import Rng
from anyloader._media.kernels import resize, simd
from anyloader._sources import unpickle
from anyloader._text.encoders import HuggingFace, WordByWord
from benchmarks import harness

SIZE, BATCH, ROUNDS = 224, 256, 3


def compare(title: str, items: int, contenders: Mapping[str, Callable[[], object]]) -> None:
    """The first contender is ours."""
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            runs[name].append((time.perf_counter() - start) / items * 1e6)
    medians = {name: statistics.median(each) for name, each in runs.items()}
    ours = next(iter(medians.values()))
    print(f"\n| {title} | Microseconds | Times ours |\n|---|---:|---:|")
    for name, median in medians.items():
        print(f"| {name} | {median:,.1f} | {median / ours:.2f} |")


def tokenizing(path: Path) -> None:
    """Each sentence comes once, in a shuffled order, and no word is remembered at the start."""
    lines = np.random.default_rng(0).permutation(np.array(path.read_text().splitlines(), object))
    model = al.tokenizer("google-bert/bert-base-uncased")._encoder.model

    def through(encoder: type[HuggingFace], size: int) -> Callable[[], None]:
        batches = [lines[start : start + size].tolist() for start in range(0, len(lines), size)]
        return lambda: deque(map(encoder(model).encode, batches), 0)

    for size in (BATCH, 1):
        contenders = {"Memory of words": WordByWord, "`tokenizers` alone": HuggingFace}
        title = f"A sentence, in batches of {size}"
        compare(title, len(lines), {name: through(each, size) for name, each in contenders.items()})


@numba.njit
def taps(side):
    """The first input of each output, and the weights from there on."""
    starts, weights = resize._taps((side, SIZE, 0, SIZE, 0), side, 1, True)
    return starts, resize._fixed_point(weights, 1)


@numba.njit
def plain_resize(image, tops, down, lefts, across):
    """The same integer arithmetic, in loops that Numba's own vectoriser handles as it can."""
    height, width, _ = image.shape
    half, rows = 1 << (simd.PRECISION - 1), image.reshape(height, 3 * width)
    out = np.empty((len(tops), len(lefts), 3), np.uint8)
    sums, line = np.empty(3 * width, np.int32), np.zeros(3 * (width + across.shape[1]), np.uint8)
    for y in range(len(tops)):
        sums[:] = half
        for tap in range(min(down.shape[1], height - tops[y])):
            row, weight = rows[tops[y] + tap], np.int32(down[y, tap])
            for i in range(3 * width):
                sums[i] += np.int32(row[i]) * weight
        for i in range(3 * width):
            line[i] = min(max(sums[i] >> simd.PRECISION, 0), 255)
        for x in range(len(lefts)):
            red = green = blue = half
            for tap in range(across.shape[1]):
                at, weight = np.uint64(3 * (lefts[x] + tap)), across[x, tap]
                red += line[at] * weight
                green += line[at + np.uint64(1)] * weight
                blue += line[at + np.uint64(2)] * weight
            for channel, total in enumerate((red, green, blue)):
                out[y, x, channel] = min(max(total >> simd.PRECISION, 0), 255)
    return out


def resizing(photos: list[np.ndarray]) -> None:
    """The crops of the main job, already decoded."""
    import cv2
    import torch
    from torch.nn.functional import interpolate

    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    crops = []
    for key, photo in enumerate(photos):
        top, left, height, width = T.RandomResizedCrop(SIZE).draw(Rng(key), *photo.shape[:2]).crop
        crops.append(photo[top : top + height, left : left + width].copy())
    images = [Image.fromarray(crop) for crop in crops]
    tensors = [torch.from_numpy(crop)[None].permute(0, 3, 1, 2) for crop in crops]

    def ours(crop: np.ndarray) -> np.ndarray:
        down, across = ((side, SIZE, 0, SIZE, 0) for side in crop.shape[:2])
        return resize.resize_across(
            resize.resize_down(crop[None], down, 1, True), across, 1, True, False
        )

    def plain(crop: np.ndarray) -> np.ndarray:
        return plain_resize(crop, *taps(crop.shape[0]), *taps(crop.shape[1]))

    assert np.array_equal(ours(crops[0])[0], plain(crops[0]))
    shape = SIZE, SIZE
    ways = {
        "SIMD intrinsics": (ours, crops),
        "Plain Numba, the same bytes": (plain, crops),
        "Pillow": (lambda image: image.resize(shape, Image.Resampling.BILINEAR), images),
        "torch": (lambda x: interpolate(x, shape, mode="bilinear", antialias=True), tensors),
        "OpenCV, INTER_AREA": (lambda x: cv2.resize(x, shape, interpolation=cv2.INTER_AREA), crops),
        "OpenCV, without antialiasing": (lambda x: cv2.resize(x, shape), crops),
    }
    contenders = {name: lambda way=way: deque(map(*way), 0) for name, way in ways.items()}
    compare(f"A crop resized to {SIZE}", len(crops), contenders)


def checking_pickles(photos: list[np.ndarray]) -> None:
    """VirTex's LMDB records, whose sizes are checked before they are unpickled."""
    records = [pickle.dumps((n, photo, ["A caption."] * 5)) for n, photo in enumerate(photos)]
    contenders = {
        "Our scan": lambda: deque(map(unpickle._check_sizes, records), 0),
        "`pickletools.genops`": lambda: [deque(pickletools.genops(each), 0) for each in records],
    }
    compare("An LMDB record checked", len(records), contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="an image folder")
    parser.add_argument("--sentences", type=Path, help="a text file with a sentence on each line")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # As in a worker.
    print(harness.machine())
    if options.sentences:
        tokenizing(options.sentences)
    if options.photos:
        folder = al.image_folder(options.photos)
        photos = [folder[index]["image"] for index in range(len(folder))]
        resizing(photos)
        checking_pickles(photos)


if __name__ == "__main__":
    main()
