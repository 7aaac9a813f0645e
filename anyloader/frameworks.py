"""The three loaders by name. A framework is imported only when its loader is asked for."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from anyloader.errors import check_choice

_LOADERS = {
    "numpy": ("anyloader.loader", "Loader", []),
    "torch": ("anyloader.adapters.torch", "DataLoader", ["torch"]),
    "jax": ("anyloader.adapters.grain", "DataLoader", ["jax", "grain"]),
}
FRAMEWORKS = tuple(_LOADERS)


def loader_class(framework: str) -> Any:
    check_choice("framework", framework, FRAMEWORKS)
    module, name, _ = _LOADERS[framework]
    return getattr(import_module(module), name)


def installed() -> list[str]:
    return [name for name, (_, _, needs) in _LOADERS.items() if all(map(find_spec, needs))]
