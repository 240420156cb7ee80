"""What is taken from a sample each time it comes: a caption, some frames, a crop and a flip."""

from collections.abc import Sequence
from math import exp, isfinite, log, sqrt
from numbers import Real
from typing import Any, NamedTuple

from prep.errors import UsageError
from prep.loader.mixture import Draws
from prep.loader.order import require_integer
from prep.processor.view import central, choose_places
from prep.recipe import Recipe

_MOST_FRAMES = 1000
# These are the aspects that torchvision's `RandomResizedCrop` draws from, and how often it tries.
_NARROWEST, _WIDEST, _TRIES = 3 / 4, 4 / 3, 10


class Choice(NamedTuple):
    """A sample and its random numbers. They are taken modulo what the sample turns out to have."""

    dataset: int
    number: int
    caption: int
    top: int
    left: int
    flip: bool
    seed: int  # for the transform
    frames: list[int] | None  # It is None when evaluating.
    shapes: list[int]  # an area and an aspect for each try at a random resized crop


class Chooser:
    """Draws from seed, lap and sample alone, so ranks, workers and resuming change nothing."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        evaluate: bool,
        crop: int | None,
        flip: bool,
        frames: int | None,
        fps: float | None,
        scale: tuple[float, float] | None,
        mixed: bool,
    ) -> None:
        self._recipes, self._evaluate, self._flip = recipes, evaluate, flip and not evaluate
        usual, side = max(recipe.frame_count for recipe in recipes), min(recipe.size for recipe in recipes)
        repeats = mixed or usual == 1 or recipes[0].stores_clips or fps is not None
        most = _MOST_FRAMES if repeats else usual
        self.frames = usual if frames is None else require_integer("frames", frames, 1, most)
        self.size = side if crop is None else require_integer("crop", crop, 1, side)
        self.fps = None if fps is None else require_positive("fps", fps)
        self.scale = None if scale is None else _checked_scale(scale)

    def choose(self, draws: Draws, seed: int) -> list[Choice]:
        after = 4 + self.frames
        numbers = draws.random(seed, after + 1 + 2 * _TRIES * bool(self.scale))
        rows = zip(draws.datasets.tolist(), draws.samples.tolist(), numbers.tolist(), strict=True)
        return [
            Choice(
                dataset,
                number,
                caption=0 if self._evaluate else row[0],
                top=row[1],
                left=row[2],
                flip=self._flip and row[3] % 2 == 1,
                seed=row[after],
                frames=None if self._evaluate else row[4:after],
                shapes=row[after + 1 :],
            )
            for dataset, number, row in rows
        ]

    def places(self, choice: Choice, about: dict[str, Any]) -> list[int]:
        """`about` is the sample's description."""
        recipe = self._recipes[choice.dataset]
        return choose_places(recipe, about["timestamps"], about["fps"], self.frames, self.fps, choice.frames)

    def box(self, choice: Choice, height: int, width: int) -> tuple[slice, slice]:
        """The rows and columns to take from frames of this size."""
        rows, columns, at_random = self.size, self.size, not self._evaluate
        if self.scale and self._evaluate:
            rows = columns = min(height, width)
        elif self.scale:
            rows, columns, at_random = _resized_crop(self.scale, choice.shapes, height, width)
        if at_random:
            top, left = choice.top % (height - rows + 1), choice.left % (width - columns + 1)
        elif not self._evaluate:
            top, left = (height - rows) // 2, (width - columns) // 2
        else:
            top, left = central(height, rows), central(width, columns)
        return slice(top, top + rows), slice(left, left + columns)


def require_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and isfinite(value) and float(value) > 0):
        raise UsageError(f"{name} is {value!r}; it must be a number above 0")
    return float(value)


def _checked_scale(scale: Any) -> tuple[float, float]:
    try:
        least, most = (require_positive("scale", share) for share in scale)
        if least <= most <= 1:
            return least, most
    except (TypeError, ValueError, UsageError):
        pass
    raise UsageError(
        f"scale is {scale!r}; it must be the least and the most of a frame's area, as (0.5, 1.0)"
    )


def _resized_crop(
    scale: tuple[float, float], draws: list[int], height: int, width: int
) -> tuple[int, int, bool]:
    """A height, a width, and whether a try fitted. If none does, it is the largest of an allowed aspect."""
    for area_draw, aspect_draw in zip(draws[::2], draws[1::2], strict=True):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * area_draw / 2**63)
        aspect = _NARROWEST * exp(log(_WIDEST / _NARROWEST) * aspect_draw / 2**63)
        rows, columns = round(sqrt(area / aspect)), round(sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return rows, columns, True
    return min(height, round(width / _NARROWEST)), min(width, round(height * _WIDEST)), False
