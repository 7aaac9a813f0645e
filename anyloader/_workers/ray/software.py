"""Finding out whether a node runs the trainer's code."""

import sys
from collections.abc import Collection, Mapping
from functools import cache
from types import ModuleType

from anyloader._core.errors import PipelineError
from anyloader._workers.ray import bootstrap
from anyloader._workers.ray.process import file_and_version
from anyloader._workers.settings import is_users

SHIP_MODULES = (
    "Install it there or keep it on a shared disk. Or let Ray send your project to the nodes: call "
    'ray.init(runtime_env={"working_dir": "."}) before the workers start.'
)
_DECODER_MODULES = {"PIL", *(name.replace("-", "_") for name in bootstrap.DECODERS)}

_own = cache(bootstrap.installed)


def check_installed(node: str, theirs: Mapping[str, str]) -> None:
    """A decoder that a node lacks is no error here. It is one once the pipeline imports it."""
    if "anyloader" not in theirs:
        raise PipelineError(
            f"anyloader is not installed on {node}. Install the trainer's version on every node."
        )
    for name, ours in _own().items():
        _check_version(node, name, ours, theirs.get(name))


def modules_to_compare(
    node: str, imported: Mapping[str, tuple[str | None, str | None]], used: Collection[str]
) -> dict[str, str]:
    """Check the versions of the packages that a worker has imported.

    `used` are the modules that the pipeline refers to. The result maps the node's file of each of
    the user's own modules to the trainer's, since those have no version.
    """
    packages, own_code = _DECODER_MODULES | {name.partition(".")[0] for name in used if name}, {}
    for name, (their_file, their_version) in imported.items():
        if name == "__main__" or type(module := sys.modules.get(name)) is not ModuleType:
            continue
        file, version = file_and_version(module)
        if file and their_file and is_users(name, file):
            own_code[their_file] = file
        elif name in packages:
            _check_version(node, name, version, their_version)
    return own_code


def _check_version(node: str, name: str, ours: str | None, theirs: str | None) -> None:
    # What follows a plus names the build, as in torch's 2.6.0+cpu.
    if ours and theirs and ours.partition("+")[0] != theirs.partition("+")[0]:
        raise PipelineError(
            f"The trainer has {name} {ours}, but {node} has {name} {theirs}, which may give other "
            "batches. Install the same version on every node."
        )
