"""timm's RandAugment, from its strings, and DeiT III's 3-Augment."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np

from anyloader._core.errors import check_choice, check_integer, check_probability
from anyloader._core.randomness import Rng
from anyloader._core.registry import check_keys
from anyloader.transforms._image.auto_augment import Operation, Policy, recolor
from anyloader.transforms._image.color import ByteTransform
from anyloader.transforms._image.geometric import Interpolation, filter_names
from anyloader.transforms._image.warps import Fill, warp_radius

Choices = str | Sequence[str] | Mapping[str, float] | None

_BLENDS = ["Color", "Contrast", "Brightness", "Sharpness"]
_SCALED = ["Posterize", "Solarize", *_BLENDS]  # These have a second, "Increasing" form.
_SHEARS, _SHIFTS = ["ShearX", "ShearY"], ["TranslateXRel", "TranslateYRel"]
_COMMON = ["AutoContrast", "Equalize", "Invert", "Rotate", "SolarizeAdd", *_SHEARS, *_SHIFTS]
_INCREASING = [f"{name}Increasing" for name in _SCALED]
_THREE = ["SolarizeIncreasing", "Desaturate", "GaussianBlur"]
OPERATIONS = (*_COMMON, *_SCALED, *_INCREASING, "Desaturate", "GaussianBlur")
_TURNS = {"Rotate": 3, "ShearX": 2, "ShearY": 2}
_SETS: dict[str, Choices] = {
    "3a": _THREE,
    "3aw": dict.fromkeys([*_COMMON[:3], *_INCREASING], 1) | _TURNS | dict.fromkeys(_THREE, 6),
    "weights": dict.fromkeys(_COMMON + _INCREASING, 0.05)
    | dict.fromkeys(["ColorIncreasing", "SharpnessIncreasing", "AutoContrast"], 0.25)
    | dict.fromkeys(_SHIFTS, 1)
    | _TURNS,
}
_DEFAULTS = {"m": 10, "n": 2, "p": 0.5, "mstd": 0, "mmax": 10, "inc": 0, "t": None}
_SECTION = re.compile(r"(mstd|mmax|inc|m|n|p)(\d+\.?\d*)|(t)(3aw|3a|weights)")


def operation(name: str, level: float, sign: int, height: int, width: int) -> Operation:
    """What timm's operation does at `level`, its magnitude over 10, in the direction `sign`."""
    plain = name.removesuffix("Increasing")
    grows = plain != name
    if plain in _BLENDS:
        return Operation(plain, max(1 + 0.9 * sign * level, 0.1) if grows else 1.8 * level + 0.1)
    match plain:
        case "Rotate" | "ShearX" | "ShearY":
            return Operation(name, sign * level * (30 if name == "Rotate" else 0.3))
        case "TranslateXRel" | "TranslateYRel":
            return Operation(name[:-3], -sign * level * 0.45 * (width if "X" in name else height))
        case "Posterize":
            return Operation(plain, min(max(4 - int(4 * level), 0) if grows else int(4 * level), 8))
        case "Solarize":
            least = min(int(256 * level), 256)
            return Operation(plain, 256 - least if grows else least)
        case "SolarizeAdd":
            return Operation(name, min(int(110 * level), 128))
        case "Invert":
            return Operation("Solarize", 0)
        case "Desaturate":
            return Operation("Color", max(0.5 - level / 2, 0))
        case "GaussianBlur":
            return Operation(name, min(0.1 + 1.9 * level, 2))
    return Operation(name)


