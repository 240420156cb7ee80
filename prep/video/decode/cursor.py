"""Walking a demuxer to the packets of a run, whichever library it belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from prep.video.index.frame_index import FrameIndex, UntrustedIndex

# Reading through this many packets is about as quick as a seek.
_NEAR = 16


class Cursor(ABC):
    """A seek may land before or after its target, so each packet is recognised by its timestamp and size."""

    _index: FrameIndex | None = None
    _next = 0
    _packets: Iterator[Any]

    @abstractmethod
    def _seek(self, pts: int | None) -> Iterator[Any]:
        """The packets from at or before `pts`; for None, from the start of the file opened anew."""

    @abstractmethod
    def _size(self, packet: Any) -> int: ...

    def packets(self, index: FrameIndex, numbers: list[int]) -> Iterator[Any]:
        packet = None
        if index is not self._index or not 0 <= numbers[0] - self._next <= _NEAR:
            packet = self._find(index, numbers[0])
        for number in numbers:
            while self._next <= number:
                packet = next(self._packets, None)
                self._next += 1
            if packet is None or (packet.pts, self._size(packet)) != (index.pts[number], index.size[number]):
                raise UntrustedIndex
            yield packet

    def _find(self, index: FrameIndex, number: int) -> Any:
        pts, size = int(index.pts[number]), index.size[number]
        for target in (pts, pts - int(2 / index.time_base), None):
            self._packets = self._seek(target)
            for packet in self._packets:
                if packet.pts == pts and self._size(packet) == size:
                    self._index, self._next = index, number + 1
                    return packet
                if target is not None and (index.packet_with(packet.pts) or 0) > number:
                    break
        raise UntrustedIndex
