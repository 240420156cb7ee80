"""Which packets a set of frames needs. Pure, and the same for every decoder."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from prep.video.index.frame_index import FrameIndex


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
