"""Threads that wait for a network. Unlike an executor's, they never hold up the process's exit."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")


class Threads:
    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def submit(self, function: Callable[..., _T], *arguments: Any) -> Future[_T]:
        future: Future[_T] = Future()
        self._queue.put((future, function, arguments))
        if self._started < self._most and not self._idle.acquire(blocking=False):
            self._started += 1
            threading.Thread(target=self._serve, name="anyloader download", daemon=True).start()
        return future

    def map(self, function: Callable[[Any], _T], items: Iterable[Any]) -> list[_T]:
        """After an error, or Ctrl-C, the calls that have not begun are left out."""
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _reset(self) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._idle, self._started = threading.Semaphore(0), 0

    def _serve(self) -> None:
        while True:
            _run(*self._queue.get())
            self._idle.release()


def _run(future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
