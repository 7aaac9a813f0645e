"""Tiny datasets in the files that ALBEF, NeMo CLIP and VirTex read."""

import io
import json
import pickle
import tarfile

import lmdb
import numpy as np
from PIL import Image

from tests.helpers import encode, picture


def photo(number):
    return encode(picture(30 + number % 7, 44 - number % 5, seed=number))


def write_albef(root, train, test=()):
    """`train` has (image_id, caption) pairs, and `test` a list of captions for each image."""
    for number in range(max(len(train), len(test))):
        (root / f"{number}.jpg").write_bytes(photo(number))
    rows = [{"image": f"{n}.jpg", "caption": c, "image_id": i} for n, (i, c) in enumerate(train)]
    (root / "train.json").write_text(json.dumps(rows))
    rows = [{"image": f"{n}.jpg", "caption": captions} for n, captions in enumerate(test)]
    (root / "test.json").write_text(json.dumps(rows))


def write_shards(root, sizes, caption="{}".format, kind="jpg"):
    """000.tar, 001.tar, ... of these sizes. Sample n has the text `caption(n)`."""
    numbers = iter(range(sum(sizes)))
    for shard, size in enumerate(sizes):
        with tarfile.open(root / f"{shard:03}.tar", "w") as archive:
            for _, number in zip(range(size), numbers, strict=False):
                parts = {kind: photo(number), "txt": caption(number).encode(), "pkl": b"cos\n_\n."}
                for extension, data in parts.items():
                    member = tarfile.TarInfo(f"{number}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return f"{root}/*.tar"


def write_coco(root, split, captions):
    """Image n has the id 10 + n and the list captions[n]."""
    (root / f"{split}2017").mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    images = [{"id": 10 + n, "file_name": f"{10 + n:012}.jpg"} for n in range(len(captions))]
    for number, image in enumerate(images):
        (root / f"{split}2017" / image["file_name"]).write_bytes(photo(number))
    notes = [{"image_id": 10 + n, "caption": c} for n, own in enumerate(captions) for c in own]
    path = root / "annotations" / f"captions_{split}2017.json"
    path.write_text(json.dumps({"images": images, "annotations": notes}))


def write_virtex_lmdb(root, split, captions):
    """The records that `write_coco` gives."""
    root.mkdir(exist_ok=True)
    packed = lmdb.open(str(root / f"serialized_{split}.lmdb"), 1 << 24, subdir=False)
    with packed, packed.begin(write=True) as transaction:
        for number, own in enumerate(captions):
            image = np.asarray(Image.open(io.BytesIO(photo(number))))
            transaction.put(b"%d" % number, pickle.dumps((10 + number, image, own)))
