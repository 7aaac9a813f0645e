"""From a config, or one builder, to a `Recipe`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from typing import Any

from anyloader._config.builder import Builder, Config, defaults_of, prepare
from anyloader._config.loading import (
    check_flag,
    loader_options,
    mixed,
    usual_options,
)
from anyloader._config.processors import by_key, make_processor
from anyloader._config.reading import interpolated, merge, read_config, resolve
from anyloader._config.standard import FunctionBuilder, make_builder
from anyloader._core.errors import suggest
from anyloader._core.registry import check_keys
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.defaults import override
from anyloader._dataset.wrap import wrap
from anyloader.recipes._recipe import Recipe
from anyloader.transforms._batch.labels import Label

Given = str | os.PathLike[str] | Mapping[str, Any]

_TOP = (
    "datasets",
    "dataset_config",
    "loader",
    "splits",
    "mixing",
    "data_dir",
    "build_dir",
    "tags",
    "env",
)
_OURS = ("builder", "data_dir", "splits", "processors", "loader")


def from_config(config: Given) -> Recipe:
    """Load the datasets that a config describes.

    Builders that have files to prepare do so now, once for all the processes that share them.

    Args:
        config: A dict, or the path of a YAML or JSON file. The manual's page on configs lists the
            keys.

    Returns:
        The datasets by split. Each carries its loader arguments.

    Examples:
        >>> al.from_config({"datasets": {"pets": {"builder": "image_folder", "root": "photos"}}})
        Recipe(train: 12 samples)
    """
    if isinstance(config, Mapping):
        return _recipe(config, os.getcwd())
    given = read_config(config)
    try:
        return _recipe(given, os.path.dirname(os.path.abspath(os.path.expanduser(config))))
    except Exception as error:
        error.add_note(f"In the config {config}.")
        raise


def from_builder(
    builder: Builder | type[Builder] | str, config: Given | None = None, **top: object
) -> Recipe:
    """Load the splits of one builder.

    Args:
        builder: A `Builder`, its class or its registered name.
        config: The dataset's own keys, as a dict or the path of a file.
        **top: The top-level keys of a config, such as `loader` and `build_dir`.

    Returns:
        The datasets by split. Each carries its loader arguments.

    Examples:
        >>> al.from_builder("image_folder", {"root": "photos"}, loader={"batch_size": 4})
        Recipe(train: 12 samples)
    """
    if isinstance(config, str | os.PathLike):
        top.setdefault("data_dir", os.path.dirname(os.path.abspath(os.path.expanduser(config))))
        config = read_config(config)
    name = builder if isinstance(builder, str) else getattr(builder, "__name__", None)
    datasets = {name or type(builder).__name__: {**(config or {}), "builder": builder}}
    return _recipe({**top, "datasets": datasets}, os.getcwd())


def _recipe(config: Mapping[str, Any], folder: str) -> Recipe:
    top = check_keys(config, _TOP, "The config")
    top["env"] = {"data_dir": "${data_dir}"} | check_keys(top.get("env"), None, "env")
    # MMF keeps the folder under `env`. It is made absolute first, for the paths that refer to it.
    given = top.get("data_dir") or (config.get("env") or {}).get("data_dir") or "."
    top["data_dir"] = resolve(interpolated(given, top), folder)
    if not config.get("data_dir"):
        top["env"]["data_dir"] = top["data_dir"]
    top = interpolated(top, top)
    top["splits"] = {
        split: check_keys(each, ["loader"], f"splits.{split}")
        for split, each in check_keys(top.get("splits"), None, "splits").items()
    }
    check_flag(top.setdefault("tags", True), "tags")
    common = cache(lambda split: loader_options(top, split, ""))
    common("train")  # A wrong key is found before a long build.
    parts = [_ConfiguredDataset(name, given, top) for name, given in _datasets(top).items()]
    loaded = {part.name: part.load(common) for part in parts}
    names = list(dict.fromkeys(split for each in loaded.values() for split in each))
    check_keys(top["splits"], names, "splits")
    splits = {}
    for split in names:
        datasets = {name: each.get(split) for name, each in loaded.items()}
        if len(parts) == 1 and not top.get("mixing"):
            data = loaded[parts[0].name][split]
        else:
            data = mixed(datasets, split, top, common(split))
            for part in parts:
                part.check_kept(split, data)
        tags = {"dataset_name": "+".join(map(str, loaded)), "dataset_type": split}
        splits[split] = data.map(*(Label(*tag) for tag in tags.items() if top["tags"]))
    if len(parts) == 1:
        extras = dict(parts[0].extras)
    else:
        extras = {f"{p.name}_{key}": value for p in parts for key, value in p.extras.items()}
    processors = {f"{p.name}_{key}": value for p in parts for key, value in p.processors.items()}
    return Recipe(splits, **extras | {"processors": processors})


def _datasets(top: Config) -> dict[str, Any]:
    """The config of each dataset in use, by name."""
    configs = check_keys(top.get("dataset_config"), None, "dataset_config")
    names = top.get("datasets") or list(configs)
    if isinstance(names, Mapping):
        return {name: merge(configs.get(name), each or {}) for name, each in names.items()}
    if isinstance(names, str):
        names = list(filter(None, map(str.strip, names.split(","))))
    if not isinstance(names, list | tuple) or {*map(type, names)} != {str}:
        raise ValueError(f"The config's datasets must name one dataset or more, not {names!r:.80}.")
    if len(set(names)) < len(names):
        raise ValueError(
            f"The config's datasets, {names}, name one twice. Give each dataset a name of its own."
        )
    for name in names:
        if name not in configs:
            hint = suggest(name, configs) if configs else ""
            message = f"dataset_config has no {name!r}, so that has only its defaults. {hint}"
            warnings.warn(message, stacklevel=4)
    return {name: configs.get(name) for name in names}


class _ConfiguredDataset:
    """One dataset of a config."""

    def __init__(self, name: str, given: Any, top: Config) -> None:
        self.name, self._top, self._where = name, top, f"dataset_config.{name}"
        given = check_keys(given, None, self._where)
        self._builder: Builder = make_builder(given.get("builder", name))
        self._defaults, self._given = (
            self._checked(interpolated(defaults_of(self._builder), top)),
            self._checked(given),
        )
        if isinstance(self._builder, FunctionBuilder):
            self._builder.has_data_dir = "data_dir" in given
        self.processors: dict[str, Any] = {}
        self.extras: Mapping[str, Any] = {}
        self._own_options: dict[str, Config] = {}

    def load(self, everyones: Callable[[str], Config]) -> dict[str, Dataset]:
        """Its splits. `everyones` gives the loader options of the whole config for a split."""
        builder, common = self._builder, self._config([self._defaults, self._given])
        root = self._top.get("build_dir")
        prepare(builder, common, root and resolve(root, self._top["data_dir"]))
        named = list(self._defaults["splits"] | self._given["splits"])
        found = {
            split: self._load(split, everyones(split)) for split in builder.splits(common, named)
        }
        loaded = {split: data for split, data in found.items() if data is not None}
        if not loaded:
            raise ValueError(f"The builder of {self.name!r} has no data for any of {list(found)}.")
        check_keys(self._given["splits"], loaded, f"{self._where}.splits")
        self.extras = builder.extras(common)
        return loaded

    def _checked(self, given: Config) -> Config:
        keys = self._builder.keys()
        known = None if keys is None else list(dict.fromkeys([*keys, *_OURS]))
        check_keys(given, known, self._where)
        in_split = known and [key for key in known if key not in ("builder", "splits")]
        splits = check_keys(given.get("splits"), None, f"{self._where}.splits")
        for split, each in splits.items():
            splits[split] = check_keys(each, in_split, f"{self._where}.splits.{split}")
        return given | {"splits": splits}

    def _config(self, layers: Iterable[Config]) -> Config:
        """The merged layers as the builder gets them: its own keys, and `data_dir`."""
        merged = reduce(merge, layers)
        own = {key: value for key, value in merged.items() if key not in _OURS}
        folder = resolve(merged.get("data_dir") or ".", self._top["data_dir"])
        return own | {"data_dir": os.path.normpath(folder)}

    def _load(self, split: str, everyones: Config) -> Dataset | None:
        defaults, given = self._defaults, self._given
        layers = [each for c in (defaults, given) for each in (c, c["splits"].get(split, {}))]
        config = self._config(layers)
        if (data := self._builder.load(config, split)) is None:
            return None
        where = f"{self._where}.processors"
        entries = reduce(merge, (by_key(layer.get("processors"), where) for layer in layers))
        processors = {
            key: make_processor(entry, config["data_dir"], f"{where}.{key}")
            for key, entry in entries.items()
            if entry
        }
        self.processors = processors | self.processors
        if hasattr(data, "init_processors"):  # An MMF dataset calls its processors itself.
            for key, processor in processors.items():
                setattr(data, key, processor)
            data.init_processors()
            processors = {}
        data = wrap(data).map(*processors.values())
        by_builder, own = (loader_options(c, split, f"{self._where}.") for c in (defaults, given))
        self._own_options[split] = own
        options = (usual_options(split), data.defaults, by_builder, everyones, own)
        return data.with_defaults(**reduce(override, options))

    def check_kept(self, split: str, mix: Dataset) -> None:
        """Refuse an option that was given to this dataset alone, if the mix has one for all."""
        source: Any = mix.source
        for key in self._own_options.get(split, {}).keys() - {*source.shared, *source.own_options}:
            raise ValueError(
                f"{self._where}.loader has {key}, which the datasets of a mix cannot differ in. "
                "Move it to the config's own loader."
            )
