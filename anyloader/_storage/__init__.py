"""The bytes of data files, wherever they lie. A location is a path or a URL, as a string.

Locations come from `resolve`, `expand`, `join` and `parent`. These give URLs that show no
credentials, in a message or anywhere else, and that still carry them to a worker.
"""

from anyloader._storage.access import (
    exists,
    expand,
    open_file,
    prefetch_files,
    prefetch_ranges,
    read_file,
    read_range,
    read_tail,
    stamp,
    stamps,
)
from anyloader._storage.local import MAX_RECORD_BYTES
from anyloader._storage.locations import Locations, Range, Stamp, is_remote, join, parent, resolve
from anyloader._storage.remote import block_policy
from anyloader._storage.whole_files import forget as forget_files

__all__ = [
    "MAX_RECORD_BYTES",
    "Locations",
    "Range",
    "Stamp",
    "block_policy",
    "exists",
    "expand",
    "forget_files",
    "is_remote",
    "join",
    "open_file",
    "parent",
    "prefetch_files",
    "prefetch_ranges",
    "read_file",
    "read_range",
    "read_tail",
    "resolve",
    "stamp",
    "stamps",
]
