"""Single requests to HTTP servers, on the session and with the settings of fsspec.

fsspec's own calls will not do: they report a 503 as a missing file, and take a whole file for
the range that was asked for.
"""

import asyncio
import html
import math
import re
import time
from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote, urljoin
from urllib.request import getproxies

import aiohttp
from yarl import URL

from anyloader._core.errors import PipelineError
from anyloader._storage.locations import Stamp, bare, join, parent, reveal
from anyloader._storage.retries import changed
from anyloader._storage.stores import (
    CONNECTIONS,
    GZIP_FILES,
    Accepts,
    Download,
    Store,
    WholeFileOnly,
    make_stamp,
    wait,
)

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=20, sock_read=30)
_BUFFER_BYTES = 1 << 21  # With less, aiohttp keeps pausing the socket.
_FIRST_REQUESTS, _GROWTH = 2, 6  # At the start, and how many more each answer may allow.
_NEW_PER_SECOND = 200  # Connections to a server that closes each after one answer.
_NO_VERSION = make_stamp(None, None, 0).version
_MAX_PAGE_BYTES = 256 << 20
_LINK = re.compile(r"""href\s*=\s*["']([^"'?#]+)""", re.IGNORECASE)


class _Gate(asyncio.Semaphore):
    """Limits the requests that wait for one server's answer.

    A small server, such as Python's own, drops a burst of new connections, and each drop costs
    seconds. So the limit starts low. It rises fully if the server keeps its connections open, and
    otherwise only as far as is needed to hide the time of its quickest answer.
    """

    def __init__(self) -> None:
        super().__init__(_FIRST_REQUESTS)
        self._limit, self._quickest = _FIRST_REQUESTS, math.inf

    def note(self, response: aiohttp.ClientResponse, seconds: float) -> None:
        """Let more requests through after this answer, which took `seconds`, if they will help."""
        self._quickest = min(self._quickest, seconds)
        wanted = CONNECTIONS if _keeps_connection(response) else self._quickest * _NEW_PER_SECOND
        for _ in range(min(int(wanted) - self._limit, CONNECTIONS - self._limit, _GROWTH)):
            self._limit += 1
            self.release()


