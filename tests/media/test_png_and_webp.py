"""The PNG and WebP readers, against Pillow and against the values that were written."""

import io
import random
import zlib

import numba
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import anyloader as al
from anyloader._media.formats import png, webp
from anyloader._media.image import EncodedImage, open_image
from anyloader._media.kernels import png as kernels
from anyloader._media.pixel_source import Box
from tests.helpers import encode, picture
from tests.media.test_images import assert_crops_match, oriented, pillow, random_box
from tests.png_files import CHANNELS, chunk, png_of

FORMS = [(0, 1), (0, 2), (0, 4), (3, 1), (3, 2), (3, 4), (3, 8)]
FORMS += [(form, bits) for form in (0, 2, 4, 6) for bits in (8, 16)]


def random_png(rng, form, bits, **options):
    shape = (*rng.integers(1, 40, 2), CHANNELS[form])
    samples = rng.integers(0, 1 << bits, shape)
    chunks = chunk(b"PLTE", rng.bytes(3 * rng.integers(1, 2**bits + 1))) if form == 3 else b""
    if form == 3 and rng.random() < 0.5:
        chunks += chunk(b"tRNS", rng.bytes(1))
    elif (form, bits) in ((0, 8), (2, 8)) and rng.random() < 0.5:
        chunks += chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())
    return samples, png_of(samples, form, bits, rng, rng.random() < 0.3, chunks, **options)


@pytest.mark.parametrize(("form", "bits"), FORMS)
def test_every_kind_of_png_gives_pillows_pixels_and_its_stored_values(form, bits):
    rng, boxes = np.random.default_rng([form, bits]), random.Random(bits)
    for _ in range(20):
        samples, data = random_png(rng, form, bits)
        reference = Image.open(io.BytesIO(data))
        is_deep_grey = (form, bits) == (0, 16)  # Which Pillow would clip.
        expected = np.repeat(samples >> 8, 3, axis=2) if is_deep_grey else pillow(data)
        assert_crops_match(data, expected, crops=4, value_range=(0, 65535))
        values = samples if bits == 16 else np.atleast_3d(np.asarray(reference))
        mask = EncodedImage(data, "mask", kind="mask")
        box = random_box(boxes, *samples.shape[:2])
        assert np.array_equal(mask.read(box), box.cut(values))
        assert mask.read(box).dtype == mask.dtype == (np.uint16 if bits == 16 else values.dtype)


@pytest.mark.parametrize("bits", [1, 2, 4, 16])
def test_a_transparent_grey_is_matched_at_its_own_depth(bits):
    top = 2**bits - 1
    data = png_of(np.array([[[1], [0], [top]]]), 0, bits, chunks=chunk(b"tRNS", b"\0\1"))
    found = open_image(data, "test", background="red", value_range=(0, 65535)).render()
    assert found.tolist() == [[[255, 0, 0], [0, 0, 0], [255, 0, 0] if top == 1 else [255] * 3]]


def test_a_png_is_inflated_no_further_than_the_crop():
    pixels = picture(40, 30)
    data = png_of(pixels, 2, 8, edit=lambda rows: rows[: 10 * 91])
    assert np.array_equal(
        open_image(data, "test").crop(Box(4, 3, 6, 9)).render(), pixels[4:10, 3:12]
    )
    with pytest.raises(al.BadSampleError, match="ends before its last row"):
        EncodedImage(data, "test").verify()


def test_damage_in_a_png_is_noticed_whichever_crop_is_drawn():
    data = bytearray(encode(picture(40, 30), "PNG", compress_level=0))
    data[data.index(b"IDAT") + 20] ^= 1
    with pytest.raises(al.BadSampleError, match="damaged"):
        open_image(bytes(data), "test").crop(Box(0, 0, 1, 1)).render()


def test_check_finds_damage_that_came_before_the_chunks_checksum():
    data = encode(picture(40, 30), "PNG", compress_level=0)
    stream = bytearray(data[41:-16])
    stream[-9] ^= 1
    with pytest.raises(al.BadSampleError, match="checksum"):
        EncodedImage(data[:33] + chunk(b"IDAT", bytes(stream)) + data[-12:], "test").verify()


def test_a_png_whose_writer_got_a_chunks_checksum_wrong_opens_as_in_pillow():
    data = bytearray(encode(picture(40, 30), "PNG"))
    data[-13] ^= 1
    assert_crops_match(bytes(data), pillow(bytes(data)))


