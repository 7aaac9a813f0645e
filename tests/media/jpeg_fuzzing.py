"""Feeds damaged JPEGs to our kernels, with every buffer beside memory that cannot be touched.

A stray read or write ends the process. Whatever the kernels accept must equal Pillow's pixels.
For a long run: python -m tests.media.jpeg_fuzzing COUNT SEED
"""

import collections
import ctypes
import faulthandler
import io
import json
import mmap
import random
import sys
import warnings

import numpy as np
import simplejpeg
from PIL import Image

from anyloader._media.jpeg import decode, encode, workspace
from anyloader._media.jpeg.header import read_header
from anyloader._media.jpeg.tiles import find_jpegtran, tiled
from anyloader._media.pixel_source import Box
from tests.media import jpeg_files

PAGE, ROOM = mmap.PAGESIZE, 1 << 23
MAX_PIXELS = 10**6


def forbid(start, stop):
    start, stop = -(-start // PAGE) * PAGE, stop // PAGE * PAGE
    assert start < stop
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), 0)


class Fenced:
    """Wraps a kernel, so that each of its byte arrays starts or ends at a forbidden page."""

    def __init__(self, kernel, rng):
        self.kernel, self.rng, self.rooms = kernel, rng, collections.defaultdict(self.room)

    @staticmethod
    def room():
        memory = np.frombuffer(mmap.mmap(-1, ROOM + 2 * PAGE), np.uint8)
        for start in (memory.ctypes.data, memory.ctypes.data + PAGE + ROOM):
            forbid(start, start + PAGE)
        return memory[PAGE:-PAGE]

    def __call__(self, *arguments):
        moved = list(arguments)
        for place, each in enumerate(arguments):
            if isinstance(each, np.ndarray) and each.dtype == np.uint8:
                start = 0 if self.rng.random() < 0.2 else ROOM - len(each)
                moved[place] = self.rooms[place][start : start + len(each)]
                moved[place][:] = each
        result = self.kernel(*moved)
        for old, new in zip(arguments, moved, strict=True):
            if old is not new and old.flags.writeable:
                old[:] = new
        return result


def fence_everything(rng):
    from anyloader._media.jpeg import units

    units._decode, encode._recode = Fenced(units._decode, rng), Fenced(encode._recode, rng)
    work, regions = workspace.scratch(0)[-1], workspace.REGIONS
    starts = [region.start for region in regions[1:]] + [regions[-1].stop + 2 * PAGE]
    for region, following in zip(regions, starts, strict=True):
        forbid(work + region.stop, work + following)


def mutated(rng, source, scan_at):
    data = bytearray(source)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(min(len(data), scan_at) if rng.random() < 0.4 else len(data))
        kind = rng.randrange(12)
        if kind < 4:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 7:
            data[at] = rng.choice([0, 1, 0x11, 0x44, 255, rng.randrange(256)])
        elif kind == 7:
            data[at : at + rng.randrange(40)] = rng.randbytes(rng.randrange(1, 40))
        elif kind == 8:
            data[at:at] = rng.choice([b"\xff\0", b"\0", b"\xff", b"\xfe"]) * rng.choice([1, 2, 900])
        elif kind == 9:
            data[at:at] = bytes([255, rng.randrange(0xD0, 0xDB)])
        elif kind == 10:
            data[at + 1 :] = rng.choice([b"", b"\xff", b"\xff\xd9"])
        elif (frame := data.find(b"\xff\xc0")) >= 0:  # Its size, or a component.
            at = frame + rng.randrange(5, 19)
            data[at : at + 1] = bytes([rng.choice([1, 0x12, 0x21, 0x22, 0x41, rng.randrange(256)])])
    return bytes(data)


def by_pillow(data):
    try:
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    except (OSError, SyntaxError):
        return None


def outcome(rng, data):
    header = read_header(data)
    height, width = header[:2] if header else (8, 8)
    top, left = rng.randrange(height) * rng.randrange(2), rng.randrange(width)
    box = Box(top, left, rng.randint(1, min(height - top, 40)), rng.randint(1, width - left))
    pixels = decode.decode_baseline(data, box)
    new_width = rng.randint(1, 50)
    across = (box.width, new_width, 0, new_width, 0), rng.randint(1, 2), True, False
    assert (decode.decode_baseline(data, box, across) is None) == (pixels is None)
    if not header or height * width > MAX_PIXELS:
        return "too large" if header else "no header"
    is_sound = decode.is_sound(data, header)
    if pixels is None and not is_sound:
        return "declined"
    if (expected := by_pillow(data)) is None:
        return "refused by Pillow"
    assert pixels is None or np.array_equal(pixels, box.cut(expected))
    if not is_sound:
        return "equal under the crop"
    try:
        simplejpeg.decode_jpeg(data)
    except ValueError as complaint:
        assert "corrupt" not in str(complaint).lower(), complaint
    if (recoded := tiled(data, 1e9)) != data:
        assert np.array_equal(by_pillow(recoded), expected)
    return "sound"


def main(count, seed):
    rng, outcomes = random.Random(seed), collections.Counter()
    warnings.simplefilter("ignore")
    fence_everything(rng)
    for number in range(count):
        if number % 10_000 == 0:
            faulthandler.dump_traceback_later(900, exit=True)  # In case a kernel hangs.
            sources = [jpeg_files.from_pillow(rng, most=rng.choice([20, 110])) for _ in range(50)]
            for sampling in rng.sample(jpeg_files.SAMPLINGS, 8) if find_jpegtran() else ():
                image = jpeg_files.content(rng, rng.randint(1, 90), rng.randint(1, 90))
                sources.append(jpeg_files.from_cjpeg(image, "-sample", sampling))
            sources = [(each, read_header(each).scan_at) for each in sources]

        try:
            outcomes[outcome(rng, mutated(rng, *rng.choice(sources)))] += 1
        except AssertionError as error:
            error.add_note(f"At file {number} of seed {seed}.")
            raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    faulthandler.enable()
    main(*map(int, sys.argv[1:]))
