"""Single requests to object stores, through fsspec. Callers add the retries and the cache.

The requests for one file are coroutines on fsspec's thread, so that many can be under way at once.
"""

import errno
import glob
import inspect
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from anyloader._core.errors import PipelineError, needs_extra
from anyloader._core.randomness import make_key
from anyloader._storage.files import is_settled
from anyloader._storage.locations import Stamp, resolve
from anyloader._storage.retries import changed
from anyloader._storage.threads import Threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

CONNECTIONS = 96  # The most requests that one process makes at a time to read ahead.
# Asked with a file's size before its bytes are fetched, it says whether they are wanted.
Accepts = Callable[[int], bool]

_T = TypeVar("_T")
_VERSIONS = ("generation", "ETag", "etag", "blob_id", "md5Hash")
_DATES = ("LastModified", "mtime", "last_modified", "created")
_TRUSTED_SECONDS = 30
# Where these are said to be encoded with gzip, the encoded bytes are the file.
GZIP_FILES = (".gz", ".tgz")

_blocking_calls = Threads(32)  # For filesystems that have no coroutines.


class WholeFileOnly(PipelineError):
    """The server ignores requests for a range."""


class Download(NamedTuple):
    """A whole file. `data` is None if its size was not accepted."""

    stamp: Stamp
    data: bytes | None


def event_loop() -> "AbstractEventLoop":
    """The loop that runs on fsspec's own thread."""
    from fsspec.asyn import get_loop

    return get_loop()


