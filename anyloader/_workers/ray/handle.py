"""The trainer's handle on a worker that runs on Ray.

A thread for each worker waits for its results and copies them into shared memory, while the
trainer goes on. It then replies through the channel, as a local worker's process would.
"""

import ctypes
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.exceptions import ActorUnavailableError, ObjectLostError, RayActorError, RayError
from ray.exceptions import OutOfMemoryError as KilledForMemory

from anyloader._core.errors import PipelineError
from anyloader._storage.local import check_unchanged
from anyloader._storage.locations import Stamp
from anyloader._workers import machine, pickling, transport
from anyloader._workers.handle import Worker, open_channel
from anyloader._workers.memory import Arena, OverLimit, address
from anyloader._workers.ray import software
from anyloader._workers.ray.files import Content, content
from anyloader._workers.ray.host import Died, Done, Host
from anyloader._workers.ray.parcels import Parcel
from anyloader._workers.ray.process import Question, Verdict
from anyloader._workers.snapshot import Load, Snapshot
from anyloader._workers.transport import Forget, Raised, Ready, Task
from anyloader._workers.work import NO_SAMPLE

if TYPE_CHECKING:
    from anyloader._workers.ray.launcher import RayLauncher

_LOST = (RayActorError, ActorUnavailableError, ObjectLostError, KilledForMemory)
_START_ATTEMPTS = 3


class _Ended(Exception):
    """The worker has died or was killed."""


