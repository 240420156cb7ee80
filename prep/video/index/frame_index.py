"""What is known of a video's frames before any is decoded."""

from collections.abc import Collection
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import count
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from prep.video.index.sei import Matrix

Ints = NDArray[np.int64]

FOREVER = 2**62


class UntrustedIndex(Exception):
    """Packets do not map to frames as the index assumed. The file must be decoded in order."""


@dataclass(frozen=True)
class FrameIndex:
    """A stretch of a stream: its frames in showing order, and its packets in decoding order.

    Frames and packets are numbered from the start of the stretch; `first_frame` places it in the video.
    """

    time_base: Fraction
    ticks: Ints  # per frame, when it appears, counted from the video's frame 0
    end: int  # when the last frame leaves the screen
    packet_of: Ints  # per frame

    pts: Ints  # per packet, the container's own timestamp
    size: Ints
    last_use: Ints  # the last packet that may refer to this one: itself if none does, or FOREVER
    entry_of: Ints  # the packet that decoding must start from to yield this one
    damaged: NDArray[np.bool_]  # as reported so far

    first_frame: int = 0
    truncated: bool = False  # the file ends before the video does
    origin: int | None = None  # frame 0 on the container's clock, where that is known
    lead: int = 0  # frame 0 on the clock that spans count by
    clock_restarts: bool = False  # the container's times begin again, as in recordings that were joined
    turns: dict[int, Matrix | None] = field(default_factory=dict)  # by packet, if the stream orients itself
    # `cheapest` counts every AV1 packet as needed: a released dataset must be mended with the same frames.
    all_backbone: bool = False

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def frame_of(self) -> Ints:
        """Per packet, its frame, or -1 if it shows none."""
        frames = np.full(len(self.pts), -1)
        frames[self.packet_of] = np.arange(len(self))
        return frames

    @cached_property
    def is_keyframe(self) -> NDArray[np.bool_]:
        return np.equal(self.entry_of[self.packet_of], self.packet_of)

    def needed(self, first: int, wanted: Collection[int]) -> list[int]:
        """The wanted packets and all from `first` on that they depend on, in decoding order."""
        user = max(wanted)
        found = [user]
        for packet, last_use in zip(count(user - 1, -1), self.last_use[first:user][::-1].tolist()):
            if user <= last_use or packet in wanted:
                found.append(user := packet)
        return found[::-1]

    @cached_property
    def is_backbone(self) -> NDArray[np.bool_]:
        """Per packet, whether decoding has to pass through it to reach the end of its GOP."""
        if self.all_backbone:
            return np.ones(len(self.pts), np.bool_)
        return np.isin(np.arange(len(self.pts)), self.needed(0, [len(self.pts)]))

    @cached_property
    def backbone_so_far(self) -> Ints:
        return np.cumsum(self.is_backbone)

    def packet_with(self, pts: int | None) -> int | None:
        return self._packets.get(pts)

    @cached_property
    def _packets(self) -> dict[int | None, int]:
        packets = np.argsort(self.frame_of >= 0)  # a hidden packet may share the time of a shown one
        return dict(zip(self.pts[packets].tolist(), packets.tolist(), strict=True))

    def to_ticks(self, seconds: float) -> Fraction:
        """Exact: 0.1 means a tenth, and the float nearest to a tick means that tick."""
        ticks = Fraction(repr(float(seconds))) / self.time_base
        return Fraction(round(ticks)) if abs(ticks - round(ticks)) * self.time_base < 1e-9 else ticks

    def to_seconds(self, ticks: int | Fraction | np.integer) -> float:
        return float((ticks if isinstance(ticks, Fraction) else int(ticks)) * self.time_base)

    def on_clock(self, ticks: int | Fraction | np.integer) -> float:
        """In the seconds that spans count."""
        return self.to_seconds(ticks + self.lead)

    def frame_at(self, tick: Fraction) -> int:
        """The frame on screen at that moment."""
        return int(self.ticks.searchsorted(floor(tick), "right")) - 1

    def frames_before(self, tick: Fraction) -> int:
        """How many frames appear before that moment."""
        return int(self.ticks.searchsorted(ceil(tick)))

    def on_screen(self, start: Fraction, end: Fraction) -> range:
        return range(self.frame_at(start), self.frames_before(end))

    def rate(self, frames: range, declared: Fraction | None) -> float:
        """Frames a second over these frames. Timestamps are rounded, so a header that agrees is kept."""
        until = self.end if frames.stop == len(self) else int(self.ticks[frames.stop])
        measured = len(frames) / ((until - int(self.ticks[frames.start])) * self.time_base)
        return float(declared if declared and abs(measured / declared - 1) < 0.01 else measured)


def entries_of(is_entry: NDArray[np.bool_], pts: Ints) -> Ints:
    """Per packet, the latest entry that yields it, or -1.

    A leading picture of an open GOP follows its keyframe in the file, but is shown before it and refers to
    the GOP before.
    """
    entries = np.concatenate(([-1, -1], np.flatnonzero(is_entry)))
    latest = np.cumsum(is_entry) + 1
    return entries[latest - (pts < pts[entries[latest]])]
