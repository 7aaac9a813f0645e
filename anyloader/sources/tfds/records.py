"""The shards of a TFDS dataset as records of bytes: TFRecord, ArrayRecord or Parquet."""

import os
import struct
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from anyloader import storage
from anyloader.core.errors import bad_sample, needs_extra
from anyloader.sources.pieces import Pieces
from anyloader.storage import Stamp
from anyloader.storage.index import DependOn, Index, cached_index

_HEAD, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_FRAME_BYTES = _HEAD.size + _CHECKSUM.size
# Each holds a descriptor.
_OPEN_READERS = 256
_AGAIN = "Copy or prepare the dataset again."


class Records(Protocol):
    """It is made from the shards' locations and the count of records that each should hold."""

    def read(self, shard: int, record: int) -> bytes: ...

    def prefetch(self, wanted: Iterable[tuple[int, int]]) -> None: ...


def _wrong_count(location: str, found: object, expected: int) -> ValueError:
    return ValueError(
        f"{location} has {found} records, and dataset_info.json says {expected}. {_AGAIN}"
    )


class TfRecords:
    """A record is its length, that length's checksum, its bytes, and their checksum."""

    def __init__(self, locations: list[str], counts: list[int]) -> None:
        self._locations = locations
        self._stamps = storage.stamps(locations)
        known = dict(zip(locations, self._stamps, strict=True))
        scan = partial(_scan, locations, counts, self._stamps)
        self._offsets = cached_index("tfrecord1", (locations, counts), scan, known).arrays["at"]
        self._firsts = Pieces(count + 1 for count in counts).starts.tolist()
        self._remote = storage.is_remote(locations[0])
        self._bytes = sum(each.size for each in self._stamps)

    def read(self, shard: int, record: int) -> bytes:
        framed = storage.read_range(*self._range(shard, record))
        data = framed[: -_CHECKSUM.size]
        if masked_crc(data) != _CHECKSUM.unpack_from(framed, len(data))[0]:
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


def masked_crc(data: bytes) -> int:
    crc = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _scan(
    locations: list[str], counts: list[int], stamps: list[Stamp], depend_on: DependOn
) -> Index:
    offsets = array("q")
    for shard in zip(locations, counts, stamps, strict=True):
        offsets.extend(_record_offsets(*shard))
    return Index({"at": np.frombuffer(offsets, np.int64)})


def _record_offsets(location: str, count: int, stamp: Stamp) -> Iterator[int]:
    """Where each record starts, and then where the last one ends."""
    at, size = 0, stamp.size
    with storage.open_file(location, stamp) as file:
        for record in range(count):
            yield at
            if at == size:
                raise _wrong_count(location, record, count)
            file.seek(at)
            head = file.read(_HEAD.size)
            length, checksum = _HEAD.unpack(head) if len(head) == _HEAD.size else (size, None)
            if checksum is not None and masked_crc(head[:8]) != checksum:
                problem = "this is damaged, compressed or not TFRecord"
            elif at + length + _FRAME_BYTES > size:
                problem = "the file is cut short"
            else:
                at += length + _FRAME_BYTES
                continue
            raise ValueError(f"{location}, record {record} (at byte {at:,}): {problem}. {_AGAIN}")
    if at < size:
        raise _wrong_count(location, f"more than {count}", count)
    yield at


class ArrayRecords:
    def __init__(self, locations: list[str], counts: list[int]) -> None:
        if storage.is_remote(locations[0]) and not locations[0].startswith("gs://"):
            raise ValueError(
                f"{locations[0]}: ArrayRecord is read from local files and gs:// only. Copy or "
                "mount the dataset, or prepare it as TFRecord or Parquet."
            )
        self._shards = list(zip(locations, counts, storage.stamps(locations), strict=True))
        _array_reader(*self._shards[0], os.getpid())

    def read(self, shard: int, record: int) -> bytes:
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
    with needs_extra("tfds"):
        from array_record.python.array_record_module import ArrayRecordReader
    options = "readahead_buffer_size:0,max_parallelism:0"  # For random access.
    try:
        reader = ArrayRecordReader(location, options, file_reader_buffer_size=1 << 12)
        found = reader.num_records()
        if not reader.ok():
            reader.close()  # Raises the reason.
    except RuntimeError as error:
        raise bad_sample(location, f"this is damaged or not ArrayRecord ({error})") from None
    if found != count:
        raise _wrong_count(location, found, count)
    return reader


class ParquetRecords:
    _COLUMN = "data"

    def __init__(self, locations: list[str], counts: list[int]) -> None:
        with needs_extra("tfds"):
            from anyloader.sources.tables.parquet import ParquetFiles
        self._files = ParquetFiles(locations)
        self._firsts = self._files.files.starts.tolist()
        for location, found, count in zip(locations, np.diff(self._firsts), counts, strict=True):
            if found != count:
                raise _wrong_count(location, found, count)

    def read(self, shard: int, record: int) -> bytes:
        row = self._firsts[shard] + record
        if not isinstance(data := self._files.value(row, self._COLUMN), bytes):
            raise bad_sample(self._files.locate(row), f"it has no bytes in {self._COLUMN!r}")
        return data

    def prefetch(self, wanted: Iterable[tuple[int, int]]) -> None:
        rows = (self._firsts[shard] + record for shard, record in wanted)
        self._files.prefetch(rows, [self._COLUMN])


FORMATS: dict[str, Any] = {
    "tfrecord": TfRecords,
    "array_record": ArrayRecords,
    "parquet": ParquetRecords,
}
