"""Captions while they are still text: choosing one, cleaning, dropping and mirroring it."""

import copy
import dataclasses
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from anyloader._core.errors import bad_sample, check_probability
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, remove_field, write_field
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._image.geometry import RandomHorizontalFlip

_SIDES = re.compile(r"\b(?:(left)|right)\b", re.IGNORECASE)


def flat_texts(value: Any, field: str) -> tuple[list[str], tuple[int, ...]]:
    """The strings of a text, a list of texts or a column of either, and the shape they lie in."""
    if isinstance(value, str):
        return [value], ()
    if isinstance(value, bytes):
        return [value.decode()], ()
    if isinstance(value, np.ndarray | np.generic):
        return flat_texts(value.tolist(), field)
    if not isinstance(value, list | tuple):
        raise bad_sample(f"The field {field!r}", f"expected text, found {value!r:.60}")
    if {str}.issuperset(map(type, value)):
        return list(value), (len(value),)
    parts, shapes = zip(*(flat_texts(each, field) for each in value), strict=True)
    if len(set(shapes)) > 1:
        raise bad_sample(f"The field {field!r}", "its lists of texts differ in length")
    return [text for part in parts for text in part], (len(value), *shapes[0])


def _edit(sample: Sample, field: str, user: Transform, edit: Callable[[list[str]], Any]) -> Sample:
    texts, shape = flat_texts(require_field(sample, field, type(user).__name__), field)
    edited = edit(texts)
    shaped = edited if len(shape) == 1 else np.array(edited, object).reshape(shape).tolist()
    write_field(sample, field, shaped)
    return sample


@dataclass(frozen=True, kw_only=True)
class CleanText(Transform):
    """Tidy a text, or each text of a list. The steps run in the order of these arguments.

    Args:
        strip_accents: Whether to apply Unicode's NFKD, and then remove combining marks.
        lowercase: Whether to make it lower case.
        remove: Characters to delete.
        to_space: Characters that become a space.
        strip_end: Whether to remove trailing spaces.
        field: The field that holds the text.

    Examples:
        >>> T.CleanText(strip_accents=True, lowercase=True, remove="!")("Café!")
        'cafe'
    """

    strip_accents: bool = False
    lowercase: bool = False
    remove: str = ""
    to_space: str = ""
    strip_end: bool = False
    field: str = "text"
    _columnar = True

    def effects(self) -> Effects:
        return Effects((self.field,), (self.field,), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        return _edit(sample, self.field, self, self._clean)

    def _clean(self, texts: list[str]) -> list[str]:
        if self.strip_accents:
            texts = [text if text.isascii() else _without_accents(text) for text in texts]
        if self.lowercase:
            texts = list(map(str.lower, texts))
        if self._changes:
            # A pass over all the texts at once is several times faster than one for each.
            joined = self._replace("\0".join(texts)).split("\0")
            texts = joined if len(joined) == len(texts) else list(map(self._replace, texts))
        return [text.rstrip(" ") for text in texts] if self.strip_end else texts

    def _replace(self, text: str) -> str:
        for old, new in self._changes.items():
            text = text.replace(old, new)
        return text

    @cached_property
    def _changes(self) -> dict[str, str]:
        spaces = {each: " " for each in self.to_space if each not in self.remove}
        return dict.fromkeys(self.remove, "") | spaces


def _without_accents(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


@dataclass(frozen=True)
class _OneCaption(Transform):
    _: KW_ONLY
    field: str = "captions"
    into: str = "text"
    _is_random: ClassVar[bool] = True

    def effects(self) -> Effects:
        names = self.field, self.into
        return Effects(names[:1], names, draws=self._is_random, picks=names)

    @abstractmethod
    def _draw(self, rng: Rng, count: int) -> int: ...

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        texts, _ = flat_texts(require_field(sample, self.field, type(self).__name__), self.field)
        if not texts:
            raise bad_sample(f"The field {self.field!r}", "there is no caption to choose")
        remove_field(sample, self.field)
        sample[self.into] = texts[self._draw(rng, len(texts))]
        return sample


class RandomCaption(_OneCaption):
    """Replace a sample's list of captions by one of them, which is drawn anew in each epoch.

    Args:
        field: The field that holds the list.
        into: The field that gets the caption.

    Examples:
        >>> captions = ["A dog.", "A puppy."]
        >>> T.RandomCaption()({"captions": captions})["text"] in captions
        True
    """

    def _draw(self, rng: Rng, count: int) -> int:
        return rng.below(count)


class FirstCaption(_OneCaption):
    """Replace a sample's list of captions by the first of them.

    Args:
        field: The field that holds the list.
        into: The field that gets the caption.

    Examples:
        >>> T.FirstCaption()({"captions": ["A dog.", "A puppy."]})
        {'text': 'A dog.'}
    """

    _is_random = False

    def _draw(self, rng: Rng, count: int) -> int:
        return 0


@dataclass(frozen=True)
class CaptionDropout(Transform):
    """Replace the caption by chance, as classifier-free guidance needs. It goes before `Tokenize`.

    Args:
        p: The probability for each sample.
        replacement: What a dropped caption becomes.
        field: The field of the caption, or of a list of them that are dropped together.

    Examples:
        >>> T.CaptionDropout(p=1)({"text": "A dog."})
        {'text': ''}
    """

    p: float = 0.1
    replacement: str = ""
    _: KW_ONLY
    field: str = "text"

    def __post_init__(self) -> None:
        check_probability(self.p)

    def effects(self) -> Effects:
        return Effects((self.field,), (self.field,), draws=True)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        drops = rng.random() < self.p
        return _edit(
            sample,
            self.field,
            self,
            lambda texts: [self.replacement] * len(texts) if drops else texts,
        )


@dataclass(frozen=True)
class RandomHorizontalFlipWithText(RandomHorizontalFlip):
    """Mirror some images, and swap the English words "left" and "right" in their captions.

    Args:
        p: The probability that an image is mirrored.
        text: The field that holds the caption.
        inclusive_boxes: As for `RandomHorizontalFlip`.
        keypoint_pairs: As for `RandomHorizontalFlip`.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> flip = T.RandomHorizontalFlipWithText(p=1)
        >>> flip({"image": image, "text": "A bright lamp on the left"})["text"]
        'A bright lamp on the right'
    """

    text: str = dataclasses.field(default="text", kw_only=True)
    _batches_images: ClassVar[Any] = None

    def effects(self) -> Effects:
        effects = super().effects()
        return dataclasses.replace(effects, writes=(*(effects.writes or ()), self.text))

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        require_field(sample, self.text, type(self).__name__)
        if self.draw(copy.copy(rng), 0, 0).flip:
            _edit(sample, self.text, self, lambda texts: [_SIDES.sub(_other, t) for t in texts])
        return super().transform(sample, rng)


def _other(side: re.Match[str]) -> str:
    word, other = side[0], "right" if side[1] else "left"
    return other.upper() if word.isupper() else other.title() if word[0].isupper() else other