def test_a_png_is_turned_by_the_orientation_in_its_text():
    exif = oriented(6).tobytes()
    xmp, raw = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", '<rdf:Description tiff:Orientation="6"/>')
    raw.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}\n", zip=True)
    for text in (xmp, raw):
        data = encode(pixels := picture(9, 14), "PNG", pnginfo=text)
        assert_crops_match(data, np.rot90(pixels, -1))


def test_no_png_makes_the_kernel_leave_its_arrays(monkeypatch):
    """The checksums are made right again, so that the damage reaches the kernel."""
    checked = numba.njit(boundscheck=True)
    monkeypatch.setattr(kernels, "_undo_paeth", checked(kernels._undo_paeth.py_func))
    unfilter = checked(kernels.unfilter.py_func)
    monkeypatch.setattr(png.kernels.png, "unfilter", unfilter)
    rng, boxes, outcomes = np.random.default_rng(0), random.Random(0), set()

    def damage(rows):
        rows = np.frombuffer(rows, np.uint8)[: rng.choice([None, rng.integers(len(rows))])].copy()
        rows[rng.random(len(rows)) < 0.01] = rng.integers(6)
        return rows.tobytes()

    for number in range(600):
        data = bytearray(random_png(rng, *FORMS[number % len(FORMS)], edit=damage)[1])
        data[rng.choice([19, 23, 24, 25, 28])] = rng.choice([0, 1, 2, 3, 4, 6, 8, 16, 33])
        data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
        try:
            image = EncodedImage(bytes(data), "fuzzed", kind=boxes.choice(["image", "mask"]))
            box = random_box(boxes, *image.shape[:2])
            outcomes.add(image.read(box).shape[:2] == box[2:])
        except al.BadSampleError as error:
            outcomes.add(str(error)[:6])
    assert outcomes == {True, "fuzzed"}


def test_the_kernel_refuses_rows_that_it_was_not_given():
    rows, out = np.zeros(40, np.uint8), np.empty((3, 9), np.uint8)
    assert kernels.unfilter(rows, 0, 10, 2, 3, out)
    for at, pitch, top, step in ((1, 10, 2, 3), (0, 9, 0, 3), (0, 10, -1, 3), (0, 10, 0, 0)):
        with pytest.raises(IndexError):
            kernels.unfilter(rows, at, pitch, top, step, out)


@pytest.mark.parametrize("is_callable", [True, False])
def test_crops_of_any_webp_equal_pillows(is_callable, monkeypatch):
    if not is_callable:
        monkeypatch.setattr(webp, "_is_callable", lambda: False)
    rng = random.Random(0)
    for seed in range(60 if is_callable else 6):
        size = rng.randint(1, 90), rng.randint(1, 90)
        pixels = np.dstack([picture(*size, seed), picture(*size, seed + 1)])[
            ..., : rng.randint(3, 4)
        ]
        options = {
            "lossless": rng.random() < 0.3,
            "quality": rng.randint(0, 100),
            "method": seed % 4,
        }
        data = encode(pixels, "WEBP", exif=oriented(rng.randint(1, 8)), **options)
        assert_crops_match(data, pillow(data), crops=8)


def test_a_webp_whose_alpha_is_damaged_is_a_bad_sample():
    data = bytearray(encode(np.dstack([picture(30, 40), picture(30, 40, 1)[..., 0]]), "WEBP"))
    data[data.index(b"ALPH") + 8] = 255
    with pytest.raises(al.BadSampleError, match="damaged"):
        open_image(bytes(data), "test").render()


@pytest.mark.parametrize("lossless", [False, True])
def test_a_webp_whose_header_denies_its_alpha_equals_pillows(lossless):
    pixels = np.dstack([picture(30, 40), picture(30, 40, 1)[..., 0]])
    data = bytearray(encode(pixels, "WEBP", lossless=lossless, exif=oriented(1)))
    data[20] &= ~0x10
    assert_crops_match(bytes(data), pillow(bytes(data)))


def test_an_animation_gives_its_first_frame():
    frames = [Image.fromarray(picture(20, 30, seed)) for seed in range(3)]
    for format in ("PNG", "WEBP"):
        data = encode(frames[0], format, save_all=True, append_images=frames[1:], lossless=True)
        assert_crops_match(data, np.asarray(frames[0]))
