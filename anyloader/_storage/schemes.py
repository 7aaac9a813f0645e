"""The store that serves each kind of URL. A process has one of each."""

import os
import sys
import threading
from functools import cache
from typing import Any

import cloudpickle

from anyloader._core.errors import PipelineError, needs_extra
from anyloader._storage.stores import S3, GoogleCloud, Store

_UNSENDABLE = {"unsendable": True}
_making = threading.Lock()


def store_of(location: str) -> Store:
    """The store for a URL, with the options that `fsspec.config.conf` has now."""
    with needs_extra("remote"):
        from fsspec.config import conf
    if conf.get(scheme := location[: location.index(":")].lower()) == _UNSENDABLE:
        raise PipelineError(
            f"fsspec.config.conf[{scheme!r}] cannot be pickled for the workers. Put only plain "
            "values in it, or set it in a worker_init_fn."
        )
    with _making:
        return _store(scheme, repr(conf))


@cache
def _store(scheme: str, settings: str) -> Store:
    if scheme in ("http", "https"):
        with needs_extra("remote"):
            from anyloader._storage.web import Web
        return Web(scheme)
    if scheme == "hf":
        with needs_extra("remote,text"):
            from anyloader._storage.hub import Hub
        return Hub(scheme)
    return {"s3": S3, "s3a": S3, "gs": GoogleCloud, "gcs": GoogleCloud}.get(scheme, Store)(scheme)


class StoreSettings:
    """Unpickling this gives a process the `fsspec.config.conf` of the one that pickled it."""

    def __reduce__(self) -> tuple[Any, ...]:
        config = sys.modules.get("fsspec.config")
        settings = dict(config.conf) if config else {}
        for scheme, options in settings.items():
            try:
                cloudpickle.dumps(options)
            except Exception:  # That matters only to a pipeline that uses this store.
                settings[scheme] = _UNSENDABLE
        return _adopt, (settings,)


def _adopt(settings: dict[str, Any]) -> StoreSettings:
    if settings or "fsspec.config" in sys.modules:
        from fsspec.config import conf

        conf.clear()
        conf.update(settings)
    return StoreSettings()


def _forget() -> None:
    global _making
    _making = threading.Lock()
    _store.cache_clear()


os.register_at_fork(after_in_child=_forget)
