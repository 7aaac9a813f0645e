"""The vector operations of the resize kernel, as Numba intrinsics.

Numba's own vectoriser does not find the paired 16-bit multiply-add that makes resizing fast.
All of this is integer arithmetic, so every processor gives the same bytes. The operations take
raw addresses and check nothing: their callers pad every buffer.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

PRECISION = 14  # Weights are int16, and sum to 1 << PRECISION.

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_SUMS = ir.VectorType(_I32, 8)


class _Sums(types.Type):
    """Eight int32 accumulators."""

    def __init__(self) -> None:
        super().__init__(name="Sums")


@register_model(_Sums)
class _SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _SUMS)


_sums = types.UniTuple(_Sums(), 4)


def _bytes(count: int) -> Any:
    return ir.VectorType(_I8, count)


def _load(builder: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    pointer = builder.inttoptr(builder.add(address, _I64(offset)), kind.as_pointer())
    return builder.load(pointer, align=1)


def _pick(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """The given lanes of two vectors laid end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _widen(builder: Any, first: Any, lanes: Iterable[int]) -> Any:
    """The given bytes as int16. Written as one shuffle with zeros, it is one instruction."""
    zero = first.type.count
    wide = _pick(builder, first, first.type(None), (i for lane in lanes for i in (lane, zero)))
    return builder.bitcast(wide, ir.VectorType(_I16, wide.type.count // 2))


def _avx2(context: Any, builder: Any, name: str, result: Any, first: Any, second: Any) -> Any:
    """One AVX2 instruction, or None on other processors, where LLVM finds its own way."""
    if "+avx2" not in context.codegen().magic_tuple()[2].split(","):
        return None
    kind = ir.FunctionType(result, [first.type, second.type])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}")
    return builder.call(function, [first, second])


def _add_pairs(context: Any, builder: Any, sums: Any, values: Any, weights: Any) -> Any:
    """sums[i] + values[2i] * weights[2i] + values[2i + 1] * weights[2i + 1], from 16 int16."""
    if pairs := _avx2(context, builder, "pmadd.wd", _SUMS, values, weights):
        return builder.add(sums, pairs)
    products = builder.mul(*(builder.sext(v, ir.VectorType(_I32, 16)) for v in (values, weights)))
    for parity in (0, 1):
        sums = builder.add(sums, _pick(builder, products, products, range(parity, 16, 2)))
    return sums


def _narrow(context: Any, builder: Any, first: Any, second: Any) -> Any:
    """Clip two vectors into one, int32 to int16 or int16 to uint8, by halves of 128 bits."""
    count = first.type.count
    name, kind, low, high = (
        ("packssdw", _I16, -32768, 32767) if count == 8 else ("packuswb", _I8, 0, 255)
    )
    result = ir.VectorType(kind, 2 * count)
    if packed := _avx2(context, builder, name, result, first, second):
        return packed
    half = count // 2
    lanes = (start + i for start in (0, count, half, count + half) for i in range(half))
    values = _pick(builder, first, second, lanes)
    for comparison, bound in (("<", low), (">", high)):
        bounds = values.type([bound] * 2 * count)
        values = builder.select(builder.icmp_signed(comparison, values, bounds), bounds, values)
    return builder.trunc(values, result)


def _to_bytes(context: Any, builder: Any, sums: Any) -> Any:
    shift = _SUMS([PRECISION] * 8)
    a, b, c, d = (builder.ashr(each, shift) for each in cgutils.unpack_tuple(builder, sums))
    return _narrow(context, builder, *(_narrow(context, builder, *two) for two in ((a, b), (c, d))))


def _store(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


@intrinsic
def start_sums(typing: Any) -> Any:
    """Accumulators that hold a half, so that the final shift rounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, _sums, [_SUMS([1 << (PRECISION - 1)] * 8)] * 4)

    return _sums(), generate


@intrinsic
def add_across(typing: Any, sums: Any, row: Any, starts: Any, weights: Any) -> Any:
    """Add four taps to each of eight RGB output pixels.

    `starts` points at eight int32 byte offsets into `row`, and 16 bytes are read at each.
    `weights` points at int16 of shape (tap pair 2, pixel % 4, pixel // 4, channel 4, tap 2).
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, row, starts, weights = arguments
        sums = cgutils.unpack_tuple(builder, sums)
        for i in range(4):
            offsets = (builder.sext(_load(builder, starts, _I32, 4 * x), _I64) for x in (i, i + 4))
            left, right = (_load(builder, builder.add(row, at), _bytes(16)) for at in offsets)
            taps = _pick(builder, left, right, range(32))
            for pair in range(2):
                lanes = (
                    half + 3 * (2 * pair + tap) + channel
                    for half in (0, 16)
                    for channel in range(4)
                    for tap in range(2)
                )
                values = _widen(builder, taps, lanes)
                factors = _load(builder, weights, values.type, 128 * pair + 32 * i)
                sums[i] = _add_pairs(context, builder, sums[i], values, factors)
        return context.make_tuple(builder, _sums, sums)

    return _sums(_sums, types.int64, types.int64, types.int64), generate


@intrinsic
def store_across(typing: Any, sums: Any, address: Any) -> Any:
    """Write the eight pixels of `add_across`: 24 bytes, and 4 more that mean nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        padded = _to_bytes(context, builder, arguments[0])
        lanes = [lane for lane in range(16) if lane % 4 != 3] + [3, 7, 11, 15]
        for half in range(2):
            pixels = _pick(builder, padded, padded, (16 * half + lane for lane in lanes))
            _store(builder, pixels, builder.add(arguments[1], _I64(12 * half)))

    return types.none(_sums, types.int64), generate


@intrinsic
def add_down(typing: Any, sums: Any, upper: Any, lower: Any, weights: Any) -> Any:
    """Add 32 bytes of each of two rows, times the two int16 that `weights` points at."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, upper, lower, weights = arguments
        sums = cgutils.unpack_tuple(builder, sums)
        above, below = (_load(builder, row, _bytes(32)) for row in (upper, lower))
        pair = _load(builder, weights, ir.VectorType(_I32, 1))
        factors = builder.bitcast(_pick(builder, pair, pair, [0] * 8), ir.VectorType(_I16, 16))
        for i in range(4):
            eight = (half + 8 * (i // 2) + x for half in (0, 16) for x in range(8))
            paired = _pick(builder, above, below, (x + row for x in eight for row in (0, 32)))
            lanes = (half + 8 * (i % 2) + x for half in (0, 16) for x in range(8))
            sums[i] = _add_pairs(context, builder, sums[i], _widen(builder, paired, lanes), factors)
        return context.make_tuple(builder, _sums, sums)

    return _sums(_sums, types.int64, types.int64, types.int64), generate


@intrinsic
def store_down(typing: Any, sums: Any, address: Any) -> Any:
    """Write the 32 bytes of `add_down`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, address = arguments
        _store(builder, _to_bytes(context, builder, sums), address)

    return types.none(_sums, types.int64), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [builder.inttoptr(address, _I8.as_pointer()) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def keep_alive(typing: Any, arrays: Any) -> Any:
    """A last use of some arrays. Numba would free them once only their addresses are in use."""
    return types.none(arrays), lambda *_: None
