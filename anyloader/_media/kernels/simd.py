"""The vector operations of the resize kernel, as Numba intrinsics.

Numba's own vectoriser does not find the paired 16-bit multiply-add that makes resizing fast.
All of this is integer arithmetic, so every processor gives the same bytes. The operations take
raw addresses and check nothing: their callers pad every buffer.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from anyloader._media.kernels.vectors import Code, Value

PRECISION = 14  # Weights are int16, and sum to 1 << PRECISION.

_SUMS = ir.VectorType(ir.IntType(32), 8)


class _Sums(types.Type):
    """Eight int32 accumulators."""

    def __init__(self) -> None:
        super().__init__(name="Sums")


@register_model(_Sums)
class _SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _SUMS)


_sums = types.UniTuple(_Sums(), 4)


def _on_sums(write: Callable[..., None]) -> Any:
    """Make `write(code, sums, *addresses)` an intrinsic that returns the four changed `sums`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = Code(context, builder)
        sums = [Value(code, each) for each in cgutils.unpack_tuple(builder, arguments[0])]
        write(code, sums, *(Value(code, each) for each in arguments[1:]))
        return context.make_tuple(builder, _sums, [each.llvm for each in sums])

    @wraps(write)
    def typed(typing: Any, sums: Any, *addresses: Any) -> Any:
        return _sums(_sums, *[types.int64] * len(addresses)), generate

    return intrinsic(typed)


def _widen(values: Value, places: Iterable[int]) -> Value:
    """The given bytes as int16. Written as one shuffle with zeros, it is one instruction."""
    return values.pick((i for at in places for i in (at, values.count)), values.like(0)).view(16)


def _to_bytes(sums: list[Value]) -> Value:
    a, b, c, d = (each >> PRECISION for each in sums)
    return a.pack(b).pack(c.pack(d))


@intrinsic
def start_sums(typing: Any) -> Any:
    """Accumulators that hold a half, so that the final shift rounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, _sums, [_SUMS([1 << (PRECISION - 1)] * 8)] * 4)

    return _sums(), generate


@_on_sums
def add_across(code: Code, sums: list[Value], row: Value, starts: Value, weights: Value) -> None:
    """Add four taps to each of eight RGB output pixels.

    `starts` points at eight int32 byte offsets into `row`, and 16 bytes are read at each.
    `weights` points at int16 of shape (tap pair 2, pixel % 4, pixel // 4, channel 4, tap 2).
    """
    for i in range(4):
        left, right = ((row + (starts + 4 * x).load(32).to(64)).load(8, 16) for x in (i, i + 4))
        taps = left.pick(range(32), right)
        for pair in range(2):
            places = (
                half + 3 * (2 * pair + tap) + channel
                for half in (0, 16)
                for channel in range(4)
                for tap in range(2)
            )
            sums[i] += _widen(taps, places).dot((weights + 128 * pair + 32 * i).load(16, 16))


@_on_sums
def store_across(code: Code, sums: list[Value], address: Value) -> None:
    """Write the eight pixels of `add_across`. These are 24 bytes, and 4 more are overwritten."""
    padded, places = _to_bytes(sums), [at for at in range(16) if at % 4 != 3] + [3, 7, 11, 15]
    for half in range(2):
        (address + 12 * half).store(padded.pick(16 * half + at for at in places))


@_on_sums
def add_down(code: Code, sums: list[Value], upper: Value, lower: Value, weights: Value) -> None:
    """Add 32 bytes of each of two rows, times the two int16 that `weights` points at."""
    factors = sums[0].like(weights.load(32)).view(16)
    pairs = upper.load(8, 32).interleave(lower.load(8, 32))
    for i, values in enumerate(each for pair in pairs for each in pair.interleave(pair.like(0))):
        sums[i] += values.view(16).dot(factors)


@_on_sums
def store_down(code: Code, sums: list[Value], address: Value) -> None:
    """Write the 32 bytes of `add_down`."""
    address.store(_to_bytes(sums))
