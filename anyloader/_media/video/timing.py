"""When the frames of a clip are shown."""

import math
from collections.abc import Iterable
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

import numpy as np

# Containers round their times. A rate counts as constant if every frame lies within this share of a
# frame of its regular time.
_JITTER = 0.25


class Timing(NamedTuple):
    """A constant frame rate, or the mean rate and each frame's time, in ticks from the first."""

    fps: Fraction
    ticks: np.ndarray | None = None
    tick: Fraction = Fraction(1)

    @classmethod
    def of(cls, ticks: np.ndarray, tick: Fraction, stated: Fraction) -> "Timing | None":
        """The timing of frames at these `ticks`, or None unless they ascend.

        `tick` is their unit in seconds, and `stated` is the frame rate in the video's header.
        """
        if (ticks[1:] <= ticks[:-1]).any():
            return None
        ticks = ticks - ticks[0]
        mean = (len(ticks) - 1) / (int(ticks[-1]) * tick) if len(ticks) > 1 else stated
        for fps in (stated, mean):
            if np.abs(ticks * float(tick * fps) - np.arange(len(ticks))).max() <= _JITTER:
                return cls(fps)
        return cls(mean, ticks, tick)

    def frames_at(self, positions: Iterable[Fraction], count: int) -> list[int]:
        """Which of `count` frames is on show at each position, a time in units of 1 / fps."""
        if self.ticks is None:
            return [min(math.floor(position), count - 1) for position in positions]
        last = int(self.ticks[-1])
        times = [min(position // (self.fps * self.tick), last) for position in positions]
        return (np.searchsorted(self.ticks, times, side="right") - 1).tolist()


def as_rate(fps: float) -> Fraction:
    """A user's frames per second, exactly: 29.97 is 2997/100."""
    if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, not {fps!r}.")
    return Fraction(float(fps)).limit_denominator(100_000)
