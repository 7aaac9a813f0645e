"""A contact sheet: cards as one HTML page or one PNG. Users' text stays text in both."""

import base64
import io
import os
import textwrap
from dataclasses import dataclass
from html import escape
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from anyloader._core.errors import printable
from anyloader._inspection.cards import Card
from anyloader._storage.files import atomic_write

_WIDTH, _GAP, _LINE, _NARROWEST = 1900, 8, 15, 224
_CHARACTER_WIDTH = 6.6  # In pixels: a generous mean at the font's size.
_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
{body}
"""


@dataclass(frozen=True, repr=False)
class ContactSheet:
    """A batch as a sheet of pictures. A notebook shows it, and `save` writes it to a file."""

    title: str
    cards: list[Card]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .png, or an .html page that needs no other file."""
        path = Path(path).expanduser()
        if check_format(path) == ".png":
            content = _png(self.image())
        else:
            content = _PAGE.format(title=_html(self.title), body=self._repr_html_()).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)

    def image(self) -> Image.Image:
        tiles = [_tile(card) for card in self.cards]
        places, width, height = _flow([tile.size for tile in tiles], _WIDTH, 2 * _GAP)
        heading = _text([self.title], max(width, 3 * _NARROWEST), "black")
        size = heading.width + 2 * _GAP, heading.height + height + 3 * _GAP
        sheet = Image.new("RGB", size, "white")
        sheet.paste(heading, (_GAP, _GAP))
        for tile, (x, y) in zip(tiles, places, strict=True):
            sheet.paste(tile, (_GAP + x, heading.height + 2 * _GAP + y))
        return sheet

    def __repr__(self) -> str:
        return f"ContactSheet({self.title!r})"

    def _repr_html_(self) -> str:
        return (
            f'<div style="font: 13px sans-serif"><p><b>{_html(self.title)}</b></p>'
            '<div style="display: flex; flex-wrap: wrap; gap: 16px">'
            f"{''.join(map(_figure, self.cards))}</div></div>"
        )


def check_format(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".png", ".html", ".htm"):
        raise ValueError(f"A contact sheet is a .png or an .html file, and {path} is neither.")
    return suffix


def _html(text: str) -> str:
    return escape(printable(text)).replace("$", "<span>$</span>")  # So that it is not TeX.


def _png(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "PNG", compress_level=1)
    return stream.getvalue()


def _bands(card: Card) -> list[list[Image.Image]]:
    """The pictures that stand side by side: all of a card's, but each clip apart."""
    if any(len(strip.frames) > 1 for strip in card.strips):
        return [strip.frames for strip in card.strips]
    return [[strip.frames[0] for strip in card.strips]]


def _width(card: Card) -> int:
    """A card's width: that of its widest band of pictures, but no more than the sheet's."""
    widest = max(sum(frame.width + _GAP // 2 for frame in band) for band in _bands(card))
    return min(max(widest - _GAP // 2, _NARROWEST), _WIDTH)


def _notes(card: Card) -> list[str]:
    return [*(strip.title for strip in card.strips), card.title]


def _img(frame: Image.Image) -> str:
    data = base64.b64encode(_png(frame)).decode()
    return f'<img alt="" style="align-self: start; margin: 0" src="data:image/png;base64,{data}">'


def _figure(card: Card) -> str:
    bands = "".join(
        f'<div style="display: flex; flex-wrap: wrap; gap: {_GAP // 2}px; '
        f'margin-bottom: {_GAP // 2}px">{"".join(map(_img, band))}</div>'
        for band in _bands(card)
    )
    lines = "".join(f"<div>{_html(line)}</div>" for line in card.lines)
    notes = "".join(f'<div style="opacity: 0.6">{_html(line)}</div>' for line in _notes(card))
    return (
        f'<figure style="margin: 0; width: {_width(card)}px; max-width: 100%">{bands}'
        f'<figcaption style="overflow-wrap: anywhere">{lines}{notes}</figcaption></figure>'
    )


def _tile(card: Card) -> Image.Image:
    width = _width(card)
    parts = [_joined(band, width) for band in _bands(card)]
    parts += _text(card.lines, width, "black"), _text(_notes(card), width, "grey")
    return _joined(parts, width)


def _joined(parts: list[Image.Image], width: int) -> Image.Image:
    places, _, height = _flow([part.size for part in parts], width, _GAP // 2)
    tile = Image.new("RGB", (width, height), "white")
    for part, place in zip(parts, places, strict=True):
        tile.paste(part, place)
    return tile


def _text(lines: list[str], width: int, colour: str) -> Image.Image:
    columns = int(width / _CHARACTER_WIDTH)
    wrapped = [part for line in lines for part in textwrap.wrap(printable(line), columns)]
    image = Image.new("RGB", (width, _LINE * len(wrapped)), "white")
    for number, line in enumerate(wrapped):
        ImageDraw.Draw(image).text((0, _LINE * number), line, colour, _FONT)
    return image


def _flow(
    sizes: list[tuple[int, int]], most: int, gap: int
) -> tuple[list[tuple[int, int]], int, int]:
    """Places for rectangles in rows no wider than `most`, and the width and height of them all."""
    places, x, y, right, bottom = [], 0, 0, 0, 0
    for width, height in sizes:
        if x and x + width > most:
            x, y = 0, bottom + gap
        places.append((x, y))
        right, bottom, x = max(right, x + width), max(bottom, y + height), x + width + gap
    return places, right, bottom


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:  # Pillow's own font has no accents, Greek or Cyrillic.
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:
        return ImageFont.load_default(12)


_FONT = _font()
