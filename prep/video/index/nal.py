"""The roles of H.264 and HEVC packets, from their NAL units."""

from collections.abc import Iterator
from contextlib import suppress

from av import Packet

from prep.video.index import sei
from prep.video.index.hevc import Headers, Picture
from prep.video.index.roles import DISPOSABLE, DISPOSABLE_B, ENTRY, REFERENCE, REFERENCE_B, UNKNOWN, Role

# HEVC's types of NAL unit
_BLA, _IDR, _CRA, _ENDS, _SEI = (16, 17, 18), (19, 20), 21, (36, 37), 39
# An end of sequence or of stream at the end of a packet, after the last byte of its length or start code
_LAST_UNITS = tuple(bytes([before, kind << 1, 1]) for kind in _ENDS for before in (1, 2))


class _NalStream:
    def __init__(self, extradata: bytes, length_at: int) -> None:
        self._extradata = extradata
        prefixed = len(extradata) > length_at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_bytes = (extradata[length_at] & 3) + 1 if prefixed else 0
        self._sets_change = False
        self._has_turned = self._has_new_sets = False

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
        if bytes(unit) not in self._extradata:
            self._sets_change = self._has_new_sets = True

    def _oriented(self, role: Role, message: sei.Orientation | None) -> Role:
        """An orientation ends at a keyframe with other parameter sets, where another video was joined on.

        The standards end it at every IDR picture, but real files do not repeat it there in a valid way.
        """
        restarts, self._has_new_sets = self._has_new_sets and role.entry, False
        self._has_turned = self._has_turned or (message is not None and message.matrix != sei.AS_STORED)
        if self._has_turned and (message or restarts):
            return role._replace(orientation=message or sei.Orientation())
        return role

    def _entry(self, has_sets: bool) -> Role:
        # After the parameter sets have changed, a keyframe without its own needs packets that a seek skips.
        return ENTRY if has_sets or not self._sets_change else UNKNOWN


class H264(_NalStream):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=4)

    def __call__(self, packet: Packet) -> Role:
        has_sets = recovers = False
        role, message = UNKNOWN, None
        for unit in self._units(packet):
            kind = unit[0] & 31
            if kind in (1, 2, 5) and role is UNKNOWN:
                slice_type = _slice_type(unit[1])
                if kind == 5 or (slice_type == 2 and recovers):
                    role = self._entry(has_sets)
                elif unit[0] & 0x60 or has_sets:
                    role = REFERENCE_B if slice_type == 1 else REFERENCE
                else:
                    role = DISPOSABLE_B if slice_type == 1 else DISPOSABLE
                # FFmpeg's h264_metadata filter puts a keyframe's message after its slices.
                if not role.entry:
                    break
            elif kind in (7, 8):
                has_sets = True
                self._note_parameter_set(unit)
            elif kind == 6:
                for subject, content in sei.messages(unit[1:]):
                    if subject == sei.RECOVERY_POINT and packet.is_keyframe:
                        # These two bits promise exact pictures from this frame on.
                        recovers = recovers or content[0] & 0xC0 == 0xC0
                    elif subject == sei.DISPLAY_ORIENTATION:
                        message = sei.orientation(content)
                        # Where HEVC has a flag, H.264 has a period, whose code for 0 is a set bit.
                        message = message._replace(lasts=not message.lasts)
        return self._oriented(role, message)


def _slice_type(byte: int) -> int:
    """0 for P, 1 for B and 2 for I, from the Exp-Golomb code that follows a first macroblock of 0."""
    bits = byte & 0x7F
    zeros = 7 - bits.bit_length()
    return ((bits >> 6 - 2 * zeros) - 1) % 5 if byte & 0x80 and zeros <= 3 else 0


class Hevc(_NalStream):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=21)
        self._headers = Headers()
        self._count = 0
        self._ended = self._reorders = False
        self._held: list[tuple[int, int, bool]] = []  # packet, order, and whether later orders count from it
        for unit in _hvcc_units(extradata) if self._length_bytes else self._units(extradata):
            self._add(unit)

    def _add(self, unit: bytes | memoryview) -> None:
        with suppress(ValueError, LookupError):
            self._headers.add(_hevc_kind(unit), unit)

    def __call__(self, packet: Packet) -> Role:
        self._count += 1
        has_sets, message = False, None
        ended, self._ended = self._ended, bytes(memoryview(packet)[-3:]) in _LAST_UNITS
        for unit in self._units(packet):
            kind = _hevc_kind(unit)
            if kind <= _CRA:
                if kind in _BLA or (kind == _CRA and ended) or (kind in _IDR and self._discards(unit)):
                    # At such a splice the leading pictures are not shown, and the decoder may drop those that
                    # it still holds (H.265, 8.1.3 and C.5.2.2). Only decoding tells how many that is.
                    return self._oriented(UNKNOWN, message)
                role = self._entry(has_sets) if kind >= 16 else REFERENCE
                role = self._oriented(role, message)
                try:
                    picture = self._headers.picture(kind, unit)
                except (ValueError, LookupError):
                    self._held.clear()  # we cannot tell which it uses, so none of them may be skipped
                    return role
                releases = self._release(picture)
                self._reorders = self._reorders or picture.looks_ahead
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
            elif kind in _ENDS:
                ended = True
            elif kind == _SEI:
                for subject, content in sei.messages(unit[2:]):
                    if subject == sei.DISPLAY_ORIENTATION:
                        message = sei.orientation(content)
        return UNKNOWN

    def _discards(self, idr: bytes | memoryview) -> bool:
        """Whether it sets `no_output_of_prior_pics_flag` while pictures may be waiting to be shown."""
        return self._reorders and len(idr) > 2 and bool(idr[2] & 0x40)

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
