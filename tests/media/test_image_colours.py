"""Transparency, more than 8 bits, colour profiles and HEIC."""

import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

import anyloader as al
from anyloader._media.conversion import for_user
from anyloader._media.decoding import Decoding
from anyloader._media.image import EncodedImage, from_pillow, open_image
from anyloader._media.pixel_source import Box
from tests.helpers import encode, picture
from tests.media.test_images import assert_crops_match, oriented, pillow
from tests.png_files import png_of

RGB = picture(24, 36)
RGBA = np.dstack([RGB, picture(24, 36, 1)[..., 0]])
RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def drawing(mode):
    """A black square on a ground that is transparent, and black underneath."""
    alpha = Image.fromarray(np.pad(np.full((8, 8), 255, np.uint8), 4))
    if mode == "P":
        image = alpha.point(lambda value: value // 255)
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
        return image
    image = Image.new(mode, alpha.size)
    image.putalpha(alpha)
    return image


DRAWINGS = [
    *(("PNG", mode) for mode in ("RGBA", "LA", "P")),
    *(("TIFF", mode) for mode in ("RGBA", "LA")),
    *((format, "RGBA") for format in ("WEBP", "JPEG2000", "AVIF")),
    ("GIF", "P"),
]


@pytest.mark.parametrize(("format", "mode"), DRAWINGS)
def test_a_drawing_is_laid_on_white_or_the_chosen_colour(format, mode):
    data = encode(
        drawing(mode), format, lossless=True, **{"quality": 100} if format == "AVIF" else {}
    )
    for options, ground in [
        ({}, [255, 255, 255]),
        ({"background": (1, 2, 3)}, [1, 2, 3]),
        ({"background": "#ff8000"}, [255, 128, 0]),
        ({"background": 128}, [128, 128, 128]),
        ({"background": None}, [0, 0, 0]),
    ]:
        image = open_image(data, "test", **options).render()
        assert (image[0, 0].tolist(), image[8, 8].tolist()) == (ground, [0, 0, 0])


def test_every_level_under_every_alpha_is_blended_as_in_pillow():
    level, alpha = np.mgrid[:256, :256].astype(np.uint8)
    image = Image.fromarray(np.dstack([level, level, level, alpha]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, (255, 0, 77)), image)
    found = open_image(encode(image, "PNG"), "test", background=(255, 0, 77)).render()
    assert np.array_equal(found, expected.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_users_pillow_image_is_laid_on_white(mode):
    data = al.wrap([{"image": drawing(mode)}])
    assert np.array_equal(data[0]["image"], pillow(encode(drawing(mode), "PNG")))
    assert np.unique(data[0]["image"]).tolist() == [0, 255]


@pytest.mark.parametrize("kind", ["mask", "depth"])
def test_masks_and_depth_keep_their_values_whatever_is_chosen(kind):
    choices = Decoding(True, (9, 9, 9), "srgb", (0.0, 9.0))
    deep = (RAMP * 4095).astype(np.uint16)
    for image in (drawing("P"), *map(Image.fromarray, (RGBA, deep))):
        expected = np.asarray(image)
        data = encode(image, "PNG", icc_profile=swapped_profile())
        assert np.array_equal(
            EncodedImage(data, "test", choices).pixels()._as_kind(kind).render(), expected
        )
        assert np.array_equal(from_pillow(image, kind), expected)
        assert np.array_equal(from_pillow(image, None)._as_kind(kind).render(), expected)


def tiff_of(values, bits=None, packed=None, compressed=False, order="<", more=()):
    """A TIFF of one strip, for the types that Pillow does not write."""
    height, width, channels = np.atleast_3d(values).shape
    strip = packed or values.astype(values.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: width, 257: height, 258: bits or 8 * values.itemsize, 259: 8 if compressed else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: height, 279: len(strip)}
    tags[339] = "uif".index(values.dtype.kind) + 1
    tags = dict(sorted((tags | dict(more)).items()))
    strip += bytes(len(strip) % 2)
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(strip))
    return head + strip + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def ppm_of(values, top):
    height, width, channels = np.atleast_3d(values).shape
    head = b"P%d %d %d %d\n" % (6 if channels == 3 else 5, width, height, top)
    return head + values.astype(">u2" if top > 255 else "u1").tobytes()


def ramp(top, dtype, channels=1, low=0):
    values = low + RAMP * (top - low)
    values = values if np.dtype(dtype).kind == "f" else values.round()
    return np.repeat(values.astype(dtype)[..., None], channels, axis=2)


def twelve_bit_tiff():
    values = ramp(4095, "u2")
    bits = values.reshape(-1, 1) >> np.arange(12)[::-1] & 1
    return tiff_of(values, 12, np.packbits(bits).tobytes())


def assert_is_the_ramp(image):
    assert len(np.unique(image)) == 256
    assert abs(image - 255 * RAMP[..., None]).max() <= 1


CERTAIN = {
    "16-bit PNG": png_of(ramp(65535, "u2"), 0, 16),
    "16-bit RGB PNG": png_of(ramp(65535, "u2", 3), 2, 16),
    "16-bit TIFF": tiff_of(ramp(65535, "u2")),
    "16-bit RGB TIFF": tiff_of(ramp(65535, "u2", 3)),
    "16-bit TIFF whose zero is white": tiff_of(~ramp(65535, "u2"), more={262: 0}),
    "12-bit TIFF": twelve_bit_tiff(),
    "12-bit PGM": ppm_of(ramp(4095, "u2"), 4095),
    "10-bit PPM": ppm_of(ramp(1023, "u2", 3), 1023),
    "16-bit JPEG 2000": encode(ramp(65535, "u2")[..., 0], "JPEG2000"),
    "bytes in 32 bits": tiff_of(ramp(255, "i4")),
    "16 bits in 32": tiff_of(ramp(65535, "i4")),
    "signed 32 bits": tiff_of(ramp(2**31 - 1, "i4")),
    "unsigned 32 bits": tiff_of(ramp(2**32 - 1, "u4")),
    "floats to 1": tiff_of(ramp(1, "f4")),
    "floats to 255": tiff_of(ramp(255, "f4")),
}
UNCERTAIN = {
    "12 bits in a PNG": (png_of(ramp(4095, "u2"), 0, 16), 0, 4095),
    "12 bits in an RGB PNG": (png_of(ramp(4095, "u2", 3), 2, 16), 0, 4095),
    "14 bits in a TIFF": (tiff_of(ramp(16383, "u2")), 0, 16383),
    "12 bits in an RGB TIFF": (tiff_of(ramp(4095, "u2", 3), order=">"), 0, 4095),
    "12 bits in a compressed RGB TIFF": (tiff_of(ramp(4095, "u2", 3), compressed=True), 0, 4095),
    "12 bits in a PPM": (ppm_of(ramp(4095, "u2", 3), 65535), 0, 4095),
    "8 bits in 16": (png_of(ramp(255, "u2"), 0, 16), 0, 255),
    "a narrow band": (png_of(ramp(31000, "u2", low=29000), 0, 16), 29000, 31000),
    "signed": (tiff_of(ramp(3000, "i2", low=-1000)), -1000, 3000),
    "floats about 0": (tiff_of(ramp(1, "f4", low=-1)), -1, 1),
    "floats to 8": (tiff_of(ramp(8, "f4")), 0, 8),
}


@pytest.mark.parametrize("kind", CERTAIN)
def test_a_deep_image_that_fills_its_range_keeps_all_256_levels(kind):
    image = open_image(CERTAIN[kind], "test").render()
    assert_is_the_ramp(image)
    assert_crops_match(CERTAIN[kind], image)


@pytest.mark.parametrize("kind", UNCERTAIN)
def test_a_deep_image_that_would_collapse_asks_for_its_range(kind):
    data, low, high = UNCERTAIN[kind]
    with pytest.raises(al.BadSampleError, match=rf"scan\.x: .* {low} to {high}, .*value_range="):
        open_image(data, "scan.x").crop(Box(0, 0, 1, 1)).render()
    for value_range in ((low, high), "image"):
        assert_is_the_ramp(image := open_image(data, "test", value_range=value_range).render())
        assert_crops_match(data, image, value_range=value_range)


def test_deep_colour_that_pillow_would_spoil_is_refused():
    jpeg2000 = bytearray(encode(RGB, "JPEG2000", no_jp2=True))
    jpeg2000[42:51:3] = [11] * 3  # Each component says that it has 12 bits.
    with pytest.raises(al.BadSampleError, match="JPEG 2000 image of 12 bits"):
        open_image(bytes(jpeg2000), "test")
    bright = tiff_of(ramp(65535, "u2", 4), more={262: 5})  # CMYK.
    assert_crops_match(bright, pillow(bright))
    with pytest.raises(al.BadSampleError, match="only to 8 bits"):
        EncodedImage(bright, "test", kind="depth").verify()
    dark = tiff_of(np.dstack([~ramp(4095, "u2", 3), ramp(0, "u2")]), more={262: 5})
    with pytest.raises(al.BadSampleError, match="few of its 16 bits"):
        open_image(dark, "test").render()


def test_a_range_is_the_same_for_every_image_and_leaves_bytes_alone():
    dark, bright = (png_of(ramp(top, "u2"), 0, 16) for top in (1023, 9000))
    tops = [
        open_image(data, "test", value_range=(0, 4095)).render().max() for data in (dark, bright)
    ]
    assert tops == [63, 255]
    assert_crops_match(encode(RGB, "PNG"), RGB, value_range=(0, 4095))


def test_deep_images_that_lose_nothing_need_no_range():
    for values in (np.zeros((4, 4, 1), int), np.full((4, 4, 1), 300), ramp(15, int) * 257):
        assert_crops_match(png_of(values, 0, 16), np.repeat(values >> 8, 3, axis=2))


def test_a_float_that_is_no_number_is_black_and_spoils_no_other():
    values = ramp(1, "f4")
    values[0, :2, 0] = np.nan, -np.inf
    assert_is_the_ramp(open_image(tiff_of(values), "test").render())


def test_deep_depth_and_masks_are_not_rescaled():
    grey, colour, ids = ramp(4095, "u2"), ramp(4095, "u2", 3), ramp(20, "u1")
    large, floats = ramp(2**32 - 1, "u4"), ramp(80, "f4")
    for data, values in [
        (ppm_of(grey, 4095), grey),
        (ppm_of(ids, 20), ids),
        (png_of(colour, 2, 16), colour),
        *((tiff_of(each), each) for each in (colour, large, floats)),
    ]:
        found = EncodedImage(data, "test", kind="depth").pixels().render()
        assert found.dtype == values.dtype and np.array_equal(found, values.squeeze())


def test_a_users_deep_pillow_image_keeps_its_levels_or_says_why_not():
    for top, dtype in ((1, "f4"), (255, "i4"), (65535, "u2")):
        assert_is_the_ramp(from_pillow(Image.fromarray(ramp(top, dtype)[..., 0]), "image"))
    with pytest.raises(al.BadSampleError, match="0 to 4095"):
        from_pillow(Image.fromarray(ramp(4095, "u2")[..., 0]), "image")


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def linear_grey_profile():
    profile = bytearray(swapped_profile().replace(b"rTRC", b"kTRC"))
    profile[16:20] = b"GRAY"
    at = profile.index(b"para")
    profile[at : at + 12] = b"curv" + bytes(8)
    return bytes(profile)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_profile_is_ignored_unless_srgb_is_asked_for(format):
    data = encode(RGB, format, icc_profile=swapped_profile(), exif=oriented(6))
    assert_crops_match(data, pillow(data))
    assert_crops_match(data, pillow(data)[..., ::-1], color="srgb")
    assert_crops_match(plain := encode(RGB, format), pillow(plain), color="srgb")


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_grey_profile_is_used(format):
    data = encode(RGB[..., 0], format, icc_profile=linear_grey_profile())
    light = pillow(data) / 255
    expected = 255 * np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    assert abs(open_image(data, "test", color="srgb").render() - expected)[light > 0.05].max() < 2


def test_the_background_is_not_converted_from_the_profile():
    data = encode(RGBA, "PNG", icc_profile=swapped_profile())
    swapped = Image.fromarray(RGBA[..., [2, 1, 0, 3]])
    expected = Image.alpha_composite(Image.new("RGBA", swapped.size, "red"), swapped)
    assert_crops_match(data, np.asarray(expected)[..., :3], color="srgb", background="red")


def test_a_damaged_profile_matters_only_for_srgb():
    data = encode(RGB, icc_profile=b"no profile")
    assert_crops_match(data, pillow(data))
    with pytest.raises(al.BadSampleError, match=r"a\.jpg: .*colour profile"):
        open_image(data, "a.jpg", color="srgb").render()


def heic_of(pixels, **options):
    image = pillow_heif.from_pillow(Image.fromarray(pixels))
    image.save(stream := io.BytesIO(), quality=-1, chroma=444, matrix_coefficients=0, **options)
    return stream.getvalue()


def test_heic_opens_upright_and_on_white():
    assert_crops_match(heic_of(RGB), RGB)
    assert_crops_match(heic_of(RGB, exif=oriented(6).tobytes()), np.rot90(RGB, -1))
    assert_crops_match(heic_of(RGBA), pillow(encode(RGBA, "PNG")))
    assert_crops_match(heic_of(RGB, icc_profile=swapped_profile()), RGB[..., ::-1], color="srgb")
    with pytest.raises(al.BadSampleError, match=r"cut\.heic"):
        open_image(heic_of(RGB)[:-300], "cut.heic").render()


def test_without_its_extra_heic_is_an_error_that_on_error_does_not_hide(monkeypatch):
    files = [encode(RGB), heic_of(RGB)]
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    data = al.from_arrays({"n": np.arange(2)})
    data = data.map(lambda row: {"image": for_user(open_image(files[row["n"]], "test"))})
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[heic\]"'):
        list(al.Loader(data, 2, num_workers=0, on_error="replace"))


@pytest.mark.parametrize(
    "options",
    [
        *({"background": each} for each in ("whit", 256, (1.0, 1.0, 1.0), (0, 0), True)),
        *({"value_range": each} for each in (12, "12", (5, 5), (0, np.inf), (0, 1, 2))),
        {"color": "rgb"},
        {"colour": "srgb"},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        open_image(encode(RGB), "test", **options)


def test_the_words_that_packs_store_for_the_choices_never_change():
    for words, options in {
        "": {},
        "as-stored.on-ff8000.srgb": {"exif": False, "background": "#ff8000", "color": "srgb"},
        "no-alpha.stretched": {"background": None, "value_range": "image"},
        "on-000000.range_-0p5_1e+20": {"background": 0, "value_range": (-0.5, 1e20)},
    }.items():
        assert ".".join(Decoding.of(options).words()) == words
        assert Decoding.from_words(filter(None, words.split("."))) == Decoding.of(options)
