"""Pipelines as users of the release wrote them, with its public names alone.

Each case makes a dataset from the files in the current folder. A loader shuffles it in batches of
four, unless the dataset carries other arguments.
"""

import hashlib
import random
from itertools import islice

import numpy as np

import anyloader as al
from anyloader import recipes
from anyloader import transforms as T

STEPS = 6
NORMALIZE = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)
SMALL_CLIPS = {"frames": 4, "jitter": (16, 20), "crop_size": 16, "test_crop_size": 16}
SMALL_CLIPS |= {"global_batch_size": 2}


class Squares:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index**2, random.random(), np.random.randint(1000)


class NamedSquares(Squares):
    def identity(self):
        return "squares of 2024"


class WarmUp(al.Strategy):
    def choose(self, menu, epoch):
        return (np.arange(menu.steps) + epoch) % len(menu.names)


def cropped(data):
    return data.map(T.RandomResizedCrop(12), T.RandomHorizontalFlip())


def clips(data):
    return data.map(T.SampleClip(4, 2, times="times"), T.RandomShortSide(16, 20), T.RandomCrop(16))


def segments(data):
    return data.map(T.SampleSegments(3), T.RandomCrop(16))


def captioned(data):
    return cropped(data).map(T.RandomCaption())


def photos(*steps):
    return al.image_folder("photos").map(*steps)


def squares(*steps):
    return photos(T.Resize((16, 16)), *steps)


def numbers(count):
    return al.from_arrays({"x": np.arange(count), "label": np.arange(count) ** 2 % 5})


def pairs(paths, **options):
    return cropped(al.table(paths, "photos", **options))


def prepared(file_format, split):
    return cropped(al.tfds("toy", split, data_dir=f"tfds/{file_format}"))


def texts():
    tokenize = T.Tokenize(al.tokenizer("tokenizer.json"), 24, padding=(18, 24), lengths="length")
    return al.table("tables/plain.csv", columns=["text"]).map(tokenize)


def people():
    data = al.ava("frames/films.csv", ground_truth="frames/boxes.csv")
    moves = T.RandomShortSide(18, 22), T.RandomCrop(16), T.RandomHorizontalFlip(), T.ClipBoxes()
    layout = T.PadBoxes(3, boxes=("boxes", "ori_boxes"), per_box=("label", "metadata"))
    return data.map(T.KeyframeClip(4, 2), *moves, layout)