@dataclass(frozen=True)
class TimmRandAugment(Policy):
    """timm's RandAugment, whose operations and magnitudes differ from torchvision's.

    It takes uint8 RGB or grey images and clips. Masks, boxes and keypoints move with them.

    Args:
        config_str: "rand", then sections as in "rand-m9-mstd0.5-inc1". `m` is the magnitude (10),
            `mstd` its standard deviation (0, and over 100 for a uniform draw), `mmax` its limit
            (10), `n` the number of operations (2) and `p` the chance of each (0.5). `inc1` makes
            all grow with the magnitude, and `t3a`, `t3aw` or `tweights` chooses another set.
        interpolation: "nearest", "bilinear", "bicubic", a list to draw from, or "random".
        fill: One level or three, for the pixels that a move uncovers.
        transforms: timm's names of the operations to draw from, or a dict of their weights.
        mask_fill: The same as `fill`, for a mask.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.TimmRandAugment("rand-m9-mstd0.5-inc1")(image).shape
        (48, 64, 3)
    """

    config_str: str = "rand-m9-mstd0.5-inc1"
    interpolation: Interpolation = "random"
    fill: Fill = 128
    transforms: Choices = None
    mask_fill: int = 0

    def __post_init__(self) -> None:
        check_probability(self._settings["p"])
        _ = self._radii, self._fill
        for name in self._choices:
            check_choice("An operation", name, OPERATIONS)
        if isinstance(self._choices, Mapping):
            drawable = sum(weight > 0 for weight in self._choices.values())
            check_integer("The number of weights above 0", drawable, int(self._settings["n"]))

    @cached_property
    def _settings(self) -> dict[str, Any]:
        kind, *sections = self.config_str.split("-")
        found = [match for each in sections if (match := _SECTION.fullmatch(each))]
        if kind != "rand" or len(found) < len(sections):
            raise ValueError(
                f'{self.config_str!r} is not a RandAugment string such as "rand-m9-mstd0.5-inc1". '
                "Its sections are m, n, p, mstd, mmax and inc with a number, t3a, t3aw or tweights."
            )
        return _DEFAULTS | {m[1] or m[3]: float(m[2]) if m[1] else m[4] for m in found}

    @cached_property
    def _choices(self) -> Any:
        chosen = self.transforms or self._settings["t"]
        if isinstance(chosen, str):
            check_choice("transforms", chosen, _SETS)
            return _SETS[chosen]
        return chosen or _COMMON + (_INCREASING if self._settings["inc"] else _SCALED)

    @cached_property
    def _radii(self) -> list[int]:
        return list(map(warp_radius, filter_names(self.interpolation)))

    def draw(self, rng: Rng, height: int, width: int) -> list[Operation]:
        choices, count = self._choices, int(self._settings["n"])
        # This draws by weight without replacement (Efraimidis and Spirakis).
        if isinstance(choices, Mapping):
            keys = {name: rng.random() ** (1 / w) for name, w in choices.items() if w > 0}
            names = sorted(keys, key=keys.__getitem__, reverse=True)[:count]
        else:
            names = [choices[rng.below(len(choices))] for _ in range(count)]
        return [
            operation(name, self._level(rng), 2 * rng.below(2) - 1, height, width)._replace(
                radius=self._radii[rng.below(len(self._radii))]
            )
            for name in names
            if rng.random() < self._settings["p"]
        ]

    def _level(self, rng: Rng) -> float:
        mean, spread = self._settings["m"], self._settings["mstd"]
        if spread > 100:
            mean *= rng.random()
        elif spread:  # Rounded, because the last bit differs between maths libraries.
            mean = round(NormalDist(mean, spread).inv_cdf(rng.random() or 0.5), 6)
        return min(max(mean, 0), self._settings["mmax"] or 10) / 10


def rand_augment_transform(
    config_str: str, hparams: Mapping[str, Any] | None = None, transforms: Choices = None
) -> TimmRandAugment:
    """A `TimmRandAugment`, made with timm's own call.

    Args:
        config_str: Such as "rand-m9-mstd0.5-inc1".
        hparams: May hold `img_mean`, which is the fill, and `interpolation`. `translate_const` is
            accepted, and as in timm none of these operations uses it.
        transforms: The names of the operations to draw from, or a dict of their weights.

    Examples:
        >>> T.rand_augment_transform("rand-m9", {"img_mean": (124, 116, 104)})(image).shape
        (48, 64, 3)
    """
    given = check_keys(hparams, ("img_mean", "interpolation", "translate_const"), "hparams")
    interpolation, fill = given.get("interpolation", "random"), given.get("img_mean", 128)
    return TimmRandAugment(config_str, interpolation, fill, transforms)


@dataclass(frozen=True)
class ThreeAugment(ByteTransform):
    """DeiT III's 3-Augment: make an image grey, solarize it or blur it, chosen at random.

    It takes uint8 RGB or grey images. It solarizes from the level 128 up, and blurs with a sigma
    from 0.1 to 2. DeiT III follows it with `ColorJitter(0.3, 0.3, 0.3)`.

    Args:
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.ThreeAugment()(image).shape
        (48, 64, 3)
    """

    def draw(self, rng: Rng, height: int, width: int) -> Operation:
        blur = Operation("GaussianBlur", rng.uniform(0.1, 2))
        return (Operation("Color", 0), Operation("Solarize", 128), blur)[rng.below(3)]

    def _edit(self, frames: np.ndarray, drawn: Operation) -> np.ndarray:
        return recolor(frames, drawn.name, drawn.amount)
