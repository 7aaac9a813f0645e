"""Tables of the things that a config may name. A config can reach nothing else."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack, get_args, get_origin

from anyloader._core.errors import suggest

Registered = TypeVar("Registered", bound=Callable[..., Any])


class Registry:
    """Names for one `kind` of thing: built in, registered, or entry points of `group`."""

    def __init__(self, kind: str, group: str, built_in: Callable[[], Mapping[str, Any]]) -> None:
        self.kind, self._group, self._built_in = kind, group, built_in
        self._registered: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[Registered], Registered]:
        if not isinstance(name, str):
            raise TypeError(f'Give the {self.kind} a name, as in @register_{self.kind}("mine").')

        def add(entry: Registered) -> Registered:
            earlier = self._registered.get(name) or self._built_in().get(name)
            # A notebook cell that runs again defines the same thing anew.
            if earlier and _full_name(earlier) != _full_name(entry):
                raise self._taken(name, [_full_name(earlier), _full_name(entry)])
            self._registered[name] = entry
            return entry

        return add

    def get(self, name: object) -> Any:
        from importlib.metadata import entry_points

        offered = entry_points(group=self._group)
        found = [point.load() for point in offered if point.name == name]
        known = {**self._built_in(), **self._registered}
        if isinstance(name, str) and name in known:
            found.append(known[name])
        if len(origins := sorted(set(map(_full_name, found)))) > 1:
            raise self._taken(name, origins)
        if not found:
            names = sorted({*known, *offered.names})
            raise ValueError(f"There is no {self.kind} {name!r}. {suggest(name, names)}")
        return found[0]

    def _taken(self, name: object, origins: list[str]) -> ValueError:
        return ValueError(
            f"The {self.kind} name {name!r} is taken twice, by {' and '.join(origins)}. "
            "Choose another name for one of them."
        )


def _full_name(entry: Any) -> str:
    return f"{entry.__module__}.{getattr(entry, '__qualname__', entry)}"


def check_keys(given: Any, known: Iterable[str] | None, where: str) -> dict[str, Any]:
    """`given` as a dict that has only `known` keys, or any if that is None. None is empty."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"{where} must be a mapping of names to values, not {given!r:.80}.")
    known = None if known is None else list(known)
    for key in given or ():
        if known is not None and key not in known:
            raise ValueError(f"{where} has no key {key!r}. {suggest(key, known)}")
    return dict(given or {})


def parameters(function: Callable[..., Any]) -> list[str] | None:
    """The keyword arguments that `function` takes, or None if it takes any."""
    names: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.VAR_KEYWORD:
            if get_origin(each.annotation) is not Unpack:
                return None
            names += get_args(each.annotation)[0].__annotations__  # The keys of a TypedDict.
        elif each.kind != each.VAR_POSITIONAL:
            names.append(each.name)
    return names


def call_with(function: Callable[..., Any], arguments: Any, where: str) -> Any:
    """`function(**arguments)`, with errors that say `where` in a config they came from."""
    arguments = check_keys(arguments, parameters(function), where)
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"{where} is {error}.") from None
    try:
        return function(**arguments)
    except Exception as error:
        error.add_note(f"While making {where}.")
        raise
