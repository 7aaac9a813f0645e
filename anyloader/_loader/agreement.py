"""Checks that the processes of a job load the same run, through a store and with no collective.

A process may make loaders that the others do not, so loaders cannot be matched by counting them.
Passes are matched by what they load instead. The first process, the leader, lists each of its
passes in the store, and the others tick off those that they run too. A process that is running a
pass which the leader has not listed, while the leader is running one that it has not run, objects.
If the leader hears that before its pass ends, both raise.

So a process makes a few small requests for each pass, however many others there are, and one that
loads alone is held up only once and briefly.
"""

import itertools
import json
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from anyloader.sampler._plan import Cursor

# How long a loader's first pass waits for the other processes. Later answers still count.
PATIENCE_SECONDS = 3.0
# Added to a statement's count of processes once a difference is certain. JAX counts in int32.
_DISPUTED = 1 << 30
# How many passes one process may be ahead of another, or run alone, and still be matched.
_REMEMBERED = 64
_REMEDY = (
    "Give every process the same dataset and arguments, and call set_epoch and load_state_dict "
    "on all of them alike. The loader deals each its own rows and draws, so do not add the rank "
    "to the seed. A loader that is not shared between processes takes shard=False."
)


class Peers(Protocol):
    """The processes that share a loader, and their store."""

    name: str  # Of this process, such as "rank 1".
    count: int
    leads: bool  # True for exactly one of the processes.
    store_ended: tuple[type[Exception], ...]  # What it raises once its process has finished.

    def first(self, key: str, value: str) -> str:
        """The value under `key`, which is `value` unless there was one."""

    def add(self, key: str, amount: int) -> int: ...

    def collectives(self) -> int:
        """How many collectives the job has begun, or always 0 if that is not known."""


@dataclass(eq=False)
class _Statement:
    """What one pass of one process loads."""

    process: str
    loader: int  # Tells a process's loaders apart.
    facts: dict[str, Any]
    key: str | None = None  # Of the leader's entry, once it is known to be this pass.

    def differences(self, other: "_Statement") -> str:
        return "; ".join(
            f"{name} is {other.facts.get(name)!r} on {other.process} and "
            f"{self.facts.get(name)!r} on {self.process}"
            for name in other.facts | self.facts
            if other.facts.get(name) != self.facts.get(name)
        )


@dataclass
class _Ledger:
    """What this process knows of one group's passes, over all of its loaders."""

    read: int = 0  # Entries of the leader's list.
    own: deque[_Statement] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))  # Unmatched.
    leaders: deque[_Statement] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    partners: dict[int, int] = field(default_factory=dict)  # The leader's loader for each own one.

    def match(self, peers: Peers) -> None:
        """Read the leader's new entries, and tick off those that this process has run too."""
        for number in range(self.read + 1, peers.add("listed", 0) + 1):
            key, self.read = f"pass {number}", number
            self.leaders.append(_Statement(**json.loads(peers.first(key, "{}")) | {"key": key}))
        for own in list(self.own):
            if same := next((each for each in self.leaders if each.facts == own.facts), None):
                self.own.remove(own)
                self.leaders.remove(same)
                own.key, self.partners[own.loader] = same.key, same.loader
                peers.add(f"{same.key}/count", 1)

    def rival_of(self, own: _Statement) -> _Statement | None:
        """The leader's newest unmatched pass, if that should have been the same as `own`."""
        if not self.leaders:
            return None
        rival = self.leaders[-1]
        if own.loader in self.partners or rival.loader in self.partners.values():
            return rival if self.partners.get(own.loader) == rival.loader else None
        # Other data that is also read in another way is another loader, such as a preview's.
        differs = {name for name, value in own.facts.items() if rival.facts.get(name) != value}
        is_other = differs & {"dataset", "samples"} and differs & {"order", "the global batch size"}
        return None if is_other else rival


_ledgers: defaultdict[str, _Ledger] = defaultdict(_Ledger)
_loader_numbers = itertools.count()


