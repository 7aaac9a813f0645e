"""The type of a table's column, decided once from all of its values."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anyloader._core.limits import MAX_NESTING

if TYPE_CHECKING:
    import pyarrow as pa

# What a scan found in one column: each kind of value, and the file and line where it first came.
# A kind is a NumPy dtype's name, one of the names below, or "int " or "float " plus the path to
# a number inside lists and objects.
Kinds = dict[str, str]
MISSING = "missing"  # The row has no such key.
NULL = "null"  # Or an empty cell.
WIDE = "wide"  # An integer that float64 may not hold exactly.
HUGE = "huge"  # An integer that int64 does not hold.
TEXT = "text"
NESTED = "nested"  # Lists, objects and all else that is passed on as it is.
BYTES = "bytes"
FILE = "file"  # Bytes and a path, as Hugging Face stores an image.
STRAY = "stray"  # Text in a column of a CSV that seems meant for numbers. Its place has the value.
GROUPED = "grouped"  # Such as 1.250, whose point may group thousands. Its place has the value.
TENSOR = "tensor"  # An array of Arrow's fixed-shape type.
# How the floats of a CSV are written.
PADDED = "padded"  # With a needless last zero, as in 1.10. Its place has the value.
DECIMALS = "decimals "  # Followed by how many digits come after the point.
SCIENTIFIC = "scientific"  # Such as 1e3, which may also be a few digits of a hash.
SIGNED = "signed"  # With a sign, an exponent or nothing before the point, as no id has.
MEASURED = "measured"  # Such as 0.5, 1.05 or 2.75, which is not how sections are numbered.
TYPED = "typed"  # The format itself says that a value is a number. In a CSV it only looks like one.

NO_FILL: Any = ...
TYPES = {"str": str, "int": int, "float": float, "bool": bool}
_DTYPE_KINDS = ("bool", "int8", "int16", "int32", "int64", "uint", "float16", "float32", "float64")
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(u?u?id|key|code|hash|version|sku|section|chapter|release))|.*[a-z]I[dD]"
)
_QUANTITY_NAME = re.compile(
    r"(?i:(.*[ _.-])?(price|cost|amount|score|rating|weight|height|width|size|duration|start|end"
    r"|time|seconds|loss|ratio)s?)"
)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class Block(NamedTuple):
    """Consecutive rows: their columns, the kinds of value in each, and each row's line."""

    columns: dict[str, "pa.Array"]
    kinds: dict[str, Kinds]
    lines: np.ndarray


@dataclass(frozen=True)
class ColumnType:
    """Turns what a file holds, which for a CSV is always text, into the column's one type."""

    name: str
    dtype: np.dtype | None = None  # None: the values stay a list.
    as_text: bool = False
    clean: bool = False  # Every value is there, and needs no check.
    fill: Any = NO_FILL
    float_paths: frozenset[str] = frozenset()  # Where integers inside a value become floats.

    @cached_property
    def is_flat(self) -> bool:
        return self.as_text or self.dtype is not None

    @cached_property
    def is_all_floats(self) -> bool:
        return self.clean and self.dtype is not None and self.dtype == np.float64

    def one(self, value: Any) -> Any:
        """A sample's value. Raises ValueError or OverflowError for one that does not fit."""
        if self.fill is not NO_FILL and (
            value is None or (type(value) is str and not value.strip())
        ):
            value = self.fill
        if self.dtype is not None:
            return self._number(value)
        if self.as_text:
            return value if value is None or type(value) is str else json.dumps(value)
        return _with_floats(value, "", self.float_paths) if self.float_paths else value

    def many(self, values: Sequence[Any] | np.ndarray) -> Any:
        """A batch's values: an array for numbers, and otherwise a list."""
        is_ready = (
            self.fill is NO_FILL and isinstance(values, np.ndarray) and values.dtype == self.dtype
        )
        if not self.clean and not (is_ready and self.dtype is not None):
            values = values.tolist() if isinstance(values, np.ndarray) else values
            values = [self.one(value) for value in values]
        return values if self.dtype is None else np.asarray(values, self.dtype)

    def _number(self, value: Any) -> Any:
        assert self.dtype is not None
        if type(value) is str:
            value = value.strip() or None
        if value is None and self.dtype.kind != "f":
            raise ValueError("it is empty")
        number = self._convert(math.nan if value is None else value)
        return number if self.dtype.char in "?ld" else self.dtype.type(number)

    @cached_property
    def _convert(self) -> Callable[[Any], Any]:
        assert self.dtype is not None
        return {"b": _to_bool, "f": _to_float}.get(self.dtype.kind, _to_int)


