"""The roles of AV1 packets, from their headers as far as `refresh_frame_flags` (AV1's specification, 5.9.2).

All that a frame leaves to later ones, its probabilities, motion vectors, segments and film grain included,
goes into the reference slots that those flags name. A packet whose frames name none can be skipped.
"""

from collections.abc import Iterator
from typing import NamedTuple

from av import Packet

from prep.video.index.hevc import Bits
from prep.video.index.roles import DISPOSABLE, ENTRY, REFERENCE, Role

_SEQUENCE, _FRAME_HEADER, _FRAME = 1, 3, 6  # types of unit
_INTER = 1  # a type of frame
_BY_FRAME = 2  # a sequence's word for a tool that each frame turns on or off


class _Sequence(NamedTuple):
    screen_tools: int
    integer_motion: int
    order_bits: int


class Av1:
    def __init__(self) -> None:
        self._sequence: _Sequence | None = None

    def __call__(self, packet: Packet) -> Role:
        stores = []
        try:
            for kind, content in _units(memoryview(packet)):
                if kind == _SEQUENCE:
                    self._sequence = _sequence(Bits(content))
                    stores.append(True)
                elif kind in (_FRAME_HEADER, _FRAME):
                    stores.append(self._sequence is None or _may_store(Bits(content[:8]), self._sequence))
        except (ValueError, IndexError):
            self._sequence, stores = None, [True]
        if packet.is_keyframe:
            return ENTRY
        return DISPOSABLE if stores and not any(stores) else REFERENCE


def _units(packet: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(packet):
        header = packet[at]
        at += 2 if header & 4 else 1
        size = 0 if header & 2 else len(packet) - at
        for shift in range(0, 56, 7) if header & 2 else ():
            size, at = size | (packet[at] & 0x7F) << shift, at + 1
            if packet[at - 1] < 0x80:
                break
        if header & 0x81 or not 0 <= size <= len(packet) - at:
            raise ValueError
        yield header >> 3, packet[at : at + size]
        at += size


def _sequence(bits: Bits) -> _Sequence | None:
    """None for a still picture, a decoder model, layers or frame ids, whose frames are all decoded."""
    if bits.take(5) & 3:
        return None
    if bits.take(1):  # timing
        bits.take(64)
        bits.skip_numbers(bits.take(1))
        if bits.take(1):
            return None
    has_delay = bits.take(1)
    if bits.take(5 + 12):
        return None
    bits.take(bits.take(5) > 7)  # the level, and for a high one its tier
    if has_delay:
        bits.take(4 * bits.take(1))
    bits.take(bits.take(4) + bits.take(4) + 2)  # the largest width and height
    if bits.take(1):
        return None
    has_order = bits.take(8) & 1
    bits.take(2 * has_order)
    screen_tools = _BY_FRAME if bits.take(1) else bits.take(1)
    integer_motion = _BY_FRAME if not screen_tools or bits.take(1) else bits.take(1)
    return _Sequence(screen_tools, integer_motion, bits.take(3) + 1 if has_order else 0)


def _may_store(bits: Bits, sequence: _Sequence) -> bool:
    # Showing a stored frame again refills every slot if that is a keyframe, and costs next to nothing.
    if bits.take(1) or bits.take(2) != _INTER or not bits.take(1):
        return True
    resilient = bits.take(2) >> 1
    screen_tools = bits.take(1) if sequence.screen_tools == _BY_FRAME else sequence.screen_tools
    bits.take(bool(screen_tools) and sequence.integer_motion == _BY_FRAME)
    bits.take(1 + sequence.order_bits + 3)
    # An error-resilient frame restates what the slots hold, and can thereby empty one.
    return bool(resilient or bits.take(8))
