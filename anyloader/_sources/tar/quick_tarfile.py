"""The standard library's `tarfile`, with two of its small functions made quicker.

It spends half of a header's time on adding up the bytes and on reading the same few numbers again.
This is a second copy of the module, so other users of `tarfile` are not affected.
"""

import importlib.util
import tarfile
import zlib
from collections.abc import Iterator
from functools import lru_cache

_BLANK_FIELD = 8 * ord(" ")  # The checksum's own field counts as spaces.


def checksums(header: bytes) -> Iterator[int]:
    """The sums that a valid header may state. The usual one comes first."""
    # The low half of Adler-32 is 1 plus the sum of the bytes, which cannot wrap for 256 of them.
    first, second = zlib.adler32(header[:256]) & 0xFFFF, zlib.adler32(header[256:]) & 0xFFFF
    yield first + second - 2 - sum(header[148:156]) + _BLANK_FIELD
    yield from tarfile.calc_chksums(header)  # type: ignore[attr-defined]


def _load() -> type[tarfile.TarFile]:
    assert tarfile.__spec__ and tarfile.__spec__.loader
    tarfile.__spec__.loader.exec_module(module := importlib.util.module_from_spec(tarfile.__spec__))
    names = vars(module)
    names.update(calc_chksums=checksums, nti=lru_cache(maxsize=4096)(names["nti"]))
    names["ReadError"] = tarfile.ReadError  # So that callers catch the usual one.
    return module.TarFile


TarFile = _load()
