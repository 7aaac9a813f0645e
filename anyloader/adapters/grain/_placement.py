"""Which rows a JAX process needs for a sharding, and how they become global arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding

from anyloader._core.trees import Path, field_name, is_flat_list, map_leaves
from anyloader._media.conversion import from_user
from anyloader._media.unnormalized import Unnormalized
from anyloader.adapters.grain._finishing import finish
from anyloader.adapters.grain._shardings import FieldShardings, key_name, row_shards, trimmed
from anyloader.sampler._batching import Rows

# Fields of free shape, such as text padded to the longest row, would add layouts without end.
_MAX_LAYOUTS = 4096
# What JAX's public calls end in, after checks that cost more than loading a batch of arrays.
# The first batch of each shape and dtype takes the public way.
_put_unchecked = getattr(pxla, "batched_device_put", None)

Field = np.ndarray | Unnormalized


class DevicePlacement:
    """A `Placement` for shardings.

    Args:
        shardings: Of the fields.
        shard: Whether processes load only their own rows.
        microbatches: The length of a new first axis, or None for no such axis.
        samples: The size of the dataset, which decides the dtype of `index`.
    """

    least = 1

    def __init__(
        self, shardings: FieldShardings, shard: bool, microbatches: int | None, samples: int
    ) -> None:
        self._shardings, self._shard, self._samples = shardings, shard, samples
        self._microbatches = microbatches
        devices = [device for each in shardings.all for device in each.mesh.devices.flat]
        self.platform = devices[0].platform
        self.is_host_memory = any("host" in (each.memory_kind or "") for each in shardings.all)
        self.members = sorted({device.process_index for device in devices})
        if jax.process_index() not in self.members:
            raise ValueError(
                f"The sharding has devices of the processes {self.members} and none of this one, "
                f"{jax.process_index()}. Use the loader only there, or a mesh of jax.devices()."
            )
        self.processes = len(self.members) if shard else 1
        self.multiple = math.lcm(*map(row_shards, shardings.all)) * (microbatches or 1)
        self._rows: dict[int, Rows] = {}
        self._layouts: dict[tuple[Any, ...], _FieldPieces] = {}

    def rows(self, width: int) -> Rows:
        if width not in self._rows:
            count = self._microbatches or 1
            needed = np.full(width // count, not self._shard)
            for each in self._shardings.all:
                for index in (
                    trimmed(each, 1).addressable_devices_indices_map(needed.shape).values()
                ):
                    needed[index] = True
            rows = np.flatnonzero(np.tile(needed, count))
            is_block = rows[-1] - rows[0] + 1 == len(rows)
            self._rows[width] = range(rows[0], rows[-1] + 1) if is_block else rows
        return self._rows[width]

    def put(self, batch: Any, width: int) -> Any:
        """This process's rows of a step of `width` as global arrays. Strings stay lists."""

        def put(path: Path, field: Field) -> jax.Array:
            layout = self._layout(width, path, field.shape, field.dtype)
            return layout.finish(field) if isinstance(field, Unnormalized) else layout.put(field)

        # Moving batches is what a loader is for, so no transfer here is an accident.
        with jax.transfer_guard("allow"):
            return self._map_arrays(put, lambda leaf: leaf, batch)

    def describe(self, batch: Any, width: int, rows: int) -> Any:
        """The `ShapeDtypeStruct`s of a step of `width`, from a `batch` of some of its rows."""
        held = len(self.rows(width))

        def described(path: Path, field: Field) -> jax.ShapeDtypeStruct:
            shape = (held, *field.shape[1:]) if field.shape[:1] == (rows,) else field.shape
            layout = self._layout(width, path, shape, field.dtype)
            return jax.ShapeDtypeStruct(layout.shape, field.dtype, sharding=layout.sharding)

        def on_host(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (len(leaf),) if is_flat_list(leaf) else np.shape(leaf)
            return jax.ShapeDtypeStruct((held, *shape[1:]) if shape[:1] == (rows,) else shape, "O")

        return self._map_arrays(described, on_host, batch)

    def _map_arrays(
        self, on_device: Callable[[Path, Field], Any], on_host: Callable[[Any], Any], batch: Any
    ) -> Any:
        """`batch` with each array of numbers, in JAX's dtype, and each other value replaced."""
        paths = []

        def visit(path: Path, leaf: Any) -> Any:
            paths.append(path)
            if isinstance(leaf, Unnormalized):
                return on_device(path, leaf)
            array = leaf if isinstance(leaf, np.ndarray) else from_user(leaf)
            if isinstance(array, np.ndarray) and array.dtype.kind not in "OSUTMm":
                return on_device(path, self._narrowed(array, path))
            if is_flat_list(leaf) or jax.tree_util.all_leaves([leaf]) or leaf is None:
                return on_host(leaf)
            # A class that is registered with JAX, such as a Flax dataclass from a collate_fn.
            return jax.tree_util.tree_map_with_path(
                lambda keys, each: visit((*path, *map(key_name, keys)), each),
                leaf,
                is_leaf=is_flat_list,
            )

        result = map_leaves(visit, batch)
        self._shardings.check_names(paths)
        return result

    def _narrowed(self, array: np.ndarray, path: Path) -> np.ndarray:
        """`array` in the dtype that JAX would give it, which must not lose a value silently."""
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype == array.dtype:
            return array
        is_index = path == ("index",)
        if is_index and self._samples >= 1 << 31:  # Filler has the index `len(data)`.
            if self._samples >= 1 << 32:
                raise OverflowError(
                    f"The dataset has {self._samples:,} samples, and their 'index' does not fit in "
                    "JAX's 32 bits. Pass with_index=False, or enable jax_enable_x64."
                )
            dtype = np.dtype(np.uint32)
        if array.dtype.kind in "iu":
            lost = (narrow := array.astype(dtype)) != array
        else:
            with np.errstate(over="ignore"):
                lost = np.isinf(narrow := array.astype(dtype)) != np.isinf(array)
            # Whole numbers with gaps come as floats, and ids must not be rounded either.
            if (large := (abs(array) > 2**24) & (abs(array) <= 2**53)).any():
                are_whole = np.array_equal(array, array.real.round(), equal_nan=True)
                lost |= large & (narrow != array) & are_whole
        if np.count_nonzero(lost):
            raise OverflowError(
                f"{field_name(path)} holds {array[lost][0]}, which does not fit in JAX's {dtype}. "
                "Enable jax_enable_x64, or leave the field out with select()."
            )
        return narrow

    def _layout(
        self, width: int, path: Path, shape: tuple[int, ...], dtype: np.dtype
    ) -> "_FieldPieces":
        key = (width, path, shape, dtype)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = self._new_layout(width, path, shape)
        return layout

    def _new_layout(self, width: int, path: Path, local: tuple[int, ...]) -> "_FieldPieces":
        held, count = np.asarray(self.rows(width)), self._microbatches
        sharding, rank = self._shardings.of(path), len(local)
        if local[:1] == (len(held),):
            leading: tuple[int, ...] = (width,) if count is None else (count, width // count)
            shape = (*leading, *local[1:])
            sharding = trimmed(sharding, rank, before=len(leading) - 1)
            held = held[: len(held) // (count or 1)]  # Each microbatch has the same ones.
        elif len(held) < width or (count and rank):
            purpose = "joined across processes" if len(held) < width else "cut into microbatches"
            raise ValueError(
                f"{field_name(path)} has the shape {local}, which is not one row for each sample, "
                f"so it cannot be {purpose}. Pad it to a fixed shape."
            )
        else:  # A collate_fn has made another first axis, and this process has all of it.
            shape, leading, held = local, local[:1], np.arange(local[0] if rank else 0)
            sharding = trimmed(sharding, rank if self._shardings.is_given else 0)
        try:
            return _FieldPieces(sharding, shape, len(leading), held)
        except ValueError as error:
            raise ValueError(
                f"{field_name(path)} has the shape {shape}, which does not divide by "
                f"{sharding.spec}. To shard fields differently, pass a dict of shardings, in "
                "which P() gives every device the whole field."
            ) from error


class _FieldPieces:
    """Cuts the rows that this process holds of one field into its devices' pieces.

    Pieces go device by device, so no process waits for another.

    Args:
        sharding: Of the global array.
        shape: Of the global array.
        leading: How many axes its rows take: two with microbatches, and none for a scalar.
        held: This process's places on the last of those axes.
    """

    def __init__(
        self, sharding: NamedSharding, shape: tuple[int, ...], leading: int, held: np.ndarray
    ) -> None:
        self.sharding, self.shape, self._leading, self._held = sharding, shape, leading, held
        self._local = (*shape[: leading - 1], len(held), *shape[leading:]) if leading else ()
        by_device: Any = sharding.addressable_devices_indices_map(shape)
        self._devices = list(by_device)
        self._indices = [self._locally(index) for index in by_device.values()]
        self._type: Any = None

    def _locally(self, index: Any) -> Any:
        """An index into the global array as one into this process's rows."""
        if (axis := self._leading - 1) < 0:
            return ...
        bounds = np.searchsorted(self._held, index[axis].indices(self.shape[axis])[:2])
        return (*index[:axis], slice(*bounds.tolist()), *index[axis + 1 :])

    def put(self, array: np.ndarray) -> jax.Array:
        array = array.reshape(self._local)
        if self._type is not None and _put_unchecked:
            pieces = [array[index] for index in self._indices]
            return _put_unchecked(self._type, self.sharding, pieces, self._devices)
        result = jax.make_array_from_callback(
            self.shape, self.sharding, lambda index: array[self._locally(index)]
        )
        self._type = result.aval
        return result

    def finish(self, field: Unnormalized) -> jax.Array:
        """Finished on each device by itself, so the mesh's axis types do not matter."""
        leading, pieces = self._leading, []
        numbers = np.arange(len(field)).reshape(self._local[:leading])
        for device, index in zip(self._devices, self._indices, strict=True):
            rows = numbers[index[:leading]]
            # Under the script's own mesh, JAX refuses work on only one of its devices.
            with jax.set_mesh(Mesh(np.array([device]), ("piece",))):
                piece = finish(field.take(rows.ravel()), device)
                piece = piece.reshape(*rows.shape, *field.shape[1:]) if leading > 1 else piece
                if any(each != slice(None) for each in index[leading:]):
                    piece = piece[(..., *index[leading:])]
                home = SingleDeviceSharding(device, memory_kind=self.sharding.memory_kind)
                pieces.append(jax.device_put(piece, home))
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, pieces)
