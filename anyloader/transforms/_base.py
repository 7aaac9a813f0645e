"""What a transform is, and what it declares about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from anyloader._core.errors import PipelineError, suggest
from anyloader._core.kinds import Kind, implied_kind, renamed_field
from anyloader._core.randomness import Rng, fresh_key, preserved_globals, seed_globals
from anyloader._core.trees import Sample, read_field
from anyloader._media.conversion import for_user, from_user
from anyloader.transforms._stages import BatchStage

if TYPE_CHECKING:
    from anyloader._text.encoders import Tokenizer

Field = str | tuple[str, ...] | None
Names = tuple[str, ...] | None


@dataclass(frozen=True)
class Effects:
    """What a transform declares about itself: the fields that it uses, and whether it is random.

    Datasets, orders and packs use this to leave out work that cannot matter, such as decoding
    images to count labels. The defaults say that nothing is known, which is always safe.

    Attributes:
        reads: The fields that it reads, the main one first. None if it may read any.
        writes: The fields that it adds, changes or removes. None if it may write any.
        kinds: It also reads and writes the fields of these kinds, whatever their names.
        draws: Whether its result depends on its random draws. None if that is not known.
        renames: The fields that only get another name, old to new.
        keeps: If it drops all but some fields, those fields.
        picks: If it takes one item of a list, the list's field and the item's.
        follows: Which of an order's choices for a step it obeys, such as "shape" or "length".
        is_linear: Whether it gives the same result before and after samples are averaged.

    Examples:
        >>> effects = T.CleanText(field="caption").effects()
        >>> effects.writes, effects.draws
        (('caption',), False)
    """

    reads: Names = None
    writes: Names = None
    kinds: frozenset[str] = frozenset()
    draws: bool | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    keeps: Names = None
    picks: tuple[str, str] | None = None
    follows: frozenset[str] = frozenset()
    is_linear: bool = False

    @classmethod
    def _of_all(cls, steps: Iterable["Transform"], draws: bool) -> "Effects":
        """The effects of a transform that may apply any of `steps`, and may itself draw."""
        effects = [step.effects() for step in steps]
        moved = [tuple(name for pair in each.renames.items() for name in pair) for each in effects]
        dropped: list[Names] = [None for each in effects if each.keeps is not None]
        drawing = {draws, *(each.draws for each in effects)}
        return cls(
            _union([*(each.reads for each in effects), *moved]),
            _union([*(each.writes for each in effects), *moved, *dropped]),
            frozenset().union(*(each.kinds for each in effects)),
            True if True in drawing else None if None in drawing else False,
            follows=frozenset().union(*(each.follows for each in effects)),
        )

    def _may_write(self, name: str) -> bool:
        """Whether the values of this field may be different afterwards."""
        if self.writes is None or implied_kind(name) in self.kinds:
            return True
        return any(f"{name}.".startswith(f"{each}.") for each in self.writes)

    def _name_before(self, name: str) -> str:
        """What the field that is called `name` afterwards was called before."""
        return renamed_field(name, {new: old for old, new in self.renames.items()})


def _union(names: list[Names]) -> Names:
    if None in names:
        return None
    return tuple(dict.fromkeys(name for each in names for name in each or ()))


def as_names(field: Field) -> Names:
    """A transform's `field` argument as a tuple, or None if it names nothing."""
    return (field,) if isinstance(field, str) else tuple(field) if field else None


class TokenFields(NamedTuple):
    """What a transform that turns text into tokens declares about its results."""

    tokenizer: "Tokenizer"
    pad_id: int
    tokens: str  # The name of the field of ids.
    mask: str | None  # The name of the field that is 0 on padding, if there is one.
    labels: str | None = None  # The name of the field of labels, if it makes one.


