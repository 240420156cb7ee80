"""Indexing packets without decoding them. Past the first megabytes, only a few numbers are kept of each."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from av.video.stream import VideoStream

from prep.errors import MediaError, Reason
from prep.video.index.bitstream import Classifier, classifier
from prep.video.index.frame_index import FOREVER, FrameIndex, UntrustedIndex, entries_of
from prep.video.index.sei import Matrix, Orientation, Turns

MAX_FRAMES = 2**24  # 77 hours at 60 frames a second
# No codec moves a picture further than this between decoding and showing order.
MAX_REORDER = 16
_ENTRY, _HIDDEN, _DISCARDED, _DAMAGED, _BIDIRECTIONAL = 1, 2, 4, 8, 16
# These formats only count their packets in decoding order, so their times say nothing about showing order.
_COUNTED = ("avi", "asf", "h264", "hevc", "m4v", "mpegvideo")
_KEPT_BYTES, _LEAST_WEIGHT = 8 << 20, 1 << 10
NEVER_REORDERED = ("vp8", "vp9", "av1")


@dataclass
class Scan:
    pts: array = field(default_factory=lambda: array("q"))
    size: array = field(default_factory=lambda: array("q"))
    last_use: array = field(default_factory=lambda: array("q"))
    flags: bytearray = field(default_factory=bytearray)
    orientations: dict[int, Orientation] = field(default_factory=dict)  # by packet
    kept: list[av.Packet] = field(default_factory=list)  # the first ones, which need no second reading
    last_duration: int = 0
    complete: bool = True  # it ran to the end of the stream
    cut_short: bool = False


def is_mp4(stream: VideoStream) -> bool:
    return stream.container.format.name.startswith("mov")


def scan_from_start(stream: VideoStream, until: float | None) -> Scan:
    """Read a freshly opened stream to its end, or past `until` seconds."""
    return scan_packets(stream, demux(stream), None, until)


def demux(stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in stream.container.demux(stream) if packet.size)  # type: ignore[attr-defined]


def check_frame_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise MediaError(Reason.TOO_LARGE, f"the video has more than {MAX_FRAMES:,} frames")


def require_classifier(stream: VideoStream) -> Classifier:
    classify = classifier(stream.codec_context)
    if classify is None or not stream.time_base:
        raise UntrustedIndex
    return classify


def scan_packets(
    stream: VideoStream, packets: Iterator[av.Packet], origin: int | None, until: float | None
) -> Scan:
    scan, classify = Scan(), require_classifier(stream)
    length = None if until is None else until / float(stream.time_base or 1)
    started, beyond, latest, weight = False, 0, -(2**63), 0
    try:
        for packet in packets:
            role, pts = classify(packet), packet.pts
            if packet.is_corrupt and is_mp4(stream):  # the file ends inside this packet
                scan.cut_short = True
                break
            if pts is None or not role.understood or (role.entry and packet.has_sidedata("new_extradata")):
                raise UntrustedIndex
            if packet.has_sidedata("palette"):  # the pictures after it need it too
                raise UntrustedIndex
            flags = role.entry + _BIDIRECTIONAL * role.bidirectional + _DAMAGED * packet.is_corrupt
            started = started or role.entry
            if packet.is_discard:
                flags += _DISCARDED
            elif not role.shown:
                flags += _HIDDEN
            elif started:
                origin = pts if origin is None else origin
                beyond += length is not None and pts - origin > length
                if pts > latest:
                    latest, scan.last_duration = pts, packet.duration or 0
            if weight < _KEPT_BYTES:
                scan.kept.append(packet)
                weight += packet.size + _LEAST_WEIGHT
            number = len(scan.pts)
            check_frame_count(number + 1)
            if role.orientation:
                scan.orientations[number] = role.orientation
            for back in role.releases:
                scan.last_use[number - back] = number - 1
            scan.last_use.append(number if role.disposable else FOREVER)
            scan.pts.append(pts)
            scan.size.append(packet.size)
            scan.flags.append(flags)
            if beyond > 2 * MAX_REORDER + 2:
                scan.complete = False
                break
    except av.FFmpegError:
        scan.cut_short = True
    return scan


def build_index(stream: VideoStream, scan: Scan, origin: int | None = None, skipped: int = 0) -> FrameIndex:
    """Frames are the shown packets that have a keyframe to start from, in the order of their timestamps.

    For a stretch inside the video, `origin` is frame 0's timestamp and `skipped` counts the frames of the
    packets before it.
    """
    pts, flags = np.array(scan.pts, np.int64), np.array(scan.flags, np.uint8)
    if not (flags & _ENTRY).any() or np.abs(pts).max() > 2**61:
        raise UntrustedIndex
    entry_of = entries_of(flags & _ENTRY > 0, pts)
    visible = flags & (_HIDDEN | _DISCARDED) == 0
    shown = np.flatnonzero(visible & (entry_of >= 0))
    order = np.argsort(pts[shown], kind="stable")
    _check_timestamps(stream, pts, flags, order)
    packet_of = shown[order]
    zero = int(pts[packet_of[0]]) if origin is None else origin
    ticks = pts[packet_of] - zero
    if scan.complete:
        end = int(ticks[-1]) + (scan.last_duration if scan.last_duration > 0 else usual_step(stream, ticks))
    else:  # frames may be missing between the last ones seen
        end = int(ticks[-MAX_REORDER - 1])
        ticks, packet_of = ticks[: -MAX_REORDER - 1], packet_of[: -MAX_REORDER - 1]
    return FrameIndex(
        time_base=Fraction(stream.time_base or 1),
        ticks=ticks,
        end=end,
        packet_of=packet_of,
        pts=pts,
        size=np.array(scan.size, np.int64),
        last_use=np.array(scan.last_use, np.int64),
        entry_of=entry_of,
        damaged=flags & _DAMAGED > 0,
        first_frame=0 if origin is None else skipped + orphans(scan),
        truncated=scan.cut_short,
        origin=zero,
        turns=_turns(stream, scan),
    )


def _turns(stream: VideoStream, scan: Scan) -> dict[int, Matrix | None]:
    if not scan.orientations:
        return {}
    turns = Turns(stream.codec_context.name)
    return {packet: turns.next(scan.orientations.get(packet)) for packet in np.argsort(scan.pts).tolist()}


def orphans(scan: Scan) -> int:
    """How many packets would show a picture if the keyframe that they need were part of the scan."""
    flags = np.array(scan.flags, np.uint8)
    entry_of = entries_of(flags & _ENTRY > 0, np.array(scan.pts, np.int64))
    return int(((flags & (_HIDDEN | _DISCARDED) == 0) & (entry_of < 0)).sum())


def usual_step(stream: VideoStream, ticks: np.ndarray) -> int:
    steps = np.diff(ticks)
    if (steps > 0).any():
        return int(np.median(steps[steps > 0]))
    return max(1, round(1 / Fraction(stream.average_rate or 25) / Fraction(stream.time_base or 1)))


def _check_timestamps(stream: VideoStream, pts: np.ndarray, flags: np.ndarray, order: np.ndarray) -> None:
    if not len(order) or (np.diff(np.sort(pts[flags & _HIDDEN == 0])) == 0).any():
        raise UntrustedIndex
    moved = np.abs(order - np.arange(len(order))).max()
    if moved > 4 * MAX_REORDER:  # the clock restarts
        raise UntrustedIndex
    if moved and stream.codec_context.codec.canonical_name in NEVER_REORDERED:  # a timestamp is damaged
        raise UntrustedIndex
    reorders = (flags & _BIDIRECTIONAL).any()
    if reorders and (stream.container.format.name in _COUNTED or not (np.diff(pts) < 0).any()):
        raise UntrustedIndex
