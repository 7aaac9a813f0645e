"""Choosing the frames of a video. Only the chosen ones are ever converted or resized."""

import dataclasses
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, bad_sample, check_choice, check_integer
from anyloader._core.kinds import PIXEL_MAPS, FieldKinds
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, read_field, write_field
from anyloader._media.pixels import Pixels, as_pixels
from anyloader._media.video.timing import Timing, as_rate
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._image.lists import transform_each
from anyloader.transforms._image.targets import annotations_of, as_map


def _clip(sample: Sample, name: str, user: object) -> Pixels:
    kind = type(user).__name__
    video = as_pixels(require_field(sample, name, kind), f"{kind} on {name!r}")
    if len(video._source.shape) != 4:
        raise PipelineError(
            f"{kind} needs a clip (T, H, W, C), but {name!r} is {video.shape}. "
            "Name the field of the video with field=."
        )
    if not video._source.shape[0]:
        raise bad_sample(f"The field {name!r}", "the clip has no frames")
    return video


@dataclass(frozen=True)
class _Choosing(Transform):
    """Keeps some frames of `field`. With `times`, that field gets their times in seconds."""

    field: str = dataclasses.field(default="video", kw_only=True, repr=False)
    times: str | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def effects(self) -> Effects:
        writes = (self.field, *filter(None, [self.times]))
        return Effects(
            (self.field,), writes, PIXEL_MAPS, self._is_random(), follows=self._follows()
        )

    def _is_random(self) -> bool:
        return False

    def _follows(self) -> frozenset[str]:
        return frozenset()

    @abstractmethod
    def _choose(self, video: Pixels, count: int, sample: Sample, rng: Rng) -> list[int]:
        """The numbers of the frames to keep, out of `count`."""

    def _upcoming(self, video: Pixels, count: int, rng: Rng) -> Sequence[int]:
        """The frames that the next samples will want."""
        return ()

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        if isinstance(sample.get(self.field), list) and self.times is None:
            return transform_each(self, sample, [self.field], rng)
        video = _clip(sample, self.field, self)
        count = video._source.shape[0]
        frames = self._choose(video, count, sample, rng)
        if self.times is not None:
            if (times := video._source.times()) is None:
                raise PipelineError(
                    f"{self} cannot give times: {self.field!r} is a plain array, which has no "
                    "frame rate. Leave out times=."
                )
            sample[self.times] = times[frames]
        sample[self.field] = video.take(frames, self._upcoming(video, count, rng))
        self._choose_in_maps(sample, rng.context.kinds, video, frames)
        return sample

    def _choose_in_maps(
        self, sample: Sample, kinds: FieldKinds, video: Pixels, frames: list[int]
    ) -> None:
        """A mask or a depth map that has a layer for each frame keeps those of the same frames."""
        user = type(self).__name__
        for name, kind in annotations_of(user, {self.field: "video"}, sample, kinds, None).items():
            if kind in ("mask", "depth"):
                layers = as_map(user, name, read_field(sample, name), kind, video.size)
                if layers._source.shape[:-3] == video._source.shape[:1]:
                    write_field(sample, name, layers.take(frames))


@dataclass(frozen=True)
class SelectFrames(_Choosing):
    """Keep the frames of a video that have the given numbers.

    Args:
        numbers: The frames to keep, in order. Negative numbers count from the end. A video that
            lacks one of them is a bad sample.
        field: The field that holds the video.
        times: The name of a new field for the times of the chosen frames, in seconds.

    Examples:
        >>> T.SelectFrames([0, -1])(video).shape
        (2, 48, 64, 3)
    """

    numbers: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "numbers", tuple(map(operator.index, self.numbers)))
        if not self.numbers:
            raise ValueError("SelectFrames needs at least one frame number.")

    def _choose(self, video: Pixels, count: int, sample: Sample, rng: Rng) -> list[int]:
        if outside := [number for number in self.numbers if not -count <= number < count]:
            origin = video._source.name()
            raise bad_sample(origin, f"it has {count} frames, so none with the number {outside[0]}")
        return [number % count for number in self.numbers]


