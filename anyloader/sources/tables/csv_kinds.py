"""Which kinds of value the cells of a CSV look like. Only numbers that lose nothing count."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from anyloader.sources.tables.columns import GROUPED, HUGE, NULL, STRAY, TEXT, WIDE, Kinds
from anyloader.sources.tables.csv_dialect import Dialect
from anyloader.sources.tables.values import from_numpy, view
from anyloader.sources.tables.windows import Block

# A cell is of the first kind that it matches. These are numbers as programs write them, which
# `007`, `+1` and `-0` are not.
_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"[eE][+-]?\d{1,3}"
_PATTERNS = {
    "int64": r"0|-?[1-9]\d*",
    NULL: "",
    "bool": "true|false|True|False|TRUE|FALSE",
    "float64": rf"-?({_WHOLE}?\.\d+({_EXPONENT})?|{_WHOLE}{_EXPONENT}|inf)|nan|NaN",
}
_KINDS = [*_PATTERNS, TEXT]
_INTEGER, _FLOAT, _TEXT = map(_KINDS.index, ("int64", "float64", TEXT))
_LOCAL_NUMBER = re.compile(r"-?\d{1,12}([.,\xa0]\d{3}){0,4}[,\xa0]\d+(\.\d+)?")
_GROUPED_NUMBER = r"-?[1-9]\d{0,2}\.\d{3}"
_EXACT_DIGITS = 15  # float64 holds every integer of this many digits.


def typed_block(
    location: str, columns: dict[str, pa.Array], lines: np.ndarray, dialect: Dialect
) -> Block:
    """The rows with their kinds. Integers that give back their own text are stored as int64."""
    codes = _classify(pa.concat_arrays(list(columns.values()))).reshape(len(columns), -1)
    block = Block({}, {}, lines)
    for (name, cells), found in zip(columns.items(), codes, strict=True):
        kinds = _Column(location, cells, found, lines).kinds(dialect.delimiter == ";")
        is_exact = (
            kinds.keys() <= {"int64", WIDE} and not pc.any(pc.match_substring(cells, " ")).as_py()
        )
        block.columns[name], block.kinds[name] = (
            cells.cast(pa.int64()) if is_exact else cells,
            kinds,
        )
    return block


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(cells, f"^ *({pattern}) *$")
    bits = np.frombuffer(found.buffers()[1], np.uint8)
    return np.unpackbits(bits, count=len(cells), bitorder="little").view(bool)


def _classify(cells: pa.Array) -> np.ndarray:
    """Each cell's place in `_KINDS`."""
    codes = np.full(len(cells), _TEXT, np.uint8)
    left = np.flatnonzero(_matches(cells, "|".join(_PATTERNS.values())))
    for code, pattern in enumerate(_PATTERNS.values()):
        if len(left):
            found = _matches(cells.take(from_numpy(left)), pattern)
            codes[left[found]], left = code, left[~found]
    return codes


class _Column:
    """The cells of one column of a block, with their codes from `_classify`."""

    def __init__(
        self, location: str, cells: pa.Array, codes: np.ndarray, lines: np.ndarray
    ) -> None:
        self._location, self._cells, self._codes, self._lines = location, cells, codes, lines

    def kinds(self, points_may_group: bool) -> Kinds:
        counts = np.bincount(self._codes, minlength=len(_KINDS))
        firsts = {code: int(np.argmax(self._codes == code)) for code in np.flatnonzero(counts)}
        kinds = {_KINDS[code]: self._where(row) for code, row in firsts.items()}
        if _INTEGER in firsts:
            kinds |= self._long_integers()
        if _TEXT in firsts:
            cell = self._cell(firsts[_TEXT])
            is_code = cell.isascii() and cell.isdigit()  # Such as 007.
            is_rare = counts[_INTEGER] + counts[_FLOAT] > counts[_TEXT]
            if _LOCAL_NUMBER.fullmatch(cell) or (is_rare and not is_code):
                kinds[STRAY] = self._quote(firsts[_TEXT])
        # Spreadsheets write semicolons in the places where 1.250 means 1250.
        is_float = self._codes == _FLOAT
        if (
            points_may_group
            and _FLOAT in firsts
            and _matches(self._cells, _GROUPED_NUMBER)[is_float].all()
        ):
            del kinds["float64"]
            kinds[GROUPED] = self._quote(firsts[_FLOAT])
        return kinds

    def _long_integers(self) -> Kinds:
        lengths = view(pc.binary_length(self._cells))
        assert lengths is not None
        rows = np.flatnonzero((self._codes == _INTEGER) & (lengths > _EXACT_DIGITS))
        found: dict[str, int] = {}
        for row, cell in zip(
            rows.tolist(), self._cells.take(from_numpy(rows)).to_pylist(), strict=True
        ):
            if abs(number := int(cell.strip()[:21])) > 2**53:
                found.setdefault(WIDE if -(2**63) <= number < 2**63 else HUGE, row)
        return {kind: self._where(row) for kind, row in found.items()}

    def _cell(self, row: int) -> str:
        return self._cells[row].as_py().strip()

    def _where(self, row: int) -> str:
        return f"{self._location}, line {self._lines[row]}"

    def _quote(self, row: int) -> str:
        return f"{self._where(row)}: {self._cell(row)[:40]!r}"
