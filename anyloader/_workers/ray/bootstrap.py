"""The actor's first steps. This module travels by value, since a node may have another anyloader.

So it imports nothing from anyloader until the trainer has compared the versions.
"""

import hashlib
import os
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

# The packages whose version may decide the bytes of a batch, by the names that pip knows them by.
DECODERS = (
    *("av", "jinja2", "ml-dtypes", "numba", "numpy", "pillow", "pillow-heif", "pyarrow"),
    *("pycocotools", "sentencepiece", "simplejpeg", "tokenizers"),
)


def installed() -> dict[str, str]:
    """The version of each decoder that is installed, and a digest of anyloader's own code."""
    found = {}
    for name in DECODERS:
        if (package := next(iter(metadata.distributions(name=name)), None)) is not None:
            found[name] = package.version
    if (spec := util.find_spec("anyloader")) and spec.origin:
        root, code = Path(spec.origin).parent, hashlib.sha256()
        for file in sorted(root.rglob("*.py")):
            code.update(bytes(file.relative_to(root)) + file.read_bytes())
        found["anyloader"] = f"with the checksum {code.hexdigest()[:12]}"
    return found


def extend_search_path(trainers: list[str]) -> None:
    """Put the trainer's folders after the node's own PYTHONPATH, and before its packages."""
    own = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    first = [each for each in sys.path if each in own and each not in trainers]
    sys.path[:] = dict.fromkeys([*first, *trainers, *sys.path])


class AnyloaderWorker:
    """The actor. Its methods are coroutines, so that one can run while another waits."""

    _host: Any

    async def introduce(self, search_path: list[str]) -> tuple[str, str, dict[str, str]]:
        """The id of this node, its name for messages, and what is installed on it."""
        import ray

        extend_search_path(search_path)
        node = ray.get_runtime_context().get_node_id()
        name = f"{os.uname().nodename} ({ray.util.get_node_ip_address()}, id {node})"
        return node, f"the Ray node {name}", installed()

    async def start(self, number: int) -> None:
        self._host = import_module("anyloader._workers.ray.host").Host(number)

    async def call(self, method: Any, *arguments: Any) -> Any:
        return await method(self._host, *arguments)
