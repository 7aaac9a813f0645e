"""Finding damage in a JPEG that a decoder would silently hide.

Our own decoder checks ordinary files. Others, such as progressive, CMYK and padded files, are given
to libjpeg, which reports damage only through the text of its warnings.
"""

import re

import simplejpeg

from anyloader._media.jpeg.decode import is_sound
from anyloader._media.jpeg.header import JpegHeader

_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_AFTER_CODES = (*range(0xD0, 0xD8), 0xD9)  # The restart markers, and the end of the image.


def find_damage(data: bytes, header: JpegHeader | None) -> str | None:
    """What is wrong with the coded data: "" if nothing, and None if only Pillow can tell."""
    if (header and is_sound(data, header)) or not (complaint := _complaint(data)):
        return ""
    if header:
        complaint = _complaint(_with_plain_header(data, header))
    if not (spare := _SPARE_BYTES.search(complaint)):
        return complaint if "corrupt" in complaint.lower() else None
    if not header and int(spare[2], 16) not in _AFTER_CODES:
        return None  # The spare bytes may only lie between the header's segments.
    # Some writers pad a scan or a restart interval with one or two repeated values. Spare bytes
    # that come from damage have many different values.
    count, marker = int(spare[1]), re.compile(re.escape(bytes.fromhex(f"ff{spare[2]}")))
    ends = (found.start() for found in marker.finditer(data, header.scan_at if header else 0))
    is_padding = any(len(set(data[end - count : end])) <= 2 for end in ends if end >= count)
    return None if is_padding else complaint


def _complaint(data: bytes) -> str:
    try:
        simplejpeg.decode_jpeg(data)
    except ValueError as error:
        return str(error)
    return ""


def _with_plain_header(data: bytes, header: JpegHeader) -> bytes:
    """The file with a header that libjpeg has no complaint about.

    libjpeg reports only its first complaint, so a harmless one would hide any damage.
    """
    kept = (data[start - 4 : stop] for marker, start, stop in header.segments if marker < 0xE0)
    head = b"".join([data[:2], *kept])
    if not header.progressive:  # Some cameras write zeros for the range of coefficients.
        head = head[:-3] + b"\0\x3f\0"
    return head + data[header.scan_at :]
