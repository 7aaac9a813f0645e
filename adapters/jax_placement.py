"""Which rows a JAX process needs for a sharding, and how they become global arrays."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anyloader.collate import Unnormalized
from anyloader.errors import suggest
from anyloader.sampler.batching import Rows
from anyloader.samples import Path, field_name, from_user, map_leaves

Shardings = NamedSharding | Mapping[str, NamedSharding] | None

# For each local device, its part of a field as an index into this process's rows.
_Layout = tuple[NamedSharding, list[jax.Device], list[tuple[slice, ...]]]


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
        self.processes = len({device.process_index for device in devices}) if shard else 1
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
        unfinished = leaf if isinstance(leaf, Unnormalized) else None
        array = unfinished.images if unfinished else from_user(leaf)
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUT":
            return leaf
        array = _narrowed(array, path)
        has_rows = array.shape[:1] == (len(self.rows(width)),)
        shape = (width, *array.shape[1:]) if has_rows else array.shape
        key = (path, shape, has_rows)
        if key not in self._layouts:
            self._layouts[key] = self._layout(*key)
        sharding, devices, indices = self._layouts[key]
        if sharding.is_fully_addressable and shape == array.shape and not unfinished:
            return jax.device_put(array, sharding)
        # Device by device: no process waits for another, and the mesh's axis types do not matter.
        pieces = jax.device_put([array[index] for index in indices], devices)
        if unfinished:
            axis = unfinished.channel_axis
            tables = (unfinished.table[index[axis]] for index in indices)
            pieces = [_look_up(*pair, axis) for pair in zip(pieces, tables, strict=True)]
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

    def _layout(self, path: Path, shape: tuple[int, ...], has_rows: bool) -> _Layout:
        if not has_rows and self.processes > 1:
            raise ValueError(
                f"{field_name(path)} has the shape {shape}, which is not one row for each sample, "
                "so it cannot be joined across processes. Pad it to a fixed shape."
            )
        sharding = self._by_field.get(path[0], self._default) if path else self._default
        sharding = _trimmed(sharding, len(shape) if has_rows else 0)
        try:
            by_device = sharding.addressable_devices_indices_map(shape)
        except ValueError as error:
            raise ValueError(
                f"{field_name(path)} has the shape {shape}, which does not divide by "
                f"{sharding.spec}. To shard fields differently, pass a dict of shardings."
            ) from error
        indices: list[Any] = list(by_device.values())
        if has_rows:
            held = np.asarray(self.rows(shape[0]))
            bounds = (np.searchsorted(held, index[0].indices(shape[0])[:2]) for index in indices)
            indices = [(slice(*each), *i[1:]) for each, i in zip(bounds, indices, strict=True)]
        return sharding, list(by_device), indices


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
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if array.dtype.kind in "iu" else np.isinf(narrow) != np.isinf(array)
    if lost.any():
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
