"""The interface between a pool and its workers. local.py and ray/ are its two implementations."""

import os
import socket
import weakref
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from anyloader._workers import transport
from anyloader._workers.memory import SharedMapping
from anyloader._workers.snapshot import Snapshot
from anyloader._workers.transport import Forget, Raised, Ready, Reply, Task


class SlotMemory(SharedMapping):
    """The trainer's view of a slot. An adapter may tie resources to it through `attached`."""

    attached: Any = None

    def __del__(self) -> None:
        self.attached = None  # Released first, while the memory is still mapped.


_channels: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_channels() -> None:
    """Workers end when the trainer's side closes, which a forked child must not put off."""
    for channel in _channels:
        channel.close()


os.register_at_fork(after_in_child=_close_channels)


def open_channel() -> tuple[socket.socket, socket.socket]:
    """The trainer's end of a new channel, and the other end."""
    ours, theirs = socket.socketpair()
    ours.settimeout(None)  # Whatever socket.setdefaulttimeout says.
    theirs.settimeout(None)
    _channels.add(ours)
    return ours, theirs


class Worker(ABC):
    """The trainer's handle on one worker, which answers its tasks in the order that it got them.

    Wherever the worker runs, its answers come through `channel`, and its results lie in shared
    memory on this machine.

    Attributes:
        is_ready: Whether it can be given tasks. If not, it will send `Ready`.
        place: For messages, such as "the Ray node 10.0.0.7". It is empty for a local process.
        queue: The pool's tickets for the tasks that it has not answered, oldest first.
        mappings: The memory of each of its slots, by number.
    """

    is_ready = True
    place = ""

    def __init__(self, number: int, channel: socket.socket) -> None:
        self.number, self.channel = number, channel
        self.queue: deque[Any] = deque()
        self.mappings: dict[int, SlotMemory] = {}

    @property
    def is_alive(self) -> bool:
        return self.channel.fileno() >= 0

    def receive(self) -> Reply | Ready | Raised:
        """Its next message. `Raised` means that the pool cannot go on. EOFError means it died."""
        message, descriptors = transport.receive(self.channel)
        for descriptor in descriptors:
            try:
                self.mappings[message.slot] = SlotMemory(descriptor)
            finally:
                os.close(descriptor)
        return message

    @abstractmethod
    def load(self, snapshot: Snapshot) -> None:
        """Give it the work for all later tasks."""

    @abstractmethod
    def send(self, message: Task | Forget) -> None:
        """Pass on a message. If the worker is dead, that shows in `receive`, not here."""

    @abstractmethod
    def cancel_below(self, number: int) -> None:
        """Let it give up the tasks with lower numbers. It still answers them."""

    @abstractmethod
    def pulse(self) -> tuple[int, int]:
        """The sample that it is on or died on, and its heartbeats since it was given the work."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker and any process that it started. Results that it made stay good."""

    @abstractmethod
    def reap(self) -> str:
        """After `kill`: wait for the worker, and say how it ended."""


class Launcher(ABC):
    """Starts the workers of one pool.

    Attributes:
        count: How many workers the pool should have.
        is_remote: Whether they may be on other machines.
    """

    count: int
    is_remote = False

    @abstractmethod
    def start(self, number: int) -> Worker:
        """A new worker, without waiting for it."""

    def close(self) -> None:  # noqa: B027
        """Called once all of its workers have ended."""
