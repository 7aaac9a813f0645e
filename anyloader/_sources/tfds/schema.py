"""The features of plain tf.train.Example files, which no file describes: found from all records."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from anyloader._core.errors import BadSampleError, check_choice
from anyloader._core.kinds import implied_kind
from anyloader._media.decoding import Decoding
from anyloader._media.image import EncodedImage

_MAX_FEATURES = 10_000
_DTYPES = {"int64_list": np.int64, "float_list": np.float32}
# TensorFlow's detection and ImageNet records have a value for each object under these names.
_PER_OBJECT, _NO_OBJECT = "image/object/", -1

Content = Literal["number", "text", "bytes", "image"]
FeatureType = type[str] | type[bytes] | type[list[Any]] | Literal["str", "bytes", "image", "list"]
_CONTENTS: dict[str, Content] = {"str": "text", "bytes": "bytes", "image": "image"}


@dataclass
class Survey:
    """What all the records together hold under one name. It is cached as JSON."""

    first_in: int  # The first sample that has it.
    lacking_in: int | None = None  # The first sample that lacks it.
    stored_as: str | None = None  # The list of tf.train.Feature that holds its values.
    differs_in: int | None = None  # The first sample that uses another of those lists.
    fewest: int = 1 << 62
    most: int = 0
    is_text: bool = True
    has_images: bool = False

    def add(self, feature: Any, index: int) -> None:
        stored_as = feature.WhichOneof("kind")
        values = getattr(feature, stored_as).value if stored_as else ()
        self.fewest, self.most = min(self.fewest, len(values)), max(self.most, len(values))
        if not values:
            return
        self.stored_as = self.stored_as or stored_as
        if stored_as != self.stored_as:
            self.differs_in = index if self.differs_in is None else self.differs_in
        elif stored_as == "bytes_list" and not self.has_images:
            for value in values:
                if not _is_text(value):
                    self.is_text = False
                    self.has_images = self.has_images or _is_image(value)


def _is_text(value: bytes) -> bool:
    try:
        return "\0" not in value.decode()
    except UnicodeDecodeError:
        return False


def _is_image(value: bytes) -> bool:
    try:
        EncodedImage(value, "a feature")
    except BadSampleError:
        return False
    return True


class Surveyor:
    """Takes the features of one readable record after another."""

    def __init__(self) -> None:
        self.surveys: dict[str, Survey] = {}
        self._first: int | None = None

    def add(self, features: Mapping[str, Any], index: int) -> None:
        self._first = index if self._first is None else self._first
        for name in features:
            if name not in self.surveys:
                if len(self.surveys) == _MAX_FEATURES:
                    raise OverflowError(f"there are more than {_MAX_FEATURES:,} different features")
                self.surveys[name] = Survey(index, None if index == self._first else self._first)
            self.surveys[name].add(features[name], index)
        if len(features) < len(self.surveys):
            for name, survey in self.surveys.items():
                if survey.lacking_in is None and name not in features:
                    survey.lacking_in = index


@dataclass(frozen=True, slots=True)
class Feature:
    """How one feature becomes a field.

    Attributes:
        is_single: Whether the field is the one value itself, and not an array or a list of values.
        fill: What stands in for a value that a record lacks, or None.
        width: With `fill`, the length that a record's values are padded to.
    """

    name: str
    stored_as: str
    content: Content
    is_single: bool
    fill: Any
    width: int

    @classmethod
    def of(cls, name: str, survey: Survey, given: FeatureType | None, fill: Any) -> "Feature":
        """From what the records hold, and the user's entries in `types` and `fill`."""
        chosen = given.__name__ if isinstance(given, type) else given
        if chosen is not None:
            check_choice(f"types[{name!r}]", chosen, (*_CONTENTS, "list"))
        stored_as = survey.stored_as or ("bytes_list" if chosen in _CONTENTS else "float_list")
        content: Content = "number"
        if stored_as == "bytes_list":
            is_image = survey.has_images or name == "image/encoded"
            content = "image" if is_image else "text" if survey.is_text else "bytes"
            content = _CONTENTS.get(chosen or "", content)
        elif chosen in _CONTENTS:
            raise ValueError(f"The feature {name!r} holds numbers, so it cannot be {chosen}.")
        if fill is not None:
            _check_fill(name, fill, stored_as, content)
        is_list = chosen == "list" or name.startswith(_PER_OBJECT) or survey.most != 1
        is_single = not is_list and (survey.fewest == 1 or fill is not None or content == "image")
        if fill is None and content == "number" and name.startswith(_PER_OBJECT):
            fill = _NO_OBJECT
        return cls(name, stored_as, content, is_single, fill, survey.most)

    @property
    def is_number(self) -> bool:
        return self.is_single and self.content == "number"

    def decode(
        self, stored: Mapping[str, Any], field: str, origin: object, decoding: Decoding
    ) -> Any:
        """The field's value, from the features of one record."""
        # Looking up a name that is absent gives an empty feature.
        values = getattr(stored[self.name], self.stored_as).value
        if self.content == "number":
            if self.is_single:
                value = values[0] if values else self.fill
                return value if self.stored_as == "int64_list" else np.float32(value)
            return np.array(self._padded(values[:]), _DTYPES[self.stored_as])
        if self.content == "text" and self.is_single and values:
            return values[0].decode()
        if self.content == "image":
            kind = implied_kind(field)
            items = [EncodedImage(each, origin, decoding, kind).pixels() for each in values]
        else:
            items = [each.decode() for each in values] if self.content == "text" else values[:]
        if not (items := self._padded(items)) and self.is_single:
            raise ValueError("the record does not have it")
        return items[0] if self.is_single else items

    def _padded(self, values: list[Any]) -> list[Any]:
        return values if self.fill is None else values + [self.fill] * (self.width - len(values))


def _check_fill(name: str, fill: Any, stored_as: str, content: Content) -> None:
    numbers = (int,) if stored_as == "int64_list" else (int, float)
    wanted = {"number": numbers, "text": (str,), "bytes": (bytes,), "image": ()}[content]
    if type(fill) not in wanted:
        takes = " or ".join(each.__name__ for each in wanted) or "no fill, since it holds images"
        raise ValueError(f"fill has {fill!r:.80} for the feature {name!r}, which takes {takes}.")
