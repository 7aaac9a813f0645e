"""`Builder`: fetch or prepare a dataset's files once, then load each split."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote

from anyloader._config.reading import read_config
from anyloader._core.digest import digest
from anyloader._dataset.wrap import Indexable
from anyloader._storage.files import atomic_write, cache_dir, file_lock

Config = dict[str, Any]

_FORMAT = 1


class Builder:
    """The base class of a dataset that a config can name, and that may prepare its own files.

    A subclass defines `load`, and `build` if there are files to fetch or prepare. Both get the
    dataset's config: the user's keys merged over `default_config`, and `data_dir`.

    Attributes:
        default_config: A mapping, or the path of a config file. If there is one, keys that it lacks
            are refused.
        build_keys: The keys that `build` reads, or None for all. A change in one of them builds
            anew, in another folder.
        version: Raise it when `build` changes, so that the files are built anew.
        folder: Where `build` writes and `load` reads. It is set only if the class has a `build`.

    Examples:
        >>> class Counting(al.Builder):
        ...     default_config = {"count": 10}
        ...
        ...     def load(self, config, split):
        ...         return al.wrap(range(config["count"]), "x") if split == "train" else None
        >>> al.from_builder(Counting, {"count": 4})
        Recipe(train: 4 samples)
    """

    default_config: ClassVar[Mapping[str, Any] | str | os.PathLike[str] | None] = None
    build_keys: ClassVar[Sequence[str] | None] = None
    version: ClassVar[int | str] = 1
    folder: Path

    def build(self, config: Config) -> None:
        """Fill the empty `self.folder`. This runs once, in one of the processes that share it."""

    def load(self, config: Config, split: str) -> Indexable | None:
        """A dataset, or anything that `wrap` takes. None if there is no such split."""
        raise NotImplementedError(f"{type(self).__name__} needs a method load(config, split).")

    def splits(self, config: Config, named: Sequence[str]) -> Iterable[str]:
        """The splits to load, given those that the config has `named`."""
        return dict.fromkeys(["train", "val", "test", *named])

    def extras(self, config: Config) -> Mapping[str, Any]:
        """What the recipe carries beside its splits, as attributes."""
        return {}

    def keys(self) -> Iterable[str] | None:
        """The keys that a config may give this builder, or None if it takes any."""
        return None if self.default_config is None else defaults_of(self)


def defaults_of(builder: Builder) -> Config:
    given = builder.default_config
    return read_config(given) if isinstance(given, str | os.PathLike) else dict(given or {})


def prepare(builder: Builder, config: Config, root: str | None) -> None:
    """Run `build`, unless it has finished for this config in `root` before."""
    kind = type(builder)
    if kind.build is Builder.build:
        return
    keys = config.keys() if builder.build_keys is None else builder.build_keys
    inputs = {key: config.get(key) for key in keys}
    record = json.dumps(
        {"format": _FORMAT, "version": builder.version, "config": inputs},
        sort_keys=True,
        default=_as_json,
    )
    name = f"{quote(kind.__name__)}-{digest(kind.__module__, kind.__qualname__, record)}"
    builder.folder = folder = (Path(root) if root else cache_dir() / "built") / name
    done = folder / ".built.json"
    if done.exists():  # Before the lock, so that finished data may lie on a read-only disk.
        return
    with file_lock(folder.with_name(f"{name}.lock")):
        if done.exists():
            return
        if folder.exists():  # Remove what a crashed build left.
            shutil.rmtree(folder)
        folder.mkdir()
        builder.build(config)
        os.sync()  # After a power cut, the mark must not be there without the files.
        with atomic_write(done) as file:
            file.write(record.encode())


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"A build is known by its config, which must be plain values, not {value!r:.80}. Set "
        "build_keys to the keys that build() reads."
    )
