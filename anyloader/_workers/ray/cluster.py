"""This process's connection to Ray: one that the script made, one to an address, or a local one."""

import logging
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node

from anyloader._workers.options import RayWorkers
from anyloader._workers.resources import usable_cores

# Ray's sockets lie some 70 characters below its folder, and a socket's path may have only 107.
_LONGEST_TEMPORARY_FOLDER = 20

_lock = threading.RLock()
_latest: "Connection | None" = None


@contextmanager
def only_this_machine() -> Iterator[None]:
    """Ray nodes that are started in this block listen on loopback, and contact nothing else.

    They also need `resources={"TPU": 0}`, or Ray asks a TPU machine's metadata server about it.
    """
    # Without the first, Ray learns its address by connecting to 8.8.8.8, and listens on that one.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in settings}
    is_networked, start_api_server = ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server
    os.environ.update(settings)
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the first setting when it was imported.
    # Even with the dashboard and usage reports switched off, this server asks three clouds'
    # metadata addresses where it is. No setting stops that.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = is_networked
        Node.start_api_server = start_api_server  # type: ignore[method-assign]
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class Connection:
    """Is shared by all pools of this process. If it was made for them, it ends with the last one.

    Attributes:
        is_local: Whether the cluster was started for these pools, on this machine.
    """

    def __init__(self, workers: RayWorkers) -> None:
        self.users, self.owner, self.is_local = 0, os.getpid(), False
        self._is_ours, self._folder = not ray.is_initialized(), ""
        self._ended = threading.Event()
        if self._is_ours:
            address = workers.address or os.environ.get("RAY_ADDRESS") or "local"
            self.is_local = address == "local"
            _check_reachable(address, workers.start_timeout)
            connected: Future[None] = Future()
            arguments = address, workers.count, connected
            threading.Thread(target=self._hold, args=arguments, daemon=True).start()
            try:
                connected.result()
            except BaseException:  # Also Ctrl-C, after which Ray may still be starting.
                connected.add_done_callback(lambda _: self._disconnect())
                raise
        self._session = _session()

    @property
    def is_alive(self) -> bool:
        """False once Ray was shut down. Any call to Ray would then start a new cluster."""
        return self.owner == os.getpid() and ray.is_initialized() and _session() == self._session

    def release(self) -> None:
        with _lock:
            self.users -= 1
            if not self.users and self._is_ours:
                self._disconnect(self.is_alive)

    def _hold(self, address: str, count: int, connected: Future[None]) -> None:
        """Connect in a thread that lives as long as the connection.

        Linux ends a local cluster with the thread that started it. In the main thread, Ray would
        also replace the script's handler of SIGTERM.
        """
        try:
            if not self.is_local:
                ray.init(address, logging_level=logging.ERROR)
            else:
                is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
                self._folder = tempfile.mkdtemp(prefix="ray", dir=None if is_short else "/tmp")
                with only_this_machine():
                    ray.init(
                        address,
                        num_cpus=min(count, usable_cores()),
                        num_gpus=0,
                        resources={"TPU": 0},
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                        _temp_dir=self._folder,
                    )
        except BaseException as error:
            if self.is_local:
                error.add_note(
                    "This came from starting a Ray cluster on this machine, which can time out if "
                    "the machine is very busy. Try again, or use local workers with num_workers."
                )
            connected.set_exception(error)
        else:
            connected.set_result(None)
            self._ended.wait()

    def _disconnect(self, is_connected: bool = True) -> None:
        if is_connected:
            ray.shutdown()
        self._ended.set()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def connect(workers: RayWorkers) -> Connection:
    """The connection for these workers. Call its `release` when they have ended."""
    global _latest
    if _latest and _latest.owner != os.getpid() and ray.is_initialized():
        raise RuntimeError(
            "This process was forked from one that uses Ray, which cannot work after a fork. Start "
            'it with multiprocessing\'s "spawn" method, or close the loaders before forking.'
        )
    with _lock:
        if not (_latest and _latest.is_alive):
            _latest = Connection(workers)
        _latest.users += 1
        # A machine has many names and addresses, so only another port shows another cluster.
        wanted, current = _host_and_port(workers.address or ""), _current_address()
        if wanted and not current.endswith(f":{wanted[1]}"):
            _latest.release()
            raise ValueError(
                f"{workers!r} names an address, but this process is already connected to the Ray "
                f"cluster at {current}, and can use only one. Leave out the address."
            )
        return _latest


def _session() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _host_and_port(address: str) -> tuple[str, int] | None:
    """None for the other forms of address that Ray takes, such as "auto"."""
    parts = urlsplit(f"//{address}")
    return (parts.hostname, parts.port) if parts.hostname and parts.port else None


def _current_address() -> str:
    return ray.get_runtime_context().gcs_address or ""


def _check_reachable(address: str, seconds: float) -> None:
    """Ray itself would keep trying a wrong address for many minutes."""
    if place := _host_and_port(address):
        try:
            socket.create_connection(place, min(max(seconds, 1), 60)).close()
        except OSError as error:
            raise ConnectionError(
                f"No Ray cluster answers at {address} ({error}). Start it first, or correct the "
                "address, which comes from RayWorkers(address=...) or from RAY_ADDRESS."
            ) from None
