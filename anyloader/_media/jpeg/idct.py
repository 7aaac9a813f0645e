"""The inverse DCT, in the integer arithmetic of libjpeg's default method, so with the same bits.

Each segment of a vector holds one row of a block, so several blocks are transformed at once.
"""

from anyloader._media.jpeg import workspace as ws
from anyloader._media.kernels.vectors import Code, Register, Value, operation

# libjpeg's 13-bit factors, multiplied out: what coefficients 1, 3, 5 and 7 add to samples 0 to 3.
_ODD = (
    (11363, 9633, 6437, 2260),
    (9633, -2259, -11362, -6436),
    (6437, -11362, 2261, 9633),
    (2260, -6436, 9633, -11363),
)
_EVEN = (10703, 4433), (4433, -10704)  # What coefficients 2 and 6 add to samples 0 and 1.
_ONE = 1 << 13


def _transform(rows: list[Value], shift: int, offset: int) -> list[Value]:
    """One pass, down the columns of eight rows of int16."""
    paired = (rows[a].interleave(rows[b]) for a, b in ((0, 4), (2, 6), (1, 3), (5, 7)))
    halves = []
    for of04, of26, of13, of57 in zip(*paired, strict=True):
        rounding = (offset << shift) + (1 << (shift - 1))
        outer, inner = (of04.dot(of04.pairs(_ONE, sign * _ONE)) + rounding for sign in (1, -1))
        far, near = (of26.dot(of26.pairs(*factors)) for factors in _EVEN)
        even = outer + far, inner + near, inner - near, outer - far
        odd = [of13.dot(of13.pairs(*f[:2])) + of57.dot(of57.pairs(*f[2:])) for f in _ODD]
        sums = [even[i] + odd[i] for i in range(4)] + [even[i] - odd[i] for i in (3, 2, 1, 0)]
        halves.append([each >> shift for each in sums])
    return [low.pack(high) for low, high in zip(*halves, strict=True)]


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose each block. Three rounds of interleaving do that, for int16 and for bytes."""
    half = len(rows) // 2
    for _ in range(3):
        rows = [each for i in range(half) for each in rows[i].interleave(rows[i + half])]
    return rows


@operation
def inverse_dct(
    code: Code, plane: Value, count: Value, quantiser: Value, out: Value, step: Value, pitch: Value
) -> Value:
    """Turn the first `count` blocks of a plane into samples, and leave the plane zeroed.

    Each block's samples are written `step` bytes to the right of the previous block's. Up to three
    more blocks than `count` are written. The result is nonzero if a value was too large to come
    from a real picture.
    """
    blocks, elements = code.width // 16, code.width // 2
    zero = code.constant(0, 16, elements)
    excess = Register(zero)

    def for_each_block(offset: int) -> Value:
        return (quantiser + offset).load(16, 8).pick(list(range(8)) * blocks)

    with code.loop(count, blocks) as first:
        rows, over = [], excess.value
        for y in range(8):
            at = plane + first * 16 + y * ws.GROUP_PITCH
            row = at.load(16, elements)
            at.store(zero)
            size = row.call("abs", code.constant(0, 1))
            over |= size.call("usub.sat", for_each_block(ws.LIMITS + 16 * y))
            rows.append(row * for_each_block(16 * y))
        rows = _transform(rows, 11, 0)
        signs = zero
        # libjpeg-turbo adds two of these in 16 bits, so check that they fit in 15.
        for row in rows:
            signs |= row + (1 << 14)
        excess.value = over | signs.shift_down(15)
        columns = _transform(_transpose(rows), 18, 128)
        two_rows = _transpose([columns[x].pack(columns[x + 1]) for x in range(0, 8, 2)])
        target, are_adjacent = out + first * step, step.compare("==", 8)
        with code.when(are_adjacent):
            for y in range(8):
                (target + pitch * y).store(
                    two_rows[y // 2].view(64).pick(range(y % 2, 2 * blocks, 2))
                )
        with code.when(step.compare("!=", 8)):
            for y in range(8):
                for block in range(blocks):
                    samples = two_rows[y // 2].view(64).pick([2 * block + y % 2])
                    (target + pitch * y + step * block).store(samples)
    return excess.value.compare("!=", 0).mask()
