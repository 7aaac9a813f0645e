"""Shards as records of bytes: TFRecord, ArrayRecord or Parquet."""

import logging
import os
import re
import struct
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, BinaryIO, Protocol

import numpy as np

from anyloader import _storage as storage
from anyloader._core.errors import bad_sample, needs_extra
from anyloader._sources.pieces import Pieces
from anyloader._storage import Stamp
from anyloader._storage.index import DependOn, Index, cached_index

_HEAD, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_FRAME_BYTES = _HEAD.size + _CHECKSUM.size
_OPEN_READERS = 256  # Each holds a file descriptor.
_AGAIN = "Copy or prepare the dataset again."
# How every file in Riegeli's format starts.
_ARRAY_RECORD_START = bytes.fromhex("83af70d10d884a3f00000000")

Record = bytes | memoryview

logger = logging.getLogger("anyloader")


class Records(Protocol):
    """Random access to the records of some shards."""

    def read(self, shard: int, record: int) -> Record: ...

    def prefetch(self, wanted: Iterable[tuple[int, int]]) -> None: ...


def _wrong_count(location: str, found: object, expected: int) -> ValueError:
    return ValueError(
        f"{location} has {found} records, and dataset_info.json says {expected}. {_AGAIN}"
    )


class TfRecords:
    """A record is its length, that length's checksum, its bytes, and their checksum."""

    def __init__(
        self, locations: list[str], counts: list[int], stamps: list[Stamp], offsets: np.ndarray
    ) -> None:
        """`offsets` has, shard after shard, where each record starts and the last one ends."""
        self._locations, self._stamps, self._offsets = locations, stamps, offsets
        self._firsts = Pieces(count + 1 for count in counts).starts.tolist()
        self._remote = storage.is_remote(locations[0])
        self._bytes = sum(each.size for each in self._stamps)

    def read(self, shard: int, record: int) -> Record:
        if (data := _verified(storage.read_range(*self._range(shard, record)))) is None:
            raise bad_sample(f"{self._locations[shard]}, record {record}", "its checksum is wrong")
        return data

    def prefetch(self, wanted: Iterable[tuple[int, int]]) -> None:
        if self._remote:
            storage.prefetch_ranges([self._range(*each) for each in wanted], self._bytes)

    def _range(self, shard: int, record: int) -> storage.Range:
        at = self._firsts[shard] + record
        start, stop = self._offsets[at : at + 2].tolist()
        start += _HEAD.size
        return self._locations[shard], start, stop - start, self._stamps[shard]


@lru_cache
def _crc32c() -> Any:
    with needs_extra("tfds"):
        import google_crc32c
    return google_crc32c.value


def masked_crc(data: Record) -> int:
    crc = _crc32c()(np.frombuffer(data, np.uint8))  # Older versions take no memoryview.
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _verified(framed: bytes) -> Record | None:
    """A record's bytes without the checksum that follows them, or None if that is wrong."""
    data = memoryview(framed)[: -_CHECKSUM.size]
    return data if masked_crc(data) == _CHECKSUM.unpack_from(framed, len(data))[0] else None


def _starts_record(head: bytes) -> bool:
    return len(head) == _HEAD.size and masked_crc(head[:8]) == _HEAD.unpack(head)[1]


def format_of(location: str, stamp: Stamp) -> str | None:
    """The key in `FORMATS` of a file that starts as TFRecord or ArrayRecord does, or else None."""
    head = storage.read_range(location, 0, min(_HEAD.size, stamp.size), stamp)
    if head == _ARRAY_RECORD_START:
        return "array_record"
    return "tfrecord" if _starts_record(head) else None


def is_compressed(location: str, stamp: Stamp) -> bool:
    """Whether a file is TFRecord inside a GZIP or ZLIB stream."""
    start = storage.read_range(location, 0, min(1 << 12, stamp.size), stamp)
    try:
        return _starts_record(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(start, _HEAD.size))
    except zlib.error:
        return False


def _frames(file: BinaryIO, location: str, size: int) -> Iterator[tuple[int, int]]:
    """Where each record starts, and its length. The file is left at the record's own bytes."""
    at = record = 0
    while at < size:
        file.seek(at)
        head = file.read(_HEAD.size)
        is_whole = len(head) == _HEAD.size
        if is_whole and not _starts_record(head):
            problem = "this is damaged, compressed or not TFRecord"
        elif not is_whole or at + (length := _HEAD.unpack(head)[0]) + _FRAME_BYTES > size:
            problem = "the file is cut short"
        else:
            yield at, length
            at, record = at + length + _FRAME_BYTES, record + 1
            continue
        raise ValueError(f"{location}, record {record} (at byte {at:,}): {problem}. {_AGAIN}")


def each_tfrecord(location: str, stamp: Stamp, offsets: "array[int]") -> Iterator[Record | None]:
    """All the records of a file, with None for a bad one. `offsets` gains those of `TfRecords`."""
    with storage.open_file(location, stamp) as file:
        for at, length in _frames(file, location, stamp.size):
            offsets.append(at)
            fits = length <= storage.MAX_RECORD_BYTES
            yield _verified(file.read(length + _CHECKSUM.size)) if fits else None
    offsets.append(stamp.size)