class Agreement:
    """One loader's side of the check."""

    def __init__(self) -> None:
        self._number = next(_loader_numbers)
        self._job = ""  # Names the store. It is set by the first pass.
        self._open: _Statement | None = None  # The newest pass, until all have run it.
        self._objected: _Statement | None = None
        self._began: tuple[Cursor, int] | None = None  # The newest pass, and the collectives then.
        self._after: str | None = None  # The key under which that was compared.

    def check(
        self, peers: Peers, settings: Mapping[str, Any], start: Cursor, step: int, is_last: bool
    ) -> None:
        """Before `step` of a pass from `start`: raise if a difference has come to light."""
        with suppress(*peers.store_ended):
            if not step:
                self._began, self._open = (start, peers.collectives()), None
            # Not at the first of several steps, since one process alone may peek.
            if step == 1 or (is_last and not step):
                is_first = not self._job
                self._state(peers, settings, start)
                deadline = time.monotonic() + PATIENCE_SECONDS
                while is_first and not self._is_settled(peers) and time.monotonic() < deadline:
                    time.sleep(0.02)
            self._is_settled(peers)
            if step:
                self._compare_starts(peers)

    def _state(self, peers: Peers, settings: Mapping[str, Any], start: Cursor) -> None:
        # A program may end its process group and start another, with a new store.
        self._job = peers.first("job", uuid.uuid4().hex)
        facts = json.loads(json.dumps({**settings, **start._asdict()}))
        self._open = own = _Statement(peers.name, self._number, facts)
        self._objected = None
        if not peers.leads:
            _ledgers[self._job].own.append(own)
            return
        own.key = f"pass {peers.add('listed', 0) + 1}"
        peers.first(own.key, json.dumps(vars(own)))
        peers.add(f"{own.key}/count", 1)
        peers.add("listed", 1)

    def _is_settled(self, peers: Peers) -> bool:
        """Whether every process has run the newest pass. Raises if one runs another instead."""
        if (own := self._open) is None:
            return True
        if own.key is None:
            self._follow(peers, own)
        elif peers.leads and peers.add(f"{own.key}/objections", 0):
            self._open = None
            peers.add(f"{own.key}/count", _DISPUTED)
        if own.key is not None and _count(peers, own.key) >= peers.count:
            self._open = None
        return self._open is None

    def _follow(self, peers: Peers, own: _Statement) -> None:
        ledger = _ledgers[self._job]
        ledger.match(peers)
        if own.key is not None:
            return
        if (rival := self._objected) is not None:
            try:
                _count(peers, str(rival.key))
            except ValueError:
                self._open = None
                for statements, disputed in ((ledger.own, own), (ledger.leaders, rival)):
                    if disputed in statements:
                        statements.remove(disputed)
                raise
        if (rival := ledger.rival_of(own)) is not None and rival is not self._objected:
            self._objected = rival
            peers.first(f"{rival.key}/differences", own.differences(rival))
            peers.add(f"{rival.key}/objections", 1)

    def _compare_starts(self, peers: Peers) -> None:
        """Passes that hold the same collective belong together, whatever came before them."""
        name = self._number if peers.leads else _ledgers[self._job].partners.get(self._number)
        if name is not None and self._began and self._began[1] != peers.collectives():
            (start, collectives), self._began = self._began, None
            self._after = key = f"loader {name}/after {collectives}"
            own = _Statement(peers.name, self._number, start._asdict())
            first = _Statement(**json.loads(peers.first(key, json.dumps(vars(own)))))
            if not (differences := own.differences(first)):
                peers.add(f"{key}/count", 1)
            elif peers.first(f"{key}/differences", differences) == differences:
                peers.add(f"{key}/count", _DISPUTED)
        if self._after and _count(peers, self._after) >= peers.count:
            self._after = None


def _count(peers: Peers, key: str) -> int:
    """How many processes have made the statement under `key`. Raises if it is disputed."""
    if (count := peers.add(f"{key}/count", 0)) >= _DISPUTED:
        differences = peers.first(f"{key}/differences", "?")
        raise ValueError(f"The processes disagree on what to load: {differences}. {_REMEDY}")
    return count
