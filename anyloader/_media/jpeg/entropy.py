"""The Huffman decoder, which turns a stream of bits into tokens, in several lanes at once.

Decoding one symbol is a chain of dependent loads, during which the processor mostly waits. To use
that time, a "round" starts several "lanes" at different places in the stream, and advances them all
in one loop. Only the first lane knows its state. The others guess and decode nonsense at first, but
Huffman codes fall into step by themselves within a few hundred symbols.

Each lane notes its position and state at regular checkpoints. Its tokens are used only from a
checkpoint that the true decoding, coming from behind, reaches with exactly the same position and
state. Any stretch that no lane covers is decoded on its own, so a bad guess costs only time.

A token is two 16-bit integers: the tag of the state after a symbol (see `tables`), and the symbol's
value. A position is the address of a bit, which is eight times that of its byte. No input can lead
a lane out of bounds: every table entry and every state is valid, damage is just another state, and
a lane that passes the end of the stream is put back there.
"""

from itertools import product

from anyloader._core.jit import helper
from anyloader._media.jpeg import workspace as ws
from anyloader._media.jpeg.tables import MAX_SHORT_BITS
from anyloader._media.kernels.memory import get64, put64
from anyloader._media.kernels.vectors import Code, Register, Value, operation

# How many lanes have their instructions interleaved. More would not fit in the registers.
_SIDE_BY_SIDE = 2
_STEPS_PER_LOAD = 57 // MAX_SHORT_BITS
# In bits: the longest and the shortest stretch that a lane is given, and how far it continues into
# the next lane's stretch, so that the two can meet.
_MAX_SPAN, _MIN_SPAN, _OVERLAP = 40_000, 1_000, 600


def _peek(bit: Value) -> Value:
    """At least 57 bits from `bit` on, highest first."""
    return bit.shift_down(3).load(64).call("bswap") << (bit & 7)


class _HuffmanLane:
    """Generates the machine code of one lane. Its methods run at compile time."""

    def __init__(self, bit: Value, state: Value) -> None:
        self.bit, self.state = Register(bit), Register(state)
        self._word, self._table = Register(bit), Register((state + ws.TABLE_OF).load(64))

    def load(self) -> None:
        """Prepare for up to _STEPS_PER_LOAD steps."""
        self._word.value = _peek(self.bit.value)

    def reload_table(self) -> None:
        """Fetch the table again, which frees its register while other lanes work."""
        self._table.value = (self.state.value + ws.TABLE_OF).load(64)

    def step(self, token: Value) -> None:
        """Decode one symbol, and write its token.

        For a long code, the first table's entry takes no bits, and the long table is then used.
        """
        entry = self._table.value + self._word.value.shift_down(64 - ws.WINDOW) * 4
        with token.code.when(self._take(entry, token).compare("==", 0), likely=False):
            before = self.bit.value
            word = self._word.value = _peek(before)
            entries = self._table.value + ws.LONG_ENTRIES
            self._take(entries + word.shift_down(64 - ws.LONG_WINDOW) * 4, token)
            # Sixteen ones mark the end of a restart interval, after up to seven more that fill its
            # last byte. Skip them all, and note in the token where they end.
            with token.code.when((word >> 48).compare("==", -1)):
                self.bit.value = (before + 23) & -8
                (token + 2).store((self.bit.value >> 3).to(16))
            self._word.value = _peek(self.bit.value)

    def _take(self, entry: Value, token: Value) -> Value:
        taken, slot = entry.load(8).to(64), self.state.value + (entry + 1).load(8).to(64) * 8
        self.state.value, self._table.value = slot.load(64), (slot + ws.TABLE_OF).load(64)
        self._word.value = word = self._word.value.call("fshl", self._word.value, taken)
        bits = word & ((taken.like(1) << taken) - 1)
        self.bit.value += taken
        value = bits.to(16) + (entry + 2).load(16)
        token.store(self.state.value.to(16))
        (token + 2).store(value)
        return taken


@operation
def _burst(code: Code, checkpoint: Value, tokens: Value, end: Value) -> None:
    """Advance every lane by BURST symbols from one checkpoint, and write the next checkpoint."""
    starts = [checkpoint + 16 * lane for lane in range(ws.LANES)]
    lanes = [_HuffmanLane(at.load(64).at_most(end), (at + 8).load(64)) for at in starts]
    with code.loop(4 * ws.BURST, 4 * _STEPS_PER_LOAD) as at:
        for first in range(0, ws.LANES, _SIDE_BY_SIDE):
            numbers = range(first, min(first + _SIDE_BY_SIDE, ws.LANES))
            for number in numbers:
                lanes[number].load()
                lanes[number].reload_table()
            for step, number in product(range(_STEPS_PER_LOAD), numbers):
                lanes[number].step(tokens + at + (number * ws.LANE_BYTES + 4 * step))
    for at, lane in zip(starts, lanes, strict=True):
        (at + ws.CHECKPOINT_BYTES).store(lane.bit.value)
        (at + ws.CHECKPOINT_BYTES + 8).store(lane.state.value)


