"""Reading and writing memory by address, inside kernels. Nothing here checks bounds."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from anyloader._media.kernels.vectors import Code, Value, operation

_CACHE_LINE = 64


def _reader(bits: int, signed: bool = False) -> Any:
    return operation(lambda code, address: address.load(bits).to(64, signed))


def _writer(bits: int) -> Any:
    return operation(lambda code, address, value: address.store(value.to(bits)))


get8, get16, get32, get64 = map(_reader, (8, 16, 32, 64))
get_signed16 = _reader(16, signed=True)
put8, put16, put32, put64 = map(_writer, (8, 16, 32, 64))


@operation
def get_big_endian16(code: Code, address: Value) -> Value:
    return address.load(16).call("bswap")


@operation
def trailing_zeros(code: Code, number: Value) -> Value:
    return number.call("cttz", code.constant(0, 1))


@operation
def copy_bytes(code: Code, target: Value, source: Value, count: Value) -> None:
    byte = ir.IntType(8).as_pointer()
    pointers = (code.builder.inttoptr(each.llvm, byte) for each in (target, source))
    cgutils.raw_memcpy(code.builder, *pointers, count.llvm, 1)


@operation
def prefetch(code: Code, address: Value, count: Value) -> None:
    """Start bringing `count` bytes into the cache. Any address is safe, even an unmapped one."""
    pointer = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer, *[ir.IntType(32)] * 3])
    function = code.builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
    to_read_into_every_level = [ir.IntType(32)(number) for number in (0, 3, 1)]
    with code.loop(count + _CACHE_LINE, _CACHE_LINE) as offset:
        line = code.builder.inttoptr((address + offset).llvm, pointer)
        code.builder.call(function, [line, *to_read_into_every_level])


@operation
def compare_bytes(code: Code, first: Value, second: Value, count: Value) -> Value:
    """0 if they are equal."""
    return code.call("memcmp", ir.IntType(32), first, second, count)


def record(fields: str, offset: int) -> Any:
    """A function `(address, number=0)` that gives one of the records at `address + offset`.

    The records lie one after the other, and their `fields` are all 64-bit integers.
    """
    dtype = np.dtype([(name, np.int64) for name in fields.split()], align=True)
    kind = numba.from_dtype(dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = Value(Code(context, builder), arguments[0]) + offset
        if signature.args[1] == types.int64:
            address += Value(address.code, arguments[1]) * dtype.itemsize
        return builder.inttoptr(address.llvm, context.get_value_type(kind))

    def typed(typing: Any, address: Any, number: Any = None) -> Any:
        is_given = isinstance(number, types.Integer)
        return kind(types.int64, types.int64 if is_given else types.none), generate

    return intrinsic(typed)


@intrinsic
def keep_alive(typing: Any, arrays: Any) -> Any:
    """Keep arrays allocated up to this call. Numba frees one when only its address is in use."""
    return types.none(arrays), lambda *_: None
