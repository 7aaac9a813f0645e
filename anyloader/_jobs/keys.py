"""A key for all that decides a job's results, users' own functions included.

A function is keyed by its code and by every value that the code refers to. That is complete only if
the function cannot reach beyond those values, to a file, the environment or the clock. So a key is
made only where everything that it refers to is known not to.
"""

import builtins
import dis
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from anyloader._core.held_file import HeldFile
from anyloader._core.trees import PLAIN_TYPES
from anyloader._storage import local
from anyloader._storage.mapping import MappedFile

# What these packages compute depends only on its arguments, but for the names below.
_PURE = frozenset(
    """PIL abc array base64 binascii bisect builtins cmath collections copy copyreg dataclasses
    datetime decimal enum fractions functools hashlib heapq html itertools json math numbers numpy
    operator pyarrow.lib re statistics string struct textwrap types typing unicodedata
    urllib.parse zlib posixpath.basename posixpath.dirname posixpath.join posixpath.split
    posixpath.splitext""".split()  # noqa: SIM905
)
_REACHING_OUT = frozenset(
    """DataSource MemoryMappedFile OSFile __builtins__ __globals__ __import__ eval exec fromfile
    fromregex genfromtxt globals hash input load load_library load_path loadtxt memmap memory_map
    now open open_memmap today truetype utcnow""".split()  # noqa: SIM905
)
# What Python and `dataclasses` add to a class. It follows from the rest.
_ADDED_TO_CLASSES = frozenset(
    """__annotations__ __dataclass_fields__ __dataclass_params__ __dict__ __doc__ __firstlineno__
    __orig_bases__ __repr__ __slotnames__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)
_WALKED = PLAIN_TYPES | {list, tuple, dict, bytearray, complex}  # The pickler takes these apart.
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_CACHED_FUNCTION = type(lru_cache(len))


class UnkeyableError(Exception):
    """No key can cover all that goes into the results. The message says what is in the way."""


@dataclass(frozen=True)
class VouchedFor:
    """A function, and the user's name for the state of all that it uses and no key can cover.

    Such things then count only by their name, or by their type and their `repr`.
    """

    function: object
    version: str


def key_of(inputs: object, most_bytes: int) -> str:
    """32 hex digits that are the same in any process, and change with anything in `inputs`.

    Args:
        inputs: Datasets, functions and plain values.
        most_bytes: The most bytes that are worth hashing.

    Raises:
        UnkeyableError: `inputs` may depend on more than a key can cover.
    """
    try:
        return _key(inputs, _Hash(most_bytes), is_vouched_for=False)
    except UnkeyableError:
        raise
    except Exception as error:  # Objects refuse pickling with errors of every kind.
        raise UnkeyableError(f"a part of it cannot be pickled ({error!r:.100})") from error


class _Hash:
    """A file that hashes what is written to it, up to a limit."""

    def __init__(self, room: int) -> None:
        self.room, self.state = room, xxh3_128()

    def spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise UnkeyableError("it holds values that are too large to compare")

    def write(self, data: bytes) -> None:
        self.spend(len(data))
        self.state.update(data)


def _key(inputs: object, file: _Hash, is_vouched_for: bool) -> str:
    _KeyPickler(file, is_vouched_for).dump(inputs)
    return file.state.hexdigest()


class _KeyPickler(pickle.Pickler):
    def __init__(self, file: _Hash, is_vouched_for: bool) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # Or equal values would differ by whether they are one object.
        self._file, self._is_vouched_for = file, is_vouched_for
        # What has been described, and its number. Holding each keeps its id from being used again.
        self._met: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        """What stands for `value` in the key, or None if pickling it says all."""
        if type(value) in _WALKED:
            return None
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            if all(type(each) in PLAIN_TYPES for each in value):
                return "set", sorted(map(repr, value))
            keys = (_key(each, _Hash(self._file.room), self._is_vouched_for) for each in value)
            return "set", sorted(keys)
        if isinstance(value, type | FunctionType | np.ndarray):
            if id(value) in self._met:
                return "again", self._met[id(value)][0]
            self._met[id(value)] = len(self._met), value
        match value:
            case VouchedFor():
                return value.version, _key(value.function, _Hash(self._file.room), True)
            case np.ndarray():
                return self._array(value)
            case type():
                return self._class(value)
            case FunctionType():
                return self._function(value)
            case ModuleType():
                return self._by_name(value.__name__, "")
            case HeldFile():
                return value.path, tuple(local.stamp(value.name()))
            case MappedFile():
                return (np.asarray(value),)
            case MethodType():
                return value.__func__, value.__self__
            case BuiltinFunctionType() if isinstance(value.__self__, ModuleType | None):
                return self._by_name(value.__module__ or "builtins", value.__name__)
            case BuiltinFunctionType():
                return value.__self__, self._by_name("builtins", value.__name__)
            case MappingProxyType():
                return (dict(value),)
            case staticmethod() | classmethod():
                return type(value).__name__, value.__func__
            case property():
                return value.fget, value.fset
            case cached_property():
                return (value.func,)
        return (value.__wrapped__,) if type(value) is _CACHED_FUNCTION else self._instance(value)

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return array.shape, array.tolist()
        self._file.spend(array.nbytes)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return str(array.dtype), array.shape, xxh3_128_digest(data.data)

    def _instance(self, value: Any) -> Any:
        kind: type = type(value)
        if _is_ours(kind.__module__):
            if not (cached := _cached_names(kind)):
                return None
            match value.__reduce_ex__(5):  # What it has worked out so far is no part of it.
                case (make, arguments, dict(state), *rest):
                    kept = {name: each for name, each in state.items() if name not in cached}
                    return make, arguments, kept, rest
            return None
        if _is_pure(kind.__module__, kind.__name__) or _is_users(kind.__module__):
            return None
        name = self._unknown(f"{kind.__module__}.{kind.__name__}")
        return name, _ADDRESS.sub("", repr(value))

    def _class(self, kind: type) -> Any:
        if _is_ours(kind.__module__):
            return kind.__module__, kind.__qualname__
        if not _is_users(kind.__module__):
            return self._by_name(kind.__module__, kind.__name__)
        members = {n: each for n, each in vars(kind).items() if n not in _ADDED_TO_CLASSES}
        return kind.__qualname__, kind.__bases__, members

    def _function(self, function: FunctionType) -> Any:
        # `functools.wraps` can give a function any `__module__`.
        module, code = function.__globals__.get("__name__", ""), function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        held = {name: cell.cell_contents for name, cell in cells.items()}
        defaults = function.__defaults__, function.__kwdefaults__
        if _is_ours(module):
            return module, code.co_qualname, held, defaults
        if not _is_users(module):
            # A wrapper, as `functools.singledispatch` makes one, holds the user's function.
            name = self._by_name(module, function.__name__)
            return name, held if _is_users(function.__module__ or "") else None
        used = list(self._referred_to(code, function.__globals__))
        attributes = {n: each for n, each in vars(function).items() if n != "__wrapped__"}
        return _described(code), used, held, defaults, attributes

    def _referred_to(self, code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
        """The value of each global in the code. Of a module, it is the attribute that is used."""
        yield from map(self._unknown, sorted(_REACHING_OUT.intersection(code.co_names)))
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield self._by_name("." * steps[at - 2].argval + step.argval, "")  # The level.
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                value = names.get(step.argval, vars(builtins).get(step.argval))
                for following in steps[at + 1 : at + 8]:
                    is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                    if not is_attribute or not isinstance(value, ModuleType):
                        break
                    if not _is_pure(value.__name__, following.argval):
                        value = getattr(value, following.argval, None)
                    else:
                        value = value.__name__, following.argval
                # Such as `al.image_folder`, which lists a folder.
                if isinstance(value, type | FunctionType) and _is_ours(value.__module__):
                    yield self._unknown(f"anyloader's {value.__name__}")
                yield value
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from self._referred_to(inner, names)

    def _by_name(self, module: str, name: str) -> str:
        whole = f"{module}.{name}".rstrip(".")
        return whole if _is_pure(module, name) else self._unknown(whole)

    def _unknown(self, name: str) -> str:
        if not self._is_vouched_for:
            raise UnkeyableError(f"it uses {name}, which may read more than its arguments")
        return name


def _described(code: CodeType) -> tuple[Any, ...]:
    """What a function does, without the file and the lines where it stands."""
    constants = [_described(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    return code.co_code, code.co_exceptiontable, constants, code.co_names, arguments


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "anyloader"


def _is_pure(module: str, name: str) -> bool:
    """C modules, such as `_operator`, count as the module that exports them."""
    parts = [*module.lstrip("_").split("."), name]
    is_listed = any(".".join(parts[:count]) in _PURE for count in range(1, len(parts) + 1))
    is_reaching_out = name in _REACHING_OUT or "random" in parts  # The global generator has state.
    return is_listed and not is_reaching_out and not _is_users(module)


def _is_users(module: str) -> bool:
    """Whether a module is Python code that is neither part of Python nor an installed package."""
    if module.partition(".")[0] in sys.stdlib_module_names or _is_ours(module):
        return False
    file = vars(sys.modules[module]).get("__file__") if module in sys.modules else None
    if module == "__main__" or module not in sys.modules:  # A script, or a file that was run.
        return True
    is_installed = {"site-packages", "dist-packages"}.intersection(str(file).split("/"))
    return str(file).endswith(".py") and not is_installed


@cache
def _cached_names(kind: type) -> set[str]:
    members = (item for each in kind.__mro__ for item in vars(each).items())
    return {name for name, member in members if isinstance(member, cached_property)}
