"""Reading every sample in full, to list the bad ones and describe the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anyloader._core.errors import BadSampleError, cause_of, is_samples_fault
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._jobs.job import Job, RowWork
from anyloader._media.conversion import for_user
from anyloader._media.image import EncodedImage
from anyloader._media.pixel_source import PixelSource
from anyloader._media.pixels import Pixels, as_pixels
from anyloader._media.video.file import VideoClip, VideoFile
from anyloader._media.video.frames import FrameFiles
from anyloader._workers.options import Workers
from anyloader._workers.work import Heartbeat
from anyloader.sampler._plan import draw_keys

_LABELS = ("label", "labels")
_CAPTIONS = ("text", "caption", "captions")
_PICTURES = ("image", "video")

# For a run of samples: the bad ones, and how often each ((field, quantity), value) is in the rest.
_Findings = tuple[list[dict[str, Any]], Counter[tuple[tuple[str, str], Any]]]


@dataclass
class Report:
    """Memory grows with the bad samples and the different values, and not with the dataset."""

    samples: int
    classes: list[str] | None
    bad: list[dict[str, Any]] = field(default_factory=list)
    counts: defaultdict[tuple[str, str], Counter[Any]] = field(
        default_factory=lambda: defaultdict(Counter)
    )

    def as_dict(self) -> dict[str, Any]:
        fields: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for (name, quantity), counts in self.counts.items():
            if quantity == "classes":
                fields[name][quantity] = self._balance(counts)
            else:
                fields[name][quantity] = dict(counts) if quantity == "types" else _spread(counts)
        good = self.samples - len(self.bad)
        return {"samples": self.samples, "good": good, "bad": self.bad, "fields": dict(fields)}

    def _balance(self, counts: Counter[Any]) -> list[dict[str, Any]]:
        """Every class, those without a good sample too."""
        names = dict(enumerate(self.classes or ()))
        labels = sorted({*names, *counts}, key=lambda label: (isinstance(label, str), label))
        return [
            {"label": label, "name": names.get(label, str(label)), "samples": counts[label]}
            for label in labels
        ]


def _spread(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    running = np.cumsum([counts[value] for value in values])
    median, most = np.searchsorted(running, [0.5 * running[-1], 0.99 * running[-1]])
    found = {"min": values[0], "median": values[median], "p99": values[most], "max": values[-1]}
    return found | {"zero": counts[0]}


def check(data: Dataset, workers: Workers | None = None) -> Report:
    """Decode all of each stored sample, and take it through the transforms once."""
    report = Report(len(data), None if data.source.classes is None else data.classes)
    if not len(data):
        raise ValueError("The dataset has no samples.")
    # Even a few samples go to workers, since one of them may crash the process that decodes it.
    with Job(_Checking(data), "Checking") as job:
        for _, (bad, facts) in job.results(workers):
            report.bad += bad
            for (quantity, value), count in facts.items():
                report.counts[quantity][value] += count
    return report


class _Checking(RowWork[_Findings]):
    fewest_rows, timeout = 32, 600

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._verified: VideoFile | None = None  # The last video. Its views come one after another.

    def __len__(self) -> int:
        return len(self._data)

    def describe(self, index: int) -> str:
        return self._data._reader.describe(index)

    def inputs(self) -> object:
        return self._data

    def do(self, rows: range, heartbeat: Heartbeat) -> _Findings:
        return self._check(rows, Counter(), heartbeat)

    def retry_bad(self, rows: range, result: _Findings, heartbeat: Heartbeat) -> _Findings:
        bad, facts = result
        return self._check([each["index"] for each in bad], facts.copy(), heartbeat)

    def _check(
        self, indices: Sequence[int], facts: Counter[Any], heartbeat: Heartbeat
    ) -> _Findings:
        """Add the facts of the good samples to `facts`, and list the bad ones."""
        bad = []
        self._data._reader.prefetch(indices)
        for index in indices:
            try:
                _announce(index, heartbeat)
                stored = self._read_in_full(index)
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                where = self._data.locate(index)
                cause = cause_of(error).removeprefix(f"{where}: ")
                bad.append({"index": index, "where": where, "cause": cause})
            else:
                facts.update(_facts(stored))
        return bad, facts

    def _read_in_full(self, index: int) -> Sample:
        """The sample as it is stored, once all of it has been decoded and transformed."""
        reader, key = self._data._reader, int(draw_keys(0, 0, index, index + 1)[0])
        leaf, there = reader.origin(index)
        with reader.keep_globals():
            stored = leaf.with_transforms(()).load(there, key)
            for value in stored.values():
                if isinstance(value, Pixels):
                    self._verify(value._source, stored.get("keyframe"))
            if reader.is_transformed:
                _finish(reader.load(index, key))
        return stored

    def _verify(self, source: PixelSource, keyframe: int | None) -> None:
        if isinstance(source, EncodedImage):
            source.verify()
        elif isinstance(source, VideoClip) and source.file is not self._verified:
            source.file.verify()
            self._verified = source.file
        elif isinstance(source, FrameFiles):
            numbers = source.numbers.tolist()
            if keyframe is not None:  # Each sample holds the whole film: take its own second.
                reach = int(source.fps // 2)
                numbers = numbers[max(keyframe - reach, 0) : keyframe + reach + 1]
            for number in numbers:
                source.frame(number).verify()


def _announce(index: int, heartbeat: Heartbeat) -> None:
    """Say which sample comes next. That raises for one that has killed several workers."""
    try:
        heartbeat(index)
    except BadSampleError:
        raise BadSampleError("it crashes the process that decodes it") from None


def _finish(sample: Sample) -> None:
    """Decode what the transforms left pending, but not a video whose frames none has chosen."""
    for value in sample.values():
        if not (isinstance(value, Pixels) and value._is_untouched):
            for_user(value)


def _facts(sample: Sample) -> Iterator[tuple[tuple[str, str], Any]]:
    """Each (field, quantity) of a stored sample, with its value."""
    for name, value in sample.items():
        is_array = isinstance(value, np.ndarray)
        is_picture = isinstance(value, Pixels) or (
            is_array and name in _PICTURES and value.ndim > 1
        )
        kind = f"{value.dtype} array" if is_array else type(value).__name__
        if isinstance(value, Pixels):
            kind = "video" if len(value._source.shape) == 4 else "image"
            if value._source.shape[-1] == 1:  # Such masks cannot be stacked with coloured ones.
                kind = f"one-channel {kind}"
        yield (name, "types"), kind
        if is_picture and 2 <= len(value.shape) <= 4:
            pixels = as_pixels(value, name)
            if len(pixels._source.shape) == 4:
                yield (name, "frames"), pixels._source.shape[0]
            yield from zip([(name, "height"), (name, "width")], pixels.size, strict=True)
        elif name in _LABELS and isinstance(value, int | np.integer | str):
            yield (name, "classes"), value if isinstance(value, str) else int(value)
        elif name in _CAPTIONS and isinstance(value, str | list):
            texts = [value] if isinstance(value, str) else [t for t in value if isinstance(t, str)]
            if isinstance(value, list):
                yield (name, "captions"), len(texts)
            for text in texts:
                yield (name, "words"), len(text.split())
                yield (name, "characters"), len(text)
