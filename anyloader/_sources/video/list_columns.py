"""What the columns of a video list mean, by their names."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyloader._core.errors import check_choice, suggest

_UNIT = r"(?:_?(?:time|timestamp|s|secs?|seconds)){0,2}"
_WHAT = r"(?:(?:time|timestamp|t|clip|segment)_)?"
# For each role, patterns for the names of its column. An earlier pattern wins.
_NAMES: dict[str, tuple[str, ...]] = {
    "video": (
        *("path", "video_path", "file_path", "filepath", "filename", "file_name", "file", "video"),
        *("clip_path", "clip", "video_name", "name", "youtube_id", "video_?file"),
        "video_?id",
    ),
    "label": (
        *("label", "labels", "class", "category", "action", "target", "class_name"),
        r"(?:label|class|category|action|activity)(?:_?(?:class|label|name|id|idx|index))?",
        *("cls", "gt", "tag"),
    ),
    "start": (rf"{_WHAT}(?:start|begin){_UNIT}",),
    "end": (rf"{_WHAT}(?:end|stop|finish){_UNIT}",),
    "start_ms": (rf"{_WHAT}(?:start|begin){_UNIT}_ms",),
    "end_ms": (rf"{_WHAT}(?:end|stop|finish){_UNIT}_ms",),
    "start_frame": (r"(?:start|begin|first)_?frame|frame_start",),
    "end_frame": (r"(?:end|stop|finish|last)_?frame|frame_(?:end|stop)",),
    "duration": (rf"duration{_UNIT}",),
}
_KINETICS = ("youtube_id", "time_start", "time_end")
# The roles that can give a stretch, and how many of their units make a second.
_STRETCHES = (("start", "end", 1), ("start_ms", "end_ms", 1000), ("start_frame", "end_frame", None))
_TIME = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,4}):)?((?:\d{1,12}\.?|\.\d)\d*(?:e[-+]?\d\d?)?)", re.I)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")  # The comma may as well be a decimal one.


class Roles(NamedTuple):
    """The columns that say which frames a row means, and what its label is."""

    video: str
    label: str | None = None
    start: str | None = None
    end: str | None = None
    duration: str | None = None  # In place of `end`.
    per_second: int | None = 1  # None if `start` and `end` are numbers of frames.
    is_kinetics: bool = False  # Then `start` and `end` are only parts of the file's name.

    @property
    def columns(self) -> list[str]:
        names = self.video, self.label, self.start, self.end, self.duration
        return [name for name in names if name is not None]

    @property
    def has_stretch(self) -> bool:
        return bool(self.start or self.end) and not self.is_kinetics

    def stretch(self, row: Mapping[str | None, str]) -> tuple[float, float]:
        """A row's start and end, in seconds or frames. An empty cell leaves that end open."""
        start = _time(row.get(self.start, ""), 0)
        end = _time(row.get(self.end, ""), start + _time(row.get(self.duration, ""), math.inf))
        if not (start < end or (start == end and self.per_second is None)):
            raise ValueError(f"its start ({start:g}) is not before its end ({end:g})")
        return start / (self.per_second or 1), end / (self.per_second or 1)


def _time(text: str, default: float) -> float:
    if not text:
        return default
    if _THOUSANDS.fullmatch(text) or not (match := _TIME.fullmatch(text.replace(",", "."))):
        raise ValueError(f"{text!r:.40} is not a time such as 61.5 or 00:01:01.5")
    hours, minutes, seconds = map(float, match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def role_of(name: str) -> str | None:
    """The role that a column of this name usually has."""
    return next((role for role in _NAMES if _named(role, [name])), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _named(role: str, names: Sequence[str]) -> list[str]:
    return [name for each in _NAMES[role] for name in names if re.fullmatch(each, _plain(name))]


def find_roles(
    location: str, names: Sequence[str], of_videos: Sequence[str], given: Mapping[str, str | None]
) -> Roles:
    """The roles of a table's columns. The first row has names of video files in `of_videos`."""
    for role, name in given.items():
        check_choice("a key of roles", role, _NAMES)
        if name is not None and name not in names:
            raise ValueError(f"{location} has no column {name!r}. {suggest(name, names)}")
    free = [name for name in names if name not in given.values()]
    found = {role: next(iter(_named(role, free)), None) for role in _NAMES} | dict(given)
    by_plain = {_plain(name): name for name in names}
    if "video" not in given:
        if by_plain.keys() >= set(_KINETICS):
            video, start, end = (by_plain[name] for name in _KINETICS)
            return Roles(video, found["label"], start, end, is_kinetics=True)
        likely = [*_named("video", of_videos), *(n for n in of_videos if n not in found.values())]
        found["video"] = next(iter(likely), found["video"])
    if found["video"] is None:
        raise ValueError(
            f"{location}: none of the columns {list(names)!r:.200} is known to hold the paths of "
            "videos. Say which does with roles={'video': ...}."
        )
    # A stretch that the user names comes before one that only has the usual names.
    for first, last, per_second in sorted(
        _STRETCHES, key=lambda each: not any(map(given.get, each[:2]))
    ):
        if found[first] or found[last]:
            duration = found["duration"] if first == "start" and not found[last] else None
            stretch = found[first], found[last], duration, per_second
            return Roles(found["video"], found["label"], *stretch)
    return Roles(found["video"], found["label"])
