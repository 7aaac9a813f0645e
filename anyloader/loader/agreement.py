"""Checks that the processes of a job load the same run, through a store and with no collective.

The first process to make a statement leaves it under a key, and each later one compares its own.
So a process does a few small requests for each pass, however many others there are, and one that
loads alone is held up only once and briefly.
"""

import json
import time
import traceback
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Protocol

from anyloader.sampler.plan import Cursor

# How long a loader's first statements wait for the other processes. Later answers still count.
PATIENCE_SECONDS = 3.0
# Added to a statement's count of processes by the first that differs. JAX counts in int32.
_DISPUTED = 1 << 30
_REMEDY = (
    "Give every process the same dataset and arguments, and call set_epoch and load_state_dict "
    "on all of them alike. The loader deals each its own rows and draws, so do not add the rank "
    "to the seed. A loader that is not shared between processes takes shard=False."
)

_made_at: Counter[str] = Counter()


class Peers(Protocol):
    """The processes that share a loader, and their store."""

    name: str  # Of this process, such as "rank 1".
    count: int
    store_ended: tuple[type[Exception], ...]  # What it raises once its process has finished.

    def first(self, key: str, value: str) -> str:
        """The value under `key`, which is `value` unless there was one."""

    def add(self, key: str, amount: int) -> int: ...

    def collectives(self) -> int:
        """How many collectives the job has begun, or always 0 if that is not known."""


class Agreement:
    """One loader's side of the check."""

    def __init__(self) -> None:
        # Loaders are matched by where the program made them, since one process may make more.
        outside = (
            f"{frame.f_code.co_name}:{line}"
            for frame, line in traceback.walk_stack(None)
            if not frame.f_globals.get("__name__", "").startswith("anyloader.")
        )
        site = ",".join(islice(outside, 3))
        _made_at[site] += 1
        self._key = f"{site}/{_made_at[site]}"
        self._settings_stated = False
        self._patient = True
        self._starts = 0
        self._last_start: Cursor | None = None
        self._began: tuple[Cursor, int] | None = None  # The newest pass, and the collectives then.
        self._unanswered: deque[str] = deque(maxlen=4)

    def check(
        self, peers: Peers, settings: Mapping[str, Any], start: Cursor, step: int, is_last: bool
    ) -> None:
        """Before `step` of a pass from `start`: raise if a difference has come to light."""
        with suppress(*peers.store_ended):
            if not step:
                self._began = start, peers.collectives()
            if not self._settings_stated:
                self._settings_stated = True
                self._state(peers, "settings", settings, wait=True)
            # Not at the first step: one process alone may peek.
            if (step == 1 or is_last) and start != self._last_start:
                self._last_start, self._starts = start, self._starts + 1
                self._state(peers, f"pass {self._starts}", start._asdict(), self._starts == 1)
            # Passes that hold the same collective belong together, whatever came before them.
            if self._began and self._began[1] != peers.collectives():
                (began, collectives), self._began = self._began, None
                self._state(peers, f"after {collectives}", began._asdict(), wait=False)
            for key in list(self._unanswered):
                if self._is_answered(peers, key):
                    self._unanswered.remove(key)

    def _state(self, peers: Peers, topic: str, facts: Mapping[str, Any], wait: bool) -> None:
        key, mine = f"{self._key}/{topic}", json.dumps([peers.name, facts])
        (_, ours), (other, theirs) = json.loads(mine), json.loads(peers.first(key, mine))
        differences = "; ".join(
            f"{name} is {theirs.get(name)!r} on {other} and {ours.get(name)!r} on {peers.name}"
            for name in theirs | ours
            if theirs.get(name) != ours.get(name)
        )
        if not differences:
            peers.add(f"{key}/count", 1)
        elif peers.first(f"{key}/differences", differences) == differences:
            peers.add(f"{key}/count", _DISPUTED)
        self._unanswered.append(key)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while wait and self._patient and not self._is_answered(peers, key):
            time.sleep(0.02)
            self._patient = time.monotonic() < deadline

    def _is_answered(self, peers: Peers, key: str) -> bool:
        count = peers.add(f"{key}/count", 0)
        if count >= _DISPUTED:
            differences = peers.first(f"{key}/differences", "?")
            raise ValueError(f"The processes disagree on what to load: {differences}. {_REMEDY}")
        return count >= peers.count
