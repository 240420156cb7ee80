"""Making up a clip's missing frames by interpolation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from prep.video.interpolate import between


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
