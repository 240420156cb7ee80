"""Which packets a set of frames needs. Pure, and the same for every decoder."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from prep.video.index import FrameIndex


class Run(NamedTuple):
    """Reset the decoder, feed it `packets`, which start at a keyframe, drain it, and keep `frames`."""

    packets: list[int]
    frames: list[int]


def plan(index: FrameIndex, frames: Iterable[int]) -> list[Run]:
    """One run per keyframe that a wanted frame starts from, in showing order."""
    by_entry = groupby(sorted(set(frames)), lambda frame: int(index.entry_of[index.packet_of[frame]]))
    return [_run(index, entry, list(wanted)) for entry, wanted in by_entry]


def _run(index: FrameIndex, entry: int, frames: list[int]) -> Run:
    wanted = index.packet_of[frames] - entry
    level = index.level[entry : entry + wanted.max() + 1]
    # The highest level that this or a later wanted picture can refer to.
    reach = np.zeros(len(level), np.int64)
    reach[wanted] = level[wanted] & ~1
    needed = level <= np.maximum.accumulate(reach[::-1])[::-1]
    needed[wanted] = True
    return Run((np.flatnonzero(needed) + entry).tolist(), frames)


def depends_on(index: FrameIndex, packet: int, other: int) -> bool:
    """Whether a packet's picture can be affected by another packet of its run."""
    return other == packet or (other < packet and index.level[other] <= index.level[packet] & ~1)
