"""Keyed randomness: every draw is a pure function of a 64-bit key.

Stored loader state refers to the orders that these hashes give, so they must never change.
"""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from anyloader._core.context import Context

_MASK = (1 << 64) - 1
_STRIDE = 0x9E3779B97F4A7C15


def hash_at(key: Any, counter: Any) -> Any:
    """Value number `counter` of the SplitMix64 stream `key`. Each is an int or a uint64 array."""
    z = (key + ((counter + 1) * _STRIDE & _MASK)) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)


def make_key(*parts: int | str) -> int:
    """One key for a tuple of plain ints and strings. Different tuples give unrelated keys."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


class Rng:
    """The random draws of one transform on one sample. A transform is handed one as `rng`.

    Its values are a pure function of `key`, and do not depend on any library's version.

    Args:
        key: Any integer from 0 to 2**64 - 1.
        context: What else is known about the sample, such as the kinds of its fields.

    Examples:
        >>> al.Rng(7).below(10) == al.Rng(7).below(10)
        True
    """

    __slots__ = ("_count", "context", "key")

    def __init__(self, key: int, context: Context | None = None) -> None:
        self.key = key
        self.context = context or Context()
        self._count = -1

    def bits(self) -> int:
        """64 random bits, fit to be the key of another `Rng`."""
        self._count += 1
        return hash_at(self.key, self._count)

    def random(self) -> float:
        """A uniform number from 0 up to, but not including, 1."""
        return (self.bits() >> 11) * 2.0**-53

    def randoms(self, count: int) -> np.ndarray:
        """`count` numbers like those of `random`, at once."""
        return (hash_at(self.bits(), np.arange(count, dtype=np.uint64)) >> 11) * 2.0**-53

    def uniform(self, low: float, high: float) -> float:
        """A uniform number between `low` and `high`."""
        return low + (high - low) * self.random()

    def below(self, bound: int) -> int:
        """A uniform integer from 0 to `bound` - 1."""
        return (self.bits() * bound) >> 64

    def generator(self) -> np.random.Generator:
        """A new NumPy generator, seeded by the next draw, for any other distribution."""
        return np.random.Generator(np.random.PCG64(self.bits()))


class RowsRng(Rng):
    """The draws of many samples at once: `key` is a uint64 array, and so is each draw."""

    __slots__ = ()

    def __init__(self, key: Any, context: Context | None = None) -> None:
        super().__init__(key, context)

    def below(self, bound: int) -> Any:
        bits = self.bits()  # This gives the top 64 bits of bits * bound, for a bound under 2**32.
        return ((bits >> 32) * bound + ((bits & 0xFFFFFFFF) * bound >> 32)) >> 32


# While a loader runs users' code, this gives the keys for any of our datasets and transforms that
# the code calls, as in `self.transform(image)`. It is a context variable, and not part of
# `Context`, because it has to cross that code, which knows nothing of it and cannot pass it on.
# `preserved_globals` opens it with a list, in which `seed_globals` keeps one `Rng`.
ENCLOSING: ContextVar[list[Rng] | None] = ContextVar("enclosing sample", default=None)


def fresh_key() -> int:
    """A key for draws that were given none.

    In users' code that a loader runs, it follows the key of that sample. Anywhere else it comes
    from torch's global generator if torch is loaded, as torchvision's draws do, or from `random`.
    """
    if enclosing := ENCLOSING.get():
        return enclosing[0].bits()
    if torch := sys.modules.get("torch"):
        return hash_at(int(torch.randint(1 << 62, (), device="cpu")), 0)
    return random.getrandbits(64)


def seed_globals(key: int) -> None:
    """Seed the global CPU generators of Python, NumPy and, if it is loaded, torch."""
    if (enclosing := ENCLOSING.get()) is not None:
        enclosing[:] = [Rng(~key & _MASK)]
    random.seed(hash_at(key, 1))
    np.random.seed(hash_at(key, 2) >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(hash_at(key, 3))


def globals_were_drawn_from(key: int) -> bool:
    """Whether anything has drawn from the global generators since `seed_globals(key)`.

    The check itself draws from them.
    """

    def upcoming() -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        own = fresh_key(), random.random(), np.random.random()
        return *own, torch and torch.rand(2, device="cpu").tolist()

    found = upcoming()
    seed_globals(key)
    return found != upcoming()


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Put the generators that `seed_globals` touches back as they were."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    outer = ENCLOSING.set(list(ENCLOSING.get() or ()))
    try:
        yield
    finally:
        ENCLOSING.reset(outer)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
