"""How a model's frames come from stored ones. The loader and the processor both choose and fit with these."""

from collections.abc import Sequence, Set
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import BaseModel, Field

from prep.errors import UsageError
from prep.recipe import Recipe

GEOMETRY = ("size", "resize", "crop", "interpolation", "tonemap", "storage")  # all that shapes a still


class View(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    """A processor's recipe has the model's `frames` and `size`. With an empty view, those were stored."""

    stored: dict[str, Any] = {}  # the keys in which the build's recipe differed
    fps: Annotated[float, Field(gt=0)] | None = None  # of the loader's window
    images: dict[str, Any] | None = None  # `stored` for images, when a mixture had a dataset of those
    resizes: bool = False  # The whole central square is resized to `size`, as after training with `scale`.

    @classmethod
    def of(cls, built: Recipe, frames: int | None, size: int, fps: float | None = None) -> Self:
        stored: dict[str, Any] = {} if built.size == size else {"size": built.size}
        if built.stores_clips:
            stored |= {"storage": built.storage, "store_fps": built.store_fps}
        elif built.frames != frames:
            stored["frames"] = built.frames
        return cls(stored=stored, fps=fps)

    def recipes(self, recipe: Recipe) -> tuple[Recipe, Recipe]:
        """Those by which videos and images were stored, from the processor's."""
        videos = recipe.replace(**{"frames": recipe.frame_count} | self.stored)
        images = recipe.replace(**(self.images or self.stored) | {"frames": 1})
        if min(videos.size, images.size) < recipe.size:
            raise UsageError(f"the stored frames are smaller than size, {recipe.size}")
        return videos, images

    def without(self, keys: Set[str]) -> Self:
        """The view for a processor whose caller has replaced these keys of its recipe."""
        resampled = bool(keys & {"sampling", "short_clips"})
        dropped = keys | ({"storage", "store_fps"} if resampled else set())
        return type(self)(
            stored={key: value for key, value in self.stored.items() if key not in dropped},
            fps=None if resampled else self.fps,
            resizes=self.resizes,
            images=None if keys & set(GEOMETRY) else self.images,
        )


def choose_places(
    recipe: Recipe,
    timestamps: Sequence[float],
    source_fps: float,
    count: int,
    fps: float | None,
    draws: Sequence[int] | None = None,
) -> list[int]:
    """`count` places in time order among the frames that `recipe` stored: a window at `fps`, or spread.

    `draws` are random whole numbers, one for each frame. Without them, the choice is that of evaluation.
    """
    stored, whole = len(timestamps), recipe.stores_clips
    if fps is None:
        return _middles(stored, count) if whole and draws is None else _in_segments(stored, count, draws)
    # A clip that was thinned out shows its frames at even steps, from which their times in the source stray.
    thinned = whole and source_fps > recipe.store_fps
    times = np.arange(stored) / recipe.store_fps if thinned else np.asarray(timestamps)
    return _in_window(times, count, fps, draws)


def _in_segments(stored: int, count: int, draws: Sequence[int] | None) -> list[int]:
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


def resized(clip: torch.Tensor, side: int) -> torch.Tensor:
    """uint8 `[T, 3, H, W]` as torchvision resizes it, without the second that importing that takes."""
    if clip.shape[2:] == (side, side):
        return clip
    source = clip if clip.is_cpu else clip.float()
    clip = torch.nn.functional.interpolate(source, (side, side), mode="bilinear", antialias=True)
    return clip if clip.is_cpu else clip.round_().byte()


def _middles(stored: int, count: int) -> list[int]:
    return [(2 * number + 1) * stored // (2 * count) for number in range(count)]


def _in_window(times: np.ndarray, count: int, fps: float, draws: Sequence[int] | None) -> list[int]:
    """The frames nearest to even steps from one of them. A clip that is too short holds its last frame."""
    steps = np.arange(count) / fps
    # Containers round times to as little as a millisecond.
    starts = int(np.sum(times + steps[-1] <= times[-1] + 2e-3)) or 1
    first = (starts - 1) // 2 if draws is None else draws[0] % starts
    return np.searchsorted((times[:-1] + times[1:]) / 2, times[first] + steps - 1e-6).tolist()
