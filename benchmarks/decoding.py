"""Where one core's time goes in the main job, and how far that is from the entropy decoder's.

A JPEG's codes under the crop must be read one by one, whatever else is saved. That limit is
measured by decoding the same tiles to grey at an eighth of the size, which skips nearly all else.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import simplejpeg

import anyloader as al
from anyloader import transforms as T
from anyloader.core.randomness import Rng
from anyloader.media.jpeg.header import read_header
from anyloader.media.jpeg.scan import Scan
from benchmarks import harness
from benchmarks.images import main_job

PASSES, ROUNDS = 3, 5


def microseconds(function: Callable[[Any], Any], streams: list[Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        for stream in streams:
            function(stream)
        return (time.perf_counter() - start) / len(streams) * 1e6

    return statistics.median(once() for _ in range(ROUNDS))


def stages(data: al.Dataset) -> dict[str, float]:
    with al.Loader(main_job(data), 16, True, num_workers=1, num_epochs=PASSES * ROUNDS) as loader:
        for _ in loader:
            pass
    seconds = loader.stats().stages
    found = {name: seconds[name] for name in ("read", "decode", "resize and write")}
    found |= {"the rest": sum(seconds.values()) - sum(found.values()), "all": sum(seconds.values())}
    return {name: 1e6 * value for name, value in found.items()}


def tiles_under_crops(packed: al.Dataset) -> list[Any]:
    crop, streams = T.RandomResizedCrop(224), []
    for key in range(PASSES * len(packed)):
        data = packed.source[key % len(packed)]["image"].source.data
        if (header := read_header(data)) and (scan := Scan.of(data, header)):
            streams.append(scan.cut(scan.cover(crop.draw(Rng(key), *header[:2]).crop, 0)))
    return streams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    folder = al.image_folder(parser.parse_args().folder)
    with tempfile.TemporaryDirectory() as scratch:
        packed = al.pack(folder, scratch)
        rows = {"Files as they are": stages(folder), "Packed": stages(packed)}
        tiles = tiles_under_crops(packed)
    print(f"{harness.machine()}, microseconds an image\n")
    print(f"| | {' | '.join(rows['Packed'])} |\n|---|{'---:|' * 5}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.0f}' for value in row.values())} |")
    files = [folder.source[index]["image"].source.data for index in range(len(folder))]
    whole = microseconds(simplejpeg.decode_jpeg, [each for each in files if read_header(each)])
    codes_only = partial(simplejpeg.decode_jpeg, colorspace="gray", min_height=1, min_width=1)
    print(f"\nDecoding whole files: {whole:.0f}")
    print(f"Entropy decoding of the tiles under the crop: {microseconds(codes_only, tiles):.0f}")


if __name__ == "__main__":
    main()
