"""Choosing between the two kinds of workers, and what to do if neither can be used."""

import warnings

from anyloader._core.errors import needs_extra
from anyloader._workers.handle import Launcher
from anyloader._workers.local import LocalLauncher
from anyloader._workers.options import RayWorkers, Workers
from anyloader._workers.snapshot import Unsendable
from anyloader._workers.work import Finish


def launcher_for(workers: Workers, finish: Finish | None = None) -> Launcher:
    """What starts these workers. Results from Ray pass through `finish` as they arrive."""
    if not isinstance(workers, RayWorkers):
        return LocalLauncher(workers)
    with needs_extra("ray"):
        from anyloader._workers.ray.launcher import RayLauncher
    return RayLauncher(workers, finish)


def do_without_workers(error: Unsendable, were_asked_for: bool) -> None:
    """Warn that the work will be done in this process, or raise if the user asked for workers."""
    problem = (
        f"The pipeline cannot be sent to worker processes ({error}). Open files and "
        "connections on first use, not in __init__, and leave them out in __getstate__."
    )
    if were_asked_for:
        raise TypeError(f"{problem} Or pass num_workers=0.") from error.__cause__
    warnings.warn(f"{problem} Loading in this process, which is slower.", stacklevel=3)
