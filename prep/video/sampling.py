"""Which frames of a span a sample takes. Pure functions of the index, in exact arithmetic."""

from fractions import Fraction
from hashlib import blake2b
from math import ceil

import numpy as np

from prep.errors import MediaError, Reason
from prep.recipe import Recipe
from prep.video.index.frame_index import FrameIndex

MAX_STORED_FRAMES = 2400  # of one clip, which is held in memory whole: five minutes at 8 frames a second


def sample(index: FrameIndex, start: Fraction, end: Fraction, recipe: Recipe, key: str) -> list[int]:
    """`recipe.frames` frames in time order, on screen between two ticks."""
    count = recipe.frame_count
    length = (end - start) / count
    middles = [start + length * (2 * number + 1) / 2 for number in range(count)]
    if recipe.sampling == "fps":
        step = 1 / (Fraction(repr(recipe.fps)) * index.time_base)
        first = (start + end - step * (count - 1)) / 2
        if first >= start and first + step * (count - 1) < end:
            middles = [first + step * number for number in range(count)]
    uniform = [index.frame_at(middle) for middle in middles]
    if recipe.sampling in ("uniform", "fps"):
        return uniform

    if recipe.sampling == "keyframes":
        span = index.on_screen(start, end)
        keyframes = np.flatnonzero(index.is_keyframe[span.start : span.stop]) + span.start
        if len(keyframes):
            return [_nearest(index, keyframes, middle) for middle in middles]

    # A segment owns the frames that appear in it, so no frame is taken twice while another is unused.
    bounds = [index.frames_before(start + length * number) for number in range(count + 1)]
    segments = [np.arange(bounds[n], bounds[n + 1]) for n in range(count)]
    segments = [frames if len(frames) else np.array([uniform[n]]) for n, frames in enumerate(segments)]
    if recipe.sampling == "random":
        return [int(frames[_draw(recipe.seed, key, n) % len(frames)]) for n, frames in enumerate(segments)]
    return _cheapest(index, segments, middles)


def stored_frames(
    index: FrameIndex,
    start: Fraction,
    end: Fraction,
    rate: float,
    source_rate: float,
    *,
    limited: bool = True,
) -> list[int]:
    """The frames on screen `rate` times a second from the start, or all of a source that is no faster."""
    on_screen, step = index.on_screen(start, end), 1 / (Fraction(repr(rate)) * index.time_base)
    count = len(on_screen) if source_rate <= rate else ceil((end - start) / step)
    if limited and count > MAX_STORED_FRAMES:
        raise MediaError(
            Reason.TOO_LARGE,
            f"its {index.to_seconds(end - start):.0f} s would store {count:,} frames, and the limit is"
            f" {MAX_STORED_FRAMES:,}: cut it with --cut, or lower --store-fps",
        )
    return (
        list(on_screen) if source_rate <= rate else [index.frame_at(start + step * n) for n in range(count)]
    )


def _draw(seed: int, key: str, segment: int) -> int:
    # We use a hash because no library promises that its generators give the same numbers for ever.
    return int.from_bytes(blake2b(f"{seed}/{key}/{segment}".encode(), digest_size=8).digest())


def _nearest(index: FrameIndex, frames: np.ndarray, tick: Fraction) -> int:
    return int(frames[np.abs(index.ticks[frames] - float(tick)).argmin()])


def _cheapest(index: FrameIndex, segments: list[np.ndarray], middles: list[Fraction]) -> list[int]:
    """The frame of each segment that adds the fewest packets to decode.

    The last segment chooses first, because the packets on the way to its frame are free for earlier segments.
    """
    chosen: list[int] = []
    entry, reached = -1, 0
    for frames, middle in zip(segments[::-1], middles[::-1], strict=True):
        best = frames[index.is_keyframe[frames]]
        if not len(best):
            packets = index.packet_of[frames]
            entries = index.entry_of[packets]
            paid = np.where(entries == entry, reached, index.backbone_so_far[entries] - 1)
            cost = np.maximum(index.backbone_so_far[packets] - paid, 0) + ~index.is_backbone[packets]
            best = frames[cost == cost.min()]
        chosen.append(_nearest(index, best, middle))
        packet = index.packet_of[chosen[-1]]
        if index.entry_of[packet] != entry:
            entry, reached = index.entry_of[packet], 0
        reached = max(reached, index.backbone_so_far[packet])
    return chosen[::-1]


def choose_frames(length: int, recipe: Recipe, *, fps: float | None = None, key: str = "") -> list[int]:
    """Sample from `length` evenly spaced frames that are already decoded, where all cost the same.

    Without their rate, `fps` sampling is `uniform`.
    """
    if fps is None and recipe.sampling == "fps":
        recipe = recipe.replace(sampling="uniform", fps=None)
    frames = np.arange(length)
    time_base = 1 / Fraction(fps or 1).limit_denominator(1001)
    zeros = np.zeros(length, np.int64)
    index = FrameIndex(time_base, frames, length, frames, frames, zeros, zeros, frames, zeros > 0)
    if recipe.sampling in ("cheapest", "keyframes"):
        recipe = recipe.replace(sampling="uniform")
    return sample(index, Fraction(0), Fraction(length), recipe, key)
