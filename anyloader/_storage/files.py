"""Writing files so that a crash, or another process, never sees half of one."""

import errno
import fcntl
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

# A file changed twice within one tick of its filesystem's clock can keep its date.
TICK_SECONDS = 2.0
# Without `flock`, a lock is broken once its holder has given no sign of life for this long.
LEASE_SECONDS = 20.0
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}


def is_settled(date_ns: int) -> bool:
    """Whether a file of this date is sure to get another when it is next changed."""
    return abs(time.time() - date_ns / 1e9) > TICK_SECONDS


def cache_dir() -> Path:
    if chosen := os.environ.get("ANYLOADER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "anyloader")


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is whole and, if `durable`, on disk."""
    folder, slash, name = os.fspath(path).rpartition("/")
    partial = f"{folder}{slash}.{name}.{os.urandom(4).hex()}.partial"
    try:
        with open(partial, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


def lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file with `flock`. The result is False on a filesystem that has no locks."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Wait for an exclusive lock, which is free again if this process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with open(path, "ab") as file, ExitStack() as stack:
            if not lock(file.fileno()):
                stack.enter_context(_lease(path.with_name(f"{path.name}.lease")))
            try:  # The last holder removed its file, so we may have locked one without a name.
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


@contextmanager
def _lease(path: Path) -> Iterator[None]:
    """A lock for filesystems without `flock`: a file whose date its holder keeps changing."""
    seen, since = None, time.monotonic()
    while True:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
        with suppress(FileNotFoundError), open(path) as file:  # Opening makes NFS ask the server.
            if (date := os.fstat(file.fileno()).st_mtime_ns) != seen:
                seen, since = date, time.monotonic()
            elif time.monotonic() - since > LEASE_SECONDS:  # Its holder was killed.
                path.unlink()
        time.sleep(random.SystemRandom().uniform(0.01, 0.05))
    released = threading.Event()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 10):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=renew, name="anyloader lease", daemon=True).start()
    try:
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)