@dataclass(frozen=True)
class _Counted(_Choosing):
    frames: int

    def __post_init__(self) -> None:
        check_integer("frames", self.frames, 1)

    def _step_frames(self, rng: Rng) -> int:
        """How many frames to take at this step, which multigrid training may lower."""
        return max(round(self.frames * (rng.context.step.frames_scale or 1)), 1)


@dataclass(frozen=True)
class _Strided(_Counted):
    rate: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("rate", self.rate, 1)

    def _step_shape(self, rng: Rng) -> tuple[int, int]:
        """The number of frames and their stride at this step.

        If multigrid lowers the frames, the stride is drawn, up to one that spans the full clip.
        """
        frames = self._step_frames(rng)
        return frames, self.rate + rng.below(self.rate * max(self.frames // frames - 1, 0) + 1)


@dataclass(frozen=True)
class SampleClip(_Strided):
    """Choose evenly spaced frames from one stretch of a video. Only those frames are converted.

    The video (T, H, W, C) becomes (frames, H, W, C). One that ends too soon repeats its last frame.

    Args:
        frames: The number of frames to keep.
        rate: The stride between them, in frames at `fps`.
        position: Where the stretch lies: "random", "center", (v, V) for view v of V, or "view" for
            the view that `al.video_views` asks for. View v starts after v / V of the time that the
            stretch leaves over.
        fps: The frame rate that `rate` refers to, so that a clip lasts equally long in every video.
            With None, or for an array, `rate` counts the video's own frames.
        spread: Whether view v starts after v / (V - 1) instead, so that the last reaches the end.
        field: The field that holds the video.
        times: The name of a new field for the times of the chosen frames, in seconds.

    Examples:
        >>> T.SampleClip(8, rate=2)(video).shape
        (8, 48, 64, 3)
    """

    _: KW_ONLY
    position: str | Sequence[int] = "random"
    fps: float | None = 30
    spread: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fps is not None:
            as_rate(self.fps)
        if isinstance(self.position, str):
            check_choice("position", self.position, ("random", "center", "view"))
        elif len(self.position) != 2 or self.position[0] not in range(self.position[1]):
            raise ValueError(f"position must be (v, V) with 0 <= v < V, not {self.position!r}.")

    def _is_random(self) -> bool:
        return self.position == "random"

    def _follows(self) -> frozenset[str]:
        return frozenset({"view"} if self.position == "view" else ())

    def _choose(self, video: Pixels, count: int, sample: Sample, rng: Rng) -> list[int]:
        frames, rate = self._step_shape(rng)
        if self.position == "random":
            share = Fraction(rng.random())
        elif self.position == "center":
            share = Fraction(1, 2)
        else:
            share = self._share(*self._view(rng))
        return self._frames(video, count, frames, rate, [share])

    def _upcoming(self, video: Pixels, count: int, rng: Rng) -> Sequence[int]:
        if self.position != "view":
            return ()
        view, views = self._view(rng)
        shares = [self._share(later, views) for later in range(view + 1, views)]
        return self._frames(video, count, self.frames, self.rate, shares)

    def _view(self, rng: Rng) -> Any:
        if self.position != "view":
            return self.position
        if rng.context.view is None:
            raise PipelineError(
                f"{self} does not know its view. Map it first, and then wrap the dataset: "
                "al.video_views(data.map(...), views=10)."
            )
        return rng.context.view

    def _share(self, view: int, views: int) -> Fraction:
        if not self.spread:
            return Fraction(view, views)
        return Fraction(view, views - 1) if views > 1 else Fraction(1, 2)

    def _frames(
        self, video: Pixels, count: int, frames: int, rate: int, shares: list[Fraction]
    ) -> list[int]:
        """The frames of each clip that starts after a share of the spare time."""
        timing = None if self.fps is None else video._source.timing()
        span = frames * rate * (timing.fps / as_rate(self.fps or 1) if timing else Fraction(1))
        starts = [max(count - span, Fraction(0)) * share for share in shares]
        positions = (start + offset for start in starts for offset in _offsets(span, frames))
        return (timing or Timing(Fraction(1))).frames_at(positions, count)


@lru_cache(maxsize=256)
def _offsets(span: Fraction, frames: int) -> list[Fraction]:
    stride = max(span - 1, Fraction(0)) / max(frames - 1, 1)
    return [number * stride for number in range(frames)]


@dataclass(frozen=True)
class SampleSegments(_Counted):
    """Cut a video into equal parts, and keep one frame from each.

    The video (T, H, W, C) becomes (frames, H, W, C).

    Args:
        frames: The number of parts.
        position: Which frame of a part to keep: a "random" one or the "center" one.
        field: The field that holds the video.
        times: The name of a new field for the times of the chosen frames, in seconds.

    Examples:
        >>> T.SampleSegments(4)(video).shape
        (4, 48, 64, 3)
    """

    _: KW_ONLY
    position: str = "random"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("position", self.position, ("random", "center"))

    def _is_random(self) -> bool:
        return self.position == "random"

    def _choose(self, video: Pixels, count: int, sample: Sample, rng: Rng) -> list[int]:
        frames = self._step_frames(rng)
        ends = [round(Fraction(number * (count - 1), frames)) for number in range(frames + 1)]
        if self.position == "center":
            return [(first + last) // 2 for first, last in pairwise(ends)]
        return [first + rng.below(last - first + 1) for first, last in pairwise(ends)]


@dataclass(frozen=True)
class KeyframeClip(_Strided):
    """Choose the frames of a clip around a given frame, as AVA's models want.

    The video (T, H, W, C) becomes (frames, H, W, C). Past its ends, the first or last frame
    repeats.

    Args:
        frames: The number of frames to keep.
        rate: The stride between them.
        keyframe: The field that holds the number of the middle frame.
        field: The field that holds the video.
        times: The name of a new field for the times of the chosen frames, in seconds.

    Examples:
        >>> T.KeyframeClip(4, rate=2)({"video": video, "keyframe": 10})["video"].shape
        (4, 48, 64, 3)
    """

    _: KW_ONLY
    keyframe: str = "keyframe"

    def _choose(self, video: Pixels, count: int, sample: Sample, rng: Rng) -> list[int]:
        frames, rate = self._step_shape(rng)
        first = int(require_field(sample, self.keyframe, self)) - frames * rate // 2
        return np.clip(first + rate * np.arange(frames), 0, count - 1).tolist()


@dataclass(frozen=True)
class Pathways(Transform):
    """Turn a clip into the list [slow, fast] that SlowFast takes.

    Fast has all T frames, and slow has T // alpha of them, from the first to the last. Put it after
    all image transforms.

    Args:
        alpha: The number of fast frames for each slow one. None gives a list of only the whole
            clip.
        field: The field that holds the video.

    Examples:
        >>> [pathway.shape for pathway in T.Pathways(4)(video)]
        [(8, 48, 64, 3), (32, 48, 64, 3)]
    """

    alpha: int | None
    field: str = dataclasses.field(default="video", kw_only=True, repr=False)
    _uses_pixels = True

    def __post_init__(self) -> None:
        if self.alpha is not None:
            check_integer("alpha", self.alpha, 1)

    def effects(self) -> Effects:
        return Effects((self.field,), (self.field,), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        fast = _clip(sample, self.field, self)
        if self.alpha is None or rng.context.skips_pixels:
            sample[self.field] = [fast]
            return sample
        fast, count = fast._settle(), fast._source.shape[0]
        slow = max(count // self.alpha, 1)
        frames = [number * (count - 1) // max(slow - 1, 1) for number in range(slow)]
        sample[self.field] = [fast.take(frames), fast]
        return sample
