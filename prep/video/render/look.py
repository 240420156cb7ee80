"""How a player turns and stretches a decoded picture."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from av import VideoFrame

from prep.pixels.geometry import Size


class Look(NamedTuple):
    size: Size  # as displayed
    transpose: bool = False  # applied before the flips
    flip_rows: bool = False
    flip_columns: bool = False

    def stored(self, size: Size) -> Size:
        """The size that becomes `size` when turned."""
        return size[::-1] if self.transpose else size

    def turn(self, plane: Any) -> Any:
        """An array or tensor whose first axes are rows and columns, upright."""
        plane = plane.swapaxes(0, 1) if self.transpose else plane
        axes = tuple(axis for axis, flip in enumerate((self.flip_rows, self.flip_columns)) if flip)
        if not axes:
            return plane
        return np.flip(plane, axes) if isinstance(plane, np.ndarray) else plane.flip(axes)


def look_of(picture: VideoFrame, pixel_aspect: Fraction) -> Look:
    """Rotation is rounded to a quarter turn."""
    if not Fraction(1, 16) <= pixel_aspect <= 16:  # a damaged header
        pixel_aspect = Fraction(1)
    size = max(1, round(picture.width * pixel_aspect)), picture.height
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Look(size)
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = memoryview(matrix).cast("i")[:5]
    if abs(b) > abs(a):
        return Look(size[::-1], True, b < 0, c < 0)
    return Look(size, False, d < 0, a < 0)
