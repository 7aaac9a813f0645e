"""Short digests, which identify data and key what is stored."""

import hashlib
import pickle
from types import SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest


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


def fingerprint(value: object) -> str:
    """32 hex digits for all that one of our own objects holds, such as a source or a transform.

    It covers every attribute, so a key that is made with it cannot miss an argument that is added
    later. It does not cover the files that the object will read, or what a user's function does.
    """
    state = xxh3_128()
    pickler = _ContentPickler(SimpleNamespace(write=state.update), protocol=5)
    # Without this, equal values would pickle differently if they were the same object.
    pickler.fast = True
    pickler.dump(value)
    return state.hexdigest()


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            return sorted(map(fingerprint, value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return str(value.dtype), value.shape, xxh3_128_digest(data.data)
        return None
