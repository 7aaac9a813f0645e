"""The texts of a zero-shot evaluation: each class name in each template."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

ClassNames = str | os.PathLike[str] | Iterable[str] | Mapping[str, str]
Templates = str | os.PathLike[str] | Iterable[str | Callable[[str], str]]

_PLACE = re.compile(r"\{\w*\}")


def read_names(given: ClassNames, folders: Sequence[str] | None) -> list[str]:
    """The class names in the order of labels. A mapping gives the name of each folder."""
    names, where = _read(given, "class_names")
    if isinstance(names, Mapping):
        if missing := [folder for folder in folders or () if folder not in names]:
            raise ValueError(f"{where} has no name for the folders {missing[:10]}. Add them.")
        names = [names[folder] for folder in folders or names]
    if wrong := [name for name in names if not isinstance(name, str) or not name]:
        raise ValueError(f"{where} must hold only names, but has {wrong[0]!r:.60}.")
    if folders is not None and len(names) != len(folders):
        raise ValueError(
            f"{where} has {len(names)} names, starting with {names[0]!r}, and there are "
            f"{len(folders)} class folders. Give one name for each folder, in their sorted order."
        )
    return names


def read_templates(given: Templates) -> list[Any]:
    """Each is a function of the name, or a string with a place for it: {} or {word}."""
    is_one = isinstance(given, str) and _PLACE.search(given)
    templates, where = _read([given] if is_one else given, "templates")
    for each in templates:
        if not callable(each) and not (isinstance(each, str) and _PLACE.search(each)):
            raise ValueError(
                f"{where}: {each!r:.60} has no place for the class name. Mark one with {{}}."
            )
    return list(templates)


def fill(template: Any, name: str) -> str:
    return template(name) if callable(template) else name.join(_PLACE.split(template))


def _read(given: Any, what: str) -> tuple[Any, str]:
    """A list or mapping as given, from a JSON file or from a file's lines; and what to call it."""
    if isinstance(given, set | frozenset):
        raise TypeError(f"{what} must be a list, because a set has no order.")
    if not isinstance(given, str | os.PathLike):
        items = given if isinstance(given, Mapping) else list(given)
    else:
        path, what = Path(given).expanduser(), os.fspath(given)
        try:
            text = path.read_text("utf-8-sig")
            if path.suffix.lower() == ".json":
                items = json.loads(text)
            else:
                items = list(filter(None, map(str.strip, text.split("\n"))))
        except ValueError as error:
            raise ValueError(f"{path} is not valid UTF-8 text or JSON: {error}.") from None
    if not items or not isinstance(items, list | Mapping):
        raise ValueError(f"{what} must hold a list with at least one entry.")
    return items, what
