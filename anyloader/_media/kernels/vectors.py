"""A small notation for writing vector code that Numba's own vectoriser would not find.

A function under `@operation` runs once, at compile time. Its arithmetic on `Value`s writes portable
LLVM instructions, and a kernel then calls the result with integers, which are mostly addresses.
Everything is integer arithmetic, so every processor gives the same bytes. Nothing here checks
bounds: that is the caller's job.

A processor shuffles cheaply only within each 128 bits of a vector, which is called a segment here.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WIDEST = 64  # The most bytes in a vector, on any processor.


def _integers(bits: int, count: int | None) -> Any:
    return ir.VectorType(ir.IntType(bits), count) if count else ir.IntType(bits)


class Value:
    """An integer or a vector of integers. `>>` keeps the sign, and arithmetic wraps around."""

    def __init__(self, code: "Code", llvm: Any) -> None:
        self.code, self.llvm = code, llvm
        self._sum = llvm, 0  # The same, split into a value and a constant offset.
        is_vector = isinstance(llvm.type, ir.VectorType)
        self.count: int = llvm.type.count if is_vector else 0
        self.bits: int = (llvm.type.element if is_vector else llvm.type).width

    def like(self, other: "Value | int") -> "Value":
        """`other` with this value's type. A single integer goes into every element."""
        if isinstance(other, int):
            return Value(self.code, self.llvm.type([other] * self.count if self.count else other))
        if self.count and not other.count:
            one = _integers(self.bits, 1)
            single = self.code.builder.bitcast(other.to(self.bits).llvm, one)
            return Value(self.code, single).pick([0] * self.count)
        return other

    def _apply(self, instruction: str, other: "Value | int") -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(*self._with(other)))

    def _with(self, other: "Value | int") -> tuple[Any, Any]:
        return self.llvm, self.like(other).llvm

    def __add__(self, other: "Value | int") -> "Value":
        total = self._apply("add", other)
        if isinstance(other, int):
            total._sum = self._sum[0], self._sum[1] + other
        return total

    def __sub__(self, other: "Value | int") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Value | int") -> "Value":
        return self._apply("mul", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._apply("or_", other)

    def __lshift__(self, other: "Value | int") -> "Value":
        return self._apply("shl", other)

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._apply("ashr", other)

    def shift_down(self, other: "Value | int") -> "Value":
        """A right shift that brings in zeros."""
        return self._apply("lshr", other)

    def compare(self, sign: str, other: "Value | int") -> "Value":
        """A signed comparison, with one bit for each element."""
        return Value(self.code, self.code.builder.icmp_signed(sign, *self._with(other)))

    def choose(self, chosen: "Value", otherwise: "Value | int") -> "Value":
        """`chosen` where this comparison holds."""
        return Value(self.code, self.code.builder.select(self.llvm, *chosen._with(otherwise)))

    def at_most(self, bound: "Value | int") -> "Value":
        return self.compare("<", bound).choose(self, bound)

    def at_least(self, bound: "Value | int") -> "Value":
        return self.compare(">", bound).choose(self, bound)

    def call(self, name: str, *others: "Value") -> "Value":
        """One of LLVM's portable functions, whose result has this value's type."""
        suffix = f"v{self.count}i{self.bits}" if self.count else f"i{self.bits}"
        return self.code.call(f"llvm.{name}.{suffix}", self.llvm.type, self, *others)

    def to(self, bits: int, signed: bool = False) -> "Value":
        """The same elements with more or fewer bits."""
        builder = self.code.builder
        convert = builder.trunc if bits < self.bits else builder.sext if signed else builder.zext
        return Value(self.code, convert(self.llvm, _integers(bits, self.count)))

    def view(self, bits: int) -> "Value":
        """The same bytes as a vector of elements of another size."""
        kind = _integers(bits, max(self.count, 1) * self.bits // bits)
        return Value(self.code, self.code.builder.bitcast(self.llvm, kind))

    def mask(self) -> "Value":
        """The bits of a comparison as one 64-bit integer, with the first element lowest."""
        whole = self.code.builder.bitcast(self.llvm, ir.IntType(self.count))
        return Value(self.code, whole).to(64)

    def pick(self, places: Iterable[int], second: "Value | None" = None) -> "Value":
        """The given elements of this vector and `second`, laid end to end."""
        order = list(places)
        vectors = self.llvm, (second or self).llvm
        picked = self.code.builder.shuffle_vector(*vectors, _integers(32, len(order))(order))
        return Value(self.code, picked)

    def interleave(self, other: "Value") -> tuple["Value", "Value"]:
        """Elements of both in turn: from the first half of each segment, and from the second."""
        half = 64 // self.bits
        low = [
            segment + i + side
            for segment in range(0, self.count, 2 * half)
            for i in range(half)
            for side in (0, self.count)
        ]
        return self.pick(low, other), self.pick((place + half for place in low), other)

    def pairs(self, first: int, second: int) -> "Value":
        """A constant of this type that holds the two numbers in turn."""
        return Value(self.code, self.llvm.type([first, second] * (self.count // 2)))

    def dot(self, weights: "Value") -> "Value":
        """int32 self[2i] * weights[2i] + self[2i + 1] * weights[2i + 1], from int16."""
        result = _integers(32, self.count // 2)
        if native := self._x86("pmadd.wd", "pmaddw.d", result, weights):
            return native
        products = self.to(32, signed=True) * weights.to(32, signed=True)
        return products.pick(range(0, self.count, 2)) + products.pick(range(1, self.count, 2))

    def pack(self, other: "Value") -> "Value":
        """Clip int32 to int16, or int16 to uint8. Each segment has this one's, then `other`'s."""
        name, low, high = ("packssdw", -32768, 32767) if self.bits == 32 else ("packuswb", 0, 255)
        if native := self._x86(name, name, _integers(self.bits // 2, 2 * self.count), other):
            return native
        size = 128 // self.bits
        places = (
            segment + side + i
            for segment in range(0, self.count, size)
            for side in (0, self.count)
            for i in range(size)
        )
        return self.pick(places, other).at_least(low).at_most(high).to(self.bits // 2)

    def _x86(self, avx2: str, avx512: str, result: Any, other: "Value") -> "Value | None":
        """One instruction that LLVM does not always find by itself, where the processor has it."""
        size = self.count * self.bits
        if size == 256 and self.code.has("avx2"):
            return self.code.call(f"llvm.x86.avx2.{avx2}", result, self, other)
        if size == 512 and self.code.has("avx512bw"):
            return self.code.call(f"llvm.x86.avx512.{avx512}.512", result, self, other)
        return None

    def load(self, bits: int, count: int = 0) -> "Value":
        """What lies at this address: one integer, or a vector of `count`."""
        return Value(
            self.code, self.code.builder.load(self._pointer(_integers(bits, count)), align=1)
        )

    def store(self, value: "Value") -> None:
        """Write `value` at this address."""
        self.code.builder.store(value.llvm, self._pointer(value.llvm.type), align=1)

    def _pointer(self, kind: Any) -> Any:
        """This address as a pointer. Its constant part is added last, which saves a register."""
        builder, (base, offset) = self.code.builder, self._sum
        start = builder.inttoptr(base, ir.IntType(8).as_pointer())
        return builder.bitcast(builder.gep(start, [base.type(offset)]), kind.as_pointer())


class Register:
    """A `Value` that a loop or a branch changes."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        self._slot = cgutils.alloca_once_value(first.code.builder, first.llvm)

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.llvm, self._slot)


class Code:
    """The code that is being written, and the processor that it is for."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.builder = builder
        self._features = context.codegen().magic_tuple()[2].split(",")
        self.width = WIDEST if self.has("avx512bw") else 32  # The bytes in a vector.

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self._features

    def constant(self, number: int, bits: int = 64, count: int = 0) -> Value:
        return Value(self, _integers(bits, count)([number] * count if count else number))

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [each.llvm.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return Value(self, self.builder.call(function, [each.llvm for each in arguments]))

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Repeat the block for each number of `range(0, stop, step)`."""
        zero = self.constant(0)
        bounds = (zero.like(each).llvm for each in (0, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (number, _):
            yield Value(self, number)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], Any]]:
        """Repeat the block. It must end by calling the given function with when to stop."""
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield lambda condition: self.builder.cbranch(condition.llvm, after, body)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """Run the block only if `condition` holds."""
        with self.builder.if_then(condition.llvm, likely):
            yield


def operation(write: Callable[..., Value | None]) -> Any:
    """Make `write(code, *values)` a function of 64-bit integers that kernels can call."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = Code(context, builder)
        result = write(code, *(Value(code, each) for each in arguments))
        return (result or code.constant(0)).to(64).llvm

    @wraps(write)
    def typed(typing: Any, *arguments: Any) -> Any:
        return types.int64(*[types.int64] * len(arguments)), generate

    return intrinsic(typed)
