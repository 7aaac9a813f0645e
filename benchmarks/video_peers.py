"""The video jobs behind a torch DataLoader, with torchcodec, decord and the original's PyAV code.

torchcodec and decord get one thread each, since the workers fill the cores. They decode only the
chosen frames, and resize and crop them as uint8 before normalising.
"""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

FRAMES, VIEWS, CROPS = 8, 10, 3


class Job(NamedTuple):
    files: list[str]
    rate: int
    batch_size: int
    workers: int


class Reader(NamedTuple):
    count: int
    fps: float
    read: Callable[[list[int]], Any]  # Gives a uint8 tensor (T, 3, H, W).


def torchcodec(path: str) -> Reader:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    return Reader(
        len(decoder), decoder.metadata.average_fps, lambda at: decoder.get_frames_at(at).data
    )


def decord(path: str) -> Reader:
    import torch  # isort: skip  # Before decord, which crashes the other way round.
    from decord import VideoReader

    reader = VideoReader(path, num_threads=1)

    def read(at: list[int]) -> Any:
        return torch.from_dlpack(reader.get_batch(at).to_dlpack()).permute(0, 3, 1, 2)

    return Reader(len(reader), reader.get_avg_fps(), read)


def original(path: str) -> Reader:
    """Seeks to the clip and converts all of its frames, then picks some and makes them floats."""
    import av
    import torch

    container = av.open(path)
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1
    step = stream.duration / stream.frames

    def read(at: list[int]) -> Any:
        clip = []
        with container:
            container.seek(int(at[0] * step), stream=stream)
            for frame in container.decode(stream):
                if frame.pts >= at[0] * step:
                    clip.append(frame.to_ndarray(format="rgb24", threads=1))
                if frame.pts >= at[-1] * step:
                    break
        chosen = torch.from_numpy(np.stack(clip))[[number - at[0] for number in at]]
        return chosen.permute(0, 3, 1, 2).float()

    return Reader(stream.frames, float(stream.average_rate), read)


def _numbers(reader: Reader, rate: int, share: float) -> list[int]:
    span = FRAMES * rate * reader.fps / 30
    start = max(reader.count - span, 0) * share
    return (
        np.linspace(start, start + span - 1, FRAMES).astype(int).clip(0, reader.count - 1).tolist()
    )


def _resize(clip: Any, short: int) -> Any:
    from torch.nn.functional import interpolate

    size = tuple(side * short // min(clip.shape[2:]) for side in clip.shape[2:])
    return clip if size == clip.shape[2:] else interpolate(clip, size, mode="bilinear")


def _finish(clip: Any) -> Any:
    return clip.permute(1, 0, 2, 3).contiguous().float().mul_(1 / (255 * 0.225)).sub_(2)


def train(open_: Callable[[str], Reader], job: Job) -> Iterable[int]:
    """A random clip, short-side jitter, a crop of 224, a flip, and normalising."""

    def sample(index: int) -> Any:
        reader = open_(job.files[index])
        clip = reader.read(_numbers(reader, job.rate, random.random()))
        clip = _resize(clip, random.randint(256, 320))
        top, left = (random.randint(0, side - 224) for side in clip.shape[2:])
        clip = clip[:, :, top : top + 224, left : left + 224]
        return _finish(clip.flip(3) if random.random() < 0.5 else clip)[None]

    return _stream(sample, len(job.files), job.batch_size, job.workers, shuffle=True)


def test(open_: Callable[[str], Reader], job: Job, together: int) -> Iterable[int]:
    """Ten views and three crops of 256, of which so many come `together` from one decode."""

    def sample(index: int) -> Any:
        import torch

        video, first = divmod(index * together, VIEWS * CROPS)
        parts = [divmod(each, CROPS) for each in range(first, first + together)]
        reader = open_(job.files[video])
        views = {view: _numbers(reader, job.rate, view / VIEWS) for view, _ in parts}
        numbers = sorted({number for each in views.values() for number in each})
        frames = _finish(_resize(reader.read(numbers), 256))
        clips = {view: frames[:, list(map(numbers.index, each))] for view, each in views.items()}
        lefts = [-(-(frames.shape[3] - 256) * crop // (CROPS - 1)) for crop in range(CROPS)]
        return torch.stack([clips[view].narrow(3, lefts[crop], 256) for view, crop in parts])

    count = len(job.files) * VIEWS * CROPS // together
    return _stream(sample, count, -(-job.batch_size // together), job.workers, shuffle=False)


def _stream(
    sample: Callable[[int], Any], count: int, batch_size: int, workers: int, shuffle: bool
) -> Iterable[int]:
    from torch.utils.data import DataLoader, Dataset

    class Clips(Dataset):
        def __len__(self) -> int:
            return count

        def __getitem__(self, index: int) -> Any:
            return sample(index), 0, index

    sample(0)  # Imports the decoder before the fork, and fails here if it is not installed.
    loader = DataLoader(
        Clips(), batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0
    )
    while True:
        for clips, _, _ in loader:
            yield clips.shape[0] * clips.shape[1]
