"""What `check` and `pack` call a damaged image, and what they let pass."""

import io
import random
import re

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader._media.image import EncodedImage
from anyloader._media.jpeg.header import read_header
from tests.helpers import encode, picture

PIXELS = picture(160, 200, 0)
PLAIN = encode(PIXELS, quality=95)
RESTARTS = encode(PIXELS, quality=95, restart_marker_rows=1)
PROGRESSIVE = encode(PIXELS, quality=95, progressive=True)


def cmyk():
    Image.fromarray(PIXELS).convert("CMYK").save(stream := io.BytesIO(), "JPEG", quality=95)
    return stream.getvalue()


def padded(data, markers):
    at = data.index(b"\xff\xda") + 2
    return data[:at] + re.sub(b"(?=\xff[%b])" % markers, bytes(20), data[at:])


def odd_kinds():
    at = read_header(PLAIN).scan_at
    return {
        "progressive": PROGRESSIVE,
        "CMYK": cmyk(),
        "unknown JFIF version": PLAIN[:11] + b"\3" + PLAIN[12:],
        "no range of coefficients": PLAIN[: at - 3] + bytes(3) + PLAIN[at:],
    }


def test_harmless_oddities_pass():
    for name, data in {
        **odd_kinds(),
        "padded, with a second picture": padded(PLAIN, b"\xd9") + PLAIN,
        "padded restarts": padded(RESTARTS, b"\xd0-\xd7"),
        "padded scans": padded(PROGRESSIVE, b"\xc4"),
        "junk in the header": PLAIN.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    }.items():
        EncodedImage(data, name).verify()


@pytest.mark.parametrize("kind", odd_kinds())
def test_damage_is_found_in_every_kind_of_jpeg(kind):
    data = odd_kinds()[kind]
    at = data.index(b"\xff\xda") + 100
    at += data[at - 1] == 255
    junk = bytes(random.Random(0).choices(range(255), k=300))
    with pytest.raises(al.BadSampleError, match="damaged"):
        EncodedImage(data[:at] + junk + data[at:], kind).verify()


def test_a_png_is_turned_by_exif_that_follows_its_pixels(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(PIXELS).save(stream := io.BytesIO(), "PNG", exif=exif)
    data = stream.getvalue()
    start = data.index(b"eXIf") - 4
    stop = start + 12 + int.from_bytes(data[start : start + 4])
    (tmp_path / "a").mkdir()
    late = data[:start] + data[stop:-12] + data[start:stop] + data[-12:]
    (tmp_path / "a/late.png").write_bytes(late)
    assert np.array_equal(al.image_folder(tmp_path)[0]["image"], np.rot90(PIXELS, -1))
