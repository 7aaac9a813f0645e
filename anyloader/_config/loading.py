"""The `loader` and `mixing` keys of a config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from anyloader._config.builder import Config
from anyloader._config.processors import as_entry, look_up
from anyloader._core.registry import Registry, call_with, check_keys
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.defaults import override
from anyloader._dataset.order import Order
from anyloader._loader.options import Options
from anyloader._orders.buckets import AspectBuckets, Buckets, LengthBuckets
from anyloader._orders.mixes import BATCH_SIZES, mix, mix_batches
from anyloader._orders.repeated import Repeated
from anyloader._orders.weighted import ClassBalanced, Weighted

_FUNCTIONS = ("collate_fn", "worker_init_fn")
_LOADER = [each.name for each in dataclasses.fields(Options)]
_GLOBAL_BATCH_SIZE = 512
_ORDERS = {
    each.__name__: each
    for each in (Weighted, ClassBalanced, Repeated, LengthBuckets, AspectBuckets)
}
ORDERS = Registry("order", "anyloader.orders", lambda: _ORDERS)


def is_training(split: str) -> bool:
    return str(split).lower().startswith("train")


def usual_options(split: str) -> Config:
    return {"global_batch_size": _GLOBAL_BATCH_SIZE, "shuffle": is_training(split)}


def loader_options(owner: Config, split: str, where: str) -> Config:
    """The `loader` of a config or a dataset, and over it that of one split."""
    common = _checked(owner.get("loader"), f"{where}loader")
    own = _checked(owner["splits"].get(split, {}).get("loader"), f"{where}splits.{split}.loader")
    return override(common if is_training(split) else for_evaluation(common), own)


def _checked(given: Any, where: str) -> Config:
    options = check_keys(given, _LOADER, where)
    for key, value in options.items():
        if key in _FUNCTIONS and value is not None and not callable(value):
            raise ValueError(f"{where}: a config cannot name code. Pass {key} to the loader.")
        if key in ("shuffle", "drop_last", "shard"):
            check_flag(value, f"{where}.{key}")
    if options.get("order") is not None:
        options["order"] = _order(options["order"], f"{where}.order")
    return options


def check_flag(value: Any, where: str) -> None:
    if value not in (True, False, None):
        raise ValueError(f"{where} must be true or false, not {value!r}.")


def for_evaluation(options: Config) -> Config:
    """The loader options, less those that would drop or repeat samples."""
    kept = {
        key: value
        for key, value in options.items()
        if key not in ("shuffle", "drop_last", "num_epochs", "order", "consumed_samples")
        and (key, value) not in (("last_batch", "drop"), ("on_error", "replace"))
    }
    if isinstance(order := options.get("order"), Buckets):
        kept["order"] = dataclasses.replace(order, within=None)
    return kept


def _order(entry: Any, where: str) -> Any:
    if isinstance(entry, Order):
        return entry
    order, params = look_up(ORDERS, entry, where)
    if params.get("within"):
        params["within"] = _order(params["within"], f"{where}.params.within")
    return call_with(order, params, f"{where}.params")


def mixed(
    datasets: Mapping[str, Dataset | None], split: str, top: Config, common: Config
) -> Dataset:
    """One split of several datasets. `common` are the options that the whole config gives it."""
    entry = check_keys(as_entry(top.get("mixing")), ("type", "params"), "mixing")
    entry = entry if is_training(split) else {}
    kind = entry.get("type", "size_proportional")
    params = check_keys(entry.get("params"), None, "mixing.params")
    common = override(usual_options(split), common)
    parts = {n: None if d is None else _without_size(d, common) for n, d in datasets.items()}
    if kind == "samples":
        data = call_with(mix, params | {"datasets": parts}, "mixing.params")
    else:
        data = mix_batches(parts, kind, **params | {"tags": top["tags"]})
    # Pass num_epochs on, so that a mix that never ends can refuse it.
    epochs = {key: common[key] for key in common.keys() & {"num_epochs"}}
    return data.with_defaults(**override(common, data.defaults) | epochs)


def _without_size(data: Dataset, common: Config) -> Dataset:
    """The dataset without a batch size that only came from the whole config's options."""
    defaults = {
        key: value
        for key, value in data.defaults.items()
        if key not in BATCH_SIZES or value != common.get(key)
    }
    return Dataset(data.source, (data._reader.pipeline,), defaults, data._reader.options)
