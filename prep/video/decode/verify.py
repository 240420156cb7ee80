"""Holding a decoder's output to the plan, so that a wrong frame is never passed on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from prep.errors import MediaError, Reason
from prep.video.decode import Declined, Planes
from prep.video.decode.packets import PacketRun
from prep.video.index.frame_index import FrameIndex, UntrustedIndex
from prep.video.render.look import notes_of

T = TypeVar("T")


class Output(NamedTuple):
    """A picture from a decoder, or its refusal of a packet."""

    pts: int | None
    picture: Any | None
    damaged: bool = False


def damage(index: FrameIndex, frame: int) -> MediaError:
    number, seconds = index.first_frame + frame, index.to_seconds(index.ticks[frame])
    return MediaError(Reason.DAMAGED, f"frame {number} ({seconds:.3f} s), or one it depends on, is damaged")


def _check_like_first(index: FrameIndex, packet: int, picture: Planes) -> None:
    """Other decoders' pictures are shown as the file's first is. PyAV gets those for which that is wrong."""
    first = notes_of(picture.like)
    if first.separate_alpha or first.turn != index.turns.get(packet):
        raise Declined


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
