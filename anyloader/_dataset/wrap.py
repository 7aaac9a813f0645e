"""`wrap`: anything with a length and items, as a dataset."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from anyloader._dataset.dataset import Dataset
from anyloader._dataset.views import Concat, Subset, row_numbers
from anyloader._dataset.wrapped import Wrapped, WrappedHuggingFace


class Indexable(Protocol):
    """Anything with a length and items by number, as a map-style dataset has."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _TorchSubset(Subset):
    """Follows the `indices` of a torch Subset, which a script may change between epochs."""

    def __init__(self, data: Dataset, original: Any) -> None:
        self.parts, self.classes, self._original = (data,), data.source.classes, original
        _ = self.rows

    @property
    def rows(self) -> range | np.ndarray:
        return row_numbers(self._original.indices, len(self.parts[0]))

    def __len__(self) -> int:
        return len(self._original.indices)

    def find(self, index: int) -> tuple[Dataset, int]:
        return self.parts[0], range(len(self.parts[0]))[int(self._original.indices[index])]

    def rows_at(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self.find(index)[1] for index in indices.tolist()], np.int64)

    def users_object(self) -> object:
        return self._original


def wrap(source: Indexable, fields: Sequence[str] | str | None = None) -> Dataset:
    """Make a dataset of anything with `__len__` and `__getitem__`, such as a torch dataset.

    Pillow images and tensors become arrays. The global generators of Python, NumPy and torch are
    seeded for each sample, which makes the source's own augmentations reproducible.

    Args:
        source: The object. It may also have the optional members that `al.Source` describes.
        fields: If its items are tuples or single values and not dicts, a name for each value.

    Examples:
        >>> data = al.wrap([(image, 0), (image, 1)], fields=("image", "label"))
        >>> data.map(T.CenterCrop(8))[1]["image"].shape
        (8, 8, 3)
    """
    if isinstance(source, Dataset):
        return source
    # Torch's views would hide the rows that they hold, and a dataset's batch stages such as MixUp.
    if torch_data := sys.modules.get("torch.utils.data"):
        view: Any = source
        if type(view) is torch_data.Subset:
            return Dataset(_TorchSubset(wrap(view.dataset, fields), view))
        if type(view) is torch_data.ConcatDataset:
            return Dataset(Concat(wrap(each, fields) for each in view.datasets))
    if (hub := sys.modules.get("datasets")) and type(source) is vars(hub).get("Dataset"):
        return Dataset(WrappedHuggingFace(source, fields))
    return Dataset(Wrapped(source, fields))
