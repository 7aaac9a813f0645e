"""The `workers` argument of loaders and whole-dataset jobs."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Real

from anyloader._core.errors import check_integer
from anyloader._workers.resources import default_workers


@dataclass(frozen=True)
class RayWorkers:
    """Workers on a Ray cluster. Pass this as `workers=` to a loader or a whole-dataset job.

    The results are those of local workers, byte for byte. It needs the `ray` extra. Nothing starts
    until the first batch is asked for.

    The cluster is the one that this process is connected to, or else the one at `address`, or else
    the one in `RAY_ADDRESS`. Without any of these, a cluster is started on this machine, and is
    shut down with the last workers that use it.

    Examples:
        >>> al.RayWorkers(64, resources={"decoder": 1})
        RayWorkers(64, resources={'decoder': 1})

    Args:
        count: The number of workers for this process. Each rank has its own. If the cluster has
            room for fewer, the work begins with those, and the others start when there is room.
        address: The cluster to join, as `ray.init` takes it, such as "head-node:6379".
        num_cpus: The CPUs that each worker reserves on the cluster.
        resources: Ray's custom resources that each worker reserves, to choose among nodes.
        start_timeout: The seconds to wait for the cluster while it runs no worker at all.
        trust_copies: A node that has its own copy of a file is checked by comparing the content
            with this machine's file, which reads each of them once. True compares only the sizes.
    """

    count: int
    _: KW_ONLY
    address: str | None = None
    num_cpus: float = 1
    resources: Mapping[str, float] | None = None
    start_timeout: float = 60
    trust_copies: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_integer("The count of RayWorkers", self.count, 1))
        amounts = {"num_cpus": self.num_cpus, "start_timeout": self.start_timeout}
        for name, value in (amounts | dict(self.resources or {})).items():
            if not isinstance(value, Real) or not 0 <= float(value) <= math.inf:
                raise ValueError(f"{name} must be a number of at least 0, not {value!r}.")

    def __repr__(self) -> str:
        given = [each.name for each in fields(self)[1:] if vars(self)[each.name] != each.default]
        return f"RayWorkers({self.count}{''.join(f', {n}={vars(self)[n]!r}' for n in given)})"


# A number means that many processes on this machine, and 0 means the calling process itself.
Workers = int | RayWorkers


def one_of(workers: Workers | None, num_workers: int | None) -> Workers | None:
    """Whichever of the two arguments was given, once it has been checked."""
    if workers is not None and num_workers is not None:
        raise ValueError(
            f"Both workers={workers!r} and num_workers={num_workers!r} were given, and they set "
            "the same thing. Leave out num_workers."
        )
    if isinstance(num_workers, RayWorkers):
        raise ValueError(f"num_workers takes a number. Pass workers={num_workers!r}.")
    if num_workers is not None:
        return check_integer("num_workers", num_workers)
    if workers is None or isinstance(workers, RayWorkers):
        return workers
    return check_integer("workers, unless it is an al.RayWorkers,", workers)


def with_count(workers: Workers, count: int) -> Workers:
    """That many workers of the same kind."""
    return replace(workers, count=count) if isinstance(workers, RayWorkers) and count else count


def count_of(workers: Workers | None) -> int:
    """How many workers that is. None means one for each core of this process's share."""
    if workers is None:
        return default_workers()
    return workers.count if isinstance(workers, RayWorkers) else workers
