"""The one retry policy, and errors that show no credentials.

Only the thread that needs some bytes retries. Downloads that run ahead make one attempt, and the
stores switch off their libraries' own retries.
"""

import logging
import math
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from anyloader._core.errors import PipelineError, is_passing

# The pause before each new attempt at a read that met a passing fault, in seconds.
RETRY_PAUSES = (0.05, 0.2, 1, 3, 10, 20)
RETRY_SECONDS = 35

_T = TypeVar("_T")
_GAVE_UP = "It was tried again for half a minute."
_URL = re.compile(r"\w+://\S+")
# In the name of an error, or in the code that S3 gives with status 400.
_NO_CREDENTIALS = re.compile("Credential|ExpiredToken|InvalidToken|TokenRefresh")
_jitter = random.Random()  # Not the global one, which users' transforms draw from.


class _Thread(threading.local):
    retries = True


_thread = _Thread()
logger = logging.getLogger("anyloader")


class AccessError(PipelineError, PermissionError):
    """The store refuses us. No sample is at fault, so `on_error` does not cover it up."""


def changed(location: str) -> PipelineError:
    return PipelineError(
        f"{location} was changed or removed after the dataset was opened. Open it again, and "
        "leave the files as they are during a run."
    )


def retrying(read: Callable[..., _T], *arguments: Any) -> _T:
    """`read(*arguments)`, tried again after each of `RETRY_PAUSES` while its fault may pass.

    No attempt starts later than `RETRY_SECONDS` after the first fault, however long each takes.
    Calls may nest. A fault that an inner call gave up on is not tried again by an outer one.
    """
    pauses, deadline = iter(RETRY_PAUSES), math.inf
    while True:
        try:
            return read(*arguments)
        except Exception as error:
            gave_up = _GAVE_UP in vars(error).get("__notes__", ())
            if gave_up or not is_passing(error) or not _thread.retries:
                raise
            deadline = min(deadline, time.monotonic() + RETRY_SECONDS)
            if (pause := next(pauses, None)) is None or (left := deadline - time.monotonic()) < 0:
                error.add_note(_GAVE_UP)
                raise
            if pause >= 1:
                logger.warning("%s Trying again.", error)
        time.sleep(min(pause * _jitter.uniform(0.75, 1.25), left))


@contextmanager
def without_retries() -> Iterator[None]:
    """A block for work that runs ahead, in which this thread's reads make only one attempt."""
    before, _thread.retries = _thread.retries, False
    try:
        yield
    finally:
        _thread.retries = before


def attempt(location: str, request: Callable[..., _T], *arguments: Any) -> _T:
    """One `request(*arguments)`. A fault that may pass is a ConnectionError or a TimeoutError."""
    try:
        return request(*arguments)
    except (PipelineError, ImportError, MemoryError):
        raise
    except Exception as error:
        problem = _translate(location, error)
    # Raised out here, it has no link to the library's own error, which may hold the URL.
    raise problem


def with_retries(location: str, request: Callable[[], _T]) -> _T:
    """`attempt`, until it succeeds or `retrying` gives up."""
    return retrying(attempt, location, request)


def _translate(location: str, error: Exception) -> Exception:
    chain = list(_causes(error))
    # aiohttp gives an answer that broke off the status 400 itself.
    broken = any(type(each).__module__ == "aiohttp.http_exceptions" for each in chain)
    status = None if broken else next(filter(None, map(_status, chain)), None)
    name = type(error).__name__
    if status == 404 or (not status and isinstance(error, FileNotFoundError)):
        return FileNotFoundError(f"{location} names no file.")
    code = next(filter(None, map(_code, chain)), "")
    if isinstance(error, OSError) and str(error).startswith(
        "Forbidden"
    ):  # This is how gcsfs says it.
        status = 403
    refused = isinstance(error, PermissionError) or _NO_CREDENTIALS.search(f"{name} {code}")
    if status in (401, 403) or refused:
        return AccessError(
            f"{location}: access was refused ({code or status or name}). Check that the "
            "credentials are set, have not expired, and allow reading it."
        )
    if status:  # A store's own words may quote the key or the signature.
        if status in (408, 429) or status >= 500 or code == "RequestTimeout":
            return ConnectionError(f"{location}: the server answered {status}.")
        return PipelineError(f"{location}: the server answered {status}. Check the URL.")
    if any(isinstance(each, ssl.SSLCertVerificationError) for each in chain):
        return PipelineError(
            f"{location}: the server's certificate is not trusted. Set SSL_CERT_FILE to the file "
            "of the authority that signed it."
        )
    if isinstance(error, ValueError | TypeError | NotImplementedError):
        return PipelineError(f"{location} cannot be read: {name}. Check the URL.")
    kind = TimeoutError if "Timeout" in name else ConnectionError
    detail = _URL.sub("the URL", str(error)) if isinstance(error, OSError) else ""
    return kind(f"{location}: the connection failed ({f'{name} {detail}'.strip():.200}).")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: Any) -> int | None:
    """The HTTP status in an error of aiohttp, gcsfs, botocore or huggingface_hub."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None)
    status = status or getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None


def _code(error: Any) -> str:
    """The word by which S3 names a fault, in an error of botocore."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return code if isinstance(code, str) and code.isalpha() else ""
