"""Where a picture's pixels land in the output. Sizes are (width, height), as displayed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.recipe import Recipe

MAX_KEPT_ASPECT = 8  # of a longer picture, `keep` takes the middle

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True, slots=True)
class Placement:
    """Cut `box` out, scale it to `scaled`, and put its top left corner at `corner` of a black `canvas`.

    A negative corner crops, and a positive one pads.
    """

    scaled: Size
    canvas: Size
    corner: tuple[int, int] = (0, 0)
    box: Box | None = None

    @property
    def visible(self) -> Box:
        """The part of the scaled picture that is on the canvas."""
        (x, y), (width, height) = self.corner, self.canvas
        return max(-x, 0), max(-y, 0), min(self.scaled[0], width - x), min(self.scaled[1], height - y)

    @property
    def is_sliver(self) -> bool:
        """Whether the picture is so thin that scaling all of it before the crop could fill memory."""
        return max(self.scaled) > 16 * max(self.canvas)

    @property
    def needs_source_crop(self) -> bool:
        return self.box is not None or self.is_sliver

    def crop(self, scaled: Any) -> Any:
        left, top, right, bottom = self.visible
        return scaled[top:bottom, left:right]

    def pad(self, visible: Any) -> Any:
        """The canvas, from the visible part as an HWC array or tensor."""
        (height, width), x, y = visible.shape[:2], max(self.corner[0], 0), max(self.corner[1], 0)
        if (width, height) == self.canvas:
            return visible
        shape = (self.canvas[1], self.canvas[0], 3)
        canvas = np.zeros(shape, np.uint8) if isinstance(visible, np.ndarray) else visible.new_zeros(shape)
        canvas[y : y + height, x : x + width] = visible
        return canvas


def place(displayed: Size, recipe: Recipe) -> Placement:
    (width, height), size = displayed, recipe.size
    canvas, short, long = (size, size), min(displayed), max(displayed)
    if recipe.resize == "stretch":
        return Placement(canvas, canvas)
    if recipe.resize == "pad":
        scaled = max(1, round(size * width / long)), max(1, round(size * height / long))
        return Placement(scaled, canvas, ((size - scaled[0]) // 2, (size - scaled[1]) // 2))
    if recipe.resize == "keep":
        exact = size * long / short
        side = 2 * round(exact / 2) if recipe.stores_clips else int(exact)  # 4:2:0 needs even sides
        kept = min(side, MAX_KEPT_ASPECT * size)
        if width >= height:
            return Placement((side, size), (kept, size), ((kept - side) // 2, 0))
        return Placement((size, side), (size, kept), (0, (kept - side) // 2))
    if recipe.crop == "ruclip":
        left, top = (width - short) // 2, (height - short) // 2
        return Placement(canvas, canvas, box=(left, top, left + short, top + short))
    side = int(size * long / short)
    offset = round((side - size) / 2) if recipe.crop == "torchvision" else (side - size) // 2
    if width >= height:
        return Placement((side, size), canvas, (-offset, 0))
    return Placement((size, side), canvas, (0, -offset))