def annotated():
    pixels = (np.arange(9 * 20 * 24 * 3) * 37 % 251).astype(np.uint8).reshape(9, 20, 24, 3)
    boxes = np.tile(np.float32([[2, 3, 15, 18]]), (9, 1, 1))
    return al.from_arrays({"image": pixels, "mask": pixels[..., 0] // 50, "boxes": boxes})


def ordered(data, order, **options):
    return data.with_defaults(order=order, **options)


def two():
    return {"a": numbers(13), "b": cropped(photos())}


def two_alike():
    """Their labels name different classes, so this takes the changelog's upgrade step."""
    other = cropped(al.image_folder("numbered")).map(lambda label: label, field="label")
    return {"a": cropped(photos()), "b": other}


def clip(**options):
    sizes = {"image_size": 12, "context_length": 24, "micro_batch_size": 2, "global_batch_size": 8}
    shards = "nemo/{000..001}.tar"
    return recipes.clip(shards, shards, tokenizer="tokenizer.json", **sizes, **options)


def captioning(root, **options):
    sizes = {"global_batch_size": 4, "image_size": 12}
    return recipes.captioning(root, tokenizer="tokenizer.json", **sizes, **options).train


def retrieval():
    files = ["albef/train.json"], ["albef/test.json"], "albef"
    options = {"batch_size": 4, "image_size": 12, "padding": "longest"}  # That was the default.
    return recipes.retrieval(*files, tokenizer="tokenizer.json", **options)


def add_noise(sample, rng):
    return sample | {"noise": rng.integers(1000, size=2)}


SOURCES = {
    "folder": lambda: cropped(photos()),
    "folder_of_numbers": lambda: cropped(al.image_folder("numbered")),
    "folder_without_classes": lambda: cropped(al.image_folder("flat")),
    "folder_beside_train": lambda: cropped(al.image_folder("splits/val")),
    # The release sorted these names as they are spelled, and not in one Unicode form.
    "folder_with_odd_names": lambda: cropped(
        al.image_folder("odd", ["Zebra", "a b", "cafe\u0301s", "caf\u00e9"])
    ),
    "folder_with_given_classes": lambda: cropped(al.image_folder("photos", ["cat", "bee", "ant"])),
    "arrays": lambda: al.from_arrays({"x": np.arange(11) / 2, "a": {"name": list("abcdefghijk")}}),
    "arrays_long": lambda: numbers(100_000),
    "wrap": lambda: al.wrap(Squares(), fields=("square", "python", "numpy")),
    "wrap_with_identity": lambda: al.wrap(NamedSquares(), fields=("square", "python", "numpy")),
    "csv": lambda: pairs("tables/plain.csv"),
    "csv_from_excel": lambda: pairs("tables/excel.csv"),
    "csv_quoted": lambda: pairs("tables/quoted.csv"),
    "csv_titled": lambda: pairs("tables/titled.csv", skip_lines=2),
    "csv_headless": lambda: pairs("tables/headless.csv", names=["image", "text", "a", "b", "c"]),
    "csv_some_columns": lambda: pairs(
        "tables/plain.csv", columns=["image", "label"], types={"label": str}
    ),
    "csv_filled": lambda: al.table("tables/gaps.csv", fill={"votes": 0}),
    "csv_long": lambda: al.table("tables/long.csv"),
    "csv_long_quoted": lambda: al.table("tables/long_quoted.csv"),
    "tsv": lambda: pairs("tables/plain.tsv"),
    "json": lambda: pairs("tables/array.json"),
    "json_long": lambda: al.table("tables/long.json"),
    "jsonl": lambda: pairs("tables/lines.jsonl"),
    "jsonl_nested": lambda: al.table("tables/nested.jsonl"),
    "jsonl_long": lambda: al.table("tables/long.jsonl"),
    "table_folder": lambda: pairs("tables/parts"),
    "parquet_of_paths": lambda: pairs("tables/paths.parquet"),
    "parquet_of_images": lambda: pairs("tables/train-*.parquet"),
    "coco": lambda: captioned(al.coco_captions("unsorted.json", "photos")),
    "lmdb": lambda: captioned(al.lmdb("virtex/serialized_train.lmdb")),
    "lmdb_share": lambda: captioned(al.lmdb("virtex/serialized_train.lmdb", 70, seed=3)),
    "tfds_tfrecord": lambda: prepared("tfrecord", "train"),
    "tfds_array_record": lambda: prepared("array_record", "train[25%:]+test"),
    "tfds_parquet": lambda: prepared("parquet", "all"),
    "webdataset": lambda: cropped(al.webdataset("shards/{0..1}.tar")),
    "webdataset_fields": lambda: al.webdataset("shards", ["__key__", "label"]),
    "webdataset_indexed": lambda: cropped(
        al.webdataset("indexed", index="indexed/anyloader.index")
    ),
    "pack": lambda: cropped(al.webdataset("packs/photos")),
    "pack_raw": lambda: cropped(al.webdataset("packs/raw")),
    "pack_of_shards": lambda: cropped(al.webdataset("packs/shards")),
    "pack_of_videos": lambda: clips(al.webdataset("packs/videos")),
    "video_list": lambda: clips(al.video_list("videos/val.csv")),
    "video_list_of_names": lambda: clips(al.video_list("videos/named.txt")),
    "video_list_without_labels": lambda: clips(al.video_list("videos/bare.txt")),
    "video_list_with_header": lambda: clips(al.video_list("videos/headed.csv")),
    "frame_list": lambda: segments(al.frame_list("frames/train.csv", num_classes=4)),
    "something_something": lambda: segments(
        al.something_something(
            "frames/something-something-v2-train.json",
            "frames/something-something-v2-labels.json",
            "frames/train.csv",
        )
    ),
    "ava": people,
    "video_views": lambda: al.video_views(
        al.video_list("videos/test.csv").map(T.SampleClip(2, 2, position="view"), T.ViewCrop(24)),
        views=2,
    ).with_defaults(shuffle=False),
    "subset_of_rows": lambda: cropped(photos().subset([9, 1, 4, 4, 7])),
    "subset_of_a_slice": lambda: cropped(photos()).subset(slice(1, None, 2)),
    "subset_of_a_share": lambda: cropped(photos().subset(fraction=0.7, seed=2)),
    "concat": lambda: al.concat([cropped(photos()), photos(T.RandomCrop(12)).subset([0, 5])]),
    "select_and_rename": lambda: pairs("tables/plain.csv").select("image", "id").rename(id="name"),
}

RECIPES = {
    "retrieval": lambda: retrieval().train,
    "retrieval_texts": lambda: retrieval().test_texts,
    "clip": lambda: clip().train,
    "clip_padded": lambda: clip(drop_last=False).train,
    "clip_val": lambda: clip().val,
    "captioning_coco": lambda: captioning("coco"),
    "captioning_lmdb": lambda: captioning("virtex", percentage=90, subset_seed=1),
    "kinetics": lambda: (
        recipes.kinetics("videos", model="slowfast", alpha=2, rate=2, **SMALL_CLIPS).train
    ),
    "kinetics_test": lambda: recipes.kinetics("videos", rate=2, views=2, **SMALL_CLIPS).test,
    "something_something_recipe": lambda: (
        recipes.something_something("frames", **SMALL_CLIPS).train
    ),
    "ava_recipe": lambda: (
        recipes.ava(
            "frames", train_frames="frames/films.csv", train_boxes="frames/boxes.csv", **SMALL_CLIPS
        ).train
    ),
    "config": lambda: al.from_config("config.yaml").train,
}

ORDERS = {
    "plain": lambda: cropped(photos()).with_defaults(shuffle=False),
    "seeded": lambda: cropped(photos()).with_defaults(seed=1234),
    "padded": lambda: numbers(11).with_defaults(last_batch="pad"),
    "dropped": lambda: numbers(11).with_defaults(drop_last=True),
    "several_epochs": lambda: numbers(7).with_defaults(num_epochs=3),
    "endless": lambda: numbers(7).with_defaults(num_epochs=None),
    "weighted": lambda: ordered(cropped(photos()), al.Weighted(np.arange(11.0), epoch_size=14)),
    "weighted_by_field": lambda: ordered(numbers(13), al.Weighted("x")),
    "class_balanced": lambda: ordered(numbers(13), al.ClassBalanced(power=0.5)),
    "length_buckets": lambda: ordered(texts(), al.LengthBuckets()),
    "length_buckets_scaled": lambda: ordered(
        numbers(30), al.LengthBuckets((8, 32), sizes="x", scale_batch=True), drop_last=True
    ),
    "aspect_buckets": lambda: ordered(
        photos(T.ResizeToBucket([(16, 8), (8, 16)], crop="random")), al.AspectBuckets()
    ),
    "aspect_buckets_balanced": lambda: ordered(
        photos(T.ResizeToBucket([(16, 8), (8, 16)])), al.AspectBuckets(within=al.ClassBalanced())
    ),
    "multigrid": lambda: ordered(
        clips(al.video_list("videos/train.csv")), al.Multigrid(16, 4), batch_size=1
    ),
    "multigrid_long": lambda: ordered(
        clips(al.video_list("videos/train.csv")),
        al.Multigrid(16, 4, short_cycle=False, long_cycle=True, epochs=8, lr_steps=[0, 6]),
        batch_size=1,
    ),
    "shard_local": lambda: ordered(al.webdataset("shards", ["label"]), al.ShardLocal()),
    "shard_local_runs": lambda: ordered(numbers(90), al.ShardLocal(2, streams=4, run_length=5)),
    "mix": lambda: al.mix(two_alike()),
    "mix_weighted": lambda: al.mix(two_alike(), {"a": 0.3, "b": 0.7}, epoch_size=10),
    "mix_in_order": lambda: al.mix(two_alike(), {"a": 1, "b": 2}).with_defaults(shuffle=False),
    "mix_balanced": lambda: ordered(al.mix(two_alike(), {"a": 1, "b": 2}), al.ClassBalanced()),
    "size_proportional": lambda: al.mix_batches(two()),
    "constant": lambda: al.mix_batches(two(), "constant", idx="b"),
    "round_robin": lambda: al.mix_batches(two(), "round_robin", start_idx=1),
    "random": lambda: al.mix_batches(two(), "random", steps_per_epoch=4),
    "ratios": lambda: al.mix_batches(two(), "ratios", sampling_ratios={"a": 1, "b": 3}),
    "own_strategy": lambda: al.mix_batches(two(), WarmUp(), steps_per_epoch=3),
}

BOTH = ("image", "mask")
TRANSFORMS = {
    "main_job": lambda: cropped(photos()).map(NORMALIZE, T.ChannelsFirst()),
    "evaluation": lambda: photos(T.Resize(18), T.CenterCrop(16), NORMALIZE, T.ChannelsFirst()),
    "bicubic": lambda: photos(T.RandomResizedCrop((40, 24), (0.5, 1), interpolation="bicubic")),
    "crop_and_flips": lambda: photos(
        T.RandomCrop(16, padding=3, padding_mode="reflect"),
        T.RandomVerticalFlip(),
        T.RandomHorizontalFlip(),
        T.RandomHorizontalFlip(0.2),
    ),
    "color_jitter": lambda: squares(T.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    "grey_and_solarize": lambda: squares(T.RandomGrayscale(0.5), T.RandomSolarize(128)),
    "blur": lambda: squares(T.GaussianBlur(5)),
    "rand_augment": lambda: squares(T.RandAugment(4, interpolation="bilinear")),
    "trivial_augment": lambda: squares(T.TrivialAugmentWide()),
    "erasing": lambda: squares(T.RandomErasing(), NORMALIZE, T.RandomErasing(value="random")),
    "apply_and_choice": lambda: squares(
        T.RandomApply([T.RandomSolarize(100), T.RandomVerticalFlip()]),
        T.RandomChoice([T.RandomGrayscale(), [T.ColorJitter(0.5), T.ReverseChannels()]], [1, 2]),
    ),
    "views": lambda: photos(
        T.Views({"big": [T.RandomResizedCrop(16), NORMALIZE], "small": T.RandomResizedCrop(8)})
    ),
    "mixup": lambda: squares(T.MixUp(alpha=0.4, num_classes=3)),
    "cutmix": lambda: squares(T.CutMix(num_classes=3), NORMALIZE),
    "mixup_or_cutmix": lambda: squares(
        NORMALIZE, T.RandomChoice([T.MixUp(num_classes=3), T.CutMix(num_classes=3)])
    ),
    "mask": lambda: (
        annotated()
        .select(*BOTH)
        .map(T.RandomResizedCrop(12, field=BOTH), T.RandAugment(field=BOTH, mask_fill=255))
    ),
    "boxes": lambda: cropped(annotated().select("image", "boxes")),
    "flip_with_text": lambda: pairs("tables/plain.csv").map(T.RandomHorizontalFlipWithText()),
    "random_map": lambda: cropped(photos()).random_map(add_noise).random_map(add_noise),
    "global_generators": lambda: numbers(9).map(
        lambda sample: sample | {"python": random.random(), "numpy": np.random.rand()}
    ),
}

CASES = SOURCES | RECIPES | ORDERS | TRANSFORMS

# Each pack's folder, the case that opens it, the data that went into it, and its settings.
PACKS = {
    "photos": ("pack", photos, {"shard_bytes": 20_000}),
    "raw": ("pack_raw", lambda: al.image_folder("numbered"), {"raw": True}),
    "shards": ("pack_of_shards", lambda: al.webdataset("shards"), {}),
    "videos": ("pack_of_videos", lambda: al.video_list("videos/val.csv"), {}),
}


def open_loader(data, **options):
    carried = "batch_size" in data.defaults or "global_batch_size" in data.defaults
    usual = {} if carried else {"batch_size": 4}
    usual |= {} if "shuffle" in data.defaults else {"shuffle": True}
    return al.Loader(data, **usual | {"num_workers": 0} | options)


def batches_of(loader):
    """Its batches, through one epoch after another."""
    while True:
        yield from loader


def flattened(value, path=""):
    """The name and content of each array or list of plain values in a batch."""
    if isinstance(value, list) and isinstance(value[0], dict | np.ndarray):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from flattened(inner, f"{path}.{name}" if path else name)
    else:
        yield path, value


def describe(batches):
    """The rows of the next batches, and for each field its first form and a digest of all."""
    rows, forms, digests = [], {}, {}
    for batch in islice(batches, STEPS):
        rows.append(" ".join(map(str, batch["index"].tolist())))
        for name, value in flattened(batch):
            if isinstance(value, np.ndarray):
                form, content = f"{value.dtype} {value.shape}", value.tobytes()
            else:
                form, content = type(value).__name__, ascii(value).encode()
            forms.setdefault(name, form)
            digests.setdefault(name, hashlib.sha256()).update(form.encode() + content)
    fields = {name: f"{forms[name]} {each.hexdigest()[:16]}" for name, each in digests.items()}
    return {"rows": rows, "fields": fields}
