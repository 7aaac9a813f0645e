"""Where one core's time goes in the main job, and how far that is from the entropy decoder's.

Every code of a JPEG up to the end of the crop must be read, or in a pack every code of the tiles
under it, whatever else is saved. That limit is measured by running our decoder without making
pixels. libjpeg-turbo's time for the whole files is given beside it.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import simplejpeg

import anyloader as al
from anyloader import transforms as T
from anyloader._core.randomness import Rng
from anyloader._media.jpeg.decode import is_sound
from anyloader._media.jpeg.header import read_header
from benchmarks import harness
from benchmarks.images import main_job

PASSES, ROUNDS = 3, 5


def microseconds(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> float:
    def once() -> float:
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        return (time.perf_counter() - start) / len(calls) * 1e6

    return statistics.median(once() for _ in range(ROUNDS))


def stages(data: al.Dataset) -> dict[str, float]:
    with al.Loader(main_job(data), 16, True, num_workers=1, num_epochs=PASSES * ROUNDS) as loader:
        for _ in loader:
            pass
    seconds = loader.stats().stages
    found = {name: seconds[name] for name in ("read", "decode", "resize and write")}
    found |= {"the rest": sum(seconds.values()) - sum(found.values()), "all": sum(seconds.values())}
    found = {name: 1e6 * value for name, value in found.items()}
    return found | {"the codes alone": microseconds(is_sound, crops(data))}


def crops(data: al.Dataset) -> list[tuple[Any, ...]]:
    """The bytes, the header and a random crop of each JPEG, a few times over."""
    crop, found = T.RandomResizedCrop(224), []
    for key in range(PASSES * len(data)):
        file = data.source[key % len(data)]["image"]._source.data
        if header := read_header(file):
            found.append((file, header, crop.draw(Rng(key), *header[:2]).crop))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    folder = al.image_folder(parser.parse_args().folder)
    with tempfile.TemporaryDirectory() as scratch:
        packed = al.pack(folder, scratch)
        rows = {"Files as they are": stages(folder), "Packed": stages(packed)}
    print(f"{harness.machine()}, microseconds an image\n")
    print(f"| | {' | '.join(rows['Packed'])} |\n|---|{'---:|' * 6}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.0f}' for value in row.values())} |")
    whole = microseconds(
        simplejpeg.decode_jpeg, [each[:1] for each in crops(folder)[: len(folder)]]
    )
    print(f"\nDecoding whole files with libjpeg-turbo: {whole:.0f}")


if __name__ == "__main__":
    main()
