"""Lanczos and area resizing, caption dropout, and SDXL's sizes and offsets."""

import random

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader.testing import assert_parity
from tests.helpers import assert_same, picture


def by_area(image, height, width):
    """Exact means: each pixel is cut into as many parts as there are outputs."""
    for axis, count in enumerate((height, width)):
        parts = np.moveaxis(image.repeat(count, axis), axis, 0)
        image = np.moveaxis(parts.reshape(count, -1, *parts.shape[1:]).mean(1), 0, axis)
    return image


@pytest.mark.parametrize(("name", "most"), [(Image.LANCZOS, 2), ("box", 1), ("area", 1.01)])
def test_filters_match_their_references_whole_and_under_a_crop(name, most):
    rng = random.Random(0)
    for seed in range(40):
        rows, columns, height, width = (rng.randint(4, 90) for _ in range(4))
        image = picture(rows, columns, seed)[..., 0 if seed % 4 == 0 else slice(None)]
        if name == "area":
            expected = by_area(image, height, width)
        else:
            filter_ = Image.BOX if name == "box" else name
            expected = np.asarray(Image.fromarray(image).resize((width, height), filter_), int)
        resize = T.Resize((height, width), name)
        assert np.abs((found := resize(image)) - expected).max() <= most
        assert np.array_equal(T.Compose([resize, T.CenterCrop(3)])(image), T.CenterCrop(3)(found))


@pytest.mark.parametrize("name", ["lanczos", "box", "area"])
def test_a_jpeg_is_resized_as_its_pixels_are(name, tmp_path):
    Image.fromarray(picture(150, 210)).save(tmp_path / "0.jpg")
    data = al.paired_files(image=tmp_path)
    for size in [(9, 11), (70, 64), (140, 50), (300, 333)]:
        steps = T.Compose([T.Resize(size, name), T.RandomHorizontalFlip(1), T.CenterCrop(8)])
        assert np.array_equal(data.map(steps)[0]["image"], steps(data[0]["image"]))


def test_warps_refuse_the_filters_that_they_lack():
    with pytest.raises(ValueError, match="bicubic"):
        T.RandomRotation(10, "lanczos")


def test_captions_are_dropped_at_their_rate():
    data = al.from_arrays({"text": ["a dog"] * 1000}).map(T.CaptionDropout(0.2))
    texts = list(al.Loader(data, batch_size=1000, num_workers=0).batch_at(0)["text"])
    assert set(texts) == {"", "a dog"} and 160 < texts.count("") < 240


@pytest.mark.parametrize("flip", [0, 1])
@pytest.mark.parametrize("flips_first", [False, True])
def test_the_offset_finds_the_crop_in_the_resized_image(flip, flips_first):
    for seed, shape in enumerate([(40, 90), (77, 31)] * 3):
        image, mirror = picture(*shape), T.RandomHorizontalFlip(flip)
        resize, crop = T.Resize(24, "lanczos"), T.RandomCrop((20, 16))
        steps = [resize, mirror, crop] if flips_first else [resize, crop, mirror]
        found = T.SizeConditioning(steps)({"image": image}, seed)
        top, left = found["crop_top_left"]
        assert np.array_equal(
            found["image"], mirror(resize(image))[top : top + 20, left : left + 16]
        )
        assert (*found["original_size"], *found["target_size"]) == (*shape, 20, 16)


def test_the_pipeline_has_parity_a_preview_and_the_same_batches_from_a_pack(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for number in range(16):
        Image.fromarray(picture(*((40, 120) if number % 2 else (60, 60)))).save(
            folder / f"{number}.jpg"
        )
        (folder / f"{number}.txt").write_text(f"picture {number}\n")
    buckets = T.ResizeToBucket([(16, 16), (10, 20)], interpolation="lanczos")
    steps = T.SizeConditioning([buckets, T.RandomHorizontalFlip()]), T.CaptionDropout(0.5)
    pairs, options = al.paired_files(image=folder, text=folder), {"order": al.AspectBuckets()}
    data = pairs.map(*steps, T.Normalize(0.5, 0.5), T.ChannelsFirst())
    batches = list(al.Loader(data, batch_size=8, num_workers=0, **options))
    names = ("original_size", "crop_top_left", "target_size")
    found = {tuple(np.hstack([each[name][0] for name in names])) for each in batches}
    assert found == {(40, 120, 0, 5, 10, 20), (60, 60, 0, 0, 16, 16)}
    assert_parity(data, 8, steps=1, world_sizes=[2], num_workers=1, **options)
    al.preview(data, **options).save(tmp_path / "sheet.png")
    packed = al.pack(pairs, tmp_path / "pack", num_workers=0).map(data._reader.pipeline)
    assert_same(al.Loader(packed, batch_size=8, **options).batch_at(0), batches[0])
