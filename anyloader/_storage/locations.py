"""Paths and URLs. A URL's credentials are kept apart from the string that stands for it."""

import hashlib
import math
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from braceexpand import braceexpand

MAX_FILES = 2_000_000  # That one pattern of braces may name.

Locations = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
# The arguments of one `read_range`: location, offset, size and version.
Range = tuple[str, int, int, object]

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_WEB = re.compile(r"(https?://)([^/]*@)?([^?#]*)(\?[^#]*)?", re.IGNORECASE)
# A key in a URL may hold a slash, so this looks for the colon of "key:secret@".
_STORE = re.compile(r"([^/]*//)([^/:@]*:[^@]*@)?(.*)()", re.DOTALL)
_V4 = "algorithm|credential|date|expires|signedheaders|signature|security-token"
# The known ways to sign a URL: the parameters that mark each, and all that belong to it. These
# say who asks, and not for what. Any other parameter may be part of the file's name.
_SIGNING = [
    ({"x-amz-signature"}, rf"x-amz-({_V4})"),
    ({"x-goog-signature"}, rf"x-goog-({_V4})"),
    ({"signature", "awsaccesskeyid"}, "signature|awsaccesskeyid|expires|x-amz-security-token"),
    ({"signature", "googleaccessid"}, "signature|googleaccessid|expires"),
    ({"signature", "key-pair-id"}, "signature|key-pair-id|expires|policy"),  # CloudFront.
    ({"sig", "sv"}, "sig|s[eiprstv]|spr|srt|sip|sdd|sk[estv]|sk[ot]id"),  # Azure.
]
_INNER_BRACES = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d+|[a-zA-Z])\.\.(-?\d+|[a-zA-Z])(?:\.\.-?(\d+))?")

_whole_urls: dict[str, str] = {}


class Stamp(NamedTuple):
    """Numbers that change when a file or folder does.

    A remote file whose store tells no version is dated at the moment of asking. So no two of its
    stamps are equal, and nothing that was cached for one is used for another.
    """

    date: int  # In ns.
    version: int
    size: int


class _Url(str):
    """A URL without its credentials. Unpickling it makes them known to the other process."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (reveal(self),)


def is_remote(location: str) -> bool:
    return location[:1] != "/" and _SCHEME.match(location) is not None


def resolve(given: str | os.PathLike[str]) -> str:
    """One location: an absolute path, or a URL that is safe to show."""
    text = os.fspath(given).removeprefix("file://")
    if not is_remote(text):
        return os.path.abspath(os.path.expanduser(text))
    if text in _whole_urls:
        return _Url(text)
    scheme, user, path, query = _split(text)
    if not user and not query:
        return text
    if not _WEB.match(text):
        raise ValueError(
            f"{scheme}{path} has a key inside the URL, which only HTTP takes. Give it in the "
            "environment, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    # Any parameter may be a secret, so those that may name the file show only as a hash. So does
    # the user, to whom a server may give other files than to another.
    naming = _without_signature(query[1:]) + (f"#{user.partition(':')[0]}" if user else "")
    mark = f"#{hashlib.sha256(naming.encode()).hexdigest()[:16]}" if naming else ""
    _whole_urls[shown := f"{scheme}{path}{mark}"] = text
    return _Url(shown)


def _without_signature(query: str) -> str:
    parameters = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
    names = {name for name, _ in parameters}
    signing = "|".join(pattern for marks, pattern in _SIGNING if marks <= names)
    return "&".join(each for name, each in parameters if not re.fullmatch(signing, name))


def each_of(given: Locations) -> Iterable[str | os.PathLike[str]]:
    return [given] if isinstance(given, str | os.PathLike) else given


def local_path(given: str | os.PathLike[str], reader: str) -> str:
    """The absolute path, for a `reader` that takes no URLs."""
    if is_remote(location := resolve(given)):
        raise ValueError(
            f"{reader} reads only mounted files, not {location}. Copy or mount the data. To read "
            "it from a URL, upload the shards that `anyloader pack` makes of it."
        )
    return location


def reveal(location: str) -> str:
    """The URL to request."""
    return _whole_urls.get(location, location)


def join(folder: str, name: str) -> str:
    """The location of `name` in a folder or under a URL prefix, with the same credentials."""
    if not is_remote(folder):
        return os.path.join(folder, name)
    scheme, user, path, query = _split(reveal(folder))
    return resolve(f"{scheme}{user}{path.rstrip('/')}/{name}{query}")


def parent(location: str) -> str:
    """The folder or URL prefix that holds `location`. That of a root or bucket is itself."""
    if not is_remote(location):
        return os.path.dirname(location)
    scheme, user, path, query = _split(reveal(location))
    return resolve(f"{scheme}{user}{path.rstrip('/').rsplit('/', 1)[0]}{query}")


def bare(location: str) -> str:
    """A location without the mark that stands for a URL's parameters, for matching names."""
    return location.partition("#")[0] if location in _whole_urls else location


def expand_braces(given: str | os.PathLike[str]) -> list[str]:
    """The locations that `a-{000..002}.tar` or `{a,b}.tar` stands for, in that order."""
    text = reveal(os.fspath(given))
    if "{" not in text or (not is_remote(text) and os.path.exists(resolve(text))):
        return [resolve(text)]
    if _count_names(text) > MAX_FILES:
        raise ValueError(f"{resolve(text)} names more than the limit of {MAX_FILES:,} files.")
    try:
        found = list(braceexpand(text, escape=False))
    except ValueError:
        raise ValueError(f"The braces in {resolve(text)} do not pair up.") from None
    return [resolve(each) for each in found]


def _count_names(pattern: str) -> int:
    """How many names braces stand for. `braceexpand` would make them all before the first."""

    def product(text: str) -> int:
        return math.prod(map(int, text.split("\0")[1::2]))

    def counted(braces: re.Match[str]) -> str:
        if not (ends := _RANGE.fullmatch(braces[1])):
            return f"\0{sum(map(product, braces[1].split(',')))}\0"
        first, last = (ord(end) if end.isalpha() else int(end) for end in ends.group(1, 2))
        return f"\0{abs(last - first) // (int(ends[3] or 1) or 1) + 1}\0"

    while _INNER_BRACES.search(pattern):
        pattern = _INNER_BRACES.sub(counted, pattern)
    return product(pattern)


def _split(url: str) -> tuple[str, ...]:
    """The scheme, the user with any password, the host with the path, and the query."""
    match = _WEB.match(url) or _STORE.match(url)
    assert match
    return match.groups("")
