"""New frames between two frames, by following the motion. No weights, and no torch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from prep.frames.motion import cubic, estimate_motion, warp


def between(first: np.ndarray, second: np.ndarray, times: Sequence[float]) -> np.ndarray:
    """The frames at `times`, where 0 is `first` and 1 is `second`, from one estimate of the motion.

    Frames are [H, W, C], uint8 or float in [0, 1]. The result is [len(times), H, W, C] of the same type.
    """
    peak = 255 if first.dtype == np.uint8 else 1
    start, end = (np.ascontiguousarray(f.transpose(2, 0, 1), np.float32) / peak for f in (first, second))
    motion, trust = estimate_motion(start, end)
    frames = np.empty((len(times), *first.shape), first.dtype)
    for frame, time in zip(frames, map(float, times), strict=True):
        onward, back = warp(start, -time * motion, cubic), warp(end, (1 - time) * motion, cubic)
        moved, blended = onward + time * (back - onward), start + time * (end - start)
        mixed = np.clip(blended + trust * (moved - blended), 0, 1)
        frame[:] = (np.rint(mixed * 255) if peak == 255 else mixed).transpose(1, 2, 0)
    return frames


def fill_in(frames: Sequence[np.ndarray], count: int) -> Iterator[tuple[np.ndarray, int, float]]:
    """Two or more real frames spread evenly over `count` places, with new frames between them.

    Each comes with the position of the real frame at or before it, and its share of the way to the next.
    """
    places = [round(position * (count - 1) / (len(frames) - 1)) for position in range(len(frames))]
    for position, (here, there) in enumerate(pairwise(places)):
        yield frames[position], position, 0.0
        if shares := [step / (there - here) for step in range(1, there - here)]:
            made = between(frames[position], frames[position + 1], shares)
            yield from ((frame, position, share) for frame, share in zip(made, shares, strict=True))
    yield frames[-1], len(frames) - 1, 0.0
