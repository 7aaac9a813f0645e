"""The `sharding` argument: one sharding for a whole batch, or a tree of them for its fields."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anyloader._core.errors import suggest
from anyloader._core.trees import Path, field_name

Shardings: TypeAlias = (
    "NamedSharding | PartitionSpec | Mapping[Any, Shardings] | Sequence[Shardings] | None"
)


class FieldShardings:
    """The sharding of each field. One that a tree leaves out has its rows as the tree's first.

    Args:
        given: The loader's `sharding`.
        mesh: The mesh of any bare `PartitionSpec` in it, or None if no mesh is set.
        devices: Those that rows are spread over if `given` holds no sharding.
        names: The loader's `as_tuple`, whose fields a tuple of shardings stands for.
    """

    def __init__(
        self,
        given: Shardings,
        mesh: Mesh | None,
        devices: Sequence[Any],
        names: Sequence[str] | None,
    ) -> None:
        if names is not None and type(given) in (tuple, list):
            if len(names) != len(tree := list(given)):  # type: ignore[arg-type]
                raise ValueError(
                    f"sharding has {len(tree)} entries, for as_tuple={names!r}. Give it one entry "
                    "for each of those fields."
                )
            given = dict(zip(names, tree, strict=True))
        self._by_path = {path: _named(each, mesh) for path, each in _entries(given, ())}
        self.is_given = bool(self._by_path)
        if not self.is_given:
            rows = Mesh(np.array(devices), ("data",))
            self._by_path[()] = NamedSharding(rows, PartitionSpec("data"))
        self.all = list(self._by_path.values())

    def of(self, path: Path) -> NamedSharding:
        """The entry for the field at `path`, or for the nearest branch that holds it."""
        branches = (path[:length] for length in range(len(path), -1, -1))
        found = next((self._by_path[each] for each in branches if each in self._by_path), None)
        return trimmed(self.all[0], 1) if found is None else found

    def check_names(self, fields: Sequence[Path]) -> None:
        """Refuse an entry that names none of a batch's `fields`."""
        for path in self._by_path.keys() - {(), ("index",), ("valid",)}:
            if not any(each[: len(path)] == path for each in fields):
                beside = [f[len(path) - 1] for f in fields if f[: len(path) - 1] == path[:-1] != f]
                raise ValueError(
                    f"sharding names the field {field_name(path)}. "
                    f"{suggest(path[-1], dict.fromkeys(beside))}"
                )


def current_mesh() -> Mesh | None:
    """The mesh that `jax.set_mesh` has set."""
    return None if (mesh := jax.sharding.get_mesh()).empty else mesh


def key_name(key: Any) -> Any:
    """A step of one of JAX's paths into a tree, as a key, an index or an attribute's name."""
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name
    return key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key


def _entries(tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, NamedSharding | PartitionSpec):
        yield path, tree
    elif isinstance(tree, Mapping | list | tuple):  # In their own order, which JAX would sort.
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _entries(branch, (*path, key))
    else:
        for keys, leaf in jax.tree_util.tree_leaves_with_path(tree):
            yield (*path, *map(key_name, keys)), leaf


def _named(sharding: Any, mesh: Mesh | None) -> NamedSharding:
    if isinstance(sharding, NamedSharding):
        return sharding
    if not isinstance(sharding, PartitionSpec):
        raise TypeError(
            "sharding must be a NamedSharding, such as NamedSharding(mesh, P('data')), a "
            f"PartitionSpec, or a dict or other tree of them by field, not {sharding!r}."
        )
    if mesh is None:
        raise ValueError(
            f"sharding={sharding} needs a mesh. Make or first use the loader under "
            "jax.set_mesh(mesh), or pass NamedSharding(mesh, spec)."
        )
    return NamedSharding(mesh, sharding)


def trimmed(sharding: NamedSharding, rank: int, before: int = 0) -> NamedSharding:
    """`sharding` for `rank` axes, which follow `before` axes that are not sharded."""
    spec = PartitionSpec(*[None] * before, *tuple(sharding.spec)[:rank])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def row_shards(sharding: NamedSharding) -> int:
    """Into how many blocks `sharding` cuts the first axis."""
    axes = next(iter(sharding.spec), None) or ()
    return math.prod(
        sharding.mesh.shape[axis] for axis in ([axes] if isinstance(axes, str) else axes)
    )
