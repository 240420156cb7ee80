"""What a packet's first bytes say about its picture, without decoding it.

A packet's *level* is twice its temporal layer, plus one if nothing in that layer refers to it. A picture
can depend only on earlier packets whose level is at most twice its own layer.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from av import Packet
from av.video.codeccontext import VideoCodecContext


class Role(NamedTuple):
    entry: bool = False  # decoding can start here
    level: int = 0
    shown: bool = True
    bidirectional: bool = False  # a B-frame: timestamps in decoding order would be false
    understood: bool = True


Classifier = Callable[[Packet], Role]

_ENTRY = Role(entry=True)
_REFERENCE = Role()
_REFERENCE_B = Role(bidirectional=True)
_DISPOSABLE = Role(level=1)
_DISPOSABLE_B = Role(level=1, bidirectional=True)
_HIDDEN = Role(shown=False)
_UNKNOWN = Role(understood=False)


def classifier(context: VideoCodecContext) -> Classifier | None:
    """A function for one pass over a stream's packets, or None if this codec's are not understood."""
    name, extradata = context.codec.canonical_name, context.extradata or b""
    if name in ("h264", "hevc"):
        return (_H264 if name == "h264" else _Hevc)(extradata)
    if name in _STATELESS:
        return _STATELESS[name]
    return (lambda packet: _ENTRY) if context.codec.intra_only else None


class _NalStream:
    def __init__(self, extradata: bytes, length_at: int) -> None:
        self._extradata = extradata
        prefixed = len(extradata) > length_at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_bytes = (extradata[length_at] & 3) + 1 if prefixed else 0
        self._sets_change = False

    def _units(self, packet: Packet) -> Iterator[bytes | memoryview]:
        at, width = 0, self._length_bytes
        if width:
            view = memoryview(packet)
            while at + width + 2 <= len(view):
                size = int.from_bytes(view[at : at + width])
                if size >= 2:
                    yield view[at + width : at + width + size]
                at += width + size
            return
        data = bytes(packet)
        while 3 <= (at := data.find(b"\0\0\1", at) + 3) <= len(data) - 2:
            # Slices are long, and only their first bytes are read.
            unit = data[at : at + 4096].partition(b"\0\0\1")[0].rstrip(b"\0")
            if len(unit) >= 2:
                yield unit

    def _note_parameter_set(self, unit: bytes | memoryview) -> None:
        self._sets_change = self._sets_change or bytes(unit) not in self._extradata

    def _entry(self, has_sets: bool) -> Role:
        # Once the parameter sets have changed, a keyframe without its own depends on packets a seek skips.
        return _ENTRY if has_sets or not self._sets_change else _UNKNOWN


class _H264(_NalStream):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=4)

    def __call__(self, packet: Packet) -> Role:
        has_sets = recovers = False
        for unit in self._units(packet):
            kind = unit[0] & 31
            if kind == 5:
                return self._entry(has_sets)
            if kind in (1, 2):
                slice_type = _slice_type(unit[1])
                if slice_type == 2 and recovers:
                    return self._entry(has_sets)
                if unit[0] & 0x60 or has_sets:
                    return _REFERENCE_B if slice_type == 1 else _REFERENCE
                return _DISPOSABLE_B if slice_type == 1 else _DISPOSABLE
            if kind in (7, 8):
                has_sets = True
                self._note_parameter_set(unit)
            elif kind == 6 and packet.is_keyframe:
                recovers = recovers or _recovers_at_once(bytes(unit).replace(b"\0\0\3", b"\0\0"))
        return _UNKNOWN


def _slice_type(byte: int) -> int:
    """0 for P, 1 for B and 2 for I, from the Exp-Golomb code that follows a first macroblock of 0."""
    bits = byte & 0x7F
    zeros = 7 - bits.bit_length()
    return ((bits >> 6 - 2 * zeros) - 1) % 5 if byte & 0x80 and zeros <= 3 else 0


def _recovers_at_once(sei: bytes) -> bool:
    """Whether the SEI has a recovery point that promises exact pictures from this frame on."""
    at = 1
    while at + 2 < len(sei):
        kind, size = sei[at], 0
        while at + 3 < len(sei) and sei[at + 1] == 255:
            size, at = size + 255, at + 1
        if kind == 6:
            return sei[at + 2] & 0xC0 == 0xC0
        at += 2 + size + sei[at + 1]
    return False


class _Hevc(_NalStream):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=21)

    def __call__(self, packet: Packet) -> Role:
        has_sets = False
        for unit in self._units(packet):
            kind = unit[0] >> 1 & 63
            if 16 <= kind <= 21:
                return self._entry(has_sets)
            if kind < 16:
                layer = max((unit[1] & 7) - 1, 0)
                return _REFERENCE if has_sets else Role(level=2 * layer + (kind % 2 == 0))
            if 32 <= kind <= 34:
                has_sets = True
                self._note_parameter_set(unit)
        return _UNKNOWN


def _mpeg2(packet: Packet) -> Role:
    data = bytes(packet)
    at = data.find(b"\0\0\1\0")
    if not 0 <= at < len(data) - 5:
        return _UNKNOWN
    kind = data[at + 5] >> 3 & 7
    if kind == 1 and b"\0\0\1\xb3" in data[:at]:  # the sequence header resets the quantizer matrices
        return _ENTRY
    return _DISPOSABLE_B if kind == 3 else _REFERENCE


def _mpeg4(packet: Packet) -> Role:
    data = bytes(packet)
    at = data.find(b"\0\0\1\xb6")
    # DivX packs a B-frame into its neighbour's packet, and an uncoded frame yields no picture.
    if at < 0 or len(data) - at <= 8 or data.find(b"\0\0\1\xb6", at + 4) >= 0:
        return _UNKNOWN
    return (_ENTRY, _REFERENCE, _DISPOSABLE_B, _REFERENCE)[data[at + 4] >> 6]


def _vp8(packet: Packet) -> Role:
    first = memoryview(packet)[0]
    if not first & 0x10:
        return _HIDDEN
    return _REFERENCE if first & 1 else _ENTRY


def _vp9(packet: Packet) -> Role:
    view = memoryview(packet)
    flags = view[0] << 1 if view[0] & 0x30 == 0x30 else view[0]  # profile 3 has one more bit
    repeats, inter, shows = flags & 8, flags & 4, flags & 2
    superframe = view[-1] & 0xE0 == 0xC0  # hidden frames, then one that is shown
    if not (repeats or shows or superframe):
        return _HIDDEN
    return _REFERENCE if repeats or inter else _ENTRY


def _av1(packet: Packet) -> Role:
    return _ENTRY if packet.is_keyframe else _REFERENCE


_STATELESS: dict[str, Classifier] = {
    "av1": _av1,
    "mpeg1video": _mpeg2,
    "mpeg2video": _mpeg2,
    "mpeg4": _mpeg4,
    "vp8": _vp8,
    "vp9": _vp9,
}
