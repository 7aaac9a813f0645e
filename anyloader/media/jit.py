"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(*signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile with Numba, and keep the result on disk where there is a place to."""

    def compile_(function: Callable[..., Any]) -> Any:
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(*signature, cache=True, **settings)(function)
        except RuntimeError:  # Neither the package's folder nor the home folder is writable.
            return numba.njit(*signature, **settings)(function)

    return compile_


def strided(dtype: Any, dimensions: int) -> Any:
    """The type that accepts any array of this dtype and rank, so one compilation serves all."""
    return numba.types.Array(dtype, dimensions, "A", readonly=True)
