import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from tests.chat_helpers import write_llava
from tests.video_helpers import write_video

OWNERS = [1, 2, 2, 4, 5, 5]


def read_as(form, path):
    rows, folder = json.loads(path.read_text()), path.parent
    files = [[(folder / n).read_bytes() for n in np.ravel(row.get("image", []))] for row in rows]
    if form == "parquet":
        images = [[{"bytes": data, "path": None} for data in each] for each in files]
        columns = {"images": images, "conversations": [row["conversations"] for row in rows]}
        pq.write_table(pa.table(columns), path := folder / "rows.parquet")
    elif form == "tar":
        with tarfile.open(folder / "rows.tar", "w") as tar:
            for n, each in enumerate(files):
                for name, data in [("json", b"{}"), *((f"{k}.png", d) for k, d in enumerate(each))]:
                    (member := tarfile.TarInfo(f"{n}.{name}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return al.webdataset(folder / "rows.tar").rename(images="image")
    return al.table(path)


@pytest.mark.parametrize("form", ["json", "parquet", "tar"])
def test_a_sample_has_no_image_one_or_several(form, tmp_path):
    data = read_as(form, write_llava(tmp_path, 6)).select("image")
    assert [len(sample["image"]) for sample in data] == [0, 1, 2] * 2
    data = data.map(T.RandomResizedCrop(6), T.ChannelsFirst())
    flat = al.Loader(data, 6).batch_at(0)
    assert flat["image"].shape == (6, 3, 6, 6)
    assert flat["image"][:, 0, 0, 0].tolist() == flat["image_row"].tolist() == OWNERS
    padded = al.Loader(data.map(T.ListImages(3)), 6).batch_at(0)
    assert padded["image_mask"].sum(1).tolist() == [0, 1, 2] * 2
    np.testing.assert_array_equal(padded["image"][padded["image_mask"]], flat["image"])
    assert not padded["image"][~padded["image_mask"]].any()
    assert al.Loader(data.map(T.ListImages(3)), 1).batch_at(0)["image"].shape == (1, 3, 3, 6, 6)
    with pytest.raises(al.PipelineError, match="A row has 2"):
        al.Loader(data.map(T.ListImages(1)), 6).batch_at(0)


def test_each_picture_has_its_own_draw():
    clip = np.arange(8 * 9 * 9 * 3, dtype=np.uint8).reshape(8, 9, 9, 3)
    data = al.wrap([{"video": [clip] * 8}]).map(T.SampleSegments(2), T.RandomCrop(4))
    batch = al.Loader(data, 1).batch_at(0)
    assert batch["video"].shape == (8, 2, 4, 4, 3) and batch["video_row"].tolist() == [0] * 8
    assert len(np.unique(batch["video"], axis=0)) > 4


def test_a_file_that_fails_only_in_decoding_is_its_samples_fault(tmp_path):
    data = al.table(write_llava(tmp_path, 6)).select("image").map(T.Resize((4, 4)))
    (tmp_path / "2-1.png").write_bytes((tmp_path / "2-1.png").read_bytes()[:50])
    with pytest.raises(al.BadSampleError, match=r"2-1\.png"):
        al.Loader(data, 6).batch_at(0)
    assert np.flatnonzero(~al.Loader(data, 6, on_error="mask").batch_at(0)["valid"]).tolist() == [2]


def test_ragged_per_token_fields_are_padded_together():
    samples = [{"input_ids": ids, "labels": ids, "pair": [1, 2]} for ids in ([5, 6], [7, 8, 9])]
    batch = al.Loader(samples, 2).batch_at(0)
    assert batch["input_ids"].tolist() == [[5, 6, 0], [7, 8, 9]]
    assert batch["labels"].tolist() == [[5, 6, -100], [7, 8, 9]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert batch["pair"].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("size", [(375, 500), (40, 33), (900, 20), (1, 1), (128, 128)])
def test_patches_equal_those_of_siglip2(size):
    from transformers import Siglip2ImageProcessor

    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    theirs = Siglip2ImageProcessor(max_num_patches=64)(
        [Image.fromarray(image)], return_tensors="np", input_data_format=None
    )
    data = al.wrap([{"image": image}]).map(T.Normalize(0.5, 0.5), T.Patchify(16, 64))
    batch = al.Loader(data, 1).batch_at(0)
    np.testing.assert_allclose(batch["patches"], theirs["pixel_values"], atol=2.01 / 127.5)
    np.testing.assert_array_equal(batch["patch_mask"], theirs["pixel_attention_mask"])
    np.testing.assert_array_equal(batch["grid"], theirs["spatial_shapes"])
    np.testing.assert_array_equal(batch["patches"][0], data[0]["patches"])


def test_merged_squares_come_together_and_positions_say_where():
    image = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    made = T.Patchify(2, 100, merge=2, upscale=False)({"image": image})
    assert made["patch_positions"][:5].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2]]
    assert made["image_tokens"] == 6 and made["grid"].tolist() == [4, 6]
    for patch, (y, x) in zip(made["patches"][:24], made["patch_positions"] * 2, strict=False):
        np.testing.assert_array_equal(patch, image[y : y + 2, x : x + 2].ravel())


def test_clips_come_from_a_table_and_lists_go_through_a_pack(tmp_path):
    write_video(tmp_path / "a.mp4", 6)
    turns = [{"from": "human", "value": "<video>"}]
    rows = [{"conversations": turns, "video": "a.mp4"}, {"conversations": turns}]
    (tmp_path / "clips.json").write_text(json.dumps(rows))
    data = al.table(tmp_path / "clips.json").map(T.SampleSegments(2), T.Resize((4, 4)))
    batch = al.Loader(data.select("video"), 2).batch_at(0)
    assert batch["video"].shape == (1, 2, 4, 4, 3) and batch["video_row"].tolist() == [0]
    al.pack(al.table(write_llava(tmp_path, 6)), tmp_path / "pack", num_workers=0)
    packed = al.webdataset(tmp_path / "pack").select("image").map(T.Resize((4, 4)))
    assert al.Loader(packed, 6).batch_at(0)["image"][:, 0, 0, 0].tolist() == OWNERS
