"""The height and width of every image of a dataset, from the files' headers."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from anyloader._core.digest import fingerprint
from anyloader._core.trees import Sample
from anyloader._dataset.column_scans import (
    Steps,
    follower_place,
    gather,
    is_function,
    stored_name,
)
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.jobs import Reading
from anyloader._jobs.job import IF_WORTH_IT, Job, JobWorkers, RowWork
from anyloader._media.jpeg.header import read_header
from anyloader._media.pixels import Pixels, as_pixels
from anyloader._sources.arrays import Arrays
from anyloader._sources.folder import ImageFolder
from anyloader._storage import is_remote
from anyloader._storage.index import DependOn, Index, cached_index
from anyloader._storage.watching import note_open
from anyloader._workers.work import Heartbeat
from anyloader.transforms._base import require_field

_HEADER_BYTES = 1 << 14
_TITLE = "Measuring images"


def image_sizes(data: Dataset, field: str | None, workers: JobWorkers = IF_WORTH_IT) -> np.ndarray:
    """Each image's upright (height, width) as stored, and (0, 0) for one that cannot be read."""

    def read(leaf: Dataset, steps: Steps) -> np.ndarray:
        before = steps[: follower_place(steps, "shape", None)]
        # A function may be what opens the image.
        last = max((at + 1 for at, step in enumerate(before) if is_function(step)), default=0)
        names = [stored_name(n, before[last:]) for n in ([field] if field else ["image", "video"])]
        source = leaf.source

        def fill(sizes: np.ndarray, depend_on: DependOn = lambda location: None) -> np.ndarray:
            """Read the images whose size is not known yet."""
            rest, opened = np.flatnonzero(sizes[:, 0] == 0), leaf._with_transforms(before[:last])
            size = partial(_size, names)
            reading = Reading(opened, rest, size, bad=((0, 0), None), draws_alike=True)
            for rows, found in reading.runs(_TITLE, workers):
                sizes[rest[rows.start : rows.stop]], locations = zip(*found, strict=True)
                for location in filter(None, locations):
                    depend_on(location)
            return sizes

        def scan(depend_on: DependOn) -> Index:
            sizes = np.zeros((len(leaf), 2), np.int32)
            if isinstance(source, ImageFolder):
                for row in range(len(source)):
                    with suppress(OSError):
                        depend_on(source.locate(row))
                with Job(_JpegHeaders(source), _TITLE) as job:
                    for rows, found in job.results(workers):
                        sizes[rows.start : rows.stop] = found
            return Index({"sizes": fill(sizes, depend_on)})

        if last or source.runs_user_code or isinstance(source, Arrays):
            return fill(np.zeros((len(leaf), 2), np.int32))
        key = fingerprint(source), names
        # A file that could not be read then is tried again, since it may be there by now.
        return fill(np.array(cached_index("sizes2", key, scan).arrays["sizes"]))

    return gather(data, read)


def own_file(image: Pixels) -> str | None:
    name = image._source.name()
    return name if isinstance(name, str) and (is_remote(name) or os.path.isfile(name)) else None


def _size(names: list[str], sample: Sample) -> tuple[tuple[int, int], str | None]:
    """The size of the first of these fields that the sample has, and its file if it has one."""
    name = next((each for each in names if each in sample), names[0])
    image = as_pixels(require_field(sample, name, "AspectBuckets"), name)
    return image.size, own_file(image)


@dataclass(frozen=True)
class _JpegHeaders(RowWork[np.ndarray]):
    """The sizes of the JPEGs whose header lies in their first few kilobytes. Others get (0, 0)."""

    source: ImageFolder

    def __len__(self) -> int:
        return len(self.source)

    def describe(self, index: int) -> str:
        return self.source.locate(index)

    def do(self, rows: range, heartbeat: Heartbeat) -> np.ndarray:
        sizes = np.zeros((len(rows), 2), np.int32)
        for at, row in enumerate(rows):
            with suppress(OSError):
                with open(path := self.source.locate(row), "rb", buffering=0) as file:
                    note_open(path, file.fileno())
                    header = read_header(file.read(_HEADER_BYTES))
                if header:
                    turned = self.source.decoding.exif and header.orientation > 4
                    sizes[at] = header[1::-1] if turned else header[:2]
        return sizes
