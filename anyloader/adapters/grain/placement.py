"""Which rows a JAX process needs for a sharding, and how they become global arrays."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anyloader.batch.collate import Unnormalized
from anyloader.core.errors import suggest
from anyloader.core.trees import Path, field_name, map_leaves
from anyloader.media.conversion import from_user
from anyloader.sampler.batching import Rows

Shardings = NamedSharding | Mapping[str, NamedSharding] | None

# Fields of free shape, such as text padded to the longest row, would add layouts without end.
_MAX_LAYOUTS = 4096
# What JAX's public calls end in, after checks that cost more than loading a batch of arrays.
# The first batch of each shape and dtype takes the public way.
_put_unchecked = getattr(pxla, "batched_device_put", None)


class DevicePlacement:
    """A `Placement` for shardings. Fields that a dict leaves out have their rows as its first."""

    least = 1

    def __init__(self, sharding: Shardings, shard: bool) -> None:
        if sharding is None:
            devices = jax.devices() if shard else jax.local_devices()
            sharding = NamedSharding(Mesh(np.array(devices), ("data",)), PartitionSpec("data"))
        self._by_field = dict(sharding) if isinstance(sharding, Mapping) else {}
        self._all: list[Any] = list(self._by_field.values()) or [sharding]
        if not all(isinstance(each, NamedSharding) for each in self._all):
            raise TypeError(
                "sharding must be a NamedSharding, such as NamedSharding(mesh, P('data')), or a "
                f"dict of them by field, not {sharding!r}."
            )
        self._default = _trimmed(self._all[0], 1) if self._by_field else self._all[0]
        self._shard = shard
        devices = [device for each in self._all for device in each.mesh.devices.flat]
        self.platform = devices[0].platform
        self.members = sorted({device.process_index for device in devices})
        if jax.process_index() not in self.members:
            raise ValueError(
                f"The sharding has devices of the processes {self.members} and none of this one, "
                f"{jax.process_index()}. Use the loader only there, or a mesh of jax.devices()."
            )
        self.processes = len(self.members) if shard else 1
        self.multiple = math.lcm(*map(_row_shards, self._all))
        self._rows: dict[int, Rows] = {}
        self._layouts: dict[tuple[Any, ...], _Layout] = {}

    def rows(self, width: int) -> Rows:
        if width not in self._rows:
            needed = np.full(width, not self._shard)
            for each in self._all:
                for index in _trimmed(each, 1).addressable_devices_indices_map((width,)).values():
                    needed[index] = True
            rows = np.flatnonzero(needed)
            is_block = rows[-1] - rows[0] + 1 == len(rows)
            self._rows[width] = range(rows[0], rows[-1] + 1) if is_block else rows
        return self._rows[width]

    def put(self, batch: Any, width: int) -> Any:
        """This process's rows of a step of `width` as global arrays. Strings stay lists."""
        if self._by_field and isinstance(batch, Mapping):
            for name in self._by_field.keys() - batch.keys() - {"index", "valid"}:
                raise ValueError(f"sharding names the field {name!r}. {suggest(name, batch)}")
        return map_leaves(partial(self._put_leaf, width), batch)

    def _put_leaf(self, width: int, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Unnormalized):
            return self._layout(width, path, leaf.images).normalized(leaf)
        array = leaf if isinstance(leaf, np.ndarray) else from_user(leaf)
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUTMm":
            return leaf
        array = _narrowed(array, path)
        return self._layout(width, path, array).put(array)

    def _layout(self, width: int, path: Path, array: np.ndarray) -> "_Layout":
        key = (width, path, array.shape, array.dtype)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = self._new_layout(width, path, array.shape)
        return layout

    def _new_layout(self, width: int, path: Path, shape: tuple[int, ...]) -> "_Layout":
        held = self.rows(width)
        has_rows = shape[:1] == (len(held),)
        if not has_rows and len(held) < width:
            raise ValueError(
                f"{field_name(path)} has the shape {shape}, which is not one row for each sample, "
                "so it cannot be joined across processes. Pad it to a fixed shape."
            )
        shape = (width, *shape[1:]) if has_rows else shape
        sharding = self._by_field.get(path[0], self._default) if path else self._default
        sharding = _trimmed(sharding, len(shape) if has_rows else 0)
        try:
            return _Layout(sharding, shape, held if has_rows else None)
        except ValueError as error:
            raise ValueError(
                f"{field_name(path)} has the shape {shape}, which does not divide by "
                f"{sharding.spec}. To shard fields differently, pass a dict of shardings."
            ) from error


class _Layout:
    """Cuts the rows that this process holds of one field into its devices' pieces.

    Pieces go device by device, so no process waits for another.
    """

    def __init__(self, sharding: NamedSharding, shape: tuple[int, ...], held: Rows | None) -> None:
        self._sharding, self._shape, self._held = sharding, shape, held
        by_device: Any = sharding.addressable_devices_indices_map(shape)
        self._devices = list(by_device)
        self._indices = [self._locally(index) for index in by_device.values()]
        self._type: Any = None

    def _locally(self, index: Any) -> Any:
        """An index into the global array as one into this process's rows."""
        if self._held is None:
            return ...
        bounds = np.searchsorted(self._held, index[0].indices(self._shape[0])[:2])
        return (slice(*bounds.tolist()), *index[1:])

    def put(self, array: np.ndarray) -> jax.Array:
        if self._type is not None and _put_unchecked:
            pieces = [array[index] for index in self._indices]
            return _put_unchecked(self._type, self._sharding, pieces, self._devices)
        result = jax.make_array_from_callback(
            self._shape, self._sharding, lambda index: array[self._locally(index)]
        )
        self._type = result.aval
        return result

    def normalized(self, field: Unnormalized) -> jax.Array:
        """Finished on each device by itself, so the mesh's axis types do not matter."""
        axis = field.channel_axis
        pieces = jax.device_put([field.images[index] for index in self._indices], self._devices)
        tables = (field.table[index[axis]] for index in self._indices)
        pieces = [_look_up(*pair, axis) for pair in zip(pieces, tables, strict=True)]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, pieces)


def _trimmed(sharding: NamedSharding, rank: int) -> NamedSharding:
    spec = PartitionSpec(*tuple(sharding.spec)[:rank])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _row_shards(sharding: NamedSharding) -> int:
    axes = next(iter(sharding.spec), None) or ()
    return math.prod(
        sharding.mesh.shape[axis] for axis in ([axes] if isinstance(axes, str) else axes)
    )


def _narrowed(array: np.ndarray, path: Path) -> np.ndarray:
    """`array` in the dtype that JAX would give it, which must not lose a value silently."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    if array.dtype.kind in "iu":
        lost = (narrow := array.astype(dtype)) != array
    else:
        with np.errstate(over="ignore"):
            lost = np.isinf(narrow := array.astype(dtype)) != np.isinf(array)
    if np.count_nonzero(lost):
        raise OverflowError(
            f"{field_name(path)} holds {array[lost][0]}, which does not fit in JAX's {dtype}. "
            "Enable jax_enable_x64, or leave the field out with select()."
        )
    return narrow


@partial(jax.jit, static_argnums=2)
def _look_up(images: jax.Array, table: jax.Array, channel_axis: int) -> jax.Array:
    """Finish a `Normalize`. A table gives the same bits everywhere; arithmetic would not."""
    channels = jax.lax.broadcasted_iota(np.int32, images.shape, channel_axis)
    return table.reshape(-1).at[channels * 256 + images].get(mode="promise_in_bounds")
