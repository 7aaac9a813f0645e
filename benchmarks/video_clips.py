"""Ten-second H.264 clips made from photos, to stand in for Kinetics.

Each has one to three shots from a hand-held camera that pans and zooms, a subject that moves
across the scene, and sensor noise. They are encoded as the usual Kinetics scripts do it, with
x264's defaults: the medium preset, CRF 23, B-frames, and a keyframe every 250 frames or at a cut.
"""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

import anyloader as al
from anyloader._core.digest import digest
from anyloader._storage.files import atomic_write, cache_dir

FRAMES, FPS = 300, 30


def make_clips(photos: str, count: int, height: int, width: int) -> list[str]:
    """The paths of `count` clips, which are made only if the cache does not have them."""
    data = al.image_folder(photos)
    folder = cache_dir() / "benchmarks" / f"clips-{digest(data._reader.identity)}-{width}x{height}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}.mp4" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            print(f"Making {path}", flush=True)
            _encode(path, _film(data, number, height, width), height, width)
    return list(map(str, paths))


def _encode(path: Path, frames: Iterator[np.ndarray], height: int, width: int) -> None:
    with atomic_write(path) as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", FPS, height=height, width=width)
        stream.codec_context.thread_type = "FRAME"  # As the ffmpeg command: one slice a frame.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def _film(data: al.Dataset, number: int, height: int, width: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(number)
    noise = rng.normal(0, 2, (height + 64, width + 64, 1)).round().astype(np.int16)
    cuts = np.sort(rng.integers(30, FRAMES - 30, number % 3))
    for length in np.diff([0, *cuts, FRAMES]):
        scene, subject = (Image.fromarray(data[i]["image"]) for i in rng.integers(0, len(data), 2))
        for frame in _shot(scene, subject, length, height, width, rng):
            top, left = rng.integers(0, 64, 2)
            grain = noise[top : top + height, left : left + width]
            yield (np.asarray(frame) + grain).clip(0, 255).astype(np.uint8)


def _shot(
    scene: Image.Image,
    subject: Image.Image,
    length: int,
    height: int,
    width: int,
    rng: np.random.Generator,
) -> Iterator[Image.Image]:
    size = np.array([width, height])
    scene = ImageOps.fit(scene, (2 * width, 2 * height))
    side = height * 2 // 3
    subject = ImageOps.fit(subject, (side, side))
    outline = Image.new("L", subject.size)
    ImageDraw.Draw(outline).ellipse((side // 6, 4, side * 5 // 6, side - 4), 255)
    subject.putalpha(outline.filter(ImageFilter.GaussianBlur(1)))
    zooms = np.linspace(*rng.uniform(1.1, 1.5, 2), length)
    pans = np.linspace(*rng.uniform(0.2, 0.8, (2, 2)), length)
    shake = rng.normal(0, 0.002, (length, 2)).cumsum(axis=0)
    phases = rng.uniform(0, 2 * np.pi, 3)
    for i in range(length):
        seen = size * zooms[i]
        corner = (2 * size - seen) * (pans[i] + shake[i]).clip(0, 0.999)
        frame = scene.resize((width, height), Image.BILINEAR, (*corner, *(corner + seen)))
        swing = np.sin(phases + i / FPS * np.array([1.1, 2.3, 3.1]))
        moved = subject.rotate(20 * swing[2], Image.BILINEAR)
        place = (size - side) * (0.5 + 0.4 * swing[:2])
        frame.paste(moved, tuple(place.astype(int).tolist()), moved)
        yield frame
