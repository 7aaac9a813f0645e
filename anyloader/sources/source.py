"""What a source is, and what sources share."""

import hashlib
from typing import Any, Protocol

import numpy as np

from anyloader.samples import Sample


class Source(Protocol):
    """Random access to samples. It must survive pickling, so it opens its files lazily.

    A source may also have:

    - `identity()`: a short string that changes with the data, and not with where it lies.
    - `locate(index)`: the file or record of a sample, for messages.
    - `classes`: the name of each label.
    - `columnar = True` and `read_batch(indices, allocate)`, which gives whole columns.
    - `prefetch(indices)`: called before those samples are read, in that order. It never raises.
    - `narrow(fields)`: the same source, reading only those fields.
    - `column(name)`: one field of every sample, as an array or a list, without reading images.
    - `order`: the `Order` that loaders use for it by default.
    - `order_with(order)` and `builder`: how a mix takes a loader's order, and builds its batches.
    - `runs_user_code = True`, to have the global generators seeded before each read.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample:
        """A new dict, for an index that is in range. Images in it are undecoded `Pixels`."""


def digest(*parts: Any) -> str:
    """16 hex digits for some arrays and plain values."""
    state = hashlib.sha256()
    for part in parts:
        data = (
            np.ascontiguousarray(part).data
            if isinstance(part, np.ndarray)
            else ascii(part).encode()
        )
        state.update(hashlib.sha256(data).digest())
    return state.hexdigest()[:16]
