"""How every kernel is compiled."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_PACKAGE = Path(__file__).parent.parent
# The modules whose code is compiled into other modules' kernels.
_SHARED = ("media/kernels/color.py", "media/jpeg/bits.py", "media/kernels/simd.py")


def kernel(*signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile with Numba, and keep the result on disk where there is a place to."""

    def compile_(function: Callable[..., Any]) -> Any:
        settings = {"nogil": True, "error_model": "numpy", **options}
        # Numba names the file after this, and by itself notices changes to one module only.
        function.__qualname__ += f"_{_shared_checksum():08x}"
        try:
            return numba.njit(*signature, cache=True, **settings)(function)
        except RuntimeError:  # Neither the package's folder nor the home folder is writable.
            return numba.njit(*signature, **settings)(function)

    return compile_


@cache
def _shared_checksum() -> int:
    return zlib.crc32(b"".join((_PACKAGE / name).read_bytes() for name in _SHARED))


def strided(dtype: Any, dimensions: int) -> Any:
    """The type that accepts any array of this dtype and rank, so one compilation serves all."""
    return numba.types.Array(dtype, dimensions, "A", readonly=True)