def _counted_tfrecords(locations: list[str], counts: list[int]) -> TfRecords:
    """Shards whose counts are known. Only the head of each record is read to index them."""
    stamps = storage.stamps(locations)

    def scan(depend_on: DependOn) -> Index:
        offsets = array("q")
        for location, count, stamp in zip(locations, counts, stamps, strict=True):
            before = len(offsets)
            with storage.open_file(location, stamp) as file:
                offsets.extend(at for at, _ in _frames(file, location, stamp.size))
            if len(offsets) - before != count:
                raise _wrong_count(location, len(offsets) - before, count)
            offsets.append(stamp.size)
        return Index({"at": np.frombuffer(offsets, np.int64)})

    known = dict(zip(locations, stamps, strict=True))
    index = cached_index("tfrecord1", (locations, counts), scan, known)
    return TfRecords(locations, counts, stamps, index.arrays["at"])


class ArrayRecords:
    def __init__(self, locations: list[str], counts: list[int]) -> None:
        self._shards = list(zip(locations, counts, storage.stamps(locations), strict=True))
        _array_reader(*self._shards[0], os.getpid())

    def read(self, shard: int, record: int) -> Record:
        reader = _array_reader(*self._shards[shard], os.getpid())
        try:
            return reader.read([record])[0]
        except RuntimeError as error:
            _array_reader.cache_clear()  # A reader that has failed once fails on every record.
            raise bad_sample(f"{self._shards[shard][0]}, record {record}", error) from None

    def prefetch(self, wanted: Iterable[tuple[int, int]]) -> None:
        """The library does its own reading."""


@lru_cache(maxsize=_OPEN_READERS)
def _array_reader(location: str, count: int, version: object, process: int) -> Any:
    """A reader for random access, kept open for each version of a file in each process."""
    reader = _open_array_record(location, "readahead_buffer_size:0,max_parallelism:0", 1 << 12)
    if (found := reader.num_records()) != count:
        raise ValueError(f"{location} has {found} records, where it should have {count}. {_AGAIN}")
    return reader


def _open_array_record(location: str, options: str, buffer_bytes: int) -> Any:
    if storage.is_remote(location) and not location.startswith("gs://"):
        raise ValueError(
            f"{location}: ArrayRecord is read from local files and gs:// only. Copy or mount the "
            "dataset, or write it as TFRecord."
        )
    with needs_extra("tfds"):
        from array_record.python.array_record_module import ArrayRecordReader
    try:
        reader = ArrayRecordReader(location, options, file_reader_buffer_size=buffer_bytes)
        if not reader.ok():
            reader.close()  # Raises the reason.
    except RuntimeError as error:
        raise bad_sample(location, f"this is damaged or not ArrayRecord ({error})") from None
    return reader


def each_array_record(location: str) -> Iterator[Record | None]:
    """All the records of a file, with None for a bad one."""
    open_reader = partial(_open_array_record, location, "max_parallelism:0", 1 << 20)
    reader = open_reader()
    written = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
    group = max(int(written[1]), 1) if written else 1
    if group > 1 and reader.num_records() > 1:
        logger.warning(
            "%s was written in groups of %d records, so reading one decompresses them all. Write "
            "it with the option 'group_size:1' to shuffle it quickly.",
            *(location, group),
        )
    for start in range(0, reader.num_records(), group):
        stop = min(start + group, reader.num_records())
        try:
            yield from reader.read(start, stop)
        except RuntimeError:
            yield from [None] * (stop - start)
            reader = open_reader()  # A reader that has failed once fails on every record.


class ParquetRecords:
    _COLUMN = "data"

    def __init__(self, locations: list[str], counts: list[int]) -> None:
        from anyloader._sources.tables.parquet import ParquetFiles  # It imports Arrow.

        self._files = ParquetFiles(locations)
        self._firsts = self._files.files.starts.tolist()
        for location, found, count in zip(locations, np.diff(self._firsts), counts, strict=True):
            if found != count:
                raise _wrong_count(location, found, count)

    def read(self, shard: int, record: int) -> Record:
        row = self._firsts[shard] + record
        if not isinstance(data := self._files.value(row, self._COLUMN), bytes):
            raise bad_sample(self._files.locate(row), f"it has no bytes in {self._COLUMN!r}")
        return data

    def prefetch(self, wanted: Iterable[tuple[int, int]]) -> None:
        rows = (self._firsts[shard] + record for shard, record in wanted)
        self._files.prefetch(rows, [self._COLUMN])


# Each is made from the shards' locations, and the count of records that each should hold.
FORMATS: dict[str, Callable[[list[str], list[int]], Records]] = {
    "tfrecord": _counted_tfrecords,
    "array_record": ArrayRecords,
    "parquet": ParquetRecords,
}
