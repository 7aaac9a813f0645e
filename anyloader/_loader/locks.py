"""A lock for objects that get pickled, copied and forked."""

import os
import threading
import weakref
from typing import Any


class Lock:
    """A reentrant lock. A pickled copy starts out free, and so does the copy in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _free_in_child() -> None:
    """Only the forking thread lives on in a child, so no other will release what it held."""
    for each in _locks:
        if each._lock.acquire(blocking=False):
            each._lock.release()
        else:
            each._lock = threading.RLock()


os.register_at_fork(after_in_child=_free_in_child)
