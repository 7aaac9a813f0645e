"""Short digests, which identify data and key what is stored."""

import hashlib
from typing import Any

import numpy as np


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
