"""AVA: the people in one frame of each second of a film, and what they do."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import check_integer
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._sources.header import TOP_LINES, rank_delimiters
from anyloader._sources.lines import DELIMITERS, Line, as_integer, read_lines
from anyloader._sources.video.frame_list import FrameList, missing_video
from anyloader._sources.video.paths import Location
from anyloader._storage import resolve
from anyloader._storage.index import DependOn, Index, cached_index
from anyloader._storage.locations import each_of

Files = Location | Sequence[Location] | None

_FPS = 30
_FIRST_SECOND = 900  # Of the film, at the first frame.
_SECONDS = range(902, 1799)


class _BoxRow(NamedTuple):
    line: Line
    video: str
    second: int
    corners: tuple[str, ...]  # As written. Rows with the same text belong to one box.
    action: int | None
    last: str


class _Query(NamedTuple):
    """All that the index of boxes depends on."""

    frame_lists: list[str]
    truth: list[str]
    predictions: list[str]
    min_score: float
    every: int
    num_classes: int
    skip_missing: bool


class Ava(BuiltInSource):
    """The source of `ava`. `max_boxes` is the most people in any sample."""

    def __init__(self, query: _Query, root: Location | None) -> None:
        self._lists = [FrameList(each, root, _FPS) for each in query.frame_lists]
        self._videos = [(frames, n) for frames in self._lists for n in range(len(frames))]
        self.video_names = [frames.names[number] for frames, number in self._videos]
        self._query, self.is_remote = query, any(each.is_remote for each in self._lists)
        index = cached_index("ava2", query, partial(_scan, query, self.video_names))
        self._keys, self._starts = index.arrays["keys"], index.arrays["starts"]
        self._boxes, self._actions = index.arrays["boxes"], index.arrays["actions"]
        self._digest = index.notes["digest"]
        self.max_boxes = int(np.diff(self._starts).max())

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"ava({self._query.truth + self._query.predictions})"

    def __getitem__(self, index: int) -> Sample:
        number, second = self._keys[index].tolist()
        frames, place = self._videos[number]
        video, rows = frames.video(place), slice(*self._starts[index : index + 2])
        boxes = self._boxes[rows]
        actions = np.unpackbits(self._actions[rows], axis=1, count=self._query.num_classes)
        return {
            "video": video,
            "keyframe": _FPS * (second - _FIRST_SECOND),
            "boxes": (boxes * (video.size[::-1] * 2)).astype(np.float32),
            "ori_boxes": boxes.astype(np.float32),
            "label": actions.astype(np.float32),
            "metadata": np.tile(self._keys[index], (len(boxes), 1)),
        }

    def own_files(self, indices: Sequence[int]) -> list[str]:
        videos = (self._videos[self._keys[index, 0]] for index in indices)
        return [file for frames, place in videos for file in frames.own_files([place])]

    def locate(self, index: int) -> str:
        number, second = self._keys[index].tolist()
        frames, place = self._videos[number]
        return f"second {second} of {frames.locate(place)}"

    def identity(self) -> str:
        return f"ava:{digest([each.identity() for each in self._lists], self._digest)}"


def _scan(query: _Query, names: list[str], depend_on: DependOn) -> Index:
    for location in (*query.frame_lists, *query.truth, *query.predictions):
        depend_on(location)
    numbers = {name: number for number, name in enumerate(names)}
    found: dict[tuple[int, int], dict[tuple[str, ...], list[int]]] = {}
    for row in _kept_rows(query):
        if row.action is not None and not 1 <= row.action <= query.num_classes:
            raise row.line.error(f"the action must be from 1 to {query.num_classes}, or empty.")
        if row.video in numbers:
            boxes = found.setdefault((numbers[row.video], row.second), {})
            boxes.setdefault(row.corners, []).extend([row.action - 1] if row.action else [])
        elif not query.skip_missing:
            raise row.line.error(missing_video(row.video, query.frame_lists))
    if not found:
        raise ValueError(
            f"{query.truth + query.predictions} have no box to use. It needs a second from "
            f"{_SECONDS[0]} to {_SECONDS[-1]} that divides by {query.every}, and if it is a "
            f"prediction, a score of at least {query.min_score}."
        )
    keys = sorted(found)
    everyone = [box for key in keys for box in found[key].items()]
    actions = np.zeros((len(everyone), query.num_classes), bool)
    for number, (_, columns) in enumerate(everyone):
        actions[number, columns] = True
    arrays = {
        "keys": np.array(keys, np.int64),
        "starts": np.cumsum([0, *(len(found[key]) for key in keys)]),
        "boxes": np.array([list(map(_number, corners)) for corners, _ in everyone]),
        "actions": np.packbits(actions, axis=1),
    }
    return Index(arrays, {"digest": digest(*arrays.values())})


def _kept_rows(query: _Query) -> Iterator[_BoxRow]:
    for predicted, locations in enumerate((query.truth, query.predictions)):
        for row in (row for location in locations for row in _rows(location)):
            if predicted and not 0 <= _number(row.last) <= 1:
                raise row.line.error("a predicted box must end with its score, from 0 to 1.")
            trusted = not predicted or _number(row.last) >= query.min_score
            if trusted and row.second in _SECONDS and not row.second % query.every:
                yield row


def _rows(location: str) -> Iterator[_BoxRow]:
    started = False
    for count, line in enumerate(read_lines(location)):
        bare = line._replace(text=line.text.lstrip(DELIMITERS))
        cells = bare.cells(next(iter(rank_delimiters([bare], DELIMITERS)), " "))
        second = as_integer(cells[1]) if len(cells) > 1 else None
        corners = tuple(cells[2:6])
        values = list(map(_number, corners))
        if not started and count < TOP_LINES and second is None and all(map(math.isnan, values)):
            continue  # A title or a header.
        started = True
        if second is not None and not any(cells[2:]):
            continue  # A second in which there is nobody.
        action, last, *more = *cells[6:], "", ""
        if (
            second is None
            or len(corners) < 4
            or any(more)
            or (action and as_integer(action) is None)
        ):
            raise line.error("expected video,second,x1,y1,x2,y2,action,last. Correct the line.")
        # A detector's boxes stray a little outside the frame. Pixels would be far outside.
        if not all(-0.5 <= value <= 1.5 for value in values):
            raise line.error("x1, y1, x2 and y2 must be shares of the frame, from 0 to 1.")
        number = as_integer(action)
        yield _BoxRow(line, cells[0], second, corners, None if number == -1 else number, last)


def _number(text: str) -> float:
    """NaN unless `text` is a number, with a decimal point or comma."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _locations(files: Files) -> list[str]:
    return list(map(resolve, each_of(files or ())))


