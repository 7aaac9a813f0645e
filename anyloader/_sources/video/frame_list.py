"""Videos as folders of frames, named line by line in a frame list."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import check_integer
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.image import open_image_file
from anyloader._media.pixels import Pixels
from anyloader._media.video.frames import open_frames
from anyloader._media.video.timing import as_rate
from anyloader._sources.header import TOP_LINES, rank_delimiters
from anyloader._sources.lines import DELIMITERS, Line, as_integer, read_lines, unquoted
from anyloader._sources.video.paths import Location, root_for, under
from anyloader._storage import is_remote, prefetch_files, resolve
from anyloader._storage.index import DependOn, Index, Strings, cached_index

# Nearly every line, matched at once: the video's name, the frame's path and its labels.
_USUAL = re.compile(r'([^\s"]+) [0-9]+ [0-9]+ ([^\s"]+) "([0-9,]*)"')
_LABELS = re.compile(r"(?:[0-9]{1,9}(?: *, *[0-9]{1,9})*)?")
_HEADER = re.compile(r'"?original[_ ]vide?o[_ ]id', re.IGNORECASE)


class FrameList(BuiltInSource):
    """A frame list's videos, in the order of their first lines."""

    def __init__(
        self, path: Location, root: Location | None, fps: float, num_classes: int | None = None
    ) -> None:
        self.location = location = resolve(path)
        self.root, self._fps = root_for(location, root), as_rate(fps)
        index = cached_index("framelist1", location, partial(_scan, location))
        self.names, self._paths = Strings(index, "names"), Strings(index, "paths")
        self.is_remote = is_remote(self.root) or (len(self) > 0 and is_remote(self._paths[0]))
        self._rows, self._starts = index.arrays["rows"], index.arrays["starts"]
        self._labels, self._label_starts = index.arrays["labels"], index.arrays["label_starts"]
        self._digest, self._num_classes = index.notes["digest"], num_classes
        if num_classes is not None:
            check_integer("num_classes", num_classes, int(self._labels.max(initial=0)) + 1)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"frame_list({self.location!r})"

    def __getitem__(self, index: int) -> Sample:
        sample: Sample = {"video": self.video(index), "name": self.names[index]}
        if self._num_classes is not None:
            sample["label"] = np.zeros(self._num_classes, np.float32)
            sample["label"][self._labels[slice(*self._label_starts[index : index + 2])]] = 1
        return sample

    def video(self, index: int) -> Pixels:
        rows = self._rows[self._starts[index] : self._starts[index + 1]]

        def open_frame(number: int) -> Any:
            return open_image_file(self._location(rows[number]))._source

        def prefetch(numbers: Iterable[int]) -> None:
            prefetch_files((self._location(rows[number]) for number in numbers), len(self._rows))

        return open_frames(open_frame, len(rows), self._fps, prefetch if self.is_remote else None)

    def own_files(self, indices: Sequence[int]) -> list[str]:
        """Each video's first frame, which gives its size. Transforms choose the others."""
        return [self._location(self._rows[self._starts[index]]) for index in indices]

    def _location(self, row: int) -> str:
        return under(self.root, self._paths[row])

    def locate(self, index: int) -> str:
        return f"video {self.names[index]!r} of {self.location}"

    def identity(self) -> str:
        return f"frame_list:{self._digest}"


def _scan(location: str, depend_on: DependOn) -> Index:
    depend_on(location)
    names: dict[str, int] = {}
    videos = array("i")
    labels: set[Any] = set()

    def paths() -> Iterator[str]:
        for name, path, frame_labels in _records(location):
            videos.append(video := names.setdefault(name, len(names)))
            if frame_labels:
                labels.update((video, int(label)) for label in frame_labels.split(","))
            yield path

    arrays = Strings.pack("paths", paths()) | Strings.pack("names", names)
    if not names:
        raise ValueError(f"{location} lists no frames.")
    pairs, edges = np.array(sorted(labels), np.int64).reshape(-1, 2), np.arange(len(names) + 1)
    rows = np.argsort(videos, kind="stable")
    arrays |= {
        "rows": rows,
        "starts": np.searchsorted(np.array(videos)[rows], edges),
        "labels": pairs[:, 1].copy(),
        "label_starts": np.searchsorted(pairs[:, 0], edges),
    }
    return Index(arrays, {"digest": digest(*arrays.values())})


def _records(location: str) -> Iterator[tuple[str, ...]]:
    """The video's name, the path and the labels of each frame."""
    above: list[Line] | None = []  # Lines that may be a title, until the header or a record.
    for line in read_lines(location):
        match = _USUAL.fullmatch(line.text)
        record = match.groups() if match and not match[3] else _record(line)
        if _HEADER.match(line.text.lstrip(DELIMITERS)):  # Joined lists have several.
            above = None
        elif record and not above:
            above = None
            yield record
        elif above is not None and not record and len(above) < TOP_LINES:
            above.append(line)
        else:
            raise (above[0] if above else line).error(
                "expected a video's name and number, a frame's number, its path, and its labels "
                'as "" or "1,2". Correct or remove the line.'
            )


def _record(line: Line) -> tuple[str, ...] | None:
    line = line._replace(text=unquoted(line.text.strip(DELIMITERS)))
    for delimiter in rank_delimiters([line], f"{DELIMITERS} "):
        cells = line.cells(delimiter)
        if len(cells) < 4 or not cells[0] or None in map(as_integer, cells[1:3]):
            continue
        labels = cells.pop() if len(cells) > 4 and _LABELS.fullmatch(cells[-1]) else ""
        is_split_path = delimiter == " " and re.search(r"\.[A-Za-z]+$", cells[-1])
        if cells[3] and (len(cells) == 4 or is_split_path):
            return cells[0], " ".join(cells[3:]), labels
    return None


def frame_list(
    path: Location, root: Location | None = None, *, fps: float = 30, num_classes: int | None = None
) -> Dataset:
    """Videos that are stored as one image for each frame, as SlowFast's frame lists name them.

    Args:
        path: A file with a line for each frame, in the order of display: the video's name and
            number, the frame's number, the image's path, and labels as `""` or `"1,2"`.
        root: Where the paths start. By default it is the list's folder.
        fps: The number of frames in a second.
        num_classes: If given, samples have a `label`.

    Returns:
        A dataset with `video`, uint8 (T, H, W, 3), of which only the chosen frames are read, and
        its `name`. `label` is float32 (num_classes,), with a 1 for each label of any frame.

    Examples:
        >>> al.frame_list("ssv2/train.csv").map(T.SampleSegments(4))[0]["video"].shape
        (4, 48, 80, 3)
    """
    return Dataset(FrameList(path, root, fps, num_classes))


def missing_video(name: str, frame_lists: object) -> str:
    return (
        f"the video {name!r} is not in {frame_lists}. Add its frames, or pass skip_missing=True "
        "to leave out such videos."
    )
