"""Telling each packet's role without decoding it."""

from collections.abc import Callable

from av import Packet
from av.video.codeccontext import VideoCodecContext

from prep.video.index.av1 import Av1
from prep.video.index.nal import H264, Hevc
from prep.video.index.roles import DISPOSABLE_B, ENTRY, HIDDEN, REFERENCE, UNKNOWN, Role

Classifier = Callable[[Packet], Role]


def classifier(context: VideoCodecContext) -> Classifier | None:
    """A function for one pass over a stream's packets, or None if this codec's are not understood."""
    name, extradata = context.codec.canonical_name, context.extradata or b""
    if name in ("h264", "hevc"):
        return (H264 if name == "h264" else Hevc)(extradata)
    if name == "av1":
        return Av1()
    if name in _STATELESS:
        return _STATELESS[name]
    return (lambda packet: ENTRY) if context.codec.intra_only else None


def _mpeg2(packet: Packet) -> Role:
    data = bytes(packet)
    at = data.find(b"\0\0\1\0")
    if not 0 <= at < len(data) - 5:
        return UNKNOWN
    kind = data[at + 5] >> 3 & 7
    if kind == 1 and b"\0\0\1\xb3" in data[:at]:  # the sequence header resets the quantizer matrices
        return ENTRY
    return DISPOSABLE_B if kind == 3 else REFERENCE


def _mpeg4(packet: Packet) -> Role:
    data = bytes(packet)
    at = data.find(b"\0\0\1\xb6")
    # DivX packs a B-frame into its neighbour's packet, and an uncoded frame yields no picture.
    if at < 0 or len(data) - at <= 8 or data.find(b"\0\0\1\xb6", at + 4) >= 0:
        return UNKNOWN
    return (ENTRY, REFERENCE, DISPOSABLE_B, REFERENCE)[data[at + 4] >> 6]


def _vp8(packet: Packet) -> Role:
    first = memoryview(packet)[0]
    if not first & 0x10:
        return HIDDEN
    return REFERENCE if first & 1 else ENTRY


def _vp9(packet: Packet) -> Role:
    view = memoryview(packet)
    flags = view[0] << 1 if view[0] & 0x30 == 0x30 else view[0]  # profile 3 has one more bit
    repeats, inter, shows = flags & 8, flags & 4, flags & 2
    superframe = view[-1] & 0xE0 == 0xC0  # hidden frames, then one that is shown
    if not (repeats or shows or superframe):
        return HIDDEN
    return REFERENCE if repeats or inter else ENTRY


_STATELESS: dict[str, Classifier] = {
    "mpeg1video": _mpeg2,
    "mpeg2video": _mpeg2,
    "mpeg4": _mpeg4,
    "vp8": _vp8,
    "vp9": _vp9,
}
