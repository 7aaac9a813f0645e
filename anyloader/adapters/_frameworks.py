"""The three loaders by name. A framework is imported only when its loader is asked for."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from anyloader._config.config import Given, from_config
from anyloader._config.loading import for_evaluation, is_training
from anyloader._core.errors import check_choice
from anyloader._loader.loader import Loader
from anyloader.recipes._recipe import Recipe

_LOADERS = {
    "numpy": ("anyloader._loader.loader", "Loader", []),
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


def loaders(config: Given | Recipe, framework: str = "numpy", **options: Any) -> dict[str, Loader]:
    """A loader for each split, for "numpy", "torch" or "jax".

    Args:
        config: A `Recipe`, or a config as a dict or a path.
        framework: Which of the three loaders to make.
        **options: Loader arguments. Those that would drop or repeat samples go only to the splits
            for training.

    Returns:
        The loaders by the names of their splits.

    Examples:
        >>> photos = {"builder": "image_folder", "root": "photos"}
        >>> loaders = al.loaders({"datasets": {"photos": photos}}, batch_size=4)
        >>> list(loaders), len(loaders["train"])
        (['train'], 3)
    """
    loader = loader_class(framework)
    recipe = config if isinstance(config, Recipe) else from_config(config)
    return {
        split: loader(data, **(options if is_training(split) else for_evaluation(options)))
        for split, data in recipe.items()
    }
