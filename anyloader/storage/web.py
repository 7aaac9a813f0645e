"""Single requests to HTTP servers, on the session and with the settings of fsspec.

fsspec's own calls will not do: they report a 503 as a missing file, and take a whole file for
the range that was asked for.
"""

import html
import re
from collections.abc import Generator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote, urljoin

import aiohttp
from yarl import URL

from anyloader.core.errors import PipelineError
from anyloader.storage.locations import Stamp, bare, join, parent, reveal
from anyloader.storage.retries import changed
from anyloader.storage.stores import Store, WholeFileOnly, make_stamp

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=20, sock_read=30)
_BUFFER_BYTES = 1 << 21  # With less, aiohttp keeps pausing the socket.
# Stands for the version of a file that has neither a tag nor a date.
_FIRST_BYTES = 1024
_MAX_PAGE_BYTES = 256 << 20
_LINK = re.compile(r"""href\s*=\s*["']([^"'?#]+)""", re.IGNORECASE)


class Web(Store):
    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._without_ranges: set[str] = set()

    def find(self, location: str, suffixes: tuple[str, ...]) -> list[str]:
        """A folder is a page of links, and only the last part of a URL may be a glob."""
        name = bare(location).rpartition("/")[2]
        folder = parent(location) if "*" in name else location
        if (page := self.wait(self._page, folder)) is None:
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

    def stamp(self, location: str) -> Stamp:
        return self.wait(self._probe, location)

    def listing(self, folder: str) -> dict[str, Stamp]:
        return {}

    def read(self, location: str, offset: int, size: int, stamp: Stamp) -> bytes:
        if size < stamp.size and location in self._without_ranges:
            raise WholeFileOnly
        return self.wait(self._read, location, offset, size, stamp)

    def stream(self, location: str, piece: int, stamp: Stamp) -> Generator[bytes, None, None]:
        """A whole file in pieces, from a server without ranges."""
        response = self.wait(self._get, location)
        try:
            _check_version(location, response, stamp)
            for start in range(0, stamp.size, piece):
                yield self.wait(response.content.readexactly, min(piece, stamp.size - start))
        finally:
            self.fs.loop.call_soon_threadsafe(response.release)

    async def _get(self, location: str, offset: int = 0, size: int = 0) -> aiohttp.ClientResponse:
        options = {"timeout": _TIMEOUT, "read_bufsize": _BUFFER_BYTES, **self.fs.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if size:
            headers["Range"] = f"bytes={offset}-{offset + size - 1}"
        # Escapes stay as they were written, since a signature covers them.
        url = URL(quote(reveal(location), safe="%/:?=&@!$'()*+,;[]"), encoded=True)
        response = await (await self.fs.set_session()).get(url, headers=headers, **options)
        if response.status != 416:  # The range lies outside: the file is empty, or has shrunk.
            response.raise_for_status()
        return response

    async def _probe(self, location: str) -> Stamp:
        """With a GET, since a signed URL allows no HEAD."""
        async with await self._get(location, 0, _FIRST_BYTES) as response:
            if response.status == 416:
                return Stamp(0, 0, 0)
            size = _whole_size(location, response)
            first = await response.content.readexactly(min(size, _FIRST_BYTES))
            return _declared(response, size) or make_stamp(None, first, size)

    async def _read(self, location: str, offset: int, size: int, stamp: Stamp) -> bytes:
        async with await self._get(location, offset, size) as response:
            _check_version(location, response, stamp)
            if response.status != 206 and size < stamp.size:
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


def _whole_size(location: str, response: aiohttp.ClientResponse) -> int:
    headers = response.headers
    given = headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    if not (size := given.rpartition("/")[2]).isdecimal():
        raise PipelineError(
            f"{location}: the server does not tell the file's size. Serve it as a static file, or "
            "download it first."
        )
    return int(size)


def _declared(response: aiohttp.ClientResponse, size: int) -> Stamp | None:
    date, tag = None, response.headers.get("ETag")
    with suppress(ValueError):
        date = parsedate_to_datetime(response.headers.get("Last-Modified", ""))
    return make_stamp(date, tag, size) if date or tag else None


def _check_version(location: str, response: aiohttp.ClientResponse, stamp: Stamp) -> None:
    if response.status == 416 or _whole_size(location, response) != stamp.size:
        raise changed(location)
    if (_declared(response, stamp.size) or stamp).version != stamp.version:
        raise changed(location)
