"""The contract between a dataset and the place that its samples come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from anyloader._core.context import Context
from anyloader._core.kinds import Kind, Pairs
from anyloader._core.trees import Allocate, Sample
from anyloader._media.image_cache import ImageCache


class Source(ABC):
    """Random access to samples. Only `__len__` and `__getitem__` have to be written.

    Order, sharding and resuming belong to the loader. A source is sent to the workers, so it must
    survive pickling: open files and connections on first use. Give one to `al.wrap`, which also
    takes any other class that has some of these members.

    Attributes:
        classes: The name of each label, in order, or None.
        kinds: The kind of each field whose name does not say it, as `Dataset.with_kinds` takes
            them.
        keypoint_pairs: The numbers of each left keypoint and its right one, which a flip swaps.
        category_ids: For each label, the id that it has in the source's own files.
        nbytes: The size of the stored data, or 0 if it is not known. `ShardLocal` reads it.

    Examples:
        >>> class Squares(al.Source):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def __getitem__(self, index):
        ...         return {"x": index**2}
        >>> al.Loader(Squares(), 4).batch_at(0)["x"].tolist()
        [0, 1, 4, 9]
    """

    classes: Sequence[str] | None = None
    kinds: Mapping[str, Kind] = MappingProxyType({})
    keypoint_pairs: Pairs | None = None
    category_ids: Sequence[int] | None = None
    nbytes: int = 0

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def __getitem__(self, index: int, /) -> Sample:
        """A new dict, for an index that is in range. Images in it may be undecoded `Pixels`."""

    def identity(self) -> str:
        """A short string that changes with the data, and not with where it lies.

        A loader refuses saved state that was made over another identity.
        """
        return type(self).__name__

    def locate(self, index: int) -> str | None:
        """The file or record of a sample, for messages, or None if there is none to name."""
        return None

    def prefetch(self, indices: Iterable[int]) -> None:  # noqa: B027
        """Called with the samples that will be read next, so that the source can fetch them."""

    def column(self, name: str) -> Sequence[Any] | np.ndarray | None:
        """One field of every sample, read without the images, or None if it has no quick way."""
        return None

    def read_batch(self, indices: np.ndarray) -> Sample:
        """The samples at `indices` as a dict of columns, each an array or a list of strings.

        A source that defines this is read a batch at a time while no transform needs single
        samples. The result must equal the default collate of those samples.
        """
        raise NotImplementedError(f"{self!r} is read one sample at a time.")


class BuiltInSource(Source):
    """The base of anyloader's own sources. A user's source becomes one when `wrap` wraps it."""

    # Whether reading calls users' code, around which the global generators are seeded.
    runs_user_code: bool = False
    # Whether the object holds the size and date of every file that its fields come from. A
    # fingerprint of it can then be the key of a cached column.
    is_stamped: bool = False
    # Whether samples come from a store. `prefetch` and `own_files` are then asked batches ahead.
    is_remote: bool = False

    @property
    def columnar(self) -> bool:
        """Whether `read_columns` works."""
        return type(self).read_batch is not Source.read_batch

    @property
    def prefetches(self) -> bool:
        """Whether it has a user's own `prefetch`, which is called just before each batch."""
        return False

    def own_files(self, indices: Sequence[int]) -> list[str]:
        """The files that these samples name by path, once for each time that one is opened."""
        return []

    def read_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        """As `read_batch`. A source that can write into memory from `allocate` saves a copy."""
        return self.read_batch(indices)

    def users_object(self) -> object:
        """The user's object that it wraps, or None. Its attributes can be read on the dataset."""
        return None

    def read_many(self, indices: np.ndarray) -> list[Sample] | None:
        """The samples at `indices`, or None unless that is quicker than one at a time."""
        return None

    def index_in(self, context: Context, index: int) -> int:
        """The index to read for `index`. It differs only if the source has its own epochs."""
        return index

    def read_cached(self, index: int, cache: ImageCache) -> Sample:
        """As `self[index]`. A source of image files opens them through `cache`."""
        return self[index]

    def with_kinds(self, kinds: Mapping[str, Kind]) -> "BuiltInSource":
        """The same source, which opens the paths in fields of these kinds as images or masks."""
        return self

    def narrow(self, fields: Sequence[str]) -> "BuiltInSource":
        """The same source, which may leave out every field but these."""
        return self
