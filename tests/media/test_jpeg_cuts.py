"""Cuts and tiles of JPEGs, against Pillow's full decode of the original."""

import io
import random
import subprocess

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader.media.image import open_image
from anyloader.media.jpeg import decode as jpeg
from anyloader.media.jpeg.header import read_header
from anyloader.media.jpeg.scan import Scan
from anyloader.media.jpeg.tiles import find_jpegtran, tiled
from tests.helpers import encode, picture
from tests.media.test_images import assert_crops_match, oriented, pillow, random_box

needs_jpegtran = pytest.mark.skipif(not find_jpegtran(), reason="needs libjpeg-turbo's programs")


@pytest.fixture(autouse=True)
def cuts(monkeypatch):
    """Makes every crop a cut, however small, and records whether each succeeded."""
    monkeypatch.setattr(jpeg, "_WORTH_CUTTING", -1)
    monkeypatch.setattr(Scan, "is_worth_cutting", lambda scan, cover: True)
    made, cut = [], Scan.cut

    def recording(scan, cover):
        result = cut(scan, cover)
        made.append(result is not None)
        return result

    monkeypatch.setattr(Scan, "cut", recording)
    return made


def random_jpeg(rng, least=1, **options):
    image = picture(rng.randint(least, 150), rng.randint(least, 150), rng.getrandbits(16))
    if rng.random() < 0.2:  # Extreme DC steps, and blocks without an end mark.
        image = np.where(image > 127, 255, 0).astype(np.uint8)
    return encode(
        image[..., 0] if rng.random() < 0.15 else image,
        subsampling=rng.randrange(3),
        quality=rng.choice([5, 50, 75, 95, 100]),
        optimize=rng.random() < 0.5 and image.size < 30_000,
        restart_marker_blocks=rng.choice([0, 0, 1, 2, 7, 40]),
        exif=oriented(rng.randint(1, 8)),
        **options,
    )


def test_a_cut_equals_a_full_decode(cuts):
    rng = random.Random(0)
    for _ in range(300):
        data = random_jpeg(rng)
        assert_crops_match(data, pillow(data), crops=5)
    assert len(cuts) == 1800 and all(cuts)


@pytest.mark.parametrize("program", [None, pytest.param("jpegtran", marks=needs_jpegtran)])
def test_tiles_change_no_pixel_for_us_or_for_pillow(cuts, program):
    rng, count = random.Random(1), 0
    for _ in range(120):
        data = random_jpeg(rng, least=65, progressive=bool(program) and rng.random() < 0.3)
        recoded = tiled(data, 1e9, program)
        count += Scan.of(recoded, read_header(recoded)).is_tiled
        assert np.array_equal(pillow(recoded), pillow(data))
        assert_crops_match(recoded, pillow(data), crops=5)
    assert count > 100 and all(cuts)


@needs_jpegtran
@pytest.mark.parametrize("sampling", ["1x2", "4x1", "2x2,2x1,1x1", "1x1,2x2,2x2", "3x1", "1x4"])
def test_rare_subsamplings(sampling):
    source = encode(picture(101, 131), "PPM")
    data = subprocess.run(["cjpeg", "-sample", sampling], input=source, capture_output=True).stdout
    for each in (data, tiled(data, 1e9)):
        assert_crops_match(each, pillow(data), crops=40)


def test_tiling_keeps_to_its_budget_and_leaves_other_files_alone():
    data = encode(picture(256, 512), quality=90)
    sizes = [len(tiled(data, spare)) - len(data) for spare in (0, 300, 1e9)]
    assert 0 == sizes[0] < sizes[1] < 400 < sizes[2]
    cmyk = encode(Image.open(io.BytesIO(data)).convert("CMYK"))
    for other in (encode(picture(99, 99), "PNG"), cmyk, data[:9000], b""):
        assert tiled(other, 1e9, find_jpegtran()) == other


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_scans_give_an_image_or_a_clear_error():
    rng, outcomes = random.Random(2), set()
    sources = [random_jpeg(rng, least=65) for _ in range(20)]
    sources += [tiled(each, 1e9) for each in sources]
    for _ in range(3000):
        data = bytearray(rng.choice(sources))
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(data) if rng.random() < 0.6 else min(len(data), 700))
            data[at : at + rng.choice([1, 1, 1, 30])] = bytes(
                [rng.choice([0, 255, rng.randrange(256)])]
            )
        try:
            image = open_image(bytes(data), "fuzzed")
            if image.size[0] * image.size[1] < 10**6:
                tiled(bytes(data), 1e9)
                box = random_box(rng, *image.size)
                outcomes.add(image.crop(box).render().shape == (*box[2:], 3))
        except al.BadSampleError as error:
            outcomes.add(str(error)[:6])
    assert outcomes == {True, "fuzzed"}
