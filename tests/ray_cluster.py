"""A Ray cluster of several nodes on loopback, which all tests share. It contacts nothing else.

The head has no CPUs. Each other node has one, the resource "node<number>", and a cache of its own.
Where the system allows it, each also sees a folder of its own under `cluster.differing`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import ROOT

# For this process, and any that joins the cluster: Ray would find its address through 8.8.8.8.
OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(**json.loads(sys.argv[1])), head=False, spawn_reaper=True)
print(node.node_id, flush=True)
sys.stdin.read()
"""
_EVERY_NODE = {
    "node_ip_address": "127.0.0.1",
    "num_gpus": 0,
    "object_store_memory": 200 << 20,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "dashboard_agent_listen_port": 0,
}


class Node:
    """A node. Its `id` is Ray's, and its `folder` is what it sees as `cluster.differing`."""

    def __init__(self, cluster, number, cpus, resources):
        self.folder = cluster.folder / f"node{number}"
        self.folder.mkdir()
        self.resources = {f"node{number}": 1}
        options = _EVERY_NODE | {"gcs_address": cluster.address, "num_cpus": cpus}
        options |= {
            "resources": {f"node{number}": 100, "TPU": 0, **resources},
            "node_manager_port": 0,
        }
        options |= {"include_log_monitor": False, **cluster.node_options}
        for name in ("raylet", "plasma_store"):  # Nodes that start together would pick the same.
            options[f"{name}_socket_name"] = str(cluster.folder / f"{name}{number}")
        command = [sys.executable, "-c", _NODE, json.dumps(options)]
        if cluster.has_own_folders:
            mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
            command = [
                "unshare",
                "-rm",
                "sh",
                "-c",
                mount,
                self.folder,
                cluster.differing,
                *command,
            ]
        own = {"ANYLOADER_CACHE": str(cluster.folder / f"cache{number}"), "PYTHONPATH": str(ROOT)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | own, **pipes)

    def wait(self):
        self.id = self.process.stdout.readline().strip()
        assert self.id, "The node did not start."
        return self

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            first = psutil.Process(self.process.pid)
            return [first, *first.children(recursive=True)]
        return []

    def kill(self):
        """As a power cut would."""
        for process in self.processes() if self.process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if not self.process.stdin.closed:
            self.process.communicate()


class Cluster:
    def __init__(self, **node_options):
        import ray.cluster_utils

        from anyloader._workers.ray.cluster import only_this_machine

        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Sockets need short paths.
        self.differing = self.folder / "data"
        self.differing.mkdir()
        probe = ["unshare", "-rm", "mount", "--bind", self.differing, self.differing]
        self.has_own_folders = bool(shutil.which("unshare")) and not subprocess.call(probe)
        self.nodes, self.node_options = [], node_options
        os.environ["RAY_TMPDIR"] = str(self.folder)
        self._head = ray.cluster_utils.Cluster(enable_token_auth=False)
        with only_this_machine():
            self._head.add_node(
                num_cpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                no_monitor=True,
                # By default a killed node is given up only after some 20 seconds.
                _system_config={"memory_monitor_refresh_ms": 0, "health_check_period_ms": 200},
                **_EVERY_NODE | node_options,
            )
        self.address = self._head.address

    def add_nodes(self, count=1, cpus=1, **resources):
        first = len(self.nodes)
        self.nodes += [Node(self, first + n, cpus, resources) for n in range(count)]
        return [node.wait() for node in self.nodes[first:]]

    def workers(self):
        """The processes of anyloader's actors and workers that are alive on the nodes."""
        found = []
        for process in (each for node in self.nodes for each in node.processes()):
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if "ray::AnyloaderWorker" in command or "_workers.ray.process" in command:
                    found.append(process)
        return found

    def close(self):
        for node in self.nodes:
            node.kill()
        self._head.shutdown()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def started(nodes=2, cpus=1, **node_options):
    """The cluster, with this process connected to it."""
    os.environ.update(OFFLINE)
    import ray

    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before.
    cluster = Cluster(**node_options)
    try:
        cluster.add_nodes(nodes, cpus)
        ray.init(cluster.address, logging_level="error")
        yield cluster
    finally:
        ray.shutdown()
        cluster.close()
