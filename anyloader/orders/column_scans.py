"""One value for every sample of a dataset, as a flat array, without decoding where that can be."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from anyloader.core.digest import digest
from anyloader.core.errors import PipelineError, is_samples_fault
from anyloader.core.randomness import Rng
from anyloader.core.trees import Sample
from anyloader.dataset.dataset import Concat, Dataset, Subset
from anyloader.media.jpeg.header import read_header
from anyloader.media.pixels import as_pixels
from anyloader.sources.arrays import Arrays
from anyloader.sources.folder import ImageFolder
from anyloader.storage import open_file
from anyloader.storage.index import DependOn, Index, cached_index
from anyloader.transforms.base import ImageTransform, Transform, require_field
from anyloader.transforms.functions import Rename, Select
from anyloader.transforms.image.buckets import ResizeToBucket
from anyloader.transforms.text.captions import FirstCaption, RandomCaption, flat_texts
from anyloader.transforms.text.tokens import Tokenize

Steps = tuple[Transform, ...]
_Kind = TypeVar("_Kind", bound=Transform)

_PROBES = 1024
_TEXTS_AT_ONCE = 4096
_HEADER_BYTES = 1 << 14
_UNREADABLE = object()


def find_step(data: Dataset, kind: type[_Kind], field: str | None) -> _Kind | None:
    """The first transform of a `kind` in the dataset or its parts, on `field` if one is given."""
    steps = tuple(step for each in data.walk() for step in each.pipeline.transforms)
    at = _place(steps, kind, field)
    return None if at is None else steps[at]  # type: ignore[return-value]


def _place(steps: Steps, kind: type, field: str | None) -> int | None:
    for at, step in enumerate(steps):
        if isinstance(step, kind) and field in (None, getattr(step, "field", None) or "image"):
            return at
    return None


def _gather(data: Dataset, read: Callable[[Any, Steps], np.ndarray], later: Steps = ()) -> Any:
    """`read(source, all the transforms after it)` for each source, in the order of `data`."""
    source, steps = data.source, (*data.pipeline.transforms, *later)
    if not data.parts:
        return read(source, steps)
    parts = [part for part in data.parts if len(part)] or data.parts[:1]
    values = [_gather(part, read, steps) for part in parts]
    if isinstance(source, Subset):
        return values[0][np.asarray(source.rows, np.int64)]
    if isinstance(source, Concat):
        return np.concatenate(values)
    found = map(source.find, range(len(data)))  # type: ignore[union-attr]
    return np.array([values[parts.index(part)][index] for part, index in found])


def _stored_name(name: str, steps: Steps) -> str:
    for step in reversed(steps):
        if isinstance(step, Rename):
            name = next((old for old, new in step.names.items() if new == name), name)
    return name


def _stored(source: Any, name: str) -> Any:
    """A field as the source holds it, or None if it cannot say."""
    if name == "label" and getattr(source, "labels", None) is not None:
        return source.labels
    with suppress(AttributeError, KeyError, ValueError):
        return source.column(name)
    return None


def _each(
    source: Any, steps: Steps, rows: Any, read: Callable[[Sample], Any], bad: Any
) -> Iterator[Any]:
    """`read` of some transformed samples. One that cannot be loaded gives `bad`, if not None."""
    data = Dataset(source, steps)
    with data.keep_globals():
        for row in rows:
            try:
                yield read(data.load(int(row), 0))
            except Exception as error:
                if bad is None or not is_samples_fault(error):
                    error.add_note(f"While reading {data.describe(int(row))} to make the order.")
                    raise
                yield bad


def field_values(data: Dataset, name: str) -> np.ndarray:
    """A field of small values, such as labels, as the pipeline leaves it."""

    def read(source: Any, steps: Steps) -> np.ndarray:
        dropped = [at for at, step in enumerate(steps) if _drops(step, name, steps[at + 1 :])]
        steps = steps[: min(dropped, default=None)]  # An order may use what the batch leaves out.

        def values_at(rows: Any, bad: Any) -> list[Any]:
            return list(
                _each(source, steps, rows, lambda s: require_field(s, name, "The order"), bad)
            )

        if (stored := _stored(source, _stored_name(name, steps))) is not None:
            values = _as_array(stored)
            users = any(each.runs_user_code for step in steps for each in step.walk())
            if not (users or getattr(source, "runs_user_code", False)):
                return values
            if values.dtype != object and values.ndim == 1:
                # A function may change the field. A sample for each value shows whether it does.
                rows = np.unique(values, return_index=True)[1]
                rows = rows[:: len(rows) // _PROBES + 1]
                pairs = zip(values_at(rows, _UNREADABLE), values[rows], strict=True)
                if all(a is _UNREADABLE or np.array_equal(a, b) for a, b in pairs):
                    return values
        return _as_array(values_at(range(len(source)), None))

    return _gather(data, read)


def _drops(step: Transform, name: str, later: Steps) -> bool:
    if not isinstance(step, Select) or any(each.runs_user_code for each in later):
        return False
    return _stored_name(name, later) not in step.fields


def _as_array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:  # Ragged.
        return np.fromiter(values, object)


def image_sizes(data: Dataset, field: str | None) -> np.ndarray:
    """Each image's upright (height, width) as stored, and (0, 0) for one that cannot be read."""

    def read(source: Any, steps: Steps) -> np.ndarray:
        before = steps[: _place(steps, ResizeToBucket, None)]
        name = field and _stored_name(field, before)
        # A function may be what opens the image.
        users = [n + 1 for n, step in enumerate(before) if step.runs_user_code]
        before = before[: max(users, default=0)]
        names = [field] if users else [name]
        if not field:
            names = [n if users else _stored_name(n, steps) for n in ("image", "video")]

        def size(sample: Sample) -> tuple[int, int]:
            found = next((each for each in names if each in sample), names[0])
            return as_pixels(require_field(sample, str(found), "AspectBuckets"), found).size

        def scan(depend_on: DependOn) -> Index:
            sizes = np.zeros((len(source), 2), np.int32)
            if isinstance(source, ImageFolder) and not users:
                _read_headers(source, sizes, depend_on)

            def watched_size(sample: Sample) -> tuple[int, int]:
                for value in sample.values():
                    origin = getattr(getattr(value, "source", None), "origin", None)
                    if isinstance(origin, str) and os.path.isfile(origin):
                        depend_on(origin)
                return size(sample)

            if (rest := np.flatnonzero(sizes[:, 0] == 0)).size:
                sizes[rest] = list(_each(source, before, rest, watched_size, (0, 0)))
            return Index({"sizes": sizes})

        is_files = hasattr(source, "identity") and not isinstance(source, Arrays)
        if users or not is_files or getattr(source, "runs_user_code", False):
            return scan(lambda path: None).arrays["sizes"]
        key = (repr(source), source.identity(), len(source), names, getattr(source, "exif", None))
        return cached_index("sizes1", key, scan).arrays["sizes"]

    return _gather(data, read)


