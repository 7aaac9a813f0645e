"""What a recipe returns, and how it takes an image transform of the user's."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from PIL import Image

from anyloader._core.errors import suggest
from anyloader._dataset.dataset import Dataset
from anyloader.transforms._base import Transform
from anyloader.transforms._compose import Compose, TransformLike
from anyloader.transforms._functions import Function


def image_transform(given: Any, *usual: Transform) -> Compose:
    """Our transforms as they are, a function as one of a Pillow image, and for None the `usual`."""
    if callable(given) and not isinstance(given, Transform):
        given = Function(partial(_on_pillow, given), "image")
    return Compose(usual if given is None else [given])


def _on_pillow(function: Any, image: Any) -> Any:
    return function(Image.fromarray(image))


# What may stand in for a recipe's own image transform. A function gets a Pillow image.
OwnTransform = TransformLike | list[TransformLike] | None


class Recipe(Mapping[str, Dataset]):
    """Datasets by split, each of which carries its loader arguments: `DataLoader(recipe.train)`.

    A split is both an item and an attribute.

    Args:
        splits: The datasets by name. One that is None, as when its files were not given, is left
            out.
        **extras: Other attributes, such as a tokenizer.

    Examples:
        >>> recipe = al.recipes.Recipe({"train": al.image_folder("photos"), "val": None}, size=224)
        >>> list(recipe), len(recipe.train), recipe.size
        (['train'], 12, 224)
    """

    def __init__(self, splits: Mapping[str, Dataset | None], **extras: Any) -> None:
        self._splits = {name: data for name, data in splits.items() if data is not None}
        self.__dict__.update(self._splits, **extras)

    def __getitem__(self, name: str) -> Dataset:
        if name not in self._splits:
            raise KeyError(f"This recipe has no split {name!r}. {suggest(name, self._splits)}")
        return self._splits[name]

    def __getattr__(self, name: str) -> Any:
        known = [each for each in self.__dict__ if not each.startswith("_")]
        raise AttributeError(f"This recipe has no {name!r}. {suggest(name, known)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{n}: {len(data):,} samples' for n, data in self.items())})"