class Web(Store):
    def __init__(self, scheme: str) -> None:
        # Requoting a redirect would break its signature. Reading the proxy variables slows down
        # each request, so that is asked for only where there are some.
        session = {"requote_redirect_url": False, "trust_env": bool(getproxies().keys() - {"no"})}
        super().__init__(scheme, client_kwargs=session)
        self._without_ranges: set[str] = set()
        self._gates = defaultdict[str, _Gate](_Gate)  # By host.

    def find(self, location: str, suffixes: tuple[str, ...]) -> list[str]:
        """A folder is a page of links, and only the last part of a URL may be a glob."""
        name = bare(location).rpartition("/")[2]
        folder = parent(location) if "*" in name else location
        if (page := wait(self._page(folder))) is None:
            return [] if "*" in name else [location]
        base = bare(folder).rstrip("/") + "/"
        links = {urljoin(base, html.unescape(link)) for link in _LINK.findall(page)}
        return [
            join(folder, each)
            for each in (link.removeprefix(base) for link in links)
            if "/" not in each and not each.startswith(".")
            if (
                fnmatchcase(unquote(each), name) if "*" in name else each.lower().endswith(suffixes)
            )
        ]

    def listing(self, folder: str) -> dict[str, Stamp]:
        return {}

    def stream(self, location: str, piece: int, stamp: Stamp) -> Generator[bytes, None, None]:
        """A whole file in pieces, from a server that has no ranges, or only of encoded bytes."""
        response = wait(self._get(location))
        try:
            _check_version(location, response, stamp)
            for start in range(0, stamp.size, piece):
                yield wait(response.content.readexactly(min(piece, stamp.size - start)))
            if wait(response.content.read(1)):
                raise changed(location)
        finally:
            self.fs.loop.call_soon_threadsafe(response.release)

    async def _address(self, location: str) -> tuple[str, dict[str, str]]:
        """The URL to request, and any headers that it needs."""
        return reveal(location), {}

    async def _get(self, location: str, offset: int = 0, size: int = 0) -> aiohttp.ClientResponse:
        """A range as it is sent, or else the whole file, decoded."""
        address, headers = await self._address(location)
        options = {"timeout": _TIMEOUT, "read_bufsize": _BUFFER_BYTES, **self.fs.kwargs}
        options["auto_decompress"] = not size and not bare(location).endswith(GZIP_FILES)
        headers = {**headers, **options.pop("headers", {}), "Accept-Encoding": "identity"}
        if size:
            headers["Range"] = f"bytes={offset}-{offset + size - 1}"
        # Escapes stay as they were written, since a signature covers them.
        url = URL(quote(address, safe="%/:?=&@!$'()*+,;[]"), encoded=True)
        session = await self.fs.set_session()
        async with (gate := self._gates[url.raw_authority]):
            started = time.monotonic()
            response = await session.get(url, headers=headers, **options)
        gate.note(response, time.monotonic() - started)
        if response.status != 416:  # The range lies outside: the file is empty, or has shrunk.
            response.raise_for_status()
        return response

    async def stamp(self, location: str) -> Stamp:
        """This asks with a GET, since a signed URL allows no HEAD."""
        async with await self._get(location, 0, 1) as response:
            if response.status == 416:
                return Stamp(0, 0, 0)
            if (size := _told_size(location, response)) is not None:
                if response.status == 206:
                    await response.read()  # So that the connection can be used again.
                return _declared(response, size)
        async with await self._get(location) as response:
            return _declared(response, sum([len(e) async for e in response.content.iter_any()]))

    async def download(self, location: str, accepts: Accepts) -> Download:
        async with await self._get(location) as response:
            if (size := _told_size(location, response)) is not None:
                data = await response.read() if accepts(size) else None
                return Download(_declared(response, size), data)
            pieces = bytearray()
            async for piece in response.content.iter_any():
                if not accepts(len(pieces) + len(piece)):
                    break
                pieces += piece
            else:
                return Download(_declared(response, len(pieces)), bytes(pieces))
        return Download(await self.stamp(location), None)

    async def read(self, location: str, offset: int, size: int, stamp: Stamp) -> bytes:
        if location in self._without_ranges:
            raise WholeFileOnly
        async with await self._get(location, offset, size) as response:
            if response.status == 416:  # The file has shrunk, or the range was of encoded bytes.
                raise WholeFileOnly
            _check_version(location, response, stamp)
            if _is_encoded(location, response) or (response.status != 206 and size < stamp.size):
                self._without_ranges.add(location)
                raise WholeFileOnly
            return b"".join([piece async for piece, _ in response.content.iter_chunks()])

    async def _page(self, location: str) -> str | None:
        async with await self._get(location) as response:
            if response.content_type != "text/html":
                return None
            page = bytearray()
            async for piece in response.content.iter_any():
                page += piece
                if len(page) > _MAX_PAGE_BYTES:
                    raise PipelineError(f"{location} is a page of over {_MAX_PAGE_BYTES:,} bytes.")
            return page.decode(errors="replace")


def _keeps_connection(response: aiohttp.ClientResponse) -> bool:
    usual = "close" if response.version == aiohttp.HttpVersion10 else "keep-alive"
    return response.headers.get("Connection", usual).lower() != "close"


def _is_encoded(location: str, response: aiohttp.ClientResponse) -> bool:
    """Some servers compress a file although we ask them not to, as when it is stored that way."""
    encoding = response.headers.get("Content-Encoding", "").lower()
    return encoding in ("gzip", "deflate", "br", "zstd") and not bare(location).endswith(GZIP_FILES)


def _told_size(location: str, response: aiohttp.ClientResponse) -> int | None:
    headers = response.headers
    given = headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    size = given.rpartition("/")[2]
    return int(size) if size.isdecimal() and not _is_encoded(location, response) else None


def _declared(response: aiohttp.ClientResponse, size: int) -> Stamp:
    # The Hugging Face Hub names the version as it redirects, since its mirrors' tags differ.
    for step in response.history:
        if linked := step.headers.get("X-Linked-Etag"):
            return make_stamp(None, linked, size)
    date = None
    with suppress(ValueError):
        date = parsedate_to_datetime(response.headers.get("Last-Modified", ""))
    return make_stamp(date, response.headers.get("ETag"), size)


def _check_version(location: str, response: aiohttp.ClientResponse, stamp: Stamp) -> None:
    if _told_size(location, response) not in (None, stamp.size):
        raise changed(location)
    if _declared(response, stamp.size).version not in (stamp.version, _NO_VERSION):
        raise changed(location)
