"""Which kinds of value the cells of a CSV look like. Only numbers that lose nothing count."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from anyloader._sources.tables import columns as kind
from anyloader._sources.tables.columns import NULL, TEXT, WIDE, Block, Kinds
from anyloader._sources.tables.values import from_numpy, view

# Numbers as programs write them, which `007`, `+1`, `-0` and `12e345` are not.
_INTEGER = r"0|-?[1-9]\d*"
_DECIMAL = r"-?(0|[1-9]\d*)\.\d+"
_EXPONENT = r"[eE][+-]?(\d\d?|[0-2]\d\d|30[0-7])|[eE]-3\d\d"
_OTHER_FLOAT = (
    rf"-?((0|[1-9]\d*)?\.\d+({_EXPONENT})?|[1-9]\d*[eE][+-]\d\d?|\d[eE]\d\d?"
    r"|\d[eE](-\d{1,3}|\+([0-2]?\d?\d|30[0-7]))|inf)"
)
_PATTERNS = (_INTEGER, _DECIMAL, "true|false|True|False|TRUE|FALSE", "nan|NaN", _OTHER_FLOAT)
# The bytes that those can start and end with. Most text needs no pattern to be told from them.
_MAY_START = np.isin(np.arange(256), list(b"0123456789-.tTfFinN"))
_MAY_END = np.isin(np.arange(256), list(b"0123456789eEfnN"))
_LOCAL_NUMBER = re.compile(r"-?\d{1,12}([.,\xa0]\d{3}){0,4}[,\xa0]\d+(\.\d+)?")
_GROUPED_NUMBER = r"-?[1-9]\d{0,2}\.\d{3}"
_LIKE_A_SECTION = r"[1-9]\d*\.([12]\d|[3-9]0)"  # Such as 1.10, 1.11 and 2.30.
_EXACT_DIGITS = 15  # float64 holds every integer of this many digits.
_SHOWN_WITH_VALUE = (kind.STRAY, kind.GROUPED, kind.PADDED)


def typed_block(
    location: str, columns: dict[str, pa.Array], lines: np.ndarray, delimiter: str
) -> Block:
    """The rows with their kinds. Integers that give back their own text are stored as int64."""
    written = pa.concat_arrays(list(columns.values()))
    cells, shape = pc.ascii_trim(written, " "), (len(columns), len(lines))
    found = {name: mask.reshape(shape) for name, mask in _classify(cells).items()}
    if delimiter == ";":  # Spreadsheets write semicolons in the places where 1.250 means 1250.
        grouped = matches(cells, _GROUPED_NUMBER, found["float64"].ravel()).reshape(shape)
        found[kind.GROUPED] = grouped & (grouped == found["float64"]).all(1, keepdims=True)
        found["float64"] &= ~found[kind.GROUPED]
    found[kind.STRAY] = _strays(cells, found)

    kinds: list[Kinds] = [{} for _ in columns]
    for name, mask in found.items():
        for number in np.flatnonzero(mask.any(1)).tolist():
            row = int(mask[number].argmax())
            kinds[number][name] = f"{location}, line {lines[row]}"
            if name in _SHOWN_WITH_VALUE:
                kinds[number][name] += f": {cells[number * len(lines) + row].as_py()[:40]!r}"
    is_trimmed = np.diff(_offsets(written)) != np.diff(_offsets(cells))
    is_exact = (found["int64"] & ~found[kind.HUGE] & ~is_trimmed.reshape(shape)).all(1)
    stored = {
        name: column.cast(pa.int64()) if exact else column
        for (name, column), exact in zip(columns.items(), is_exact, strict=True)
    }
    return Block(stored, dict(zip(columns, kinds, strict=True)), lines)


def matches(cells: pa.Array, pattern: str, among: np.ndarray) -> np.ndarray:
    """A mask of the cells that match a pattern. Only those of the mask `among` are tried."""
    found = np.zeros(len(cells), bool)
    if len(rows := np.flatnonzero(among)):
        result = pc.match_substring_regex(cells.take(from_numpy(rows)), f"^({pattern})$")
        bits = np.frombuffer(result.buffers()[1], np.uint8)
        found[rows] = np.unpackbits(bits, count=len(rows), bitorder="little")
    return found


def _offsets(cells: pa.Array) -> np.ndarray:
    """Where each cell starts among the bytes of them all, and where the last one ends."""
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)


def _classify(cells: pa.Array) -> dict[str, np.ndarray]:
    """For each kind, a mask of the cells that are of it."""
    offsets, data = _offsets(cells), np.frombuffer(cells.buffers()[2] or b"\0", np.uint8)
    first, last = data.take(offsets[:-1], mode="clip"), data.take(offsets[1:] - 1, mode="clip")
    lengths, masks = np.diff(offsets), []
    left = _MAY_START.take(first) & _MAY_END.take(last)
    for pattern in _PATTERNS:
        masks.append(matches(cells, pattern, left))
        left &= ~masks[-1]
    integers, decimals, booleans, gaps, others = masks
    floats = decimals | gaps | others
    found = {"int64": integers, NULL: lengths == 0, "bool": booleans, "float64": floats}
    found[TEXT] = ~(integers | found[NULL] | booleans | floats)

    found[WIDE], found[kind.HUGE] = np.zeros((2, len(cells)), bool)
    rows = np.flatnonzero(integers & (lengths > _EXACT_DIGITS))
    numbers = [int(cell[:21]) for cell in cells.take(from_numpy(rows)).to_pylist()]
    found[kind.HUGE][rows] = [not -(2**63) <= number < 2**63 for number in numbers]
    found[WIDE][rows] = [abs(number) > 2**53 for number in numbers]

    # How the floats are written tells numbers from ids such as 1.10.
    rows, places = np.flatnonzero(decimals), np.zeros(len(cells), np.int32)
    places[rows] = lengths[rows] - 1 - view(pc.find_substring(cells.take(from_numpy(rows)), "."))
    found[kind.PADDED] = (places > 1) & (last == ord("0"))
    found[kind.SCIENTIFIC] = matches(cells, r"\d+[eE]\d+", others)
    found[kind.SIGNED] = others | (decimals & (first == ord("-")))
    found[kind.MEASURED] = decimals & ~matches(cells, _LIKE_A_SECTION, places == 2)
    counts = np.flatnonzero(np.bincount(places := places.clip(max=20))[1:]) + 1
    return found | {f"{kind.DECIMALS}{count}": places == count for count in counts}


def _strays(cells: pa.Array, found: dict[str, np.ndarray]) -> np.ndarray:
    """A mask of the first cell of text in each column that seems meant for numbers."""
    texts, strays = found[TEXT], np.zeros_like(found[TEXT])
    for column in np.flatnonzero(texts.any(1)).tolist():
        row = int(texts[column].argmax())
        cell = cells[column * texts.shape[1] + row].as_py()
        numbers = np.count_nonzero(found["int64"][column] | found["float64"][column])
        is_code = re.fullmatch(r"[0-9][0-9a-f]*", cell)  # Such as 007 or 12e345.
        is_rare = numbers > np.count_nonzero(texts[column])
        strays[column, row] = bool(_LOCAL_NUMBER.fullmatch(cell) or (is_rare and not is_code))
    return strays
