"""What an actor does: start a worker process on its node, and pass messages to and from it."""

import asyncio
import fcntl
import os
import signal
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import numpy as np

from anyloader._workers.local import LocalWorker
from anyloader._workers.memory import anonymous_file
from anyloader._workers.ray import files
from anyloader._workers.ray.process import Question, Seen, Verdict
from anyloader._workers.snapshot import Load
from anyloader._workers.transport import Forget, Reply, Task


class Done(NamedTuple):
    """The answer to a task."""

    reply: Reply
    memory: np.ndarray  # The bytes of the slot that the reply's extents refer to.
    seen: Seen
    opened: files.Opened


class Died(NamedTuple):
    cause: str
    pulse: tuple[int, int]


Outcome = Done | Question | Died
# Where another process of the node can open a file of this one, and the inode that it must find.
Link = tuple[str, int]


class Host:
    """Ray may start calls in any order, so those that must keep theirs come with a `turn`."""

    def __init__(self, number: int) -> None:
        theirs, self._lifeline = os.pipe()
        self._worker = LocalWorker(number, "anyloader._workers.ray.process", [theirs])
        if sys.platform == "linux":
            # The kernel then kills the worker's processes when this one ends, however that comes.
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self._worker.process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        os.close(theirs)
        self._turn, self._turned = 0, asyncio.Condition()
        # By the count of the tasks that came before the one that they belong to.
        self._outcomes: defaultdict[int, asyncio.Queue[Outcome]] = defaultdict(asyncio.Queue)
        self._sent = self._answered = 0
        self._death: Died | None = None
        self._seen, self._files = Seen({}, {}), files.NodeFiles()
        self._snapshot: list[int] = []
        asyncio.get_running_loop().add_reader(self._worker.channel, self._receive)

    async def load(
        self, turn: int, message: Load, links: Sequence[Link | None], *contents: np.ndarray
    ) -> list[Link]:
        """Hand the worker a snapshot. The workers of one node share its files, through `links`."""
        async with self._in_turn(turn):
            earlier, pairs = self._snapshot, zip(links, contents, strict=True)
            self._snapshot = [_shared_file(link, content) for link, content in pairs]
            self._worker.send(message, self._snapshot)
            for descriptor in earlier:
                os.close(descriptor)
        return [(f"/proc/{os.getpid()}/fd/{n}", os.fstat(n).st_ino) for n in self._snapshot]

    async def run(
        self, turn: int, task: Task, forgotten: Sequence[Forget], shared: Sequence[str]
    ) -> Outcome:
        """Run a task. The other arguments are news that did not need a call of their own."""
        self._files.shared.update(shared)
        async with self._in_turn(turn):
            for each in forgotten:
                self._worker.mappings.pop(each.slot, None)
                self._worker.send(each)
            self._worker.send(task)
            count, self._sent = self._sent, self._sent + 1
        return await self._outcome(count)

    async def answer(self, verdict: Verdict) -> Outcome:
        """Go on with the task whose outcome was a `Question`."""
        self._worker.send(verdict)
        return await self._outcome(self._answered)

    async def cancel_below(self, number: int) -> None:
        self._worker.cancel_below(number)

    async def pulse(self) -> tuple[int, int]:
        return self._worker.pulse()

    async def contents(self, paths: Sequence[str], only_size: bool) -> list[files.Content]:
        return await asyncio.to_thread(lambda: [files.content(each, only_size) for each in paths])

    @asynccontextmanager
    async def _in_turn(self, turn: int) -> AsyncIterator[None]:
        async with self._turned:
            await self._turned.wait_for(lambda: self._turn == turn)
            yield
            self._turn += 1
            self._turned.notify_all()

    async def _outcome(self, count: int) -> Outcome:
        if self._death and self._outcomes[count].empty():
            return self._death
        if isinstance(outcome := await self._outcomes[count].get(), Done):
            del self._outcomes[count]
        return outcome

    def _receive(self) -> None:
        worker = self._worker
        try:
            message: object = worker.receive()
        except EOFError:
            asyncio.get_running_loop().remove_reader(worker.channel)
            worker.kill()
            self._death = Died(worker.reap(), worker.pulse())
            for waiting in self._outcomes.values():
                waiting.put_nowait(self._death)
            return
        if isinstance(message, Seen):
            self._seen = message
        elif isinstance(message, Question):
            self._outcomes[self._answered].put_nowait(message)
        elif isinstance(message, Reply):
            mapping = worker.mappings[message.slot] if message.extents else b""
            memory = np.frombuffer(mapping, np.uint8)[: message.used]
            seen, self._seen = self._seen, Seen({}, {})
            done = Done(message, memory, seen, self._files.sort_out(seen.files))
            self._outcomes[self._answered].put_nowait(done)
            self._answered += 1


def _shared_file(link: Link | None, content: np.ndarray) -> int:
    """A descriptor of a file with this content: another actor's if it is still there."""
    if link:
        with suppress(OSError):
            descriptor = os.open(link[0], os.O_RDONLY | os.O_NONBLOCK)
            if (status := os.fstat(descriptor)).st_ino == link[1] and status.st_size == len(
                content
            ):
                return descriptor
            os.close(descriptor)
    with open(descriptor := anonymous_file(), "wb", closefd=False) as file:
        file.write(content.data)
    return descriptor
