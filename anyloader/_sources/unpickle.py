"""Pickles read as data: containers, numbers, text and NumPy arrays, and never any code."""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from anyloader._core.errors import bad_sample
from anyloader._core.limits import MAX_NESTING

_ATOMS = frozenset({str, bytes, bytearray, int, float, bool, type(None)})
_PLAIN_DTYPE = re.compile(r"[biufcSU]\d{1,6}")
# By opcode. A negative size says how the argument's end is found.
_ARGUMENT_BYTES = {ord(each.code): each.arg.n if each.arg else 0 for each in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_STOP, _PUT, _LONG_BINPUT = pickle.STOP + pickle.PUT + pickle.LONG_BINPUT
_TWO_LINES = pickle.GLOBAL + pickle.INST


# NumPy trusts the state in a pickle, and will take bytes for pointers if that says so. So its
# classes are never handed out: these stand-ins take the state, and make the real thing from it.
class _StandIn:
    __slots__ = ("made",)
    made: Any


class _Dtype(_StandIn):
    __slots__ = ()

    def __init__(self, code: str, *_: object) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise ValueError(f"it holds the dtype {code!r:.20}, which is not of numbers or text")
        self.made = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.made = self.made.newbyteorder(state[1])


class _Array(_StandIn):
    __slots__ = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.made = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
    array = np.frombuffer(data, dtype.made)
    if axes is None:
        return array.reshape(shape, order=order)
    return array.reshape(shape).transpose(axes)


_MAKERS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": dict,
    # How protocols 0 to 2 write bytes.
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        maker = _MAKERS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if maker is None:
            raise ValueError(
                f"it asks for {module}.{name}, and only plain data and NumPy arrays are read, "
                "since anything else could run code"
            )
        return lambda *arguments: maker(*arguments)  # A new one, as a pickle can set attributes.


def _check_sizes(data: bytes) -> None:
    """The unpickler reserves memory for any length or memo number that a pickle claims.

    `pickletools.genops` would do, but it parses and copies every argument, the image included.
    """
    at = 0
    while at < len(data):
        if (code := data[at]) not in _ARGUMENT_BYTES:
            raise ValueError(f"it has the unknown operation {code} at byte {at}")
        size, start, memo = _ARGUMENT_BYTES[code], at + 1, 0
        if size >= 0:
            at = start + size
            if code == _LONG_BINPUT:
                memo = int.from_bytes(data[start:at], "little")
            elif code == _STOP:
                return
        elif size == pickletools.UP_TO_NEWLINE:
            at = data.index(b"\n", start) + 1
            if code in _TWO_LINES:
                at = data.index(b"\n", at) + 1
            elif code == _PUT:
                memo = int(data[start:at])
        else:
            at = start + _LENGTH_BYTES[size]
            at += int.from_bytes(data[start:at], "little")
        if memo > len(data):
            raise ValueError("its memo is damaged")
    raise ValueError("it is cut short")


def _finish(value: Any, depth: int, done: dict[int, Any]) -> Any:
    """`value` without stand-ins. What the pickle shares is visited once."""
    kind = type(value)
    if kind in _ATOMS or isinstance(value, np.ndarray | np.generic):
        return value
    if isinstance(value, _StandIn):
        return value.made
    if depth >= MAX_NESTING:
        raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    if id(value) not in done:
        if kind not in (dict, list, tuple, set, frozenset):
            raise ValueError(f"it holds a {kind.__name__}, which is not plain data")
        items = [_finish(item, depth + 1, done) for item in value]
        if kind is dict:
            values = (_finish(item, depth + 1, done) for item in value.values())
            items = list(zip(items, values, strict=True))
        done[id(value)] = kind(items)
    return done[id(value)]


def loads_plain(data: bytes, origin: object) -> Any:
    """What `data` pickles, if that is plain data. Otherwise a `BadSampleError` names `origin`."""
    try:
        _check_sizes(data)
        return _finish(_Unpickler(io.BytesIO(data)).load(), 0, {})
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly any.
        raise bad_sample(origin, f"the pickle was refused: {error}") from None