def _to_bool(value: Any) -> bool:
    if (word := str(value).lower()) not in _BOOLEANS:
        raise ValueError(f"{value!r:.40} is neither true nor false")
    return _BOOLEANS[word]


def _to_float(value: Any) -> float:
    return float(_BOOLEANS.get(value.lower(), value) if type(value) is str else value)


def _to_int(value: Any) -> int:
    if type(value) is str and "." in value:  # As pandas writes a column that had gaps.
        whole, _, fraction = value.partition(".")
        value = value if fraction.strip("0") else whole
    if type(value) is float and not value.is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(value)


def number_paths(values: Sequence[Any], path: str = "", depth: int = 1) -> Iterator[str]:
    """The kinds for the numbers inside these JSON values. Too deep ones raise RecursionError."""
    types = set(map(type, values))
    if depth >= MAX_NESTING and types & {list, dict}:
        raise RecursionError
    yield from (f"{each.__name__} {path}" for each in (int, float) if path and each in types)
    if list in types:
        items = [x for v in values if type(v) is list for x in v]
        yield from number_paths(items, f"{path}[]", depth + 1)
    if dict in types:
        by_key: dict[str, list[Any]] = {}
        for value in values:
            for key, inner in value.items() if type(value) is dict else ():
                by_key.setdefault(key, []).append(inner)
        for key, inners in by_key.items():
            yield from number_paths(inners, f"{path}.{key}", depth + 1)


def _with_floats(value: Any, path: str, paths: frozenset[str]) -> Any:
    if type(value) is list:
        return [_with_floats(each, f"{path}[]", paths) for each in value]
    if type(value) is dict:
        return {key: _with_floats(each, f"{path}.{key}", paths) for key, each in value.items()}
    return float(value) if type(value) is int and path in paths and abs(value) <= 2**53 else value


def merge_kinds(known: dict[str, Kinds], start: str, new: dict[str, Kinds], new_start: str) -> None:
    """Add the columns of the rows from `new_start` on to those of the rows from `start` on."""
    for name in known.keys() - new.keys():
        known[name].setdefault(MISSING, new_start)
    first = not known
    for name, kinds in new.items():
        known[name] = kinds | known.get(name, {} if first else {MISSING: start})


