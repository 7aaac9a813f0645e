"""Every source of images follows the same options, and so do its cache and its packs."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import anyloader as al
from tests.helpers import assert_same, augmented, encode, picture
from tests.media.test_image_colours import RGB, RGBA, heic_of, ramp, swapped_profile
from tests.media.test_images import oriented, pillow
from tests.png_files import png_of
from tests.tars import write_tar
from tests.tfds_data import write_examples

OPTIONS = {"exif": False, "background": "red", "color": "srgb", "value_range": (0, 4095)}
PHOTO = picture(160, 200)  # Large enough to be tiled.
ON_RED = Image.alpha_composite(Image.new("RGBA", RGB.shape[1::-1], "red"), Image.fromarray(RGBA))
# Each file, and its pixels under those options.
FILES = {
    "a.jpg": (
        encode(PHOTO, exif=oriented(6), icc_profile=swapped_profile()),
        pillow(encode(PHOTO))[..., ::-1],
    ),
    "b.png": (encode(RGBA, "PNG"), np.asarray(ON_RED)[..., :3]),
    "c.png": (png_of(ramp(4095, "u2"), 0, 16), ramp(4095, "u2", 3) >> 4),
    "d.heic": (heic_of(RGB), RGB),
}
CONTENTS = [content for content, _ in FILES.values()]


def paths(root):
    (root / "paths.csv").write_text("\n".join(["image", *FILES]))
    return al.table(root / "paths.csv", image_root=root / "images", **OPTIONS)


def parquet(root):
    pq.write_table(pa.table({"image": CONTENTS}), root / "bytes.parquet")
    return al.table(root / "bytes.parquet", **OPTIONS)


def coco(root):
    images = [{"id": number, "file_name": name} for number, name in enumerate(FILES)]
    captions = [{"id": each["id"], "image_id": each["id"], "caption": "x"} for each in images]
    (root / "coco.json").write_text(json.dumps({"images": images, "annotations": captions}))
    return al.coco_captions(root / "coco.json", root / "images", **OPTIONS)


SOURCES = {
    "image_folder": lambda root: al.image_folder(root / "images", **OPTIONS),
    "a table of paths": paths,
    "a table of bytes": parquet,
    "coco_captions": coco,
    "webdataset": lambda root: al.webdataset(
        write_tar(root / "0.tar", zip(FILES, CONTENTS, strict=True)), **OPTIONS
    ),
    "tfrecord": lambda root: al.tfrecord(
        write_examples(root / "0.tfrecord", [{"image": each} for each in CONTENTS]), **OPTIONS
    ),
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for name, content in zip(FILES, CONTENTS, strict=True):
        (tmp_path / "images" / name).write_bytes(content)
        os.utime(tmp_path / "images" / name, (1e9, 1e9))  # A new file would not be cached.
    return tmp_path


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_and_its_cache_follow_the_options(source, root):
    data = SOURCES[source](root)
    cached = data.cache(root / "cache")
    for each in (data, cached, cached):
        assert_same([each[n]["image"] for n in range(4)], [pixels for _, pixels in FILES.values()])


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("options", [OPTIONS, {"background": None, "value_range": "image"}])
def test_a_pack_gives_the_batches_of_its_source(options, raw, root):
    data = al.image_folder(root / "images", **options)
    al.pack(data, root / "pack", raw=raw, num_workers=0)
    packed, source = (
        list(al.Loader(augmented(each), 4, num_workers=0))
        for each in (al.webdataset(root / "pack"), data)
    )
    assert_same(packed, source)
