"""A user's own class, or a torch, Hugging Face or Grain dataset, as a dataset."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anyloader.core.errors import PipelineError
from anyloader.core.trees import Sample
from anyloader.dataset.dataset import Concat, Dataset
from anyloader.dataset.source import Source
from anyloader.media.conversion import from_user


class Wrapped(Source):
    runs_user_code = True

    def __init__(self, source: Any, fields: Sequence[str] | str | None) -> None:
        if isinstance(source, Mapping) and 0 not in source:
            raise TypeError(
                f"Got a dict with the keys {list(source)[:5]}. Pick one split of it, or use "
                "from_arrays() for a dict of columns."
            )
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
        if callable(getattr(source, "locate", None)):
            self.locate = source.locate

    @property
    def columnar(self):
        return callable(getattr(self.source, "read_batch", None))

    def __len__(self) -> int:
        return len(self.source)

    def __repr__(self) -> str:
        return f"wrap({type(self.source).__name__})"

    def __getitem__(self, index: int) -> Sample:
        return self._as_sample(self.source[index])

    def read_batch(self, indices: np.ndarray) -> Sample:
        return self._as_sample(self.source.read_batch(indices))

    def column(self, name: str) -> Any:
        """Where Hugging Face and torchvision keep one. Callers check it against some samples."""
        if name in getattr(self.source, "column_names", ()):
            return list(self.source[name])
        if (self.fields or ())[1:2] == (name,) and hasattr(self.source, "targets"):
            return from_user(self.source.targets)
        raise KeyError(name)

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

    def identity(self) -> str:
        if callable(getattr(self.source, "identity", None)):
            return f"wrap:{self.source.identity()}"
        # Nothing can be known about the content without running the user's code.
        return f"wrap:{type(self.source).__name__}"


def _class_names(source: Any) -> Sequence[str] | None:
    features = getattr(source, "features", None)  # As Hugging Face keeps them.
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(label, "names", None) or getattr(source, "classes", None)
    return names if isinstance(names, list | tuple) else None


def wrap(source: Any, fields: Sequence[str] | str | None = None) -> Dataset:
    """Anything with `__len__` and `__getitem__` as a dataset. `fields` names a tuple's values.

    Pillow images and tensors become arrays. The global generators of Python, NumPy and torch are
    seeded for each sample, which makes the source's own augmentations reproducible.
    """
    if isinstance(source, Dataset):
        return source
    # Torch's views would hide the rows that they hold, and a dataset's batch stages such as MixUp.
    if torch_data := sys.modules.get("torch.utils.data"):
        if type(source) is torch_data.Subset:
            return wrap(source.dataset, fields).subset(source.indices)
        if type(source) is torch_data.ConcatDataset:
            return Dataset(Concat(wrap(each, fields) for each in source.datasets))
    return Dataset(Wrapped(source, fields))
