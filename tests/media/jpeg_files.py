"""Seeded JPEG files of every ordinary kind."""

import subprocess

import numpy as np

from anyloader._media.jpeg.header import read_header
from anyloader._media.jpeg.tiles import restart_interval, unit_size
from tests.helpers import encode, picture

SAMPLINGS = [
    *(f"{wide}x{tall}" for wide in range(1, 5) for tall in range(1, 5) if wide * tall <= 8),
    *("2x2,2x1,1x1", "2x2,1x2,2x1", "1x1,2x2,2x2", "2x1,2x1,2x1", "4x1,2x1,1x1", "1x4,1x2,1x1"),
]


def content(rng, height, width):
    """A picture that is smooth, harsh, pure noise, or flat with a busy part."""
    image, kind = picture(height, width, rng.getrandbits(16)), rng.randrange(6)
    if kind == 0:  # Extreme DC steps, and blocks without an end mark.
        return np.where(image > 127, 255, 0).astype(np.uint8)
    if kind == 1:
        return np.random.default_rng(rng.getrandbits(16)).integers(0, 256, image.shape, np.uint8)
    if kind == 2:  # A stream that repeats itself, in which a lane never falls into step.
        image[rng.randrange(height) :] = rng.randrange(256)
    return image


def from_pillow(rng, least=1, most=150, **options):
    image = content(rng, rng.randint(least, most), rng.randint(least, most))
    quality = rng.choice([5, 50, 75, 95, 100])
    return encode(
        image[..., 0] if rng.random() < 0.15 else image,
        subsampling=rng.randrange(3),
        quality=min(quality, 75) if options.get("progressive") else quality,
        optimize=rng.random() < 0.5 and image.size < 15_000,
        restart_marker_blocks=rng.choice([0, 0, 0, 1, 2, 7, 40]),
        **options,
    )


def from_cjpeg(image, *options):
    source = encode(image, "PPM")
    command = ["cjpeg", *map(str, options)]
    return subprocess.run(command, input=source, capture_output=True, check=True).stdout


def is_tiled(data):
    """Whether its restart markers divide each row of units evenly."""
    if not (header := read_header(data)):
        return False
    across, interval = -(-header.width // unit_size(header)[1]), restart_interval(data, header)
    return 0 < interval < across and across % interval == 0
