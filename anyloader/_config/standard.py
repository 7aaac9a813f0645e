"""The registry of builders, which starts with every source and every recipe."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

from anyloader._config.builder import Builder, Config
from anyloader._config.loading import is_training
from anyloader._config.reading import resolve
from anyloader._core.registry import Registered, Registry, call_with, parameters
from anyloader._dataset.dataset import Dataset
from anyloader._sources.classes import Training, UnsureOfClassesError, training_of
from anyloader.recipes._recipe import Recipe

_SOURCES = (
    *("image_folder", "table", "coco_captions", "lmdb", "webdataset", "tfds"),
    *("coco_detection", "tfrecord", "video_list", "frame_list"),
)
_RECIPES = ("imagenet", "retrieval", "clip", "captioning", "kinetics", "something_something", "ava")


class FunctionBuilder(Builder):
    """A function that returns a dataset or a `Recipe`. The config holds its arguments."""

    default_config: ClassVar[Config] = {}

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Whether the config states one. An optional `data_dir` otherwise keeps its default.
        self.has_data_dir = False
        self._made: list[tuple[Config, Any]] = []
        self._training: list[Training] = []  # The first split that has classes.

    def keys(self) -> Iterable[str] | None:
        return parameters(self._function)

    def load(self, config: Config, split: str) -> Any:
        takes_classes = "classes" in (self.keys() or ()) and config.get("classes") is None
        try:
            made = self._make(config)
        except UnsureOfClassesError:
            if not self._training:
                raise
            # The config settles it, since it calls them splits of one dataset.
            return self._make(config | {"classes": self._training[0].classes})
        if isinstance(made, Recipe):
            return made[split]
        if takes_classes and isinstance(made, Dataset) and (own := made.source.classes):
            # Splits that share a class must give it one number, wherever their files lie.
            self._training = self._training or [Training(split, list(own))]
            if (training := training_of(own, self._training)) and training.classes != list(own):
                return self._make(config | {"classes": training.classes})
        return made

    def splits(self, config: Config, named: Sequence[str]) -> Iterable[str]:
        if not self._gives_recipe:
            return sorted(named, key=is_training, reverse=True) or ["train"]
        return dict.fromkeys([*self._make(config), *named])

    def extras(self, config: Config) -> Mapping[str, Any]:
        made = self._make(config) if self._gives_recipe else Recipe({})
        return {n: value for n, value in vars(made).items() if n not in made and n[0] != "_"}

    @property
    def _gives_recipe(self) -> bool:
        return inspect.signature(self._function).return_annotation in (Recipe, "Recipe")

    def _make(self, config: Config) -> Any:
        for earlier, made in self._made:
            if earlier == config:
                return made
        known = inspect.signature(self._function).parameters
        arguments = {key: value for key, value in config.items() if key != "data_dir"}
        for name in arguments.keys() & known.keys():
            arguments[name] = _with_paths(known[name], arguments[name], config["data_dir"])
        if (own := known.get("data_dir")) and (own.default is own.empty or self.has_data_dir):
            arguments["data_dir"] = config["data_dir"]
        made = call_with(self._function, arguments, f"the config of {self._function.__name__}")
        self._made.append((config, made))
        return made


def _with_paths(parameter: inspect.Parameter, value: Any, data_dir: str) -> Any:
    """`value` from `data_dir`, if the parameter's name or type says that it is a path."""
    name, kind = parameter.name, str(parameter.annotation)
    if isinstance(value, list | tuple):
        is_paths = re.search(r"(Iterable|Sequence|list)\[[^]]*Path", kind)
        return [resolve(each, data_dir) for each in value] if is_paths else value
    may_be_name = name in ("tokenizer", "name_or_dir") or "Sequence[str]" in kind
    if "Path" in kind or name.endswith(("root", "tokenizer")):
        return resolve(value, data_dir, may_be_name)
    return value


def _exported(module: str, name: str) -> Builder:
    return FunctionBuilder(getattr(import_module(module), name))


_BUILT_IN = {
    name: partial(_exported, module, name)
    for module, names in (("anyloader", _SOURCES), ("anyloader.recipes", _RECIPES))
    for name in names
}
BUILDERS = Registry("builder", "anyloader.builders", lambda: _BUILT_IN)


def register_builder(name: str) -> Callable[[Registered], Registered]:
    """A decorator that lets a config name a dataset of your own.

    It decorates a subclass of `Builder`, or a function that takes the dataset's keys and returns a
    dataset.

    Args:
        name: The `builder` by which configs refer to it. It must not be taken.

    Examples:
        >>> @al.register_builder("first_numbers")
        ... def first_numbers(count):
        ...     return al.wrap(range(count), "x")
        >>> al.from_config({"datasets": {"first_numbers": {"count": 4}}})
        Recipe(train: 4 samples)
    """
    return BUILDERS.register(name)


def make_builder(given: Any) -> Builder:
    """A builder from its name, its class, a function that returns data, or itself."""
    entry = BUILDERS.get(given) if not callable(given) and not isinstance(given, Builder) else given
    if isinstance(entry, Builder):
        return entry
    if entry in _BUILT_IN.values() or (isinstance(entry, type) and issubclass(entry, Builder)):
        return entry()
    return FunctionBuilder(entry)