@operation
def _steps_until(code: Code, goal: Value, checkpoint: Value, tokens: Value) -> Value:
    """Advance one lane to the bit `goal`, or by MAX_TOKENS. Returns the end of its tokens."""
    lane, token = _HuffmanLane(checkpoint.load(64), (checkpoint + 8).load(64)), Register(tokens)
    with code.repeat() as until:
        lane.load()
        lane.step(token.value)
        token.value += 4
        is_full = token.value.compare("==", tokens + 4 * ws.MAX_TOKENS)
        until(is_full | lane.bit.value.compare(">=", goal))
    checkpoint.store(lane.bit.value)
    (checkpoint + 8).store(lane.state.value)
    return token.value


@helper()
def _run_round(work: int, span: int) -> None:
    """Start a lane every `span` bits, and run until each is well into the next one's part."""
    job, checkpoint = ws.job(work), work + ws.CHECKPOINTS
    for lane in range(ws.LANES):
        put64(checkpoint + 16 * lane, job.bit + lane * span)
        put64(checkpoint + 16 * lane + 8, work + ws.ERROR_ROW * ws.ROW_BYTES if lane else job.state)
    bursts, behind = 0, 2
    while behind > 1 and bursts < ws.MAX_BURSTS:
        _burst(checkpoint, work + ws.TOKENS + 4 * ws.BURST * bursts, job.end_bit)
        checkpoint, bursts, behind = checkpoint + ws.CHECKPOINT_BYTES, bursts + 1, 0
        for lane in range(ws.LANES):
            goal = min(job.bit + (lane + 1) * span + _OVERLAP, job.end_bit)
            behind += get64(checkpoint + 16 * lane) < goal
    job.lane, job.checkpoint, job.bursts = 0, 0, bursts


@helper()
def _run_alone(work: int, goal: int) -> tuple[int, int]:
    """Decode in one lane until `goal` is reached, or there is no room for more tokens."""
    job = ws.job(work)
    tokens = work + ws.TOKENS + ws.LANES * ws.LANE_BYTES
    checkpoint = tokens + 4 * ws.MAX_TOKENS
    put64(checkpoint, job.bit)
    put64(checkpoint + 8, job.state)
    stop = _steps_until(goal, checkpoint, tokens)
    job.bit, job.state = get64(checkpoint), get64(checkpoint + 8)
    return tokens, stop


@helper()
def start_tokens(work: int) -> None:
    """Go to the start of the stream."""
    job = ws.job(work)
    job.bit, job.state, job.lane = job.first_bit, work + ws.RESTART_ROW * ws.ROW_BYTES, ws.LANES
    for i in range(3):
        ws.component(work, i).prediction = 0


@helper()
def next_tokens(work: int, share: float) -> tuple[int, int]:
    """The start and end address of the next tokens. Those past the stream's end are errors.

    `share` is about how much of the rest of the stream will be asked for, from 0 to 1.
    """
    job = ws.job(work)
    while True:
        if job.lane == ws.LANES:
            job.bit = min(job.bit, job.end_bit)
            wanted = int(share * (job.end_bit - job.bit))
            if wanted < ws.LANES * _MIN_SPAN:
                return _run_alone(work, min(job.bit + wanted + 64, job.end_bit + 1))
            rounds = wanted // (ws.LANES * _MAX_SPAN) + 1
            _run_round(work, wanted // (ws.LANES * rounds))
        lane = work + ws.CHECKPOINTS + 16 * job.lane
        bit = get64(lane + job.checkpoint * ws.CHECKPOINT_BYTES)
        state = get64(lane + job.checkpoint * ws.CHECKPOINT_BYTES + 8)
        if job.checkpoint == job.bursts:
            job.lane, job.checkpoint = job.lane + 1, 0
        elif bit > job.bit:
            return _run_alone(work, bit)
        elif bit < job.bit or state != job.state:
            job.checkpoint += 1
        else:
            tokens = work + ws.TOKENS + job.lane * ws.LANE_BYTES
            first, last = job.checkpoint, lane + job.bursts * ws.CHECKPOINT_BYTES
            job.bit, job.state, job.checkpoint = get64(last), get64(last + 8), job.bursts
            return tokens + 4 * ws.BURST * first, tokens + 4 * ws.BURST * job.bursts
