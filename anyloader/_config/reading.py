"""Config files as plain values, and the paths in them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from anyloader._core.errors import suggest

MAX_CONFIG_BYTES = 1 << 20
# With aliases written out: a few lines of YAML can stand for billions of values.
MAX_CONFIG_VALUES = 500_000
_REFERENCE = re.compile(r"(\\?)\$\{((?:[^{}]|\{[^{}]*\})*)\}")
_VARIABLE = re.compile(r"(?:oc\.)?env:\s*(\w+)\s*(?:,(.*))?")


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


def interpolated(config: Any, root: Mapping[str, Any]) -> Any:
    """`config` with each ${a.b} replaced by that value of `root`, and ${env:NAME} by a variable."""
    made = 0

    def fill(value: Any, is_copy: bool) -> Any:
        nonlocal made
        made += is_copy * (1 + (len(value) // 64 if isinstance(value, str) else 0))
        if made > MAX_CONFIG_VALUES:
            raise ValueError("The config's ${...} references make it too large. Use fewer.")
        if isinstance(value, Mapping):
            return {key: fill(each, is_copy) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(fill(each, is_copy) for each in value)
        if not isinstance(value, str):
            return value
        if (whole := _REFERENCE.fullmatch(value)) and not whole[1]:  # It keeps its type.
            return fill(_referred(whole[2], root), True)
        return _REFERENCE.sub(lambda m: m[0][1:] if m[1] else str(fill(m[0], True)), value)

    try:
        return fill(config, False)
    except RecursionError:
        raise ValueError("The config's ${...} references go in a circle. Break it.") from None


def _referred(reference: str, root: Any) -> Any:
    if variable := _VARIABLE.fullmatch(reference.strip()):
        name, default = variable.groups()
        if name not in os.environ and default is None:
            raise ValueError(f"The config needs the environment variable {name}. Set it.")
        return (
            os.environ[name].replace("${", r"\${") if name in os.environ else default.strip(" '\"")
        )
    for key in re.findall(r"[^.\[\]]+", reference.strip()) or [""]:
        items = dict(enumerate(root)) if isinstance(root, list | tuple) else root
        known = {str(k): v for k, v in items.items()} if isinstance(items, Mapping) else {}
        if key not in known or reference.startswith("."):
            raise ValueError(
                f"The config has nothing at ${{{reference}}}. Give the keys from its top, or write "
                f"\\${{ for the characters themselves. {suggest(key, known)}"
            )
        root = known[key]
    return root


def merge(base: Any, top: Any) -> Any:
    """`top` over `base`, key by key at every depth. A mapping of another `type` replaces it."""
    if not isinstance(top, Mapping):
        return top
    if not isinstance(base, Mapping) or top.get("type", base.get("type")) != base.get("type"):
        base = {}
    return {key: merge(base.get(key), top.get(key, base.get(key))) for key in {**base, **top}}


def resolve(value: Any, data_dir: str, may_be_name: bool = False) -> Any:
    """Resolve a relative path from `data_dir`. A possible hub name stays unless it is a file."""
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        return value
    path = os.path.join(data_dir, os.path.expanduser(value))
    return value if may_be_name and not os.path.exists(path) else path
