"""A video's frames, with their times and packets. They are counted, since headers can be wrong."""

from array import array
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np

from anyloader._core.errors import bad_sample
from anyloader._core.limits import MAX_FRAMES, MAX_PIXELS
from anyloader._media.orientation import Orientation
from anyloader._media.video.container import VideoBytes, demux
from anyloader._storage.index import Index

NO_TIME = -(1 << 63)

# These containers store the time of each packet. For others, FFmpeg only guesses it.
_TIMED_FORMATS = ("mov", "matroska", "mpegts", "flv")
# With these, each packet of progressive video is one frame.
_REGULAR_CODECS = ("h264", "hevc", "vp9", "av1", "libdav1d", "prores", "mjpeg")
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders "unknown" and "progressive".
_USUAL_RATE = Fraction(25)
# FFmpeg decodes this many frames when it opens a file, and more if the frames are reordered.
_PROBED_FRAMES = 7
# In a transport stream, a pause of more than this many seconds means that its clock was reset.
_LONGEST_PAUSE = 10
_COLUMNS = ("pts", "dts", "position", "key", "hidden", "broken")
_PACKET = np.dtype([(name, np.int64) for name in _COLUMNS])


class Timeline:
    """Frames are numbered in the order of display, and packets in the order of the file."""

    def __init__(self, index: Index) -> None:
        arrays, notes = index.arrays, index.notes
        # For each frame: its time in ticks, its packet, and the packet from which to decode it.
        self.ticks, self.packets, self.starts = arrays["ticks"], arrays["packets"], arrays["starts"]
        # For each packet: the time to seek to, and the byte by which to recognise it.
        self.seek_times, self.positions = arrays["seek_times"], arrays["positions"]
        self.tick, self.rate = Fraction(*notes["tick"]), Fraction(*notes["rate"])
        self.height, self.width = notes["size"]  # As stored.
        self.orientation = Orientation(*notes["turn"])
        # Whether the times say that frames are stored in the order of display. Some files lie about
        # it.
        self.assumes_no_reordering = notes["assumes_no_reordering"]


def list_packets(encoded: VideoBytes, stream: Any, packets: Iterable[Any]) -> np.ndarray:
    """A `_PACKET` record for each packet."""
    rows = array("q")
    _check_count(encoded, len(stream.index_entries))
    for count, packet in enumerate(packets, 1):
        # Where two transport streams were joined, their counters break as if data were lost.
        if (broken := packet.is_corrupt) and not _is_transport(stream):
            raise bad_sample(encoded.origin, f"the video is truncated or damaged in packet {count}")
        _check_count(encoded, count)
        pts, dts = packet.pts, packet.dts
        pts, dts = NO_TIME if pts is None else pts, NO_TIME if dts is None else dts
        rows.extend((pts, dts, packet.pos or 0, packet.is_keyframe, packet.is_discard, broken))
    return np.frombuffer(rows, _PACKET)


def _check_count(encoded: VideoBytes, count: int) -> None:
    if count > MAX_FRAMES:
        raise bad_sample(encoded.origin, f"the video is over the limit of {MAX_FRAMES:,} frames")


def from_packets(encoded: VideoBytes, stream: Any, table: np.ndarray) -> Index | None:
    """The timeline, found from the packets without decoding. None if that would not be certain."""
    codec, pts = stream.codec_context, table["pts"]
    regular = codec.name in _REGULAR_CODECS and codec.field_order in _PROGRESSIVE
    shown = np.flatnonzero(table["hidden"] == 0)
    if not (regular and _is_timed(stream) and len(shown) and table["key"][0]):
        return None
    if _is_transport(stream) and (table["broken"].any() or _jumps(table["dts"], stream).any()):
        return None
    packets = shown[np.argsort(pts[shown], kind="stable")]
    keys = np.union1d([0], shown[table["key"][shown] == 1])
    ticks, key_ticks = pts[packets], pts[keys]
    # Frames before the first keyframe, as a cut leaves them, may or may not decode.
    if not (_is_rising(ticks) and _is_rising(key_ticks) and key_ticks[0] <= ticks[0]):
        return None
    # In an open GOP, a frame can follow a keyframe in the file but be shown before it. It must then
    # be decoded from the keyframe before that one.
    starts = keys[np.searchsorted(key_ticks, ticks, side="right") - 1]
    if (starts > packets).any():
        return None
    # FFmpeg reports the size of the last frame that it decoded while opening the file.
    may_have_changed = table["key"][1 : _PROBED_FRAMES * (1 + codec.reorder_depth) + 1].any()
    size = _first_size(encoded) if may_have_changed else (codec.height, codec.width)
    return _index(encoded, stream, size, table, ticks, packets, starts, _is_rising(pts))


def _first_size(encoded: VideoBytes) -> tuple[int, int]:
    with encoded.open() as (container, stream):
        return next(((frame.height, frame.width) for frame in container.decode(stream)), (0, 0))


