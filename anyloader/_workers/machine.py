"""Which of this process's settings also hold on another machine."""

import os
import re
import site
import sys

# These variables describe the machine or the process that they are set in. All others are sent.
_MACHINES_OWN = re.compile(
    r"_|HOME|HOSTNAME|LOGNAME|(OLD)?PWD|PATH|SHELL|SHLVL|TE?MP(DIR)?|USER|VIRTUAL_ENV"
    r"|(ANYLOADER_CACHE|CONDA|DYLD_|KUBERNETES_|LD_|NUMBA_CACHE|PYTHON|RAY_|SLURM_|SSH_|XDG_).*"
    r"|AWS_CONTAINER_.*|AWS_ROLE_ARN|AWS_WEB_IDENTITY_TOKEN_FILE|ECS_.*"
)


def portable_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _MACHINES_OWN.fullmatch(name)}


def installation() -> list[str]:
    """The folders of Python itself and of its installed packages."""
    libraries = (os.path.join(each, sys.platlibdir) for each in (sys.prefix, sys.base_prefix))
    return [*libraries, *site.getsitepackages(), site.getusersitepackages()]


def own_search_path() -> list[str]:
    """The folders in `sys.path` that belong to the user, such as that of the script."""
    installed = tuple(os.path.join(each, "") for each in installation())
    folders = map(os.path.abspath, sys.path)
    return [each for each in folders if not os.path.join(each, "").startswith(installed)]
