"""Each image-text recipe, and text alone, against the same pipeline written the original's way."""

import io
import json
import pickle
import random
import re
import tarfile
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import lmdb
import numpy as np
from PIL import Image

import anyloader as al
import anyloader.recipes as recipes
from benchmarks import harness, recipe_peers
from benchmarks.recipe_peers import Job

IMAGES, SHARDS, TEST_IMAGES = 300, 4, 5000  # Each image has five captions, as in COCO.
_PHRASES = (
    *("on the left of the frame", "next to a man's red/blue T-shirt", "in bright sunlight"),
    *("seen from above", "beside a busy street", "with two people watching", "at night"),
)


def prepare(folder: str, root: Path) -> None:
    """The images of `folder`, captioned from their names, in each system's own files."""
    source, rng = al.image_folder(folder).source, random.Random(0)
    files = [Path(source.locate(i)) for i in range(0, len(source), len(source) // IMAGES or 1)]

    def captions(file: Path) -> list[str]:
        name = file.stem.replace("_", " ")
        return [f"A {name} {', '.join(rng.sample(_PHRASES, 2))}." for _ in range(5)]

    train = [
        {"image": str(file), "caption": text, "image_id": str(file)}
        for file in files
        for text in captions(file)
    ]
    test = [{"image": str(f), "caption": captions(f)} for f in rng.choices(files, k=TEST_IMAGES)]
    (root / "train.json").write_text(json.dumps(train))
    (root / "test.json").write_text(json.dumps(test))
    lines = [json.dumps({"text": text}) for record in test for text in record["caption"]]
    (root / "texts.jsonl").write_text("\n".join(lines))
    texts = [record["caption"].lower() for record in train]
    al.train_sentencepiece(texts, root / "captions.model", hard_vocab_limit=False)
    for number in range(SHARDS):
        with tarfile.open(root / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for key, file in enumerate(files[number::SHARDS]):
                for kind, data in (("jpg", file.read_bytes()), ("txt", captions(file)[0].encode())):
                    member = tarfile.TarInfo(f"{number}-{key}.{kind}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))
    packed = lmdb.open(str(root / "serialized_train.lmdb"), 1 << 34, subdir=False, sync=False)
    with packed, packed.begin(write=True) as transaction:
        for key, file in enumerate(files):
            image = Image.open(file).convert("RGB")
            image.thumbnail((640, 640))  # COCO's largest.
            transaction.put(b"%d" % key, pickle.dumps((key, np.asarray(image), captions(file))))


def retrieval(job: Job) -> al.Dataset:
    return recipes.retrieval(job.root / "train.json", tokenizer=job.tokenizer).train


def clip(job: Job) -> al.Dataset:
    return recipes.clip(f"{job.root}/*.tar", tokenizer=job.tokenizer).train


def captioning(job: Job) -> al.Dataset:
    return recipes.captioning(job.root, tokenizer=job.root / "captions.model").train


def texts_at_each_step(job: Job) -> al.Dataset:
    tokenize = recipes.retrieval(tokenizer=job.tokenizer).tokenize
    return al.table(job.root / "texts.jsonl").map(tokenize)


def texts_once(job: Job) -> al.Dataset:
    return recipes.retrieval(test_files=job.root / "test.json", tokenizer=job.tokenizer).test_texts


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--jobs", default="", help="a pattern: retrieval, clip, captioning, text")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--text-batch-size", type=int, default=256)
    parser.set_defaults(seconds=2.5, rounds=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.folder, Path(scratch))
        job = Job(Path(scratch), options.tokenizer, options.batch_size, options.workers)
        for data, label, peer in (
            (retrieval, "torch, Pillow, torchvision", recipe_peers.albef),
            (clip, "webdataset, Pillow, torchvision", recipe_peers.nemo),
            (captioning, "torch, LMDB, albumentations", recipe_peers.virtex),
        ):
            if re.search(options.jobs, data.__name__):
                settings = {"batch_size": job.batch_size, "num_workers": job.workers}
                ours = harness.everywhere(partial(data, job), **settings)
                title = f"{data.__name__}, training batches of {job.batch_size}"
                harness.compare(title, ours, {label: partial(peer, job)}, options)
        if re.search(options.jobs, "text"):
            compare_texts(replace(job, batch_size=options.text_batch_size), options)


def compare_texts(job: Job, options: object) -> None:
    data, size = partial(texts_at_each_step, job), job.batch_size
    ours = harness.everywhere(data, batch_size=size, num_workers=job.workers)
    ours["anyloader torch, in place"] = harness.through("torch", data, batch_size=size)
    ours["anyloader torch, tokenized once"] = harness.through(
        "torch", partial(texts_once, job), batch_size=size
    )
    peers = {
        f"torch, {library}": partial(recipe_peers.albef_texts, job, library)
        for library in ("transformers", "tokenizers")
    }
    harness.compare(f"Text alone, batches of {job.batch_size}", ours, peers, options)


if __name__ == "__main__":
    main()
