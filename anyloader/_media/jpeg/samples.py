"""Kernels from blocks of coefficients to RGB pixels, with the bits of libjpeg's defaults.

Each component has a ring with its samples for the last two rows of units, from the first wanted
unit to the last. A row of pixels is made as soon as the samples around it are there.
"""

from anyloader._core.jit import helper
from anyloader._media.jpeg import workspace as ws
from anyloader._media.jpeg.idct import inverse_dct
from anyloader._media.kernels.memory import get8, put8
from anyloader._media.kernels.resize import resize_row
from anyloader._media.kernels.vectors import WIDEST, Code, Value, operation


def _blend(code: Code, near: Value, far: Value) -> Value:
    """Three times the nearer row of samples plus the farther one, as int16."""
    return near.load(8, code.width // 2).to(16) * 3 + far.load(8, code.width // 2).to(16)


@operation
def _double_height(
    code: Code, out: Value, near: Value, far: Value, count: Value, bias: Value
) -> None:
    with code.loop(count, code.width // 2) as x:
        (out + x).store(((_blend(code, near + x, far + x) + bias) >> 2).to(8))


@operation
def _double_width(
    code: Code, out: Value, near: Value, far: Value, count: Value, even_bias: Value, odd_bias: Value
) -> None:
    with code.loop(count, code.width) as x:
        at = x >> 1
        before, here, after = (_blend(code, near + at + i, far + at + i) for i in (-1, 0, 1))
        even, odd = (here * 3 + before + even_bias) >> 4, (here * 3 + after + odd_bias) >> 4
        (out + x).store(even | odd << 8)


def _store_rgb(out: Value, red: Value, green: Value, blue: Value) -> None:
    count = red.count
    first, second = red.pick(range(2 * count), green), blue.pick(range(2 * count))
    out.store(
        first.pick((x + count * channel for x in range(count) for channel in range(3)), second)
    )


def _scaled(value: Value, factor: int) -> Value:
    """value * factor / 65536, rounded, without leaving 16 bits."""
    doubled = (((value + value).to(32, signed=True) * factor) >> 16).to(16)
    return (doubled + 1) >> 1


@operation
def _convert(code: Code, out: Value, luma: Value, blue: Value, red: Value, count: Value) -> None:
    """YCbCr to RGB. Each factor is libjpeg's 16-bit one, less a whole multiple of 65536."""
    with code.loop(count, code.width) as x:
        rows = [(row + x).load(8, code.width) for row in (luma, blue, red)]
        halves = []
        for half in zip(*(row.interleave(row.like(0)) for row in rows), strict=True):
            y, cb, cr = half[0].view(16), half[1].view(16) - 128, half[2].view(16) - 128
            low, high = ((c.dot(c.pairs(-22554, 18734)) + 32768) >> 16 for c in cb.interleave(cr))
            r, b = y + cr + _scaled(cr, 26345), y + cb + cb + _scaled(cb, -14942)
            halves.append((r, y - cr + low.pack(high), b))
        _store_rgb(out + x * 3, *(low.pack(high) for low, high in zip(*halves, strict=True)))


@operation
def _convert_grey(code: Code, out: Value, luma: Value, count: Value) -> None:
    with code.loop(count, code.width) as x:
        _store_rgb(out + x * 3, *[(luma + x).load(8, code.width)] * 3)


@helper()
def start_samples(work: int) -> None:
    """Lay out the rings. Vectors run past both ends of a row, so the rows lie well apart."""
    job = ws.job(work)
    job.pitch = ((job.right - job.left) * job.unit_width + 4 * WIDEST - 1) & -WIDEST
    job.ring_mask = 2 * job.unit_height - 1 if job.unit_height <= 16 else ws.MAX_RING_ROWS - 1
    job.next_row = job.box_top
    for i in range(job.components):
        part = ws.component(work, i)
        part.ring = work + ws.RINGS + WIDEST + i * (job.ring_mask + 1) * job.pitch


@helper()
def transform_group(work: int, row: int, column: int, count: int) -> bool:
    """Make the samples of `count` units from the given one on. False if a value is out of range."""
    job, plane, excess = ws.job(work), work + ws.COEFFICIENTS, 0
    for i in range(job.components):
        part, quantiser = ws.component(work, i), work + ws.QUANTISERS + i * ws.QUANTISER_BYTES
        step = 8 * part.wide
        for y in range(8 * row * part.tall, 8 * (row + 1) * part.tall, 8):
            first = part.ring + (y & job.ring_mask) * job.pitch + (column - job.left) * step
            for out in range(first, first + step, 8):
                excess |= inverse_dct(plane, count, quantiser, out, step, job.pitch)
                plane += ws.GROUP_PLANE
    return excess == 0


@helper()
def _full_row(work: int, component: int, y: int) -> int:
    """The address of one component's samples for row `y` of the box, with one for each pixel."""
    job = ws.job(work)
    part = ws.component(work, component)
    origin = job.left * job.unit_width
    if 8 * part.wide == job.unit_width and 8 * part.tall == job.unit_height:
        return part.ring + (y & job.ring_mask) * job.pitch + job.box_left - origin
    wider, taller = job.unit_width // (8 * part.wide), job.unit_height // (8 * part.tall)
    row = y // taller
    neighbour = min(max(row + 2 * (y & 1) - 1, 0), part.rows - 1) if taller == 2 else row
    near = part.ring + (row & job.ring_mask) * job.pitch
    far = part.ring + (neighbour & job.ring_mask) * job.pitch
    out, count = work + ws.UPSAMPLED + component * (ws.MAX_PITCH & -WIDEST), job.box_right - origin
    if wider == 1 and taller == 2:
        _double_height(out, near, far, count, 1 + (y & 1))
    elif wider == 2 and taller <= 2 and part.columns > 2:
        _double_width(out, near, far, count, 4 * taller, 9 - taller)
    else:
        for x in range(-(-count // wider)):
            for i in range(wider):
                put8(out + wider * x + i, get8(near + x))
    return out + job.box_left - origin


@helper()
def finish_row(work: int, row: int) -> None:
    """Make the pixels that this row of units completes."""
    job = ws.job(work)
    for i in range(job.components):
        part = ws.component(work, i)
        if 16 * part.wide == job.unit_width:  # At the edges, a sample is its own neighbour.
            stop = min(8 * part.wide * job.right, part.columns) - 8 * part.wide * job.left
            for y in range(8 * row * part.tall, 8 * (row + 1) * part.tall):
                samples = part.ring + (y & job.ring_mask) * job.pitch
                put8(samples - 1, get8(samples))
                put8(samples + stop, get8(samples + stop - 1))
    # The last row of pixels may be blended with the samples of the next row of units.
    ready = (row + 1) * job.unit_height - (row + 1 < job.bottom)
    width = job.box_right - job.box_left
    while job.next_row < min(ready, job.box_bottom):
        y = job.next_row
        out, luma = job.out + 3 * job.out_width * (y - job.box_top), _full_row(work, 0, y)
        pixels = work + ws.PIXEL_ROW if job.across_blocks else out
        if job.components == 1:
            _convert_grey(pixels, luma, width)
        else:
            _convert(pixels, luma, _full_row(work, 1, y), _full_row(work, 2, y), width)
        resize_row(pixels, job.across_table, job.across_blocks, job.across_groups, out)
        job.next_row = y + 1
