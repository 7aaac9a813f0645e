"""Something-Something: a JSON file of videos and their classes, beside a frame list."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import suggest
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._sources.json_files import read_json
from anyloader._sources.lines import as_integer
from anyloader._sources.video.frame_list import FrameList, missing_video
from anyloader._sources.video.paths import Location
from anyloader._storage import resolve

_MOST_JSON_BYTES = 1 << 27  # Several times the largest file of Something-Something.


class SomethingSomething(BuiltInSource):
    """The source of `something_something`."""

    def __init__(
        self, annotations: str, labels: str, frames: FrameList, skip_missing: bool
    ) -> None:
        self.location, self._frames, self.is_remote = annotations, frames, frames.is_remote
        numbers = _class_numbers(labels)
        by_number = {number: name for name, number in numbers.items()}
        self.classes = [by_number.get(number, "") for number in range(max(by_number) + 1)]
        places = {name: place for place, name in enumerate(frames.names)}
        rows = []
        for row, record in enumerate(_read_json(annotations, list)):
            where = f"{annotations}, record {row} (from 0)"
            if not isinstance(record, dict) or not {"id", "template"} <= record.keys():
                raise ValueError(f"{where}: expected an 'id' and a 'template' in {record!r:.120}.")
            name, template = str(record["id"]), _bare(str(record["template"]))
            if template not in numbers:
                hint = suggest(template, numbers)
                raise ValueError(f"{where}: {template!r} is not a class of {labels}. {hint}")
            if name in places:
                rows.append((places[name], numbers[template]))
            elif not skip_missing:
                raise ValueError(f"{where}: {missing_video(name, frames.location)}")
        self._videos, self.labels = np.array(rows, np.int64).reshape(-1, 2).T

    def __len__(self) -> int:
        return len(self._videos)

    def __repr__(self) -> str:
        return f"something_something({self.location!r})"

    def __getitem__(self, index: int) -> Sample:
        return {"video": self._frames.video(self._videos[index]), "label": self.labels[index]}

    def own_files(self, indices: Sequence[int]) -> list[str]:
        return self._frames.own_files([self._videos[index] for index in indices])

    def locate(self, index: int) -> str:
        return self._frames.locate(self._videos[index])

    def column(self, name: str) -> np.ndarray | None:
        return self.labels if name == "label" else None

    def identity(self) -> str:
        return f"something_something:{digest(self._frames.identity(), self._videos, self.labels)}"


def _bare(template: str) -> str:
    """A class's name without its brackets, in one Unicode form and with plain spaces."""
    return unicodedata.normalize("NFKC", template).replace("[", "").replace("]", "").strip()


def _class_numbers(location: str) -> dict[str, int]:
    numbers = {}
    for name, value in _read_json(location, dict).items():
        if (number := as_integer(str(value))) is None or not 0 <= number < 1 << 20:
            raise ValueError(f"{location}: {name!r} needs a class number, not {value!r:.80}.")
        numbers[_bare(name)] = number
    return numbers


def _read_json(location: str, kind: type) -> Any:
    if not (value := read_json(location, kind, "Write it again.", _MOST_JSON_BYTES)):
        raise ValueError(f"{location} has no entries.")
    return value


def something_something(
    annotations: Location,
    labels: Location,
    frame_list: Location,
    root: Location | None = None,
    *,
    skip_missing: bool = False,
) -> Dataset:
    """One split of Something-Something v2, from its frames.

    Args:
        annotations: The split's JSON file, a list of records with an `id` and a `template`.
        labels: The JSON file that gives each template its class number.
        frame_list: The frame list that has a video for each `id`.
        root: Where the frames' paths start. By default it is the frame list's folder.
        skip_missing: Leave out the videos that the frame list lacks, which are otherwise an error.

    Returns:
        A dataset with `video`, uint8 (T, H, W, 3), and `label`, int64.

    Examples:
        >>> stem = "ssv2/something-something-v2"
        >>> data = al.something_something(
        ...     f"{stem}-train.json", f"{stem}-labels.json", "ssv2/train.csv"
        ... )
        >>> data.column("label").tolist()
        [0, 1]
    """
    frames = FrameList(frame_list, root, fps=30)
    source = SomethingSomething(resolve(annotations), resolve(labels), frames, skip_missing)
    return Dataset(source)
