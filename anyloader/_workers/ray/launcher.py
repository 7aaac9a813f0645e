"""Starting the actors of one pool, and finding them a place on a cluster that is full."""

import atexit
import logging
import threading
import time
import weakref
from collections import Counter
from functools import cache
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from anyloader._workers.handle import Launcher
from anyloader._workers.options import RayWorkers
from anyloader._workers.ray import bootstrap, cluster
from anyloader._workers.ray.files import TrainerFiles
from anyloader._workers.ray.handle import RayWorker
from anyloader._workers.ray.parcels import Parcels
from anyloader._workers.work import Finish

# How long a pool waits for room before it warns, and before it runs one worker without any.
_PATIENCE_SECONDS = 10
# Ray's settings for the size up to which a result travels in the call's reply, and not through two
# nodes' object stores. That takes a sixth less CPU for a batch of images. Above 32 MiB, malloc
# would map fresh memory for each copy of the reply, which costs more than is saved.
_IN_REPLY = dict.fromkeys(
    ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"), str(24 << 20)
)

logger = logging.getLogger("anyloader")

_open: "weakref.WeakSet[RayLauncher]" = weakref.WeakSet()
_placing = threading.RLock()


@cache
def _actor_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(bootstrap)
    return ray.remote(bootstrap.AnyloaderWorker)


class RayLauncher(Launcher):
    """Asks Ray for an actor for each worker. One that finds no room waits, and joins in later.

    Args:
        options: What the user asked for.
        finish: What each result passes through as it arrives.
    """

    is_remote = True

    def __init__(self, options: RayWorkers, finish: Finish | None) -> None:
        self.options, self.count, self.finish = options, options.count, finish
        self.files, self.parcels = TrainerFiles(options.trust_copies), Parcels()
        self.connection = cluster.connect(options)
        # A cluster that was started for these workers has no one else to keep off its cores.
        needs = {"CPU": options.num_cpus, **(options.resources or {})}
        self._needs = {} if self.connection.is_local else {k: v for k, v in needs.items() if v}
        self._workers: dict[int, RayWorker] = {}
        self._guests: dict[int, str] = {}  # The nodes of the workers that reserve nothing.
        self._last_running = time.monotonic()
        self._free: tuple[float, dict[str, float]] = (0.0, {})
        self._has_warned = False
        with _placing:
            _open.add(self)

    def start(self, number: int) -> RayWorker:
        with _placing:
            self._guests.pop(number, None)
            self._last_running = time.monotonic()  # The pool is new, or a worker has just died.
            self._workers[number] = worker = RayWorker(number, self)
        return worker

    def close(self) -> None:
        with _placing:
            if self not in _open:
                return
            _open.discard(self)
            workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.reap()
        self.parcels = Parcels()
        self.connection.release()

    def new_actor(self, guest_on: str | None = None) -> Any:
        """An actor that reserves what the options say, or else nothing on the node `guest_on`."""
        resources = {} if guest_on else dict(self._needs)
        # Naming a strategy also keeps it out of the placement group of a Ray Train worker, which
        # captures its children and has no room for them.
        strategy = NodeAffinitySchedulingStrategy(guest_on, soft=True) if guest_on else "SPREAD"
        options: dict[str, Any] = {"num_cpus": resources.pop("CPU", 0), "resources": resources}
        options["enable_task_events"] = False  # Reporting each call would cost CPU at both ends.
        if not self.connection.is_local:  # On one machine, the object store needs fewer copies.
            options["runtime_env"] = {"env_vars": _IN_REPLY}
        return _actor_class().options(scheduling_strategy=strategy, **options).remote()

    def while_waiting(self, number: int, seconds: float) -> str | None:
        """Called about once a second for a worker that has waited this long for its actor.

        Returns:
            A node on which it should run without reserving anything, or None to wait on.

        Raises:
            TimeoutError: The pool has had no worker at all for too long.
        """
        with _placing:
            running = len(self._running())
            idle = time.monotonic() - self._last_running
            if number not in self._guests and not self._has_room():
                node = self._lender()
                if not node and not number and idle > _PATIENCE_SECONDS:
                    node = self._any_fitting_node()
                if seconds > _PATIENCE_SECONDS and (running or node):
                    self._warn(running)
                if node:
                    self._guests[number] = node
                    return node
            if not running and idle > self.options.start_timeout:
                raise TimeoutError(
                    f"The Ray cluster has run none of {self.options!r} for {idle:.0f} s. Each "
                    f"needs {self._needs}. The cluster has {_plain(ray.cluster_resources())}, of "
                    f"which {_plain(ray.available_resources())} is free. Add nodes, ask for less "
                    "with num_cpus or resources, or pass a longer start_timeout."
                )
        return None

    def _running(self) -> list[RayWorker]:
        if running := [each for each in self._workers.values() if each.is_running]:
            self._last_running = time.monotonic()
        return running

    def _has_room(self) -> bool:
        if time.monotonic() - self._free[0] > 0.5:
            self._free = time.monotonic(), ray.available_resources()
        return self._fits(self._free[1])

    def _fits(self, resources: dict[str, float]) -> bool:
        return all(resources.get(name, 0) >= amount for name, amount in self._needs.items())

    def _lender(self) -> str | None:
        """A node where another pool of this process has reserved cores that this one may share.

        A training and a validation loader take turns, as their local workers do on one machine.
        """
        others = [each for each in _open if each is not self and each._needs == self._needs]
        reserved = Counter(
            worker.node
            for other in others
            for worker in other._running()
            if worker.number not in other._guests
        )
        return next(iter(reserved - Counter(self._guests.values())), None)

    def _any_fitting_node(self) -> str | None:
        """Without this, a rank whose peers were quicker to take all the room would never start."""
        fitting = (n["NodeID"] for n in ray.nodes() if n["Alive"] and self._fits(n["Resources"]))
        return next(fitting, None)

    def _warn(self, running: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The Ray cluster has room for %d of %r. The work goes on with fewer workers, and "
                "the others start when there is room.",
                running,
                self.options,
            )


def _plain(resources: dict[str, float]) -> dict[str, float]:
    own = ("node:", "memory", "object_store_memory", "bundle_")
    return {k: v for k, v in resources.items() if not k.startswith(own) and "_group_" not in k}


@atexit.register
def _close_all() -> None:
    """This runs before Ray's own exit handler, which was registered earlier."""
    for launcher in list(_open):
        if launcher.connection.is_alive:
            launcher.close()
