"""Small JSON files that describe a dataset, each read whole."""

import json
from typing import Any

from anyloader._storage import MAX_RECORD_BYTES, read_file, stamp


def read_json(location: str, kind: type, remedy: str, limit: int = MAX_RECORD_BYTES) -> Any:
    """The dict or the list, as `kind` says, that a file holds. Errors end with `remedy`."""
    if stamp(location).size > limit:
        raise ValueError(f"{location} is over the limit of {limit:,} bytes. {remedy}")
    content = read_file(location)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{location} is not one valid JSON value: {error}. {remedy}") from None
    if not isinstance(value, kind):
        raise ValueError(
            f"{location} holds no JSON {'list' if kind is list else 'object'}. {remedy}"
        )
    return value
