"""A user's own class, or a Hugging Face or Grain dataset, as one of our sources.

This is the one place that looks at what methods a stranger's object has.
"""

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from anyloader._core.context import Context
from anyloader._core.errors import PipelineError
from anyloader._core.trees import Sample
from anyloader._dataset.grain_epochs import GrainEpochs
from anyloader._dataset.hugging_face import UndecodedRows
from anyloader._dataset.source import BuiltInSource, Source
from anyloader._media.conversion import from_user

# The optional methods of a source, and how many arguments each is called with.
_OPTIONAL = {"identity": 0, "locate": 1, "prefetch": 1, "column": 1, "read_batch": 1}


class Wrapped(BuiltInSource):
    runs_user_code = True

    def __init__(self, source: Any, fields: Sequence[str] | str | None) -> None:
        if isinstance(source, Mapping) and 0 not in source:
            raise TypeError(
                f"Got a dict with the keys {list(source)[:5]}. Pick one split of it, or use "
                "from_arrays() for a dict of columns."
            )
        if (pandas := sys.modules.get("pandas")) and type(source) is pandas.DataFrame:
            raise TypeError("A DataFrame's items are its columns. Open its rows with table().")
        if isinstance(source, str) or not all(
            hasattr(source, n) for n in ("__len__", "__getitem__")
        ):
            remedy = " For a loader, give its dataset." * hasattr(source, "dataset")
            raise TypeError(
                f"A source needs __len__ and __getitem__, as a map-style dataset has. Got "
                f"{type(source).__name__}.{remedy}"
            )
        self.source = source
        self.fields = (fields,) if isinstance(fields, str) else fields and tuple(fields)
        self.classes = _class_names(source)
        self._methods = [name for name in _OPTIONAL if _has_method(source, name)]
        self._grain = GrainEpochs.of(source)
        if isinstance(source, Source):
            self.kinds, self.nbytes = dict(source.kinds), source.nbytes
            self.keypoint_pairs = source.keypoint_pairs

    def __len__(self) -> int:
        return len(self.source)

    def __repr__(self) -> str:
        return f"wrap({type(self.source).__name__})"

    def __getitem__(self, index: int) -> Sample:
        return self._as_sample(self.source[index])

    def users_object(self) -> object:
        return self.source

    def index_in(self, context: Context, index: int) -> int:
        return index + len(self) * self._grain.epoch(context) if self._grain else index

    def identity(self) -> str:
        if "identity" in self._methods:
            return f"wrap:{self.source.identity()}"
        # Nothing can be known about the content without running the user's code.
        return f"wrap:{type(self.source).__name__}"

    def locate(self, index: int) -> str | None:
        return str(self.source.locate(index)) if "locate" in self._methods else None

    @property
    def prefetches(self) -> bool:
        return "prefetch" in self._methods

    def prefetch(self, indices: Iterable[int]) -> None:
        if self.prefetches:
            self.source.prefetch(list(indices))

    @property
    def columnar(self) -> bool:
        return "read_batch" in self._methods

    def read_batch(self, indices: np.ndarray) -> Sample:
        columns = self._as_sample(self.source.read_batch(indices))
        for name, column in columns.items():
            if isinstance(column, np.ndarray | list) and len(column) != len(indices):
                raise PipelineError(
                    f"{type(self.source).__name__}.read_batch gave {len(column)} rows of "
                    f"{name!r} for {len(indices)} indices. Return one row for each index."
                )
        return columns

    def column(self, name: str) -> Sequence[Any] | np.ndarray | None:
        if "column" in self._methods:
            try:
                return from_user(self.source.column(name))
            except KeyError:  # It has no quick way to this field.
                return None
        return _library_column(self.source, name, self.fields or ())

    def adopt(self, item: Any) -> Sample:
        """An item with keys, for a `collate_fn` that was written for the source's own values."""
        return dict(item) if isinstance(item, Mapping) else self._as_sample(item)

    def _as_sample(self, item: Any) -> Sample:
        if isinstance(item, Mapping):
            return from_user(dict(item))
        names = self.fields or getattr(item, "_fields", ())
        is_record = isinstance(item, tuple) or (isinstance(item, list) and len(names) != 1)
        values = item if is_record else (item,)
        if len(names) != len(values):
            example = ("image", "label", *map("field{}".format, range(2, len(values))))
            raise PipelineError(
                f"{type(self.source).__name__} gives {len(values)} values for each sample, and "
                f"{len(names)} are named. Write wrap(source, fields={example[: len(values)]})."
            )
        return from_user(dict(zip(names, values, strict=True)))


class WrappedHuggingFace(Wrapped):
    """A `datasets.Dataset`. Its images skip Pillow, unless a format or a transform is set."""

    def __getitem__(self, index: int) -> Sample:
        has_format = self.source.format["type"] is not None
        return self._as_sample((self.source if has_format else self._undecoded)[index])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_undecoded"}

    @cached_property
    def _undecoded(self) -> UndecodedRows:
        return UndecodedRows(self.source)


def _has_method(source: Any, name: str) -> bool:
    """Whether `source` defines this optional method itself, with the arguments that it should."""
    method = getattr(source, name, None)
    if not callable(method) or getattr(method, "__func__", None) is vars(Source)[name]:
        return False
    try:
        inspect.signature(method).bind(*[None] * _OPTIONAL[name])
    except ValueError:  # It is written in C, and does not say.
        return True
    except TypeError as error:
        if name == "read_batch" or isinstance(source, Source):
            raise TypeError(
                f"{type(source).__name__}.{name} cannot be called as "
                f"{name}{inspect.signature(getattr(Source, name))}: {error}. Change its arguments, "
                "or give it another name."
            ) from None
        return False  # A method that only shares the name.
    return True


def _library_column(source: Any, name: str, fields: Sequence[str]) -> Any:
    """A column that Hugging Face or torchvision keeps, if samples are sure to hold its values."""
    library = getattr(type(source).__getitem__, "__module__", "")
    if library.startswith("datasets.") and name in source.column_names:
        return None if source.format["type"] == "custom" else list(source[name])
    if library.startswith("torchvision.") and fields[1:2] == (name,):
        is_plain = getattr(source, "target_transform", True) is None
        return from_user(getattr(source, "targets", None)) if is_plain else None
    return None


def _class_names(source: Any) -> Sequence[str] | None:
    features = getattr(source, "features", None)  # As Hugging Face keeps them.
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(label, "names", None) or getattr(source, "classes", None)
    return names if isinstance(names, list | tuple) else None
