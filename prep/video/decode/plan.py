"""What every decoder shares: which packets some frames need, walking to them, and checking what comes out."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from prep.errors import MediaError, Reason
from prep.video.decode import Declined, Planes
from prep.video.index.frame_index import FrameIndex, UntrustedIndex
from prep.video.render.look import notes_of

T = TypeVar("T")

# Reading through this many packets is about as quick as a seek.
_NEAR = 16


class PacketRun(NamedTuple):
    """Reset the decoder, feed it `packets`, which start at a keyframe, drain it, and keep `frames`."""

    packets: list[int]
    frames: list[int]


def plan(index: FrameIndex, frames: Iterable[int]) -> list[PacketRun]:
    """One run per keyframe that a wanted frame starts from, in showing order."""
    by_entry = groupby(sorted(set(frames)), lambda frame: int(index.entry_of[index.packet_of[frame]]))
    runs = [(entry, list(wanted)) for entry, wanted in by_entry]
    return [
        PacketRun(index.needed(entry, {entry, *index.packet_of[wanted].tolist()}), wanted)
        for entry, wanted in runs
    ]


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


class Output(NamedTuple):
    """A picture from a decoder, or its refusal of a packet."""

    pts: int | None
    picture: Any | None
    damaged: bool = False


def damage(index: FrameIndex, frame: int) -> MediaError:
    number, seconds = index.first_frame + frame, index.on_clock(index.ticks[frame])
    return MediaError(Reason.DAMAGED, f"frame {number} ({seconds:.3f} s), or one it depends on, is damaged")


def _check_like_first(index: FrameIndex, packet: int, picture: Planes) -> None:
    """Other decoders' pictures are shown as the file's first is. PyAV gets those for which that is wrong."""
    first = notes_of(picture.like)
    if first.separate_alpha or first.turn != index.turns.get(packet):
        raise Declined("transparent, or turned on the way")


def verified(
    index: FrameIndex, run: PacketRun, outputs: Iterable[Output], render: Callable[[Any], T]
) -> Iterator[tuple[int, T | MediaError]]:
    """Each of the run's frames in order, rendered, or the damage that spoils it.

    Every packet fed must yield its picture, in the order that the index predicts. A B-frame comes out
    before the frame it refers to, so a frame is held until all that were fed before it have come out whole.
    """
    entry = run.packets[0]
    fed = [
        packet for packet in run.packets if index.frame_of[packet] >= 0 and index.entry_of[packet] >= entry
    ]
    expected = deque(sorted(index.frame_of[fed].tolist()))
    unseen, seen = deque(fed), set()
    bad = {packet for packet in run.packets if index.damaged[packet]}
    wanted, held = deque(run.frames), dict.fromkeys(run.frames)

    for pts, picture, damaged in outputs:
        packet = index.packet_with(pts)
        if packet is None:
            raise UntrustedIndex
        if index.entry_of[packet] < entry:
            continue  # an open GOP's leading picture, fed only to keep the decoder's lists in step
        if damaged:
            bad.add(packet)
        frame = int(index.frame_of[packet])
        if picture is None or frame < 0:
            continue
        if expected and frame == expected[0]:
            expected.popleft()
        elif not bad and (packet in seen or (expected and frame > expected[0])):
            raise UntrustedIndex
        seen.add(packet)
        if frame in held:
            if isinstance(picture, Planes):
                _check_like_first(index, packet, picture)
            held[frame] = render(picture)
        while unseen and unseen[0] in seen:
            unseen.popleft()
        while not bad and wanted and (not unseen or index.packet_of[wanted[0]] < unseen[0]):
            yield wanted[0], held.pop(wanted.popleft())  # type: ignore[misc]
        if not wanted:
            return

    if not bad:
        raise UntrustedIndex
    bad.update(set(fed) - seen)
    for frame in wanted:
        spoiled = bad.intersection(index.needed(entry, [int(index.packet_of[frame])]))
        yield frame, damage(index, frame) if spoiled else held[frame]  # type: ignore[misc]