class Transform(ABC):
    """The base class of all transforms. A transform turns one sample into another.

    A subclass defines `transform`. For a transform of images, subclass `ImageTransform`.

    Examples:
        >>> class Shout(T.Transform):
        ...     def transform(self, sample, rng):
        ...         return sample | {"text": sample["text"].upper()}
        >>> Shout()("hello")
        'HELLO'
    """

    # Whether `transform` also works on a dict of whole columns, without drawing.
    _columnar: bool = False
    # Whether it can take a whole `ImageBatch` with a `RowsRng`: "uint8" if only before `Normalize`,
    # "any" if also after it, and None if not at all.
    _batches_images: ClassVar[str | None] = None
    # Whether it may decode images or plan work on them, which `loader.stats()` then has to time.
    _uses_pixels: ClassVar[bool] = False
    # Whether it turns uint8 images into floats.
    _makes_floats: ClassVar[bool] = False
    # Whether it is, or calls, users' code, around which the global generators are seeded.
    _runs_user_code: ClassVar[bool] = False
    # Whether it turns class numbers into rows of probabilities.
    _makes_probabilities: bool = False
    # Whether `transform` does nothing, because all of its work is in its batch stage.
    _leaves_samples_alone: bool = False
    # Whether users wrote its class.
    _is_users_class: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A user's subclass may not keep the promises of its base class.
        if not cls.__module__.startswith("anyloader."):
            cls._is_users_class = cls._runs_user_code = True
            cls._columnar = cls._leaves_samples_alone = False
            cls._batches_images = None
            if "transform" in vars(cls) and "effects" not in vars(cls):
                cls.effects = Transform.effects  # type: ignore[method-assign]

    @abstractmethod
    def transform(self, sample: Sample, rng: Rng) -> Sample:
        """The new sample. The dict may be changed in place, but the values in it may not.

        Images in it may be undecoded `Pixels`, whose `render()` gives the array.
        """

    def effects(self) -> Effects:
        """Declare which fields this transform reads and writes, and whether it is random.

        By default it may use any field or, if it has the attribute `field`, only that one.
        """
        names = as_names(getattr(self, "field", None))
        return Effects(names, names)

    def _children(self) -> tuple["Transform", ...]:
        """The transforms that this one contains."""
        return ()

    def _batch_stage(self) -> BatchStage | None:
        """The part of its work that needs a whole batch, if there is one."""
        return None

    def _token_fields(self) -> TokenFields | None:
        """Its tokenizer and the names of its results, if it turns text into tokens."""
        return None

    def _bucket_shapes(self) -> Sequence[Sequence[int]]:
        """The heights and widths to which it resizes images, if it follows `AspectBuckets`."""
        return ()

    def _restore(self, sample: Sample) -> Sample:
        """For `preview`: a finished sample, with any picture that this step cut up made whole."""
        return sample

    def _undo(self, name: str, kind: Kind | None, values: np.ndarray) -> np.ndarray:
        """For `preview`: a picture's channels-last values as they looked before this step."""
        return values

    def _walk(self) -> Iterator["Transform"]:
        """This transform, and then all that it contains."""
        yield self
        for child in self._children():
            yield from child._walk()

    def __call__(self, value: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Transform one image, clip, string or sample, outside a loader.

        Args:
            value: An array, a Pillow image, a string, or a sample as a dict.
            rng: A seed or a NumPy generator, to repeat the draws. Without one, they follow
                `torch.manual_seed` or, if torch is not loaded, `random.seed`. Inside a source or
                function that a loader runs, they follow that loader's seed.

        Returns:
            The new value, with images as NumPy arrays. It is a dict if `value` was one, or if the
            transform makes other fields.
        """
        if rng is not None:
            key = int.from_bytes(np.random.default_rng(rng).bytes(8), "little")
        else:
            key = 0 if self.effects().draws is False else fresh_key()
        name = None if isinstance(value, Mapping) else self._bare_field(value)
        sample = from_user(value if name is None else {name: value})
        users = any(each._runs_user_code for each in self._walk())
        with preserved_globals() if users else nullcontext():
            if self._is_users_class:
                seed_globals(key)
            result = for_user(self.transform(sample, Rng(key)))
        return result[name] if result.keys() == {name} else result

    def _bare_field(self, value: Any) -> str:
        """The field under which this transform expects a value that came without a dict."""
        reads = (each.effects().reads for each in self._walk())
        usual = "text" if isinstance(value, str) else "image"
        return next((names[0] for names in reads if names), usual)


def require_field(sample: Sample, name: str, user: object) -> Any:
    """The field `name`, or an error that says which transform wanted it."""
    try:
        return read_field(sample, name)
    except KeyError:
        raise PipelineError(f"{user} needs the field {name!r}. {suggest(name, sample)}") from None
