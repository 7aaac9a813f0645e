"""The user's choices about how an image file becomes RGB."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
from PIL import ImageColor

from anyloader._core.errors import check_choice, suggest

Color = Literal["stored", "srgb"]
WHITE = (255, 255, 255)


class ImageOptions(TypedDict, total=False):
    """The keyword arguments that every source of images takes. `open_image` describes them."""

    exif: bool
    background: str | int | tuple[int, int, int] | None
    color: Color
    value_range: tuple[float, float] | Literal["image"] | None


@dataclass(frozen=True)
class Decoding:
    """Checked `ImageOptions` in a standard form, so that two which mean the same are equal."""

    exif: bool = True
    background: tuple[int, ...] | None = WHITE
    color: Color = "stored"
    value_range: tuple[float, float] | Literal["image"] | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Decoding":
        """From the keyword arguments that a user passed."""
        if not options:
            return DEFAULT
        for name in options.keys() - (known := ImageOptions.__annotations__).keys():
            raise TypeError(
                f"Got an unexpected keyword argument {name!r}, which is no option for images "
                f"either. {suggest(name, known)}"
            )
        check_choice("color", color := options.get("color", "stored"), ("stored", "srgb"))
        background = _as_background(options.get("background", WHITE))
        value_range = _as_range(options.get("value_range"))
        return cls(bool(options.get("exif", True)), background, color, value_range)

    def words(self) -> list[str]:
        """The options that differ from the defaults, as words in the name of a pack's member.

        Packs store these words, so they must never change.
        """
        words = [] if self.exif else ["as-stored"]
        if self.background != WHITE:
            words.append(f"on-{bytes(self.background).hex()}" if self.background else "no-alpha")
        if self.color == "srgb":
            words.append("srgb")
        if self.value_range == "image":
            words.append("stretched")
        elif self.value_range:
            words.append("range_{!r}_{!r}".format(*self.value_range).replace(".", "p"))
        return words

    @classmethod
    def from_words(cls, words: Iterable[str]) -> "Decoding":
        """The reverse of `words`."""
        options: dict[str, Any] = {}
        for word in words:
            if word.startswith("on-"):
                options["background"] = f"#{word.removeprefix('on-')}"
            elif word.startswith("range_"):
                options["value_range"] = list(map(float, word.replace("p", ".").split("_")[1:]))
            else:
                options |= _PLAIN_WORDS[word]
        return cls.of(options)


DEFAULT = Decoding()
_PLAIN_WORDS: dict[str, dict[str, Any]] = {
    "as-stored": {"exif": False},
    "no-alpha": {"background": None},
    "srgb": {"color": "srgb"},
    "stretched": {"value_range": "image"},
}


def _as_background(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        levels = np.broadcast_to(ImageColor.getrgb(given) if isinstance(given, str) else given, 3)
    except ValueError:
        levels = np.full(3, -1)
    if levels.dtype.kind not in "iu" or levels.min() < 0 or levels.max() > 255:
        raise ValueError(
            f'background={given!r} is not a colour. Pass a name such as "black", a whole number '
            "from 0 to 255, three such numbers for red, green and blue, or None to drop the alpha."
        )
    return tuple(levels.tolist())


def _as_range(given: Any) -> Any:
    if given is None or (isinstance(given, str) and given == "image"):
        return given
    try:
        low, high = map(float, [] if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(
            f"value_range={given!r} is not a range. Pass the values that stand for black and "
            'white, such as (0, 4095), or "image" to stretch each image over its own values.'
        )
    return low, high
