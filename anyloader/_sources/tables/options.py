"""What a file's name and the user's arguments say about how it is written."""

import os
from typing import NamedTuple

from anyloader._storage.locations import bare

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
}
CODECS = {
    **dict.fromkeys((".gz", ".gzip"), "gzip"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".bz2": "bz2",
    ".xz": "xz",
    ".lz4": "lz4",
}
# Tables that are packed in these ways cannot be read, and must not be passed over either.
OTHER_PACKING = (".zip", ".7z", ".rar", ".snappy", ".deflate", ".lzo", ".br", ".z")


class TextOptions(NamedTuple):
    """The arguments of `table` that are for text. All after `encoding` are for CSV and TSV."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    names: tuple[str, ...] | None = None
    header: bool = False
    skip_lines: int = 0


def endings(location: str) -> tuple[str, str]:
    """The endings for a file's format and its compression, as (".csv", ".gz") or (".csv", "")."""
    stem, last = os.path.splitext(bare(location).lower())
    is_packed = last in CODECS or last in OTHER_PACKING
    return (os.path.splitext(stem)[1], last) if is_packed else (last, "")
