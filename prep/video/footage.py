"""Opening anything that moves with the reader that suits it."""

from dataclasses import replace
from fractions import Fraction
from math import inf

import numpy as np

from prep.video.animation import Animation
from prep.video.index import matroska
from prep.video.index.frame_index import FrameIndex
from prep.video.media_file import MediaFile
from prep.video.video import OpenVideo

Footage = OpenVideo | Animation


def open_footage(
    source: MediaFile, decoder: str = "pyav", device: str = "cpu", threads: int = 1, *, fast: bool = False
) -> Footage:
    if source.is_animation:
        return Animation(source)
    kind = MatroskaVideo if source.head.startswith(matroska.MAGIC) else OpenVideo
    return kind(source, decoder, device, threads, fast=fast)


class MatroskaVideo(OpenVideo):
    """FFmpeg skips a damaged cluster without an error, so the frame before it seems to stay on screen.

    Only the file's structure tells that from a real pause, and it is read only when the times are uneven.
    """

    def index(self, start: float = 0, until: float | None = None) -> FrameIndex:
        index = super().index(start, until)
        steps = np.diff(index.ticks, append=index.end)
        if self._in_order is None and steps.max() <= 1.5 * np.median(steps):
            return index
        origin, damaged = self._pyav.stream.start_time or 0, index.damaged.copy()
        with self._source.file() as file:
            losses = matroska.losses(file, inf if until is None else origin + index.end)
        keyframes = np.flatnonzero(index.is_keyframe)
        for first, last in losses:
            if first - origin < index.end and last - origin > index.ticks[0]:
                held = max(index.frame_at(Fraction(first - origin - 1)), 0)
                # The frames after a loss refer to those that were lost, up to the next keyframe.
                sound = keyframes[index.ticks[keyframes] >= last - origin]
                damaged[index.packet_of[held : sound[0] if len(sound) else None]] = True
        return replace(index, damaged=damaged) if losses else index
