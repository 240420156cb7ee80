"""How a player crops, stretches and turns a decoded picture."""

from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np
from av import VideoFrame

from prep.pixels.geometry import Box, Size
from prep.video.index.aperture import Aperture
from prep.video.index.sei import AS_STORED, Matrix


class Notes(NamedTuple):
    """What a file says about showing a picture that FFmpeg leaves out. It is the picture's `opaque`."""

    aperture: Aperture | None = None
    turn: Matrix | None = None  # from the stream's orientation messages
    separate_alpha: bool = False  # WebM keeps transparency in a second stream of pictures

    def attach(self, picture: VideoFrame) -> VideoFrame:
        if any(self):
            picture.opaque = self
        return picture


def notes_of(picture: VideoFrame) -> Notes:
    return cast(Notes | None, picture.opaque) or Notes()


class Look(NamedTuple):
    size: Size  # as displayed
    transpose: bool = False  # applied before the flips
    flip_rows: bool = False
    flip_columns: bool = False
    box: Box | None = None  # the part of the stored picture that is shown, if not all of it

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
    aperture, turn, _ = notes_of(picture)
    width, height, box = picture.width, picture.height, None
    if aperture and aperture.stored == (width, height):
        box, pixel_aspect = aperture.box, aperture.pixel_aspect or pixel_aspect
        width, height = box[2] - box[0], box[3] - box[1]
    if not Fraction(1, 16) <= pixel_aspect <= 16:  # a damaged header
        pixel_aspect = Fraction(1)
    size = max(1, round(width * pixel_aspect)), height
    a, b, c, d = turn or _display_matrix(picture)
    if abs(b) > abs(a):
        return Look(size[::-1], True, b < 0, c < 0, box)
    return Look(size, False, d < 0, a < 0, box)


def _display_matrix(picture: VideoFrame) -> Matrix:
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return AS_STORED
    a, b, _, c, d = memoryview(matrix).cast("i")[:5]
    return a, b, c, d
