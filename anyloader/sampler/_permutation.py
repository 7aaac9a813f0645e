"""A random permutation of any size, computed from a key without being stored."""

import math
from functools import lru_cache

import numpy as np

from anyloader._core.randomness import hash_at

_BLOCK = 4096
_ROUNDS = 8


def permute(key: int, size: int, positions: np.ndarray) -> np.ndarray:
    """The values, as int64, that the permutation `key` of 0..size-1 has at `positions`."""
    if size <= _BLOCK:
        return _small_permutation(key, size)[positions]
    # The Feistel network permutes a slightly larger range. It is applied again to each value that
    # falls outside, until all are inside. This "cycle walking" keeps it a permutation.
    values = _feistel(key, size, positions.astype(np.uint64))
    while (outside := np.flatnonzero(values >= size)).size:
        values[outside] = _feistel(key, size, values[outside])
    return values.view(np.int64)


def permute_range(key: int, size: int, start: int, stop: int) -> np.ndarray:
    """`permute` at start..stop-1. Consecutive steps share the cost of one vectorised block."""
    first = start // _BLOCK
    blocks = [_block(key, size, number) for number in range(first, (stop - 1) // _BLOCK + 1)]
    if len(blocks) == 1:
        return blocks[0][start - first * _BLOCK : stop - first * _BLOCK].copy()
    return np.concatenate(blocks)[start - first * _BLOCK : stop - first * _BLOCK]


@lru_cache(maxsize=64)
def _block(key: int, size: int, number: int) -> np.ndarray:
    return permute(key, size, np.arange(number * _BLOCK, min((number + 1) * _BLOCK, size)))


@lru_cache(maxsize=64)
def _small_permutation(key: int, size: int) -> np.ndarray:
    # A Feistel network on a few elements is visibly biased; sorting hashes is not.
    return np.argsort(hash_at(key, np.arange(size, dtype=np.uint64)), kind="stable")


def _feistel(key: int, size: int, values: np.ndarray) -> np.ndarray:
    """Permute the cells of a nearly square grid that has at least `size` of them."""
    columns = math.isqrt(size - 1) + 1
    moduli = (-(-size // columns), columns)
    tables = _round_tables(key, moduli) if columns <= _BLOCK else None
    left = values // columns
    right = values - left * columns
    for round_ in range(_ROUNDS):
        modulus = moduli[round_ % 2]
        if tables:
            total = tables[round_].take(right.view(np.int64))
        else:
            total = _round(key, round_, right, modulus)
        total += left
        # This is `total % modulus`: if the subtraction wraps around, its result is the larger one.
        left, right = right, np.minimum(total, total - modulus, out=total)
    return left * columns + right


def _round(key: int, number: int, values: np.ndarray, modulus: int) -> np.ndarray:
    return (hash_at(hash_at(key, number), values) >> 32) * modulus >> 32


@lru_cache(maxsize=64)
def _round_tables(key: int, moduli: tuple[int, int]) -> list[np.ndarray]:
    """Each round's value for every input. Looking one up is far cheaper than hashing."""
    inputs = np.arange(max(moduli), dtype=np.uint64)
    return [_round(key, number, inputs, moduli[number % 2]) for number in range(_ROUNDS)]