def wait(request: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine on that loop, and return its result."""
    from asyncio import run_coroutine_threadsafe  # Programs that read local files never load it.

    return run_coroutine_threadsafe(request, event_loop()).result()


async def in_thread(function: Callable[..., _T], *arguments: Any) -> _T:
    """Await a call that blocks."""
    from asyncio import wrap_future

    return await wrap_future(_blocking_calls.submit(function, *arguments))


def make_stamp(date: datetime | float | None, tag: object, size: int) -> Stamp:
    """Dates are cut to seconds, and tags lose their quotes: listings differ from headers there."""
    date_ns = int(date.timestamp() if isinstance(date, datetime) else date or 0) * 10**9
    if not tag and not (date and is_settled(date_ns)):  # Nothing would show the next change.
        date_ns = time.time_ns()
    return Stamp(date_ns, make_key(str(tag or date).removeprefix("W/").strip('"')) >> 1, size)


def check_length(data: bytes, size: int) -> None:
    if len(data) != size:
        raise ConnectionError(f"{len(data):,} of {size:,} bytes came")


def _stored_compressed(location: str) -> PipelineError:
    return PipelineError(
        f"{location} is stored with Content-Encoding: gzip, so its parts cannot be read one by "
        "one. Upload it again without that encoding, or read it by its https:// URL."
    )


class Store:
    """Any filesystem of fsspec."""

    def __init__(self, scheme: str, **defaults: dict[str, Any]) -> None:
        """`defaults` fill in those of the filesystem's options that are themselves dicts."""
        with needs_extra("remote"):
            import fsspec
        try:
            kind = fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise PipelineError(f"{scheme}:// is no kind of URL that fsspec knows.") from None
        configured = fsspec.config.apply_config(kind, {})
        options = {name: each | (configured.get(name) or {}) for name, each in defaults.items()}
        self.fs = kind(use_listings_cache=False, skip_instance_cache=True, **options)
        self._checked: dict[tuple[str, Stamp], float] = {}

    def find(self, location: str, suffixes: tuple[str, ...]) -> list[str]:
        """The files that one URL, glob or prefix names. A prefix gives those with `suffixes`."""
        if glob.has_magic(location):
            matches = self.fs.glob(location, detail=True)
        elif self.fs.info(location)["type"] == "file":
            return [location]
        else:
            matches = {location: {"type": "directory"}}
        names = {name for name, info in matches.items() if info["type"] == "file"}
        for folder in matches.keys() - names:
            names.update(name for name in self.fs.find(folder) if name.lower().endswith(suffixes))
        # As on a disk, dot files and dot folders are passed over unless they are spelled out.
        spelled = self.fs._strip_protocol(re.split(r"[*?\[]", location)[0])
        visible = (name for name in names if "/." not in name.removeprefix(spelled))
        return [resolve(f"{location.partition('://')[0]}://{name.lstrip('/')}") for name in visible]

    async def stamp(self, location: str) -> Stamp:
        return self._stamp(await self._info(location))

    def listing(self, folder: str) -> dict[str, Stamp]:
        """The stamps of a folder's files by their names, where one request gives many."""
        infos = self.fs.ls(folder, detail=True)
        plain = (e for e in infos if e["type"] == "file" and not e.get("contentEncoding"))
        return {each["name"].rpartition("/")[2]: self._stamp(each) for each in plain}

    async def read(self, location: str, offset: int, size: int, stamp: Stamp) -> bytes:
        """A range of the version that `stamp` stands for."""
        data = await self._range(location, offset, size)
        # The answer does not say which version it is from, so ask now and then.
        if self._checked.get((location, stamp), 0) < time.monotonic():
            if (await self.stamp(location))[1:] != stamp[1:]:
                raise changed(location)
            self._checked[location, stamp] = time.monotonic() + _TRUSTED_SECONDS
        return data

    async def download(self, location: str, accepts: Accepts) -> Download:
        """A whole file, in whichever version it has now."""
        if not accepts((stamp := await self.stamp(location)).size):
            return Download(stamp, None)
        # One byte more is asked for, which shows if the file has grown in the meantime.
        data = await self._range(location, 0, stamp.size + 1) if stamp.size else b""
        check_length(data, stamp.size)
        return Download(stamp, data)

    def upload(self, path: str, location: str) -> None:
        self.fs.put_file(path, str(location))

    async def _info(self, location: str) -> dict[str, Any]:
        if self.fs.async_impl:
            return await self.fs._info(location)
        return await in_thread(self.fs.info, location)

    async def _range(self, location: str, offset: int, size: int) -> bytes:
        def read() -> bytes:  # `cat_file` would read ahead, and throw that away.
            with self.fs.open(location, "rb", cache_type="none") as file:
                file.seek(offset)
                return file.read(size)

        if self.fs.async_impl:
            return await self.fs._cat_file(location, start=offset, end=offset + size)
        return await in_thread(read)

    def _stamp(self, info: dict[str, Any]) -> Stamp:
        date, version = (next(filter(None, map(info.get, n)), None) for n in (_DATES, _VERSIONS))
        return make_stamp(date, version, info["size"] or 0)


class GoogleCloud(Store):
    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        from gcsfs.retry import HttpError

        # gcsfs has no option for its retries, which a decorator adds.
        once = partial(inspect.unwrap(type(self.fs)._request), self.fs)

        async def request(*arguments: Any, **options: Any) -> Any:
            try:
                return await once(*arguments, **options)
            except HttpError as error:
                if error.code != 401:
                    raise
            return await once(*arguments, **options)  # The token may have expired on the way.

        self.fs._request = request

    async def stamp(self, location: str) -> Stamp:
        if (info := await self._info(location)).get("contentEncoding") == "gzip":
            raise _stored_compressed(location)
        return self._stamp(info)


class S3(Store):
    """Reads go through the S3 client, whose answer names its version. s3fs gives only the bytes."""

    def __init__(self, scheme: str) -> None:
        options = {"retries": {"total_max_attempts": 1}, "max_pool_connections": CONNECTIONS}
        super().__init__(scheme, config_kwargs=options)
        self.fs.retries = 1
        self.fs.max_concurrency = 3  # An upload holds this many parts of 50 MB in memory.

    async def stamp(self, location: str) -> Stamp:
        try:
            return await super().stamp(location)
        except OSError as error:
            if error.errno == errno.EINVAL:  # Status 400. Only a GET is told why, as for a token.
                await self.read(location, 0, 1, Stamp(0, 0, 0))
            raise

    async def read(self, location: str, offset: int, size: int, stamp: Stamp) -> bytes:
        async with self._get(location, Range=f"bytes={offset}-{offset + size - 1}") as (sent, body):
            if sent.version != stamp.version:
                raise changed(location)
            return await body.read()

    async def download(self, location: str, accepts: Accepts) -> Download:
        async with self._get(location) as (stamp, body):
            return Download(stamp, await body.read() if accepts(stamp.size) else None)

    @asynccontextmanager
    async def _get(self, location: str, **options: str) -> AsyncIterator[tuple[Stamp, Any]]:
        """The stamp of what is sent, and the stream of its bytes."""
        bucket, key, _ = self.fs.split_path(location)
        await self.fs.set_session()
        client = await self.fs.get_s3(bucket)
        answer = await client.get_object(Bucket=bucket, Key=key, **options, **self.fs.req_kw)
        with closing(body := answer["Body"]):
            if answer.get("ContentEncoding") == "gzip" and not location.endswith(GZIP_FILES):
                raise _stored_compressed(location)
            yield make_stamp(answer["LastModified"], answer["ETag"], answer["ContentLength"]), body
