"""A `LightningDataModule` over a recipe, a config or a builder."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from anyloader._core.errors import needs_extra, suggest

with needs_extra("lightning"):
    from lightning.pytorch import LightningDataModule

from anyloader._config.builder import Builder
from anyloader._config.config import from_builder, from_config
from anyloader._config.loading import for_evaluation
from anyloader._dataset.defaults import override
from anyloader._dataset.wrap import wrap
from anyloader._loader.options import Options
from anyloader.adapters.torch import DataLoader, gather, keep
from anyloader.recipes._recipe import Recipe

__all__ = ["DataModule", "gather", "keep"]

# The splits that each of Lightning's stages takes unless told: the first that there is.
_USUAL_SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid", "dev"),
    "test": ("test",),
    "predict": ("predict", "test"),
}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# Datasets by split, a config, or the name of a builder.
Splits = Mapping[str, Any] | str | os.PathLike[str]


class DataModule(LightningDataModule):
    """The train, val, test and predict loaders of `source`, which is opened on first use.

    Examples:
        >>> splits = {"train": al.wrap(range(100), "x"), "val": al.wrap(range(21), "x")}
        >>> data = DataModule(splits, batch_size=8, drop_last=True, val={"batch_size": 16})
        >>> len(data.train_dataloader()), len(data.val_dataloader())
        (12, 2)

    Args:
        source: A `Recipe` or a dict of datasets by split, a function that returns one, a config (a
            dict or a path), or a builder (a `Builder`, its class or its name).
        config: The config of a builder.
        train: Loader arguments for training alone, which shuffles by default. The key "split"
            names its split, or a list of splits for a loader each.
        val: Likewise for validation. By default it takes the split "val", "validation", "valid" or
            "dev", and `fit` goes on without one.
        test: Likewise for testing.
        predict: Likewise for prediction, which falls back on the split "test".
        **options: Arguments of the torch loader, for every stage. Those that would make an
            evaluation miss or repeat samples, such as `drop_last` and `on_error="replace"`, go only
            to training.
    """

    def __init__(
        self,
        source: Splits | Callable[[], Splits] | Builder | type[Builder],
        config: Mapping[str, Any] | str | None = None,
        *,
        train: Mapping[str, Any] | None = None,
        val: Mapping[str, Any] | None = None,
        test: Mapping[str, Any] | None = None,
        predict: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if config is not None and not _is_builder(source):
            raise TypeError(
                f"config= is for a builder, but {source!r:.80} is not one. Leave config= out."
            )
        self._source, self._config, self._options = source, config, options
        self._stages = {"train": train, "val": val, "test": test, "predict": predict}
        self._loaders: dict[str, list[DataLoader]] = {}

    @cached_property
    def recipe(self) -> Recipe:
        """The datasets by split, and extras such as a tokenizer."""
        source: Any = self._source
        if _is_builder(source):
            return from_builder(source, self._config)
        if callable(source):
            source = source()
        if isinstance(source, Recipe):
            return source
        if isinstance(source, Mapping) and not source.keys() & {"datasets", "dataset_config"}:
            return Recipe({name: wrap(data) for name, data in source.items() if data is not None})
        if isinstance(source, Mapping | str | os.PathLike):
            return from_config(source)
        raise TypeError(
            "DataModule takes a recipe, a config, a builder or a dict such as "
            f'{{"train": data}}, not {source!r:.80}.'
        )

    def setup(self, stage: str) -> None:
        """Open the source."""
        # Not in prepare_data, since builders take turns by a lock on every filesystem.
        self.recipe  # noqa: B018
        self._loaders.clear()  # They were made for another run's device.

    def teardown(self, stage: str) -> None:
        """Stop the loaders' workers."""
        for loaders in self._loaders.values():
            for loader in loaders:
                loader.close()

    def train_dataloader(self) -> DataLoader | list[DataLoader]:
        """The loader for training, or one for each of its splits."""
        return self._for("train")

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        """The loader for validation, or one for each of its splits."""
        is_fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return [] if is_fitting and not self._splits("val") else self._for("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        """The loader for testing, or one for each of its splits."""
        return self._for("test")

    def predict_dataloader(self) -> DataLoader | list[DataLoader]:
        """The loader for prediction, or one for each of its splits."""
        return self._for("predict")

    def _splits(self, stage: str) -> list[str]:
        if named := (self._stages[stage] or {}).get("split"):
            return [named] if isinstance(named, str) else list(named)
        return [name for name in _USUAL_SPLITS[stage] if name in self.recipe][:1]

    def _for(self, stage: str) -> DataLoader | list[DataLoader]:
        if not (splits := self._splits(stage)):
            raise ValueError(
                f"There is no split for the stage {stage!r}. {suggest(stage, self.recipe)} "
                f'Name one with DataModule(..., {stage}={{"split": name}}).'
            )
        if stage not in self._loaders:
            self._loaders[stage] = [self._make(stage, self.recipe[name]) for name in splits]
        loaders = self._loaders[stage]
        return loaders[0] if len(loaders) == 1 else list(loaders)

    def _make(self, stage: str, data: Any) -> DataLoader:
        own = {key: value for key, value in (self._stages[stage] or {}).items() if key != "split"}
        if stage == "train":
            options = {"shuffle": data.defaults.get("shuffle", True), **self._options}
        else:
            options = for_evaluation(self._options)
        if self.trainer is not None and self.trainer.strategy.root_device.type == "cuda":
            options.setdefault("device", self.trainer.strategy.root_device)
        general = own.keys() & Options.__dataclass_fields__.keys()
        options = override(options, {key: own[key] for key in general}) | own
        return DataLoader(data, **options)


def _is_builder(source: Any) -> bool:
    if isinstance(source, str):
        return not source.lower().endswith(_CONFIG_SUFFIXES) and not os.path.isfile(source)
    return isinstance(source, Builder) or (isinstance(source, type) and issubclass(source, Builder))
