"""Opening anything that moves with the reader that suits it, and matching spans to what it holds.

Some damage leaves a valid file. Changed bits may decode to another picture, a changed timestamp can move
frames by one place, and a live WebM recording's skipped cluster looks like a pause. Matroska's optional
checksums are not checked.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from math import inf

import numpy as np

from prep.errors import MediaError, Reason
from prep.values import Span
from prep.video.animation import Animation
from prep.video.index import matroska
from prep.video.index.frame_index import FrameIndex
from prep.video.index.scan import MAX_REORDER
from prep.video.media_file import MediaFile
from prep.video.video import WINDOW_SECONDS, OpenVideo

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


def stretches(video: Footage, spans: Sequence[Span]) -> list[list[int]]:
    """The spans' positions in time order, grouped by the stretch of the file to index for them."""
    groups: list[list[int]] = []
    reach, gap = 0.0, WINDOW_SECONDS if video.has_sample_table else inf
    for position in sorted(range(len(spans)), key=lambda position: spans[position].start or 0):
        start, end = spans[position][:2]
        other_clock = groups and spans[groups[-1][0]].from_first_picture != spans[position].from_first_picture
        if not groups or other_clock or (start or 0) - reach > gap:
            groups.append([])
        groups[-1].append(position)
        reach = max(reach, inf if end is None else end)
    return groups


def index_for(video: Footage, spans: Sequence[Span]) -> FrameIndex:
    """An index that covers one group of spans, and knows their clock."""
    ends = [span.end for span in spans if span.end is not None]
    start, until = min(span.start or 0 for span in spans), max(ends) if len(ends) == len(spans) else None
    if spans[0].from_first_picture:
        return replace(video.index(start, until), all_backbone=video.codec == "av1")
    if start > WINDOW_SECONDS:  # the index may begin there, so it must be the right place
        opening = video.index(0, 0)
        start -= opening.to_seconds(video.lead(opening))
    index = video.index(start, until)
    return replace(index, lead=lead) if (lead := video.lead(index)) else index


def clamp(index: FrameIndex, span: Span) -> tuple[Fraction, Fraction]:
    """The part of the span that has pictures, in ticks from frame 0.

    It may overshoot the end by a second, by its slack, or by a tenth of its length.
    """
    start = index.to_ticks(span.start or 0) - index.lead
    end = Fraction(index.end) if span.end is None else index.to_ticks(span.end) - index.lead
    # Frames may be missing between the last ones of a cut file.
    if index.truncated and (span.end is None or end > index.ticks[max(len(index) - MAX_REORDER - 1, 0)]):
        raise MediaError(Reason.TRUNCATED, "the file is cut short before the end of the clip")
    if start >= index.end or end - index.end > max(
        Fraction(max(span.slack, 1)) / index.time_base, (end - start) / 10
    ):
        raise MediaError(
            Reason.SPAN_OUTSIDE,
            f"the span is outside the video, which lasts {index.on_clock(index.end):.3f} s",
        )
    if not -index.lead <= start < end:
        raise MediaError(Reason.BAD_SPAN, "the span must start at 0 or later, and end after it starts")
    if end <= 0:
        raise MediaError(
            Reason.SPAN_OUTSIDE, f"the span ends before the first picture, at {index.on_clock(0):.3f} s"
        )
    return max(start, Fraction(0)), min(end, Fraction(index.end))
