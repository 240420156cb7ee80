"""The roles of H.264 and HEVC packets, from their NAL units."""

from collections.abc import Iterator
from contextlib import suppress

from av import Packet

from prep.video.index.hevc import Headers, Picture
from prep.video.index.roles import DISPOSABLE, DISPOSABLE_B, ENTRY, REFERENCE, REFERENCE_B, UNKNOWN, Role


class _NalStream:
    def __init__(self, extradata: bytes, length_at: int) -> None:
        self._extradata = extradata
        prefixed = len(extradata) > length_at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_bytes = (extradata[length_at] & 3) + 1 if prefixed else 0
        self._sets_change = False

    def _units(self, packet: Packet | bytes) -> Iterator[bytes | memoryview]:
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
        return ENTRY if has_sets or not self._sets_change else UNKNOWN


class H264(_NalStream):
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
                    return REFERENCE_B if slice_type == 1 else REFERENCE
                return DISPOSABLE_B if slice_type == 1 else DISPOSABLE
            if kind in (7, 8):
                has_sets = True
                self._note_parameter_set(unit)
            elif kind == 6 and packet.is_keyframe:
                recovers = recovers or _recovers_at_once(bytes(unit).replace(b"\0\0\3", b"\0\0"))
        return UNKNOWN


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


class Hevc(_NalStream):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=21)
        self._headers = Headers()
        self._count = 0
        self._held: list[tuple[int, int, bool]] = []  # packet, order, and whether later orders count from it
        for unit in _hvcc_units(extradata) if self._length_bytes else self._units(extradata):
            self._add(unit)

    def _add(self, unit: bytes | memoryview) -> None:
        with suppress(ValueError, LookupError):
            self._headers.add(_hevc_kind(unit), unit)

    def __call__(self, packet: Packet) -> Role:
        self._count += 1
        has_sets = False
        for unit in self._units(packet):
            kind = _hevc_kind(unit)
            if kind <= 21:
                role = self._entry(has_sets) if kind >= 16 else REFERENCE
                try:
                    picture = self._headers.picture(kind, unit)
                except (ValueError, LookupError):
                    self._held.clear()  # so none of them is ever dropped
                    return role
                releases = self._release(picture)
                if not has_sets:
                    counts = unit[1] & 7 == 1 and (kind in (1, 3, 5) or kind >= 16)
                    self._held.append((self._count, picture.order, counts))
                return role._replace(
                    shown=picture.shown, bidirectional=picture.looks_ahead, releases=releases
                )
            if 32 <= kind <= 34:
                has_sets = True
                self._note_parameter_set(unit)
                self._add(unit)
        return UNKNOWN

    def _release(self, picture: Picture) -> tuple[int, ...]:
        if picture.holds is None:
            self._held.clear()
            return ()
        kept = {(picture.order + delta) % picture.period for delta in picture.holds}
        # Orders are coded modulo the period, so the pictures that they count from must stay close together.
        close = 4 * max(map(abs, picture.holds)) < picture.period
        gone = [packet for packet, order, counts in self._held if order not in kept and (close or not counts)]
        self._held = [held for held in self._held if held[1] in kept]
        return tuple(self._count - packet for packet in gone)


def _hevc_kind(unit: bytes | memoryview) -> int:
    """Units of other layers, such as a second view, count as of no known kind."""
    return 63 if unit[0] & 1 or unit[1] >> 3 else unit[0] >> 1 & 63


def _hvcc_units(extradata: bytes) -> Iterator[bytes]:
    at = 23
    while at + 3 <= len(extradata):
        count, at = int.from_bytes(extradata[at + 1 : at + 3]), at + 3
        for _ in range(count):
            size = int.from_bytes(extradata[at : at + 2])
            if len(unit := extradata[at + 2 : at + 2 + size]) < 2:
                return
            yield unit
            at += 2 + size
