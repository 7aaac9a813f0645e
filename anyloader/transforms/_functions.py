"""Users' functions as transforms."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from anyloader._core.errors import PipelineError
from anyloader._core.randomness import Rng, seed_globals
from anyloader._core.trees import Sample, write_field
from anyloader._media.conversion import decode_by_kind, for_user, from_user
from anyloader.transforms._base import Effects, Transform, as_names, require_field


@dataclass(frozen=True, repr=False)
class Function(Transform):
    """Calls `function` on the sample, or on one `field` of it, as plain arrays."""

    function: Callable[..., Any]
    field: str | None = None
    takes_rng: bool = False
    _runs_user_code = True

    def __post_init__(self) -> None:
        self._adopt_grains()
        if not callable(self.function):
            raise TypeError(f"Expected a transform or a function, not {self.function!r}.")
        if isinstance(self.function, type) and issubclass(self.function, Transform):
            raise TypeError(f"Pass an instance, as in {self.function.__name__}(), not the class.")
        _refuse_torchvision(self.function)

    def _adopt_grains(self) -> None:
        """Grain's transforms are objects with a method named `map` or `random_map`."""
        given: Any = self.function
        if (grain := sys.modules.get("grain.transforms")) is None:
            return
        if isinstance(given, grain.Filter):
            raise TypeError(
                f"map cannot drop samples. Write data.filter({type(given).__name__}(...).filter)."
            )
        if (is_random := isinstance(given, grain.RandomMap)) or isinstance(given, grain.Map):
            object.__setattr__(self, "function", given.random_map if is_random else given.map)
            object.__setattr__(self, "takes_rng", is_random)

    def effects(self) -> Effects:
        return Effects(as_names(self.field), as_names(self.field))

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        given = for_user(sample if self.field is None else require_field(sample, self.field, self))
        seed_globals(rng.bits())
        result = self.function(given, rng.generator()) if self.takes_rng else self.function(given)
        if self.field is not None:
            write_field(sample, self.field, from_user(result, (self.field,)))
        elif not isinstance(result, Mapping):
            raise PipelineError(
                f"{self} returned {type(result).__name__}, not a sample. Return the dict, or "
                'use map(function, field="image") for a function of one field.'
            )
        else:
            sample = from_user(dict(result))
        return decode_by_kind(sample, rng.context.kinds)

    def __repr__(self) -> str:
        kind = type(self.function)
        if kind.__repr__ is object.__repr__:
            return kind.__name__
        return getattr(self.function, "__name__", None) or repr(self.function)


def _refuse_torchvision(function: Any) -> None:
    """Refuse torchvision's transforms, which on arrays either fail or silently do nothing."""
    if not type(function).__module__.startswith("torchvision.transforms"):
        return
    if type(function).__name__ == "Compose":
        _refuse_torchvision(function.transforms[0])
    elif type(function).__name__ not in ("ToImage", "ToPILImage", "ToTensor", "Lambda"):
        raise TypeError(
            f"torchvision's {type(function).__name__} does not work on arrays. Use anyloader's "
            "transform of that name, or start a torchvision Compose with ToPILImage() and pass "
            'it to map(..., field="image").'
        )
