"""Config files as plain values, and the paths in them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

MAX_CONFIG_BYTES = 1 << 20
# With aliases written out: a few lines of YAML can stand for billions of values.
MAX_CONFIG_VALUES = 500_000


class _Yaml(yaml.SafeLoader):
    """Plain values only, and no key twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return node


# YAML 1.1 reads 1e-3 as text, and 010 as 8.
_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)
_Yaml.add_constructor(
    "tag:yaml.org,2002:int",
    lambda loader, node: (
        int(node.value) if node.value.isdecimal() else loader.construct_yaml_int(node)
    ),
)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice. Keep one")
        found[key] = value
    return found


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a JSON file, or in YAML if the name has any other ending."""
    path = Path(path).expanduser()
    with open(path, "rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    try:
        if len(content) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES:,} bytes")
        if path.suffix.lower() == ".json":
            config = json.loads(content, object_pairs_hook=_unique)
        else:
            config = yaml.load(content, _Yaml)
        if not isinstance(config, dict):
            raise ValueError("it must hold a mapping of names to values")
        _check_size(config)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not a usable config: {error}.") from None
    return config


def _check_size(config: Any) -> None:
    waiting, count = [config], 0
    while waiting:
        if isinstance(value := waiting.pop(), dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
            if (count := count + len(value)) > MAX_CONFIG_VALUES:
                raise ValueError(f"its aliases make it more than {MAX_CONFIG_VALUES:,} values")


def merge(base: Any, top: Any) -> Any:
    """`top` over `base`, key by key at every depth. A mapping of another `type` replaces it."""
    if not isinstance(top, Mapping):
        return top
    if not isinstance(base, Mapping) or top.get("type", base.get("type")) != base.get("type"):
        base = {}
    return {key: merge(base.get(key), top.get(key, base.get(key))) for key in {**base, **top}}


def resolve(value: Any, data_dir: str, may_be_name: bool = False) -> Any:
    """A relative path as one from `data_dir`. What may be a name stays, unless it is there."""
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        return value
    path = os.path.join(data_dir, os.path.expanduser(value))
    return value if may_be_name and not os.path.exists(path) else path
