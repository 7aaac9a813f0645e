"""Exceptions, and the checks and hints that several modules share."""

import difflib
import errno
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

OnError = Literal["raise", "replace", "mask"]

_REMEDY = (
    ' Repair or remove it, or give the loader on_error="replace" (training) or on_error="mask" '
    "(evaluation)."
)
_PASSING = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
}
_EXHAUSTED = {errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}


class BadSampleError(ValueError):
    """One sample cannot be read. The message names the file, the record and the remedy.

    Raise it in a source of your own. A loader's `on_error` decides whether the run then stops.

    Examples:
        >>> try:
        ...     al.open_image(b"no image", "notes.jpg")
        ... except al.BadSampleError as error:
        ...     "notes.jpg" in str(error)
        True
    """


class PipelineError(ValueError):
    """The pipeline itself is wrong. It always stops the run, whatever a loader's `on_error` is.

    Examples:
        >>> T.Compose([T.ChannelsFirst(), T.Resize(8)])(image)
        Traceback (most recent call last):
        anyloader._core.errors.PipelineError: Resize(...) needs channels last...
    """


class Origin:
    """Names a file or a record, but makes the text only when an error message needs it.

    `str(Origin(source.locate, 7))` is `source.locate(7)`. Readers make one for every image, and
    formatting each name at once would slow them down.
    """

    __slots__ = ("_arguments", "_describe")

    def __init__(self, describe: Callable[..., str], *arguments: object) -> None:
        self._describe, self._arguments = describe, arguments

    def __str__(self) -> str:
        return self._describe(*self._arguments)


def bad_sample(origin: object, problem: object) -> BadSampleError:
    """The error for an unreadable sample at `origin`, a file or a record of one."""
    return BadSampleError(f"{origin}: {str(problem).rstrip('.')}.{_REMEDY}")


def is_passing(error: BaseException) -> bool:
    """Whether the error is transient, so that the same read may succeed in a moment."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING


def is_mistake(error: BaseException) -> bool:
    """Whether the error points to a mistake in the code, such as a wrong name, and not to the data.

    An error about None does not count, since that is how `cv2.imread` and JSON report missing data.
    """
    if isinstance(error, AttributeError | TypeError):
        return "NoneType" not in str(error)
    return isinstance(error, KeyError | NameError | NotImplementedError | StopIteration)


def is_samples_fault(error: BaseException) -> bool:
    """Whether `on_error` applies. Trouble with the machine or the pipeline is always raised."""
    if (
        is_mistake(error)
        or is_passing(error)
        or isinstance(error, PipelineError | MemoryError | ImportError)
    ):
        return False
    return not (isinstance(error, OSError) and error.errno in _EXHAUSTED)


def cause_of(error: Exception) -> str:
    """What went wrong with a sample, without the advice that is meant for a loader's user."""
    if isinstance(error, BadSampleError):
        return str(error).replace(_REMEDY, "")
    return f"{type(error).__name__}: {error}"


def change_remedy(error: Exception, remedy: str) -> None:
    """Replace the advice that is meant for a loader's user, where no loader is at work."""
    if isinstance(error, BadSampleError):
        error.args = (str(error).replace(_REMEDY, f" {remedy}"),)


def printable(text: str) -> str:
    """`text` with control characters written out, so that a terminal or a page only shows it."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with anyloader's {extra!r} extra. In the anyloader checkout, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest of the `known` names, and lists them."""
    names = [str(each) for each in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"There are: {listed}."


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in (choices := list(choices)):
        raise ValueError(f"{name}={value!r} is unknown. {suggest(value, choices)}")


def check_integer(name: str, value: Any, least: int = 0) -> int:
    """`value` as a plain int, if it is a whole number from `least` up."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return operator.index(value)


def check_range(name: str, bounds: Sequence[float], least: float = 0) -> None:
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1]:
        raise ValueError(f"{name} must be (low, high) with {least} <= low <= high, not {bounds}.")


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p!r}.")
