"""The store that serves each kind of URL. A process has one of each."""

import os
from functools import cache

from anyloader.core.errors import needs_extra
from anyloader.storage.stores import S3, GoogleCloud, Store


def store_of(location: str) -> Store:
    return _store(location[: location.index(":")].lower())


@cache
def _store(scheme: str) -> Store:
    if scheme in ("http", "https"):
        with needs_extra("remote"):
            from anyloader.storage.web import Web
        return Web(scheme)
    return {"s3": S3, "s3a": S3, "gs": GoogleCloud, "gcs": GoogleCloud}.get(scheme, Store)(scheme)


os.register_at_fork(after_in_child=_store.cache_clear)
