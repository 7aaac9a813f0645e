"""What mixing, weights and buckets cost, against the plain shuffle of the same samples."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import anyloader as al
from anyloader import transforms as T
from anyloader.transforms._image.buckets import ResizeToBucket
from benchmarks import harness
from benchmarks.images import main_job

PLAIN = "plain shuffle"
SHAPES = [(192, 256), (224, 224), (256, 192)]
_TURN_SECONDS = 0.05

Variants = dict[str, al.Dataset]


def orders(source: al.Dataset, job: Callable[[al.Dataset], al.Dataset]) -> Variants:
    """The same samples and transforms under each order. `source` is used as two datasets."""
    two = {"a": job(source), "b": job(source)}
    weights = {"a": 0.7, "b": 0.3}
    chances = 1 + np.random.default_rng(0).random(len(source))
    return {
        PLAIN: job(source),
        "mix": al.mix(two, weights),
        "mix_batches, size_proportional": al.mix_batches(two),
        "mix_batches, ratios": al.mix_batches(two, "ratios", sampling_ratios=weights),
        "Weighted": job(source).with_defaults(order=al.Weighted(chances)),
        "ClassBalanced": job(source).with_defaults(order=al.ClassBalanced()),
    }


def photos(folder: str) -> Variants:
    source = al.image_folder(folder)
    source = source.subset(np.arange(max(len(source), 6000)) % len(source))
    variants = orders(source, main_job)
    # With the plain job's crops, so that only the order differs.
    buckets = al.AspectBuckets(SHAPES)
    return variants | {
        "AspectBuckets": variants[PLAIN].with_defaults(order=buckets),
        "AspectBuckets over a mix": variants["mix"].with_defaults(order=buckets),
    }


def resized_photos(folder: str) -> Variants:
    """The same pixels out. Buckets crop less away, so they have more to decode and resize."""
    source = al.image_folder(folder)
    source = source.subset(np.arange(max(len(source), 6000)) % len(source))
    ending = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD), T.ChannelsFirst()
    shaped = source.map(ResizeToBucket(SHAPES), *ending)
    return {
        PLAIN: source.map(ResizeToBucket([(224, 224)]), *ending),
        "AspectBuckets": shaped.with_defaults(order=al.AspectBuckets()),
    }


def captions(folder: str) -> Variants:
    from tokenizers import Tokenizer, models, pre_tokenizers

    rng = np.random.default_rng(0)
    words = ["<pad>", "<unk>", *(f"w{number}" for number in range(5000))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(path := str(Path(folder, "tokenizer.json")))
    lengths = rng.lognormal(2.5, 0.6, 50_000).astype(int) + 1
    texts = [" ".join(words[n] for n in rng.integers(2, len(words), size)) for size in lengths]
    source = al.from_arrays({"text": texts, "label": rng.integers(0, 10, len(texts))})
    tokenize = T.Tokenize(path, 64, padding=[8, 16, 32])
    variants = orders(source, lambda data: data.map(tokenize))
    return variants | {"LengthBuckets": variants[PLAIN].with_defaults(order=al.LengthBuckets())}


def arrays() -> Variants:
    """The worst case: a batch is one copy, so that any work at all shows."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    source = al.from_arrays({"image": images, "label": rng.integers(0, 10, len(images))})
    buckets = al.LengthBuckets([2, 5, 9], sizes="label")
    return orders(source, lambda data: data) | {"buckets": source.with_defaults(order=buckets)}


def in_one_process(title: str, variants: Variants, batch_size: int, options: Any) -> None:
    """Processor time, in many short turns: a few percent do not show between separate runs."""
    settings = {"shuffle": True, "drop_last": True, "num_epochs": None, "num_workers": 0}
    streams = {
        name: iter(al.Loader(data, batch_size, **settings))
        for name, data in variants.items()
        if name == PLAIN or re.search(options.only, name)
    }
    for stream in streams.values():
        next(stream)
    rounds: dict[str, list[float]] = {name: [] for name in streams}
    for _ in range(options.rounds):
        rows, spent = dict.fromkeys(streams, 0), dict.fromkeys(streams, 0.0)
        while min(spent.values()) < options.seconds / 6:
            name, start = min(spent, key=spent.__getitem__), time.process_time()
            while (elapsed := time.process_time() - start) < _TURN_SECONDS:
                rows[name] += len(next(streams[name])["index"])
            spent[name] += elapsed
        for name in streams:
            rounds[name].append(rows[name] / spent[name])
    print(f"\n{title}, batches of {batch_size}, one process\n{harness.machine()}\n")
    print("| Order | Samples per CPU second | Of plain |\n|---|---:|---:|")
    for name, rates in rounds.items():
        ratio = statistics.median(np.divide(rates, rounds[PLAIN]))
        print(f"| {name} | {statistics.median(rates):,.0f} | {ratio:.3f} |")


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--jobs", default="photos,resized,captions,arrays,workers")
    parser.add_argument("--interface", default="NumPy", choices=("NumPy", "torch", "Grain"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            "photos": ("The main image job", partial(photos, options.folder), 64),
            "resized": ("Photos resized whole", partial(resized_photos, options.folder), 64),
            "captions": ("Tokenized captions", partial(captions, scratch), 256),
            "arrays": ("32x32 images in memory", arrays, 256),
        }
        for title, make, batch_size in (jobs[n] for n in options.jobs.split(",") if n in jobs):
            in_one_process(title, make(), batch_size, options)
    if "workers" in options.jobs:
        contenders = {
            name: harness.through(
                options.interface,
                lambda name=name: photos(options.folder)[name],
                batch_size=64,
                num_workers=options.workers,
            )
            for name in (PLAIN, "mix", "mix_batches, ratios", "AspectBuckets over a mix")
        }
        plain = {PLAIN: contenders.pop(PLAIN)}
        harness.compare(
            f"The main image job through {options.interface}", contenders, plain, options
        )


if __name__ == "__main__":
    main()