def from_decoding(encoded: VideoBytes) -> Index:
    """The timeline of any video, from decoding it once."""
    tags, keys = array("q"), []
    sizes: list[tuple[int, int]] = []
    with encoded.open() as (container, stream), encoded.reporting():
        if _is_transport(stream):  # Only the decoder can tell a join from lost data.
            stream.codec_context.options = {"err_detect": "explode"}

        def decoded() -> Iterable[Any]:
            for number, packet in enumerate(chain(demux(container, stream), [None])):
                if packet is not None:
                    yield packet
                    packet.pts = number  # A frame comes out with the time of its packet.
                for frame in stream.codec_context.decode(packet):
                    if not sizes:
                        sizes.append((frame.height, frame.width))
                    if frame.key_frame:
                        keys.append(len(tags))
                    tags.append(-1 if frame.pts is None else frame.pts)
                    _check_count(encoded, len(tags))

        table = list_packets(encoded, stream, decoded())
        packets = np.array(tags)
        if not len(packets):
            problem = (
                f"it has no frame that can be decoded within the limit of {MAX_PIXELS:,} pixels"
            )
            raise bad_sample(encoded.origin, problem)
        starts, ticks = np.full(len(packets), -1), None
        if _is_rising(order := np.sort(packets)) and order[0] >= 0 and order[-1] < len(table):
            starts[:] = 0
            keys = [key for key in keys if table["key"][packets[key]]]
            starts[keys] = packets[keys]
            starts = np.minimum(np.maximum.accumulate(starts), packets)
            ticks = table["pts" if _is_timed(stream) else "dts"][packets]
            ticks = _on_one_clock(ticks, stream) if _is_transport(stream) else np.sort(ticks)
            ticks = ticks if _is_rising(ticks) else None
        return _index(encoded, stream, sizes[0], table, ticks, packets, starts, False)


def _is_transport(stream: Any) -> bool:
    return stream.container.format.name == "mpegts"


def _jumps(ticks: np.ndarray, stream: Any) -> np.ndarray:
    """For each step from one time to the next, whether the stream's clock was reset there."""
    steps = np.diff(ticks)
    return (steps <= 0) | (steps > _LONGEST_PAUSE / float(stream.time_base))


def _on_one_clock(ticks: np.ndarray, stream: Any) -> np.ndarray:
    """The times of recordings that were joined, with each one following the last."""
    steps, jumps = np.diff(ticks), _jumps(ticks, stream)
    if jumps.all() or (ticks == NO_TIME).any():
        return ticks
    steps[jumps] = np.median(steps[~jumps])
    return np.concatenate([[0], steps.cumsum()])


def _is_timed(stream: Any) -> bool:
    return stream.container.format.name.split(",")[0] in _TIMED_FORMATS


def _is_rising(values: np.ndarray) -> bool:
    return bool(values[0] != NO_TIME and (values[1:] > values[:-1]).all())


def _index(
    encoded: VideoBytes,
    stream: Any,
    size: tuple[int, int],
    table: np.ndarray,
    ticks: np.ndarray | None,
    packets: np.ndarray,
    starts: np.ndarray,
    assumes_no_reordering: bool,
) -> Index:
    codec = stream.codec_context
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise bad_sample(
            encoded.origin, f"its frames are unreadable, or over the limit of {MAX_PIXELS:,} pixels"
        )
    rate = _fraction(stream.guessed_rate) or _fraction(stream.average_rate) or _USUAL_RATE
    tick = _fraction(stream.time_base)
    if ticks is None or not tick:
        ticks, tick = np.arange(len(packets)), 1 / rate
    seek_times = np.where(table["pts"] == NO_TIME, table["dts"], table["pts"])
    if stream.container.format.name.split(",")[0] not in ("mov", "matroska"):
        seek_times = table["dts"].copy()
    arrays = {"ticks": ticks - ticks[0], "packets": packets, "starts": starts}
    notes = {
        "tick": tick.as_integer_ratio(),
        "rate": rate.as_integer_ratio(),
        "size": size,
        "turn": _orientation_of(codec.coded_side_data.get("display_matrix")),
        "assumes_no_reordering": assumes_no_reordering,
    }
    return Index(arrays | {"seek_times": seek_times, "positions": table["position"].copy()}, notes)


def _fraction(value: Any) -> Fraction | None:
    usable = value and value.numerator > 0 and value.denominator > 0
    return Fraction(value.numerator, value.denominator) if usable else None


def _orientation_of(matrix: bytes | None) -> tuple[bool, bool, bool]:
    """The `Orientation` that is nearest to a display matrix, as a plain tuple."""
    if matrix is None:
        return False, False, False
    # The point (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) + abs(c) > abs(a) + abs(d) else (False, d < 0, a < 0)