class RayWorker(Worker):
    """One actor, and the thread that relays its answers.

    Attributes:
        node: The id of its node, once it has one.
        is_running: Whether it has started and not yet ended.
    """

    is_ready = False

    def __init__(self, number: int, launcher: "RayLauncher") -> None:
        ours, self._replies = open_channel()
        super().__init__(number, ours)
        self._launcher, self._connection = launcher, launcher.connection
        self.node, self.is_running = "", False
        self._actor: Any = None
        self._lock = threading.RLock()  # Held for each call to Ray, so that none follows `kill`.
        self._is_killed, self._cause = False, "it was stopped"
        self._pulse = (NO_SAMPLE, 0)
        self._turn = self._cancelled_below = 0
        self._forgotten: list[Forget] = []
        self._shared: list[str] = []  # Folders of which the actor is still to be told.
        self._used: Collection[str] = ()
        self._arenas: defaultdict[int, Arena] = defaultdict(Arena)
        self._steps: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._relay, name="anyloader relay", daemon=True)
        self._thread.start()

    def load(self, snapshot: Snapshot) -> None:
        self._used = snapshot.modules
        parcels = self._launcher.parcels.of(snapshot) if self._connection.is_alive else []
        self._steps.put(partial(self._deliver, self._next_turn(), snapshot.message[0], parcels))

    def send(self, message: Task | Forget) -> None:
        if isinstance(message, Forget):
            self._forgotten.append(message)
            self._steps.put(partial(self._arenas.pop, message.slot, None))
            return
        with self._lock:
            news, self._forgotten, self._shared = (self._forgotten, self._shared), [], []
        outcome = self._call(Host.run, self._next_turn(), message, *news)
        self._steps.put(partial(self._answer, message, outcome))

    def cancel_below(self, number: int) -> None:
        self._cancelled_below = max(self._cancelled_below, number)
        self._call(Host.cancel_below, number)

    def pulse(self) -> tuple[int, int]:
        if self.is_running:
            with suppress(TimeoutError, RayError, _Ended):  # A silent node counts as a stuck one.
                self._pulse = self._call(Host.pulse).result(1)
        return self._pulse

    def kill(self) -> None:
        with self._lock:
            self._is_killed, self.is_running = True, False
            self._drop_actor()
        self.channel.close()
        self._steps.put(None)

    def reap(self) -> str:
        if threading.current_thread() is not self._thread:  # The collector runs in any thread.
            self._thread.join(5)
        return self._cause

    def _next_turn(self) -> int:
        self._turn += 1
        return self._turn - 1

    def _drop_actor(self) -> None:
        with self._lock:
            if self._actor is not None and self._connection.is_alive:
                ray.kill(self._actor)
            self._actor = None

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._submit(lambda: self._actor.call.remote(method, *arguments))

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        """A thread that waited inside Ray would not survive a `ray.shutdown()`. A future does."""
        with self._lock:
            if not self._is_killed and self._connection.is_alive:
                return call().future()
        future: Future[Any] = Future()
        future.set_exception(_Ended())
        return future

    def _wait(self, future: Future[Any], meanwhile: Callable[[], bool] = lambda: False) -> Any:
        """The future's result, or None as soon as `meanwhile` returns True."""
        while True:
            with suppress(TimeoutError):
                future.exception(1)
                return future.result()
            if self._is_killed or not self._connection.is_alive:
                raise _Ended
            if meanwhile():
                return None

    # The rest runs in the thread.

    def _relay(self) -> None:
        try:
            self._start()
            while step := self._steps.get():
                step()
                del step  # It holds a result in Ray's object store.
        except Exception as error:
            self._end_with(error)
        finally:
            self.is_running = False
            self._arenas.clear()
            self._replies.close()  # Which the pool takes for a death.

    def _end_with(self, error: Exception) -> None:
        if not self._connection.is_alive:
            error = RuntimeError(
                "Ray was shut down while workers were running on it. Call ray.shutdown() only "
                "after the last batch."
            )
        if isinstance(error, _LOST):
            self._cause, self._pulse = "its actor or its node was lost", (NO_SAMPLE, 0)
        elif not isinstance(error, _Ended):
            with suppress(OSError):
                transport.send(self._replies, Raised(error))

    def _start(self) -> None:
        """Wait until Ray has placed the actor, check its node, and start the worker process."""
        began, failures, guest_on = time.monotonic(), 0, None

        def introduce() -> Any:
            self._drop_actor()
            self._actor = self._launcher.new_actor(guest_on)
            return self._actor.introduce.remote(machine.own_search_path())

        def moves() -> bool:
            nonlocal guest_on
            node = self._launcher.while_waiting(self.number, time.monotonic() - began)
            guest_on = node or guest_on
            return node is not None

        while True:
            try:
                if found := self._wait(self._submit(introduce), moves):
                    self.node, self.place, installed = found
                    software.check_installed(self.place, installed)
                    self._wait(self._submit(lambda: self._actor.start.remote(self.number)))
                    return
            except RayError as error:
                if (failures := failures + 1) == _START_ATTEMPTS:
                    where = f" on {self.place}" if self.place else ""
                    raise RuntimeError(f"Ray could not start a worker{where}: {error}") from None

    def _deliver(self, turn: int, message: Load, parcels: list[Parcel]) -> None:
        with self._launcher.parcels.locks[self.node]:
            links = [parcel.links.get(self.node) for parcel in parcels]
            contents = [parcel.content for parcel in parcels]
            links = self._wait(self._call(Host.load, turn, message, links, *contents))
            for parcel, link in zip(parcels, links, strict=True):
                parcel.links[self.node] = link
        if not turn:
            self.is_running = True
            transport.send(self._replies, Ready())

    def _answer(self, task: Task, future: Future[Any]) -> None:
        while isinstance(outcome := self._wait(future), Question):
            future = self._call(Host.answer, Verdict(self._is_faithful(*outcome)))
        if isinstance(outcome, Died):
            self.is_running = False
            self._cause, self._pulse = outcome
            raise _Ended
        self._check(outcome)
        arena = self._arenas[task.slot]
        transport.answer(self._replies, task, arena, partial(self._take_in, task, outcome, arena))

    def _take_in(self, task: Task, done: Done, arena: Arena) -> pickling.Extents | None:
        """Write a result into `arena`. Ray's own memory is read-only, and too scarce to lend."""
        extents, memory, finish = done.reply.extents, done.memory, self._launcher.finish
        if extents is None:
            arena.needed = done.reply.needed
            raise OverLimit
        if task.number < self._cancelled_below:
            return None
        if finish is None:
            arena.empty(memory.shape, memory.dtype)[:] = memory
            return extents
        # Nothing writes to this view. But pickle would keep the arrays of a read-only one so.
        view = np.asarray(memoryview((ctypes.c_uint8 * len(memory)).from_address(address(memory))))
        try:
            value = pickling.load(view, extents)
            value = value if isinstance(value, Raised) else finish(value, arena.empty)
            return pickling.dump(value, arena)
        except Exception as error:
            return pickling.dump(Raised(error), arena)

    def _check(self, done: Done) -> None:
        """Raise if the result was made from other code or other files than the trainer's."""
        if done.seen.modules:
            own_code = software.modules_to_compare(self.place, done.seen.modules, self._used)
            theirs = self._ask(list(own_code), False)() if own_code else []
            for file, found in zip(own_code.values(), theirs, strict=True):
                if (ours := content(file, False)).size is not None and ours != found:
                    raise PipelineError(
                        f"{file} is another file on {self.place}. {software.SHIP_MODULES}"
                    )
        if done.seen.missing:
            raise PipelineError(
                f"The pipeline needs the module {done.seen.missing}, which {self.place} lacks. "
                f"{software.SHIP_MODULES}"
            )
        if done.opened.files:
            shared = set(self._launcher.files.shared(done.opened))
            with self._lock:
                self._shared += shared
            folders = done.opened.files.items()
            self._compare({path: done.seen.files[path] for path, at in folders if at not in shared})

    def _is_faithful(self, path: str, version: tuple[int, ...]) -> bool:
        """Whether the trainer's file is still at `version`. Raises if the node's is another."""
        stamp = version if isinstance(version, Stamp) else Stamp(version[0], 0, version[-1])
        try:
            check_unchanged(path, os.stat(path), stamp)
        except (OSError, PipelineError):
            return False
        self._compare({path: True}, afresh=[path])
        return True

    def _compare(self, files: Mapping[str, bool], afresh: Collection[str] = ()) -> None:
        own = self._launcher.files
        own.compare(self.place, files, partial(self._ask, only_size=own.only_size), afresh)

    def _ask(self, paths: list[str], only_size: bool) -> Callable[[], list[Content]]:
        return partial(self._wait, self._call(Host.contents, paths, only_size))
