"""What is taken from a sample in one epoch: a caption, some frames, a crop and a flip."""

from typing import NamedTuple

import numpy as np

from prep.loader.order import require_integer
from prep.loader.randomness import hashed
from prep.recipe import Recipe


class Choice(NamedTuple):
    caption: int  # This is taken modulo the sample's number of captions.
    frames: list[int]
    rows: slice
    columns: slice
    flip: bool


class Chooser:
    """Draws from seed, epoch and sample number alone, so ranks, workers and resuming change nothing."""

    def __init__(
        self, recipe: Recipe, evaluate: bool, crop: int | None, flip: bool, frames: int | None
    ) -> None:
        assert recipe.frames is not None  # A build always stores the number of frames.
        self.stored_frames, self.stored_size = recipe.frames, recipe.size
        self.frames = recipe.frames if frames is None else require_integer("frames", frames, 1, recipe.frames)
        self.size = recipe.size if crop is None else require_integer("crop", crop, 1, recipe.size)
        self._evaluate, self._flip = evaluate, flip

    def choose(self, samples: np.ndarray, seed: int, epoch: int) -> list[Choice]:
        # One frame from each of equal segments keeps time order and covers the whole clip.
        edges = np.arange(self.frames + 1) * self.stored_frames // self.frames
        starts, lengths = edges[:-1], np.diff(edges)
        slack = self.stored_size - self.size
        if self._evaluate:
            middle = round(slack / 2)
            return [self._choice(0, middle, middle, 0, *(starts + lengths // 2).tolist())] * len(samples)
        draws = (hashed(samples, seed, epoch, "choices", 4 + self.frames) >> 1).astype(np.int64)
        draws[:, 1:] %= [slack + 1, slack + 1, 2 if self._flip else 1, *lengths]
        draws[:, 4:] += starts
        return [self._choice(*row) for row in draws.tolist()]

    def _choice(self, caption: int, top: int, left: int, flip: int, *frames: int) -> Choice:
        rows, columns = slice(top, top + self.size), slice(left, left + self.size)
        return Choice(caption, list(frames), rows, columns, bool(flip))
