"""Decoding, against Pillow."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import anyloader as al
from anyloader._media.image import open_image
from anyloader._media.pixel_source import Box
from tests.helpers import encode, picture, run_script

RGB = picture(45, 67)


def pillow(data):
    """Upright and on white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def oriented(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    return exif


def random_box(rng, height, width):
    top, left = rng.randrange(height), rng.randrange(width)
    return Box(top, left, rng.randint(1, height - top), rng.randint(1, width - left))


def assert_crops_match(data, expected, crops=12, **options):
    image, rng = open_image(data, "test", **options), random.Random(len(data))
    assert np.array_equal(image.render(), expected)
    for box in (random_box(rng, *expected.shape[:2]) for _ in range(crops)):
        assert np.array_equal(image.crop(box).render(), box.cut(expected)), box


def in_mode(mode):
    return Image.fromarray(RGB).convert(mode)


def with_junk_in_header():
    data = encode(RGB)
    return data.replace(b"\xff\xdb", b"abc\xff\xdb", 1)


def ycck():
    """A four-channel JPEG whose Adobe marker says that its colours are transformed."""
    data = bytearray(encode(in_mode("CMYK")))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


KINDS = {
    "4:4:4": encode(RGB, subsampling=0),
    "4:2:2": encode(RGB, subsampling=1),
    "4:2:0": encode(RGB, subsampling=2),
    "restart markers": encode(RGB, restart_marker_blocks=2),
    "progressive": encode(RGB, progressive=True),
    "stored as RGB": encode(RGB, keep_rgb=True),
    "bytes after the end": encode(RGB) + b"trailer" * 9,
    "junk in the header": with_junk_in_header(),
    "grey": encode(in_mode("L")),
    "CMYK": encode(in_mode("CMYK")),
    "YCCK": ycck(),
    "PNG": encode(RGB, "PNG"),
    "palette": encode(in_mode("P"), "PNG"),
    "palette with transparency": encode(in_mode("P"), "PNG", transparency=3),
    "grey with alpha": encode(in_mode("LA"), "PNG"),
    "colour under zero alpha": encode(np.dstack([RGB, 0 * RGB[..., 0]]), "PNG"),
    "one bit": encode(in_mode("1"), "PNG"),
    **{name: encode(RGB, name) for name in ("WEBP", "GIF", "BMP", "TIFF", "PPM")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_gives_pillows_pixels(kind):
    assert_crops_match(KINDS[kind], pillow(KINDS[kind]))


def test_crops_of_any_jpeg_equal_a_full_decode():
    rng = random.Random(0)
    for seed in range(150):
        image = picture(rng.randint(1, 70), rng.randint(1, 70), seed)
        options = {"subsampling": rng.randrange(3), "quality": rng.randint(20, 100)}
        data = encode(image, exif=oriented(rng.randint(1, 8)), **options)
        assert_crops_match(data, pillow(data), crops=6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_exif_orientation_is_applied(format, tag):
    data = encode(RGB, format, exif=oriented(tag))
    assert pillow(data).shape[:2] == ((67, 45) if tag > 4 else (45, 67))
    assert_crops_match(data, pillow(data))


def test_exif_orientation_can_be_ignored(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(RGB, exif=oriented(6)))
    assert np.array_equal(al.image_folder(tmp_path, exif=False)[0]["image"], pillow(encode(RGB)))


def test_sixteen_bits_are_scaled():
    ramp = np.linspace(0, 65535, 256).round().astype(np.uint16)[None]
    image = open_image(encode(ramp, "PNG"), "ramp").render()
    assert image[0].T.tolist() == [list(range(256))] * 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lenient_pillow", [False, True])
def test_a_truncated_file_raises_whichever_crop_is_drawn(kind, lenient_pillow, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    for share in (0, 0.02, 0.5, 0.9):
        with pytest.raises(al.BadSampleError, match=r"some/path\.jpg"):
            data = KINDS[kind][: int(share * len(KINDS[kind]))]
            open_image(data, "some/path.jpg").crop(Box(0, 0, 1, 1)).render()
    assert ImageFile.LOAD_TRUNCATED_IMAGES is lenient_pillow


def test_a_scripts_own_limit_for_pillow_is_neither_used_nor_changed(monkeypatch):
    expected = pillow(KINDS["TIFF"])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert_crops_match(KINDS["TIFF"], expected)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_huge_images_are_refused_from_their_header():
    jpeg = bytearray(encode(RGB))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    png = bytearray(encode(RGB, "PNG"))
    struct.pack_into(">II", png, 16, 12_000, 12_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        with pytest.raises(al.BadSampleError, match="134,217,728"):
            open_image(bytes(data), "huge")


def test_the_size_limit_refuses_within_a_gigabyte(tmp_path):
    """Each file is tiny, and says that it has 16,000 by 16,000 pixels."""
    side, sizes = 16_000, RGB.shape[1::-1]
    layouts = {
        "JPEG": ">HH",
        "PNG": ">II",
        "GIF": "<HH",
        "BMP": "<ii",
        "WEBP": "<HH",
        "AVIF": ">II",
    }
    for format, layout in layouts.items():
        old = struct.pack(layout, *sizes[:: -1 if format == "JPEG" else 1])
        data = bytearray(encode(RGB, format).replace(old, struct.pack(layout, side, side)))
        if format == "PNG":
            struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        (tmp_path / format).write_bytes(data)
    (tmp_path / "PPM").write_bytes(b"P6 16000 16000 255 ")
    script = """
        import pathlib, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        import anyloader as al
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                al.open_image(path.read_bytes(), path.name).render()
            except al.BadSampleError as error:
                print(error)
    """
    said = run_script(script, tmp_path, env={"OPENBLAS_NUM_THREADS": "1"}).splitlines()
    assert ["134,217,728" in line for line in said] == [True] * 7, said


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_files_give_an_image_or_a_clear_error():
    rng = random.Random(2)
    outcomes = set()
    sources = [encode(RGB, exif=oriented(6)), *KINDS.values()]
    for _ in range(1500):
        data = bytearray(rng.choice(sources))
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(min(len(data), rng.choice([200, 700, 9000])))] = rng.randrange(256)
        try:
            image = open_image(bytes(data), "fuzzed")
            if image.size[0] * image.size[1] < 10**6:
                box = random_box(rng, *image.size)
                outcomes.add(image.crop(box).resize(9, 9, "bicubic").render().shape)
        except al.BadSampleError as error:
            outcomes.add(str(error)[:6])
    assert outcomes == {(9, 9, 3), "fuzzed"}
