"""Finding the idlest worker of a pool, in a time that does not grow with their number."""

from collections.abc import Iterable

from anyloader._workers.handle import Worker


class Roster:
    """The workers that take tasks, grouped by how many they have."""

    def __init__(self) -> None:
        self._loads: dict[Worker, int] = {}
        self._groups: dict[int, dict[Worker, None]] = {}  # Each in the order of joining it.

    def __len__(self) -> int:
        return len(self._loads)

    def __contains__(self, worker: Worker) -> bool:
        return worker in self._loads

    def update(self, worker: Worker) -> None:
        """Add a worker, or note that its queue has changed."""
        self.remove(worker)
        self._loads[worker] = load = len(worker.queue)
        self._groups.setdefault(load, {})[worker] = None

    def remove(self, worker: Worker) -> None:
        if (load := self._loads.pop(worker, None)) is not None:
            del self._groups[load][worker]
            if not self._groups[load]:
                del self._groups[load]

    def idlest(self, preferred: Iterable[Worker]) -> Worker:
        """A worker with the fewest tasks. It is one of `preferred` if any of those is."""
        group = self._groups[min(self._groups)]
        return next((each for each in preferred if each in group), next(iter(group)))
