"""The bytes of data files, wherever they lie. A location is a path or a URL, as a string."""

from anyloader.storage.local import (
    MAX_RECORD_BYTES,
    Locations,
    expand,
    open_file,
    read_file,
    read_range,
    stamp,
)

__all__ = [
    "MAX_RECORD_BYTES",
    "Locations",
    "expand",
    "open_file",
    "read_file",
    "read_range",
    "stamp",
]
