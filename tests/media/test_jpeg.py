"""Our own JPEG decoder and its tiles, against Pillow's full decode of the original."""

import io
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader._media.image import open_image
from anyloader._media.jpeg.decode import decode_baseline, is_sound
from anyloader._media.jpeg.header import read_header
from anyloader._media.jpeg.tiles import find_jpegtran, tiled
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels
from tests.helpers import encode, picture
from tests.media.jpeg_files import SAMPLINGS, content, from_cjpeg, from_pillow, is_tiled
from tests.media.test_images import assert_crops_match, oriented, pillow, random_box

needs_programs = pytest.mark.skipif(not find_jpegtran(), reason="needs libjpeg-turbo's programs")


def assert_our_decoder_matches(data, crops=5, expected=None):
    """Unlike `assert_crops_match`, this fails if the file is left to the library."""
    expected, rng = pillow(data) if expected is None else expected, random.Random(len(data))
    size = expected.shape[:2]
    for box in [Box(0, 0, *size), *(random_box(rng, *size) for _ in range(crops))]:
        assert np.array_equal(decode_baseline(data, box), box.cut(expected)), box
    assert is_sound(data, read_header(data))


def test_crops_equal_a_full_decode():
    rng = random.Random(0)
    for _ in range(300):
        assert_our_decoder_matches(from_pillow(rng))


@needs_programs
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_sampling_at_any_quality_restart_interval_and_small_size(sampling):
    rng = random.Random(sampling)
    for number in range(20):
        most = rng.choice([6, 35, 130])
        image = content(rng, rng.randint(1, most), rng.randint(1, most))
        restart = rng.choice(["0", "0", "1", "2", f"{rng.randint(1, 20)}B"])
        options = ["-quality", 5 * number + rng.randint(1, 5), "-restart", restart]
        options += [each for each in ("-optimize", "-baseline") if rng.random() < 0.5]
        options += ["-grayscale"] * (rng.random() < 0.1)
        data = from_cjpeg(image, "-sample", sampling, *options)
        assert_our_decoder_matches(data)
        assert_our_decoder_matches(tiled(data, 1e9), expected=pillow(data))


@pytest.mark.parametrize("subsampling", range(3))
def test_every_size_around_one_unit(subsampling):
    for height in (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 18):
        for width in range(1, 20):
            data = encode(picture(height, width, width), subsampling=subsampling, quality=95)
            assert_our_decoder_matches(data, crops=2)


def test_large_files_take_many_rounds_of_lanes():
    rng = random.Random(3)
    for _ in range(12):
        assert_our_decoder_matches(from_pillow(rng, 500, 900), crops=3)
    half_flat = picture(2000, 2000)  # More symbols than a lane has room for.
    half_flat[40:] = 128
    assert_our_decoder_matches(encode(half_flat, quality=60, optimize=True), crops=3)


@pytest.mark.parametrize("size", [(20, 65_500), (65_500, 3)])
def test_the_longest_sides(size):
    assert_our_decoder_matches(encode(picture(*size)), crops=2)


def test_every_colour_converts_as_in_the_library():
    """Each block is flat, with one of all the 65,536 pairs of chroma."""
    blue, red = np.indices((256, 256), np.uint8)
    colours = np.dstack([picture(256, 256)[..., 0], blue, red])
    image = Image.frombytes("YCbCr", (256, 256), colours.tobytes()).resize((2048, 2048), 0)
    assert_our_decoder_matches(encode(image, quality=100, subsampling=0), crops=0)


def test_resizing_while_decoding_gives_the_bytes_of_resizing_afterwards():
    rng = random.Random(5)
    for _ in range(150):
        data = from_pillow(rng, exif=oriented(rng.choice([1] * 8 + [*range(2, 9)])))
        expected = np.ascontiguousarray(pillow(data))
        box, size = random_box(rng, *expected.shape[:2]), (rng.randint(1, 60), rng.randint(1, 60))
        how = rng.choice(["nearest", "bilinear", "bicubic"]), rng.random() < 0.8
        window, flips = random_box(rng, *size), rng.random() < 0.5
        first, second = (
            image.crop(box).resize(*size, *how).crop(window).flip(flips).render()
            for image in (open_image(data, "test"), Pixels.from_array(expected))
        )
        assert np.array_equal(first, second)


def test_threads_decode_side_by_side():
    rng = random.Random(4)
    files = [from_pillow(rng, 200, 300) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_our_decoder_matches, files * 4))


def test_fill_bytes_may_precede_a_marker():
    data = encode(picture(40, 50), restart_marker_blocks=3)
    filled = data.replace(b"\xff\xd1", b"\xff\xff\xff\xd1").replace(b"\xff\xd9", b"\xff\xff\xd9")
    assert_our_decoder_matches(filled, expected=pillow(data))


def test_coefficients_that_no_picture_has_are_left_to_the_library():
    data = bytearray(encode(content(random.Random(1), 40, 40), quality=100))
    at = data.index(b"\xff\xdb") + 5
    data[at : at + 64] = b"\xff" * 64
    assert decode_baseline(bytes(data), Box(0, 0, 40, 40)) is None
    assert_crops_match(bytes(data), pillow(data))
    assert_our_decoder_matches(encode(picture(40, 40)))  # Nothing of that file is left behind.


def test_a_scan_that_ends_early_is_a_bad_sample():
    data = encode(picture(200, 200))
    with pytest.raises(al.BadSampleError, match=r"cut\.jpg.*truncated or damaged"):
        open_image(data[: len(data) // 2] + b"\xff\xd9", "cut.jpg").render()


@pytest.mark.parametrize("program", [None, pytest.param("jpegtran", marks=needs_programs)])
def test_tiles_change_no_pixel_for_us_or_for_pillow(program):
    rng, count = random.Random(1), 0
    for _ in range(100):
        options = {"progressive": bool(program) and rng.random() < 0.3}
        data = from_pillow(rng, least=65, exif=oriented(rng.randint(1, 8)), **options)
        recoded = tiled(data, 1e9, program)
        count += is_tiled(recoded)
        assert np.array_equal(pillow(recoded), pillow(data))
        assert_crops_match(recoded, pillow(data), crops=5)
        assert is_sound(recoded, read_header(recoded))
    assert count > 90


def test_tiling_keeps_to_its_budget_and_leaves_other_files_alone():
    data = encode(picture(256, 512), quality=90)
    sizes = [len(tiled(data, spare)) - len(data) for spare in (0, 300, 1e9)]
    assert 0 == sizes[0] < sizes[1] < 400 < sizes[2]
    cmyk = encode(Image.open(io.BytesIO(data)).convert("CMYK"))
    for other in (encode(picture(99, 99), "PNG"), cmyk, data[:9000], b""):
        assert tiled(other, 1e9, find_jpegtran()) == other


def test_damaged_files_touch_no_memory_but_their_own():
    command = [sys.executable, "-m", "tests.media.jpeg_fuzzing", "8000", "0"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert min(outcomes[name] for name in ("declined", "equal under the crop", "sound")) > 300