def _read_headers(source: ImageFolder, sizes: np.ndarray, depend_on: DependOn) -> None:
    """Fill in the sizes of the JPEGs whose header lies in their first few kilobytes."""
    for row in range(len(source)):
        with suppress(OSError):
            depend_on(path := source.locate(row))
            with open_file(path) as file:
                header = read_header(file.read(_HEADER_BYTES))
            if header:
                turned = source.exif and header.orientation > 4
                sizes[row] = header[1::-1] if turned else header[:2]


def token_counts(data: Dataset, field: str | None) -> tuple[np.ndarray, bool]:
    """How many tokens each sample's text has, and whether it is certain never to have more."""
    certain = True

    def read(source: Any, steps: Steps) -> np.ndarray:
        nonlocal certain
        if (at := _place(steps, Tokenize, field)) is None:
            raise PipelineError(f"LengthBuckets finds no Tokenize for the samples of {source!r}.")
        tokenize: Any = steps[at]

        def counts(sample: Sample) -> np.ndarray:
            return sample[tokenize.lengths] if tokenize.lengths else sample[tokenize.mask].sum(-1)

        name, edits, first_only = _text_path(tokenize.field, steps[:at])
        certain &= all(s.columnar or not _touches_text(s) for s in steps[:at])
        if name is None or (column := _stored(source, name)) is None:
            certain &= name is not None and not any(isinstance(s, RandomCaption) for s in steps)
            certain &= not getattr(source, "runs_user_code", False)
            rows = range(len(source))
            return np.fromiter(
                _each(source, steps[: at + 1], rows, lambda s: counts(s).max(initial=0), 0),
                np.int32,
            )

        def count(values: Sequence[Any]) -> np.ndarray:
            texts = [_texts(each)[: 1 if first_only else None] or [""] for each in values]
            flat = list(chain.from_iterable(texts))
            for step in edits:
                flat = step.transform({step.field: flat}, Rng(0))[step.field]
            found = counts(tokenize.transform({tokenize.field: flat}, Rng(0)))
            starts = np.cumsum([0, *map(len, texts)])[:-1]
            return np.maximum.reduceat(found, starts).astype(np.int32)

        def chunks() -> Iterator[list[Any]]:
            for start in range(0, len(column), _TEXTS_AT_ONCE):
                chunk = column[start : start + _TEXTS_AT_ONCE]
                yield chunk.tolist() if isinstance(chunk, np.ndarray) else list(chunk)

        if len(column) <= _TEXTS_AT_ONCE:
            return count(next(chunks())) if len(column) else np.zeros(0, np.int32)
        # The first counts tell a tokenizer from another that was saved under the same name.
        key = digest(edits, tokenize, first_only, count(next(chunks())), *map(digest, chunks()))
        return cached_index(
            "tokens1", key, lambda _: Index({"counts": np.concatenate([*map(count, chunks())])})
        ).arrays["counts"]

    return _gather(data, read), certain


def _texts(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    with suppress(ValueError):  # A bad sample fails when it is due.
        return flat_texts(value, "text")[0]
    return []


def _touches_text(step: Transform) -> bool:
    """Whether a step other than the choice of a caption may change a text."""
    if isinstance(step, RandomCaption | FirstCaption):
        return False
    if step.children():
        return any(map(_touches_text, step.children()))
    return not isinstance(step, ImageTransform) or hasattr(step, "text")


def _text_path(name: str, steps: Steps) -> tuple[str | None, list[Any], bool]:
    """The stored field that becomes the text `name`, the edits on the way, and whether only its
    first caption does. The field is None if a user's function is in the way."""
    edits: list[Any] = []
    first_only = False
    for step in reversed(steps):
        field = getattr(step, "field", None)
        if step.runs_user_code and field in (None, name):
            return None, [], False
        if isinstance(step, RandomCaption | FirstCaption) and step.into == name:
            name, first_only = step.field, isinstance(step, FirstCaption)
        elif step.columnar and field == name and not isinstance(step, Tokenize):
            edits.insert(0, step)
        name = _stored_name(name, (step,))
    return name, edits, first_only
