"""Getting a snapshot of the work to the nodes, where each keeps one copy for all its workers."""

import threading
from collections import defaultdict
from typing import Any

import numpy as np
import ray

from anyloader._workers.memory import Arena, SharedMapping
from anyloader._workers.ray.host import Link
from anyloader._workers.snapshot import Snapshot


class Parcel:
    """One of a snapshot's files, in Ray's object store.

    Attributes:
        links: For each node, where an actor that has the file lets the others open it.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.content: Any = ray.put(
            np.frombuffer(SharedMapping(arena.descriptor), np.uint8)[: arena.used]
        )
        self.links: dict[str, Link] = {}


class Parcels:
    """The parcels of a pool's latest snapshot.

    Attributes:
        locks: For each node, held while an actor there is given a snapshot.
    """

    def __init__(self) -> None:
        self._latest: list[Parcel] = []
        self.locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def of(self, snapshot: Snapshot) -> list[Parcel]:
        kept = {parcel.arena: parcel for parcel in self._latest}
        self._latest = [kept.get(arena) or Parcel(arena) for arena in snapshot.arenas]
        return self._latest
