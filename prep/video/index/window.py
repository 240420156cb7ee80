"""Scanning a stretch inside a long video, with the frames before it counted and not demuxed.

So frames that are hidden or damaged before the stretch still count towards its frame numbers, and an
orientation message there is missed unless the first frame has one too.
"""

from collections.abc import Iterator
from itertools import chain, dropwhile
from operator import attrgetter
from typing import cast

import av
from av.video.stream import VideoStream

from prep.video.index import matroska
from prep.video.index.scan import MAX_REORDER, Scan, demux, is_mp4, require_classifier, scan_packets
from prep.video.media_file import MediaFile

# With these codecs, what the container records is enough to tell which packets show a frame.
_MP4_CODECS = ("av1", "h264", "hevc", "mpeg2video", "mpeg4", "vp9")
_MATROSKA_CODECS = ("av1", "h264", "hevc", "vp8", "vp9")
_LEAD_IN = 2  # seconds: frames that are shown in the stretch may be stored this long before it

Window = tuple[Scan, int]  # with the number of frames before it


def has_sample_table(stream: VideoStream) -> bool:
    """Whether a stretch can be indexed without reading what comes before it."""
    codec = stream.codec_context.codec
    return is_mp4(stream) and (codec.canonical_name in _MP4_CODECS or codec.intra_only)


def has_windows(stream: VideoStream) -> bool:
    in_matroska = stream.container.format.name.startswith("matroska")
    return has_sample_table(stream) or (
        in_matroska and stream.codec_context.codec.canonical_name in _MATROSKA_CODECS
    )


def scan_window(
    source: MediaFile, stream: VideoStream, origin: int, start: float, until: float | None
) -> Window | None:
    """Scan from a keyframe before `start`. None when the frames before that cannot be counted."""
    tick = origin + int(start / (stream.time_base or 1))
    turned = _opens_turned(stream, origin)
    found = _seek_mp4(stream, tick) if is_mp4(stream) else _seek_matroska(source, stream, tick)
    if found is None:
        return None
    scan = scan_packets(stream, found[0], origin, until)
    # An orientation from before the stretch may still hold in it.
    if 0 not in scan.orientations and turned:
        return None
    return scan, found[1]


def _opens_turned(stream: VideoStream, origin: int) -> bool:
    if stream.codec_context.name not in ("h264", "hevc"):
        return False
    first, _ = _from_keyframe(stream, origin)
    return first is not None and require_classifier(stream)(first).orientation is not None


def _from_keyframe(stream: VideoStream, tick: int) -> tuple[av.Packet | None, Iterator[av.Packet]]:
    stream.container.seek(tick, stream=stream)  # type: ignore[attr-defined]
    classify = require_classifier(stream)
    # A packet that is not understood is kept, so that the scan gives up on it.
    packets = dropwhile(
        lambda packet: (role := classify(packet)).understood and not role.entry, demux(stream)
    )
    return next(packets, None), packets


def _seek_mp4(stream: VideoStream, tick: int) -> tuple[Iterator[av.Packet], int] | None:
    table = stream.index_entries
    found = table.search_timestamp(tick, any_frame=True)
    if found < 8 * MAX_REORDER:
        return None
    first, rest = _from_keyframe(stream, table[found - 2 * MAX_REORDER].timestamp)
    if first is None or first.dts is None:
        return None
    position = table.search_timestamp(first.dts, any_frame=True)
    if not 0 < position < found or table[position].pos != first.pos:
        return None
    before = table[:position]
    if stream.codec_context.name == "mpeg4" and min(map(attrgetter("size"), before)) <= 8:
        return None  # uncoded frames
    return chain([first], rest), position - sum(map(attrgetter("is_discard"), before))


def _seek_matroska(
    source: MediaFile, stream: VideoStream, tick: int
) -> tuple[Iterator[av.Packet], int] | None:
    first, rest = _from_keyframe(stream, tick - int(_LEAD_IN / (stream.time_base or 1)))
    if first is None or first.pos is None:
        return None
    classify, hides = require_classifier(stream), stream.codec_context.codec.canonical_name.startswith("vp")
    shown = (lambda data: classify(cast(av.Packet, data)).shown) if hides else None
    with source.file() as file:
        count = matroska.frames_before(file, first.pos, len(stream.container.streams), shown)
    return (chain([first], rest), count) if count else None
