"""Matching requested spans to what a video holds."""

from collections.abc import Sequence
from fractions import Fraction
from math import inf

from prep.errors import MediaError, Reason
from prep.values import Span
from prep.video.footage import Footage
from prep.video.index.frame_index import FrameIndex
from prep.video.index.scan import MAX_REORDER
from prep.video.video import WINDOW_SECONDS


def stretches(video: Footage, spans: Sequence[Span]) -> list[list[int]]:
    """The spans' positions in time order, grouped by the stretch of the file to index for them."""
    groups: list[list[int]] = []
    reach, gap = 0.0, WINDOW_SECONDS if video.has_sample_table else inf
    for position in sorted(range(len(spans)), key=lambda position: spans[position].start or 0):
        start, end = spans[position][:2]
        if not groups or (start or 0) - reach > gap:
            groups.append([])
        groups[-1].append(position)
        reach = max(reach, inf if end is None else end)
    return groups


def index_for(video: Footage, spans: Sequence[Span]) -> FrameIndex:
    ends = [span.end for span in spans if span.end is not None]
    return video.index(min(span.start or 0 for span in spans), max(ends) if len(ends) == len(spans) else None)


def clamp(index: FrameIndex, span: Span) -> tuple[Fraction, Fraction]:
    """The span in ticks. It may overshoot the end by a second, or by a tenth of its length."""
    start = index.to_ticks(span.start or 0)
    end = Fraction(index.end) if span.end is None else index.to_ticks(span.end)
    # Frames may be missing between the last ones of a cut file.
    if index.truncated and (span.end is None or end > index.ticks[max(len(index) - MAX_REORDER - 1, 0)]):
        raise MediaError(Reason.TRUNCATED, "the file is cut short before the end of the clip")
    if start >= index.end or end - index.end > max(1 / index.time_base, (end - start) / 10):
        raise MediaError(
            Reason.SPAN_OUTSIDE,
            f"the span is outside the video, which lasts {index.to_seconds(index.end):.3f} s",
        )
    if not 0 <= start < end:
        raise MediaError(Reason.BAD_SPAN, "the span must start at 0 or later, and end after it starts")
    return start, min(end, Fraction(index.end))
