"""What a file's name and the user's arguments say about how it is written."""

from typing import NamedTuple

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
}


class TextOptions(NamedTuple):
    """The arguments of `table` that are for text. All after `encoding` are for CSV and TSV."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    names: tuple[str, ...] | None = None
    header: bool = False
    skip_lines: int = 0