def decide(name: str, kinds: Kinds, wanted: type | None, fill: Any) -> ColumnType:
    """The column for values of these kinds. `wanted` and `fill` are the user's wishes."""
    gap = kinds.get(NULL) or kinds.get(MISSING)
    if MISSING in kinds and fill is NO_FILL:
        raise ValueError(
            f"{kinds[MISSING]}: there is no {name!r}, which other rows have. Add it, say what "
            f"stands in for it with fill={{{name!r}: ...}}, or leave it out with columns=[...]."
        )
    if gap and fill is not NO_FILL and fill is not None:
        filled = {str: TEXT, bool: "bool", int: "int64", float: "float64"}.get(type(fill), NESTED)
        kinds, gap = {filled: "fill"} | kinds, None
    has_gaps = NULL in kinds or MISSING in kinds
    fill = fill if has_gaps else NO_FILL
    numbers = [kind for kind in kinds if kind.startswith(_DTYPE_KINDS)]

    if wanted is not None and wanted is not str:
        if NESTED in kinds:
            raise ValueError(f"{kinds[NESTED]}: {name!r} cannot be read as {wanted.__name__}.")
        return ColumnType(name, np.dtype(wanted), fill=fill)
    if wanted is None and GROUPED in kinds and not kinds.keys() & {"float64", TEXT}:
        raise ValueError(
            f"{kinds[GROUPED]} could have a decimal point or a point between thousands. Pass "
            f"types={{{name!r}: float}} for the first, or save {name!r} without such points."
        )
    if wanted is None and STRAY in kinds and TYPED not in kinds:
        _warn(
            f"{kinds[STRAY]} is not a plain number such as 1250.5, so all of {name!r} is read as "
            f"text. Correct it, or pass types={{{name!r}: str}} if it is text.",
            depth=4,
        )
    if wanted is None and _holds_ids(name, kinds):
        wanted = str
    if wanted is None and numbers:
        if (dtype := _number_type(name, kinds, numbers, gap)) is not None:
            # The text of a CSV is not yet a boolean.
            return ColumnType(name, dtype, clean=not has_gaps and "bool" not in kinds, fill=fill)
        wanted = str
    if wanted is None and NESTED in kinds:
        paths = (kind.removeprefix("int ") for kind in kinds if kind.startswith("int "))
        floats = frozenset(path for path in paths if f"float {path}" in kinds)
        return ColumnType(name, clean=fill is NO_FILL and not floats, fill=fill, float_paths=floats)
    clean = fill is NO_FILL and not kinds.keys() & {TYPED, NESTED, "int64"}
    return ColumnType(name, as_text=True, clean=clean, fill=fill)


def _holds_ids(name: str, kinds: Kinds) -> bool:
    """Whether the floats of a CSV are ids, whose digits would be lost in a number."""
    if TYPED in kinds or TEXT in kinds or not kinds.keys() & {PADDED, SCIENTIFIC}:
        return False
    if _ID_NAME.fullmatch(name):
        return True
    if PADDED not in kinds or SIGNED in kinds or _QUANTITY_NAME.fullmatch(name):
        return False
    # A program writes either the same number of decimals each time, or no needless zeros.
    is_steady = sum(kind.startswith(DECIMALS) for kind in kinds) == 1
    if is_steady and kinds.keys() & {MEASURED, "int64"}:
        return False
    _warn(
        f"{kinds[PADDED]} may be an id, which would lose its last zero as a number. So all of "
        f"{name!r} is read as text. Pass types={{{name!r}: float}} or str to choose."
    )
    return True


def _number_type(name: str, kinds: Kinds, numbers: list[str], gap: str | None) -> np.dtype | None:
    """The dtype that holds all of a column's values, or None if they have to be text."""
    others = [kind for kind in (TEXT, NESTED) if kind in kinds]
    others += ["bool"] if "bool" in kinds and len(numbers) > 1 else []
    if others:
        if TYPED not in kinds:
            return None
        number = max(numbers)
        raise ValueError(
            f"{name!r} holds {number} values ({kinds[number]}) and {others[0]} values "
            f"({kinds[others[0]]}). Make them alike, or choose one type, as with "
            f"types={{{name!r}: str}}."
        )
    dtype = np.result_type(*numbers)
    if HUGE in kinds or (WIDE in kinds and (gap or dtype.kind == "f")):
        if TYPED in kinds:
            _warn(
                f"{kinds.get(HUGE) or kinds[WIDE]}: no type of number holds all of {name!r} "
                f"exactly, so it is read as text. Pass types={{{name!r}: str}} or float to choose."
            )
        return None
    if gap and dtype.kind != "f":
        _warn(
            f"{gap}: {name!r} is empty here, so it is read as float64, with NaN for the gaps. To "
            f"keep it {dtype}, pass fill={{{name!r}: ...}}."
        )
        return np.dtype(np.float64)
    return dtype


def _warn(message: str, depth: int = 5) -> None:
    warnings.warn(message, stacklevel=depth)  # At the call of table().
