"""Which kinds of value the cells of a CSV look like. Only numbers that lose nothing count."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from anyloader._sources.tables import columns as kind
from anyloader._sources.tables.columns import NULL, TEXT, WIDE, Kinds
from anyloader._sources.tables.csv_header import FILE_NAME
from anyloader._sources.tables.values import from_numpy, view
from anyloader._sources.tables.windows import Block

# A cell is of the first kind that it matches. These are numbers as programs write them, which
# `007`, `+1`, `-0` and `12e345` are not.
_EXPONENT = r"[eE][+-]?(\d\d?|[0-2]\d\d|30[0-7])|[eE]-3\d\d"
_DECIMAL = r"(0|[1-9]\d*)\.\d+"
_PATTERNS = {
    "int64": r"0|-?[1-9]\d*",
    NULL: "",
    "bool": "true|false|True|False|TRUE|FALSE",
    "float64": rf"-?((0|[1-9]\d*)?\.\d+({_EXPONENT})?|[1-9]\d*[eE][+-]\d\d?|\d[eE]\d\d?"
    r"|\d[eE](-\d{1,3}|\+([0-2]?\d?\d|30[0-7]))|inf)|nan|NaN",
}
_KINDS = [*_PATTERNS, TEXT]
_INTEGER, _FLOAT, _TEXT = map(_KINDS.index, ("int64", "float64", TEXT))
_LOCAL_NUMBER = re.compile(r"-?\d{1,12}([.,\xa0]\d{3}){0,4}[,\xa0]\d+(\.\d+)?")
_GROUPED_NUMBER = r"-?[1-9]\d{0,2}\.\d{3}"
_EXACT_DIGITS = 15  # float64 holds every integer of this many digits.


def typed_block(
    location: str, columns: dict[str, pa.Array], lines: np.ndarray, delimiter: str
) -> Block:
    """The rows with their kinds. Integers that give back their own text are stored as int64."""
    codes = _classify(pa.concat_arrays(list(columns.values()))).reshape(len(columns), -1)
    block = Block({}, {}, lines)
    for (name, cells), found in zip(columns.items(), codes, strict=True):
        kinds = block.kinds[name] = _Column(location, cells, found, lines).kinds(delimiter)
        is_exact = kinds.keys() <= {"int64", WIDE} and not _matches(cells, " .*|.* ").any()
        block.columns[name] = cells.cast(pa.int64()) if is_exact else cells
    return block


def text_columns(block: Block, known: set[str]) -> set[str]:
    """The columns, other than the `known`, that hold more than numbers and names of files."""
    names = (name for name, kinds in block.kinds.items() if TEXT in kinds and name not in known)
    return {name for name in names if not _matches(block.columns[name], FILE_NAME).all()}


def _lengths(cells: pa.Array) -> np.ndarray:
    return np.array(view(pc.binary_length(cells)))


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


class _Column(NamedTuple):
    """The cells of one column of a block, with their codes from `_classify`."""

    location: str
    cells: pa.Array
    codes: np.ndarray
    lines: np.ndarray

    def kinds(self, delimiter: str) -> Kinds:
        counts = np.bincount(self.codes, minlength=len(_KINDS)).tolist()
        firsts = {code: int(np.argmax(self.codes == code)) for code, n in enumerate(counts) if n}
        kinds = {_KINDS[code]: self._where(row) for code, row in firsts.items()}
        if _INTEGER in firsts:
            kinds |= self._long_integers()
        if _FLOAT in firsts:
            kinds |= self._float_forms()
        if _TEXT in firsts:
            cell = self._cell(firsts[_TEXT])
            is_code = re.fullmatch(r"[0-9][0-9a-f]*", cell)  # Such as 007 or 12e345.
            is_rare = counts[_INTEGER] + counts[_FLOAT] > counts[_TEXT]
            if _LOCAL_NUMBER.fullmatch(cell) or (is_rare and not is_code):
                kinds[kind.STRAY] = self._quote(firsts[_TEXT])
        # Spreadsheets write semicolons in the places where 1.250 means 1250.
        may_group = delimiter == ";" and _FLOAT in firsts
        if may_group and _matches(self.cells, _GROUPED_NUMBER)[self.codes == _FLOAT].all():
            del kinds["float64"]
            kinds[kind.GROUPED] = self._quote(firsts[_FLOAT])
        return kinds

    def _float_forms(self) -> Kinds:
        """How the floats are written, which tells numbers from ids such as 1.10."""
        rows = np.flatnonzero(self.codes == _FLOAT)
        cells = pc.ascii_trim(self.cells.take(from_numpy(rows)), " ")
        is_decimal = _matches(cells, _DECIMAL)
        forms = {kind.PADDED: _matches(cells, r"\d+\.\d+0"), kind.SIGNED: ~is_decimal}
        forms[kind.SCIENTIFIC] = _matches(cells, r"\d+[eE]\d+")
        places = _lengths(cells) - np.array(view(pc.find_substring(cells, "."))) - 1
        forms |= {f"{kind.DECIMALS}{n}": places == n for n in np.unique(places[is_decimal])[:2]}
        return {form: self._quote(rows[at.argmax()]) for form, at in forms.items() if at.any()}

    def _long_integers(self) -> Kinds:
        rows = np.flatnonzero((self.codes == _INTEGER) & (_lengths(self.cells) > _EXACT_DIGITS))
        cells, found = self.cells.take(from_numpy(rows)).to_pylist(), dict[str, int]()
        for row, cell in zip(rows.tolist(), cells, strict=True):
            if abs(number := int(cell.strip()[:21])) > 2**53:
                found.setdefault(WIDE if -(2**63) <= number < 2**63 else kind.HUGE, row)
        return {size: self._where(row) for size, row in found.items()}

    def _cell(self, row: int) -> str:
        return self.cells[row].as_py().strip()

    def _where(self, row: int) -> str:
        return f"{self.location}, line {self.lines[row]}"

    def _quote(self, row: int) -> str:
        return f"{self._where(row)}: {self._cell(row)[:40]!r}"
