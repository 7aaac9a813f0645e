"""A plain PNG writer, for the depths, filters and interlacing that Pillow does not write."""

import struct
import zlib

import numpy as np

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By colour type.
_PATTERN = "16462646 77777777 56565656 77777777 36463646 77777777 56565656 77777777"
_ADAM7 = np.array([list(map(int, row)) for row in _PATTERN.split()])  # Each pixel's pass.


def chunk(kind, content=b""):
    return struct.pack(">I", len(content)) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def png_of(samples, form, bits, rng=None, interlaced=False, chunks=b"", edit=lambda rows: rows):
    """A file of `samples` (H, W, C). `edit` may change the filtered rows."""
    rng = rng or np.random.default_rng(0)
    height, width, _ = samples.shape
    parts = [samples]
    if interlaced:
        numbers = _ADAM7[np.ix_(np.arange(height) % 8, np.arange(width) % 8)]
        chosen = (numbers == number for number in range(1, 8))
        parts = [samples[each.any(1)][:, each.any(0)] for each in chosen if each.any()]
    stream = zlib.compress(edit(b"".join(_filtered(part, bits, rng) for part in parts)))
    size = int(rng.choice([7, 200, 1 << 20]))
    pixels = b"".join(chunk(b"IDAT", stream[at : at + size]) for at in range(0, len(stream), size))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, form, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + chunks + pixels + chunk(b"IEND")


def _filtered(samples, bits, rng):
    height, _, channels = samples.shape
    each_bit = samples.reshape(height, -1, 1).astype(int) >> np.arange(bits)[::-1] & 1
    rows = np.packbits(each_bit.reshape(height, -1).astype(np.uint8), axis=1).astype(int)
    step = max(channels * bits // 8, 1)
    padded = np.pad(rows, ((1, 0), (step, 0)))
    left, above, corner = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    neighbours = np.stack([left, above, corner])
    nearest = np.choose(abs(left + above - corner - neighbours).argmin(0), neighbours)
    kinds = rng.choice(5, (height, 1), p=[0.05, 0.1, 0.2, 0.25, 0.4])
    predicted = np.choose(kinds, [0 * left, left, above, (left + above) // 2, nearest])
    return np.hstack([kinds, rows - predicted]).astype(np.uint8).tobytes()
