"""What a user may say about how text files are written."""

from typing import NamedTuple


class CsvOptions(NamedTuple):
    """The arguments of `table` that are for CSV and TSV."""

    delimiter: str | None = None
    quoted: bool | None = None
    names: tuple[str, ...] | None = None
    skip_lines: int = 0
