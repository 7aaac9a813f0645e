"""The arguments `--workers` and `--ray`, which the commands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from anyloader._core.errors import check_integer
from anyloader._workers.options import RayWorkers, Workers, with_count
from anyloader._workers.parallel import keep_cluster
from anyloader._workers.resources import usable_cores


def configure(parser: argparse._ActionsContainer, default: str = "one for each core") -> None:
    parser.add_argument(
        "--workers", type=int, metavar="N", help=f"the number of processes (default: {default})"
    )
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run the workers on a Ray cluster, by default one for each of its CPUs. Without "
        "ADDRESS, it is the one in RAY_ADDRESS, or else a new one on this machine",
    )


@contextmanager
def chosen(arguments: argparse.Namespace) -> Iterator[Workers | None]:
    """The workers that the arguments ask for, or None to leave the choice to the job."""
    count = arguments.workers
    if arguments.ray is None:
        yield None if count is None else check_integer("--workers", count)
        return
    most = usable_cores() if count is None else check_integer("With --ray, --workers", count, 1)
    with keep_cluster(workers := RayWorkers(most, address=arguments.ray or None)):
        yield with_count(workers, count or _cluster_cpus())


def _cluster_cpus() -> int:
    import ray

    return max(int(ray.cluster_resources().get("CPU", 0)), 1)
