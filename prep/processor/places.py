"""Which of a sample's stored frames a model gets. The loader and the processor both choose with these.

`draws` are random whole numbers, one for each frame. Without them, the choice is that of evaluation.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from prep.recipe import Recipe


def choose_places(
    recipe: Recipe,
    timestamps: Sequence[float],
    source_fps: float,
    count: int,
    fps: float | None,
    draws: Sequence[int] | None = None,
) -> list[int]:
    """`count` places in time order among the frames that `recipe` stored: a window at `fps`, or spread."""
    stored, whole = len(timestamps), recipe.stores_clips
    if fps is None:
        return _middles(stored, count) if whole and draws is None else in_segments(stored, count, draws)
    # A clip that was thinned out shows its frames at even steps, from which their times in the source stray.
    thinned = whole and source_fps > recipe.store_fps
    times = np.arange(stored) / recipe.store_fps if thinned else np.asarray(timestamps)
    return _in_window(times, count, fps, draws)


def in_segments(stored: int, count: int, draws: Sequence[int] | None) -> list[int]:
    """One frame from each of equal segments, which keeps time order and covers the whole clip."""
    if stored <= count:
        return _middles(stored, count)
    segments = list(pairwise(number * stored // count for number in range(count + 1)))
    if draws is None:
        return [(start + stop) // 2 for start, stop in segments]
    return [start + draw % (stop - start) for (start, stop), draw in zip(segments, draws, strict=True)]


def central(length: int, side: int) -> int:
    """Where a central crop starts, as in torchvision."""
    return round((length - side) / 2)


def _middles(stored: int, count: int) -> list[int]:
    return [(2 * number + 1) * stored // (2 * count) for number in range(count)]


def _in_window(times: np.ndarray, count: int, fps: float, draws: Sequence[int] | None) -> list[int]:
    """The frames nearest to even steps from one of them. A clip that is too short holds its last frame."""
    steps = np.arange(count) / fps
    # Containers round times to as little as a millisecond.
    starts = int(np.sum(times + steps[-1] <= times[-1] + 2e-3)) or 1
    first = (starts - 1) // 2 if draws is None else draws[0] % starts
    return np.searchsorted((times[:-1] + times[1:]) / 2, times[first] + steps - 1e-6).tolist()
