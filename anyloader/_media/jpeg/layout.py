"""Kernels that read a JPEG's header into the workspace, if it is of the kind that we decode.

That kind is sequential, with 8 bits, Huffman codes and one scan, in grey or YCbCr. Any file that
libjpeg would refuse is declined here too, so that the error comes from that library.
"""

from anyloader._core.jit import helper
from anyloader._media.jpeg import workspace as ws
from anyloader._media.jpeg.tables import ZIGZAG, build_huffman, build_states
from anyloader._media.kernels.memory import (
    compare_bytes,
    copy_bytes,
    get8,
    get32,
    get64,
    get_big_endian16,
    put8,
    put16,
    put64,
)

_JFIF, _ADOBE, _RGB = (int.from_bytes(name, "little") for name in (b"JFIF", b"Adob", b"RGB"))
_QUANTISATION = ws.DEFINITIONS + 8 * 8
# A real picture has no larger coefficient. Builds of libjpeg overflow in different ways on one, so
# such a file is left to the library.
_MAX_COEFFICIENT = 8191


@helper()
def _note_tables(work: int, is_huffman: int, at: int, stop: int) -> bool:
    """Note where each table of one segment starts."""
    while at < stop:
        kind, number = get8(at) >> 4, get8(at) & 15
        if kind > 1 or number > 3 or at + 17 > stop:
            return False
        if is_huffman:
            count = 0
            for i in range(16):
                count += get8(at + 1 + i)
            if not 0 < count <= 256:
                return False
            put64(work + ws.DEFINITIONS + 8 * (4 * kind + number), at)
            at += 17 + count
        else:
            put64(work + _QUANTISATION + 8 * number, at)
            at += 65 + 64 * kind
    return at == stop


@helper()
def _huffman_table(work: int, is_ac: int, number: int) -> int:
    """The address of a table, once it is built, or 0."""
    slot = 4 * is_ac + (number & 3)
    found, table = get64(work + ws.DEFINITIONS + 8 * slot), work + ws.TABLES + slot * ws.TABLE_BYTES
    return table if number < 4 and found and build_huffman(table, found + 1, is_ac) else 0


@helper()
def _read_components(work: int, frame: int, scan: int) -> bool:
    """`frame` and `scan` point at the lists of components in those two headers."""
    job = ws.job(work)
    job.blocks = job.unit_width = job.unit_height = 0
    for i in range(job.components):
        part, selectors = ws.component(work, i), get8(scan + 2 * i + 1)
        factors, number = get8(frame + 3 * i + 1), get8(frame + 3 * i + 2)
        part.wide, part.tall = factors >> 4, factors & 15
        if not (0 < part.wide <= 4 and 0 < part.tall <= 4) or number > 3:
            return False
        if job.components == 1:
            part.wide = part.tall = 1
        part.dc_table = _huffman_table(work, 0, selectors >> 4)
        part.ac_table = _huffman_table(work, 1, selectors & 15)
        steps, blocks = get64(work + _QUANTISATION + 8 * number), part.wide * part.tall
        if min(part.dc_table, part.ac_table, steps) == 0 or job.blocks + blocks > ws.MAX_BLOCKS:
            return False
        if get8(scan + 2 * i) != get8(frame + 3 * i):
            return False
        for k in range(64):
            step = get_big_endian16(steps + 1 + 2 * k) if get8(steps) > 15 else get8(steps + 1 + k)
            at = work + ws.QUANTISERS + i * ws.QUANTISER_BYTES + 2 * ZIGZAG[k]
            put16(at, step)
            put16(at + ws.LIMITS, _MAX_COEFFICIENT // max(step, 1))
        for _ in range(blocks):
            put8(work + ws.BLOCKS + job.blocks, i)
            job.blocks += 1
        job.unit_width = max(job.unit_width, 8 * part.wide)
        job.unit_height = max(job.unit_height, 8 * part.tall)
    for i in range(job.components):
        part = ws.component(work, i)
        if job.unit_width % (8 * part.wide) or job.unit_height % (8 * part.tall):
            return False
        part.columns = -(-job.width * 8 * part.wide // job.unit_width)
        part.rows = -(-job.height * 8 * part.tall // job.unit_height)
    job.across, job.down = -(-job.width // job.unit_width), -(-job.height // job.unit_height)
    return True


@helper()
def _is_ycbcr(frame: int, has_jfif: bool, transform: int) -> bool:
    """libjpeg's rule, from the JFIF marker, Adobe's marker and the names of the components."""
    first, second, third = get8(frame), get8(frame + 3), get8(frame + 6)
    if first in (second, third) or second == third:
        return False
    is_named_rgb = first | second << 8 | third << 16 == _RGB
    return has_jfif or transform == 1 or (transform < 0 and not is_named_rgb)


@helper()
def _read_header(work: int, data: int, end: int) -> bool:
    job = ws.job(work)
    for i in range(12):
        put64(work + ws.DEFINITIONS + 8 * i, 0)
    frame = job.interval = 0
    has_jfif, transform = False, -1
    at = data + 2
    while True:
        if at + 4 > end or get8(at) != 0xFF:
            return False
        marker, start, size = get8(at + 1), at + 4, get_big_endian16(at + 2) - 2
        at = start + size
        if size < 0 or at > end:
            return False
        if marker == 0xDA:
            break
        if marker in (0xC0, 0xC1) and not frame and size > 6 and size == 6 + 3 * get8(start + 5):
            frame = start
        elif marker in (0xC4, 0xDB):
            if not _note_tables(work, int(marker == 0xC4), start, at):
                return False
        elif marker == 0xDD and size == 2:
            job.interval = get_big_endian16(start)
        elif marker == 0xE0 and size >= 14 and get32(start) == _JFIF and get8(start + 4) == 0:
            has_jfif = True
        elif marker == 0xEE and size >= 12 and get32(start) == _ADOBE and get8(start + 4) == 0x65:
            transform = get8(start + 11)
        elif marker >> 4 != 0xE and marker != 0xFE:
            return False
    if not frame or get8(frame) != 8:
        return False
    job.height, job.width = get_big_endian16(frame + 1), get_big_endian16(frame + 3)
    job.components, job.header_size = get8(frame + 5), at - data
    if min(job.height, job.width) == 0 or max(job.height, job.width) > ws.MAX_SIDE:
        return False
    if size != 4 + 2 * job.components or get8(start) != job.components:
        return False
    if job.components != 1 and not (
        job.components == 3 and _is_ycbcr(frame + 6, has_jfif, transform)
    ):
        return False
    if not _read_components(work, frame + 6, start + 1):
        return False
    build_states(work)
    return True


@helper()
def read_layout(work: int, data: int, end: int) -> bool:
    """Set up the job for the file between two addresses. False leaves it to the library."""
    job, latest = ws.job(work), work + ws.LATEST_HEADER
    size = job.header_size
    # Skip a header that equals the last one. Tiny files often share theirs, and reading it would be
    # a quarter of their work.
    if not 0 < size <= min(end - data, ws.MAX_KEPT_HEADER) or compare_bytes(latest, data, size):
        if not _read_header(work, data, end):
            job.header_size = 0
            return False
        copy_bytes(latest, data, min(job.header_size, ws.MAX_KEPT_HEADER))
    job.scan = data + job.header_size
    return True
