"""Processors: transforms, and users' functions of a sample, made from `{type, params}`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import anyloader.transforms as transforms
from anyloader._config.bert import MaskedToken
from anyloader._config.reading import resolve
from anyloader._config.words import SimpleSentence, SimpleWord, Vocab, VqaAnswer
from anyloader._core.registry import Registered, Registry, call_with, check_keys, parameters
from anyloader._text.opening import tokenizer
from anyloader.transforms._fields import Rename, Select

_ENTRY = ("type", "params")


def _select(fields: Sequence[str]) -> Select:
    return Select((fields,) if isinstance(fields, str) else tuple(fields))


def _rename(**names: str) -> Rename:
    return Rename(names)


@cache
def _built_in() -> dict[str, Any]:
    public = {name: getattr(transforms, name) for name in transforms.__all__}
    return {
        **{
            name: value
            for name, value in public.items()
            if isinstance(value, type) and issubclass(value, transforms.Transform)
        },
        "simple_word": SimpleWord,
        "simple_sentence": SimpleSentence,
        "vocab": Vocab,
        "vqa_answer": VqaAnswer,
        "bert_tokenizer": partial(MaskedToken, mask_probability=0.0),
        "masked_token": MaskedToken,
        "select": _select,
        "rename": _rename,
    }


PROCESSORS = Registry("processor", "anyloader.processors", _built_in)


def register_processor(name: str) -> Callable[[Registered], Registered]:
    """A decorator that lets a config name a processor of your own.

    It decorates a class or a function that takes the config's `params`, and returns a transform or
    a function of a sample.

    Args:
        name: The `type` by which configs refer to it. It must not be taken.

    Examples:
        >>> @al.register_processor("add_to_label")
        ... def add_to_label(amount):
        ...     return lambda sample: sample | {"label": sample["label"] + amount}
        >>> steps = [{"type": "add_to_label", "params": {"amount": 5}}]
        >>> recipe = al.from_builder("image_folder", {"root": "photos", "processors": steps})
        >>> int(recipe.train[0]["label"])
        5
    """
    return PROCESSORS.register(name)


def by_key(entries: Any, where: str) -> dict[str, Any]:
    """A config's processors as a mapping. Those of a list are keyed by their types."""
    if not isinstance(entries, list | tuple):
        return {key: as_entry(each) for key, each in check_keys(entries, None, where).items()}
    seen: Counter[str] = Counter()
    keyed = {}
    for entry in filter(None, map(as_entry, entries)):
        kind = str(check_keys(entry, _ENTRY, f"An entry of {where}").get("type"))
        seen[kind] += 1
        keyed[kind if seen[kind] == 1 else f"{kind}_{seen[kind]}"] = entry
    return keyed


def as_entry(given: Any) -> Any:
    """A bare name stands for that type with no parameters."""
    return {"type": given} if isinstance(given, str) else given


def look_up(registry: Registry, entry: Any, where: str) -> tuple[Any, dict[str, Any]]:
    """What an entry's `type` names, and its `params`."""
    entry = check_keys(as_entry(entry), _ENTRY, where)
    try:
        if "type" not in entry:
            raise ValueError(f"It needs a type, which names the {registry.kind}.")
        return registry.get(entry["type"]), check_keys(entry.get("params"), None, "params")
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def make_processor(entry: Any, data_dir: str, where: str) -> Any:
    factory, params = look_up(PROCESSORS, entry, where)
    params = {
        name: _argument(name, value, data_dir, f"{where}.params.{name}")
        for name, value in params.items()
    }
    if "data_dir" in (parameters(factory) or ()):
        params.setdefault("data_dir", data_dir)
    return call_with(factory, params, f"{where}.params")


def _argument(name: str, value: Any, data_dir: str, where: str) -> Any:
    if name == "tokenizer_config":  # Its `type` names a tokenizer, and no processor.
        return value
    if name in ("preprocessor", "transforms"):
        value = as_entry(value)
    if isinstance(value, Mapping) and "type" in value and value.keys() <= {*_ENTRY}:
        return make_processor(value, data_dir, where)
    if isinstance(value, list):
        return tuple(_argument(name, each, data_dir, where) for each in value)
    if name == "tokenizer" and isinstance(value, str):
        return tokenizer(resolve(value, data_dir, may_be_name=True))
    if name in ("mean", "std") and isinstance(value, str):
        constants = {each: getattr(transforms, each) for each in transforms.__all__}
        check_keys({value: None}, filter(str.isupper, constants), where)
        return constants[value]
    return value