def ava(
    frame_lists: Files,
    root: Location | None = None,
    *,
    ground_truth: Files = None,
    predictions: Files = None,
    min_score: float = 0.9,
    every: int = 1,
    num_classes: int = 80,
    skip_missing: bool = False,
) -> Dataset:
    """AVA's people and their actions, with a sample for each second that has boxes.

    Each file argument takes one path or several. A box file has rows of
    `video,second,x1,y1,x2,y2,action,last`, with coordinates from 0 to 1 and actions from 1.

    Args:
        frame_lists: The frame lists of the films, at 30 frames a second from second 900.
        root: Where the frames' paths start. By default it is each list's folder.
        ground_truth: Box files whose rows are all used.
        predictions: Box files in which `last` is a score.
        min_score: The least score of a predicted box that is used.
        every: Use only the seconds that divide by this.
        num_classes: The number of actions.
        skip_missing: Leave out the films that the frame lists lack, which are otherwise an error.

    Returns:
        A dataset with the whole `video`, uint8 (T, H, W, 3), and the number of its `keyframe`.
        For N people it has `boxes` in pixels and `ori_boxes` from 0 to 1, both float32 (N, 4), a
        multi-hot `label`, float32 (N, num_classes), and `metadata`, int64 (N, 2), whose rows are
        the film's number and the second.

    Examples:
        >>> data = al.ava("ava/frames.csv", ground_truth="ava/boxes.csv")
        >>> sample = data.map(T.KeyframeClip(4))[0]
        >>> sample["video"].shape, sample["boxes"].shape, sample["label"].shape
        ((4, 48, 80, 3), (3, 4), (3, 80))
    """
    query = _Query(
        _locations(frame_lists),
        _locations(ground_truth),
        _locations(predictions),
        float(min_score),
        check_integer("every", every, 1),
        check_integer("num_classes", num_classes, 1),
        skip_missing,
    )
    if not query.truth and not query.predictions:
        raise ValueError("Give ground_truth, predictions or both.")
    return Dataset(Ava(query, root))
