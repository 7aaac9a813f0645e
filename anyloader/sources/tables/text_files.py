"""CSV or JSON files read in place, through an index of where each cell lies."""

import json
import mmap
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from anyloader.core.digest import digest
from anyloader.sources.tables.columns import MISSING, ColumnType, Kinds, merge_kinds
from anyloader.sources.tables.text_scan import Block, CsvOptions, unquote
from anyloader.storage import (
    Stamp,
    is_remote,
    open_file,
    prefetch_ranges,
    read_range,
    stamp,
    stamps,
)
from anyloader.storage.index import Index, cached_index
from anyloader.storage.retries import changed

# Each holds a descriptor.
_MAPPED_FILES = 128


class TextFiles:
    """Files of one syntax, one after another: CSV with `options`, and JSON without."""

    def __init__(self, locations: list[str], options: CsvOptions | None) -> None:
        self.locations, self._options, self.is_json = locations, options, options is None
        self._stamps = stamps(locations)
        known = dict(zip(locations, self._stamps, strict=True))
        index = cached_index(
            "text2", (locations, options), lambda _: _scan(locations, self._stamps, options), known
        )
        self.kinds: dict[str, Kinds] = index.notes["kinds"]
        self._contents: list[str] = index.notes["contents"]
        self.digest = digest(self._contents)
        self._numbers = {name: number for number, name in enumerate(self.kinds)}
        self._starts, self._lines, self._cells, self._file_ends, self._quoted = (
            index.arrays[name] for name in ("starts", "lines", "cells", "file_ends", "quoted")
        )

    def __len__(self) -> int:
        return len(self._starts)

    def location(self, index: int) -> str:
        return self.locations[self._file(index)]

    def locate(self, index: int) -> str:
        line = f"{self.location(index)}, line {self._lines[index]}"
        if not self.is_json or len(self) == 1:
            return line
        file = self._file(index)  # A JSON array is often all on one line.
        return f"{line}, row {index - (self._file_ends[file - 1] if file else 0)} (from 0)"

    def row(self, index: int, columns: Sequence[ColumnType]) -> list[Any]:
        file, spans = self._file(index), self._cells[index].tolist()
        data = self._range(file, int(self._starts[index]), max(stop for _, stop in spans))
        numbers = (self._numbers.get(column.name) for column in columns)
        cells = [b"" if number is None else data[slice(*spans[number])] for number in numbers]
        if self.is_json:
            return json.loads(f"[{b','.join([cell or b'null' for cell in cells]).decode()}]")
        texts = [cell.decode() for cell in cells]
        return list(map(unquote, texts)) if self._quoted[file] else texts

    def read(self, rows: np.ndarray, columns: Sequence[ColumnType]) -> list[Any]:
        from anyloader.sources.tables import kernels
        from anyloader.sources.tables.json_scan import parse

        cells = self._cells.take(rows, axis=0).astype(np.int64)
        files = self._file_ends.searchsorted(rows, side="right")
        data, starts = self._bytes(files, rows, cells)
        cells += starts[:, None, None]
        found: list[Any] = []
        for column in columns:
            if (number := self._numbers.get(column.name)) is None:
                found.append([None] * len(rows))
                continue
            spans = cells[:, number]
            if column.clean and column.dtype is not None and column.dtype.kind == "i":
                found.append(kernels.parse_integers(data, spans))
            elif self.is_json and MISSING not in self.kinds[column.name]:
                found.append(parse(kernels.join_spans(data, spans, ord(","))))
            else:
                found.append(self._values(kernels.join_spans(data, spans, 0), files))
        return found

    def prefetch(self, rows: Iterable[int], names: Sequence[str]) -> None:
        spans = ((self._file(r), int(self._starts[r]), int(self._cells[r].max())) for r in rows)
        ranges = [(self.locations[file], at, size, self._stamps[file]) for file, at, size in spans]
        prefetch_ranges(ranges, sum(each.size for each in self._stamps))

    def _values(self, joined: np.ndarray, files: np.ndarray) -> list[Any]:
        text = str(joined[:-1].data, "utf-8")
        cells = text.split("\0")
        if self.is_json:
            return json.loads(f"[{','.join([cell or 'null' for cell in cells])}]")
        if '"' not in text:
            return cells
        quoted = self._quoted[files].tolist()
        return [unquote(cell) if each else cell for cell, each in zip(cells, quoted, strict=True)]

    def _bytes(
        self, files: np.ndarray, rows: np.ndarray, cells: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bytes that hold these rows, and where each row starts in them."""
        starts = self._starts.take(rows)
        numbers = [0] if len(self.locations) == 1 else np.unique(files).tolist()
        if len(numbers) == 1 and (mapped := self._mapped(numbers[0])):
            return np.frombuffer(mapped, np.uint8), starts
        sizes = cells[:, :, 1].max(axis=1)
        first, last = int(starts.min()), int((starts + sizes).max())
        if len(numbers) == 1 and last - first <= 2 * sizes.sum():
            data = self._range(numbers[0], first, last - first)
            return np.frombuffer(data, np.uint8), starts - first
        if is_remote(self.locations[numbers[0]]):
            self.prefetch(rows.tolist(), ())
        maps = {n: self._mapped(n) for n in numbers} if len(self._stamps) <= _MAPPED_FILES else {}
        pieces = [
            mapped[at : at + size] if (mapped := maps.get(file)) else self._range(file, at, size)
            for file, at, size in zip(files.tolist(), starts.tolist(), sizes.tolist(), strict=True)
        ]
        return np.frombuffer(b"".join(pieces), np.uint8), sizes.cumsum() - sizes

    def _file(self, index: int) -> int:
        return int(self._file_ends.searchsorted(index, "right")) if len(self.locations) > 1 else 0

    def _range(self, file: int, offset: int, size: int) -> bytes:
        self._check_unchanged(file)
        return read_range(self.locations[file], offset, size, self._stamps[file])

    def _mapped(self, file: int) -> mmap.mmap | None:
        """A local file's bytes. Shuffled rows then cost no system call each."""
        if is_remote(self.locations[file]):
            return None
        self._check_unchanged(file)
        return _map(self.locations[file], self._stamps[file])

    def _check_unchanged(self, file: int) -> None:
        """A file that was rewritten would give wrong rows, and a shorter one kill the process."""
        location, then = self.locations[file], self._stamps[file]
        if is_remote(location) or (now := stamp(location)) == then:
            return
        if now.size != then.size or _content(location, now, self._options) != self._contents[file]:
            raise changed(location)


@lru_cache(maxsize=_MAPPED_FILES)
def _map(location: str, version: object) -> mmap.mmap | None:
    with open_file(location) as file:
        try:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:  # Some network filesystems cannot.
            return None


@cache
def _content(location: str, version: Stamp, options: CsvOptions | None) -> str | None:
    """The digest of a file that has a new date, and may only have been touched."""
    try:
        return _scan([location], [version], options).notes["contents"][0]
    except ValueError:
        return None


def _scan(locations: list[str], versions: list[Stamp], options: CsvOptions | None) -> Index:
    from anyloader.sources.tables.csv_scan import scan_csv
    from anyloader.sources.tables.json_scan import check_width, scan_json

    blocks: list[Block] = []
    kinds: dict[str, Kinds] = {}
    counts, quoted, contents, start = [], [], [], ""
    for location, version in zip(locations, versions, strict=True):
        if not version.size:
            raise ValueError(f"{location} is empty. Write it again, or leave it out.")
        found, has_quotes = scan_csv(location, options) if options else ([*scan_json(location)], 0)
        for block in found:
            where = f"{location}, line {block.lines[0]}"
            merge_kinds(kinds, start, block.kinds, where)
            start = start or where
        blocks += found
        counts.append(sum(len(block.starts) for block in found))
        quoted.append(has_quotes)
        contents.append(digest([block.checksum for block in found]))
    check_width(locations[0], sum(counts), len(kinds), sum(each.size for each in versions))

    numbers = {name: number for number, name in enumerate(kinds)}
    dtype = np.result_type(np.uint8, *{block.cells.dtype for block in blocks})
    cells, row = np.zeros((sum(counts), len(kinds), 2), dtype), 0
    for block in blocks:
        cells[row : row + len(block.cells), [numbers[name] for name in block.kinds]] = block.cells
        row += len(block.cells)
    arrays = {
        "starts": np.concatenate([np.empty(0, np.int64), *(block.starts for block in blocks)]),
        "lines": np.concatenate([np.empty(0, np.uint8), *(block.lines for block in blocks)]),
        "cells": cells,
        "file_ends": np.cumsum(counts),
        "quoted": np.array(quoted, bool),
    }
    return Index(arrays, {"kinds": kinds, "contents": contents})
