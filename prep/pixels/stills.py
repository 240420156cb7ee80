"""Still images, turned upright and fitted to the recipe's size. The pixels are always Pillow's."""

import os
import struct
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import import_module
from typing import IO

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image

from prep.pixels.colour import to_8_bits, to_rgb
from prep.pixels.geometry import Box, Placement, Size, place
from prep.pixels.image_files import explained, open_image
from prep.recipe import Recipe

# A JPEG is decoded at 1/2, 1/4 or 1/8 of its size only if that leaves the resize this much to do.
_DRAFT_MARGINS = {"exact": 1.5, "fast": 1.0}
_PILLOW = int(Image.__version__.partition(".")[0])
# The pixels of a picture that our resize takes. A smaller one does not repay loading numba, and Pillow scales
# a larger one where it is, without a copy.
_COMPILED = range(2**16, 2**25)
_MOST_READ = 64 << 20  # bytes at once; Pillow reads a longer picture in pieces
_PIECE = 4 << 20  # libjpeg takes a slower way through the end of each piece that it is handed
_LEAST_SIDE = 16  # below it, two of libjpeg's scales can give the same size
# By EXIF orientation. From 5 on, width and height change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_Picture = Image.Image | np.ndarray  # an array is RGB `[H, W, 3]`


def read_still(
    file: IO[bytes], recipe: Recipe, beat: Callable[[], None] = lambda: None, always_on_white: bool = False
) -> tuple[NDArray[np.uint8], Size]:
    """The fitted picture, and the displayed size of the original."""
    with explained():
        image = open_image(file)
    if image.width * image.height >= _COMPILED.start:
        _load_resize(beat)
    with explained():
        if image.format in ("JPEG", "MPO"):
            return _read_jpeg(image, file, recipe)
        image = upright(image)
        return fit_image(image, recipe, always_on_white), image.size


def _load_resize(beat: Callable[[], None]) -> None:
    """The first load on a machine compiles for seconds. `beat` keeps that off this file's time limit."""
    if "prep.pixels.resize" not in sys.modules:
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(import_module, "prep.pixels.resize")
            while wait([loading], 0.05).not_done:
                beat()
            loading.result()


def _read_jpeg(image: Image.Image, file: IO[bytes], recipe: Recipe) -> tuple[NDArray[np.uint8], Size]:
    orientation, stored = _orientation(image), image.size
    displayed = stored[::-1] if orientation >= 5 else stored
    placement = place(displayed, recipe)
    if not placement.needs_source_crop:
        need = _DRAFT_MARGINS[recipe.decoding] * max(
            a / b for a, b in zip(placement.scaled, displayed, strict=True)
        )
        drafted = image.draft(None, (int(stored[0] * need) + 1, int(stored[1] * need) + 1))
        if drafted and image.size != stored:
            # The last row and column of a reduced JPEG are partly padding, so it is scaled before it turns.
            scaled = placement.scaled if displayed == stored else placement.scaled[::-1]
            visible = _before_turn(placement.visible, placement.scaled, orientation)
            picture = _decode_jpeg(image, file, stored)
            picture = _scale_and_crop(picture, scaled, visible, recipe.interpolation, drafted[1][2:])
            return placement.pad(np.asarray(_turned(picture, orientation))), displayed
    picture = _turned(_decode_jpeg(image, file, stored), orientation)
    return apply_placement(picture, placement, recipe.interpolation), displayed


def _decode_jpeg(image: Image.Image, file: IO[bytes], stored: Size) -> Image.Image | np.ndarray:
    """`to_rgb(image)` for a JPEG that Pillow has opened from `file`, and may have reduced from `stored`.

    Pillow decodes whatever is unusual or damaged, and so decides what becomes of it.
    """
    is_usual = image.mode == "RGB" and "progressive" not in image.info and min(stored) >= _LEAST_SIDE
    pixels = _decode_sound(file, image.size) if is_usual else None
    if pixels is None or pixels.shape[1::-1] != image.size:
        image.decodermaxblock = _PIECE  # type: ignore[attr-defined]
        return to_rgb(image)
    if not image.info.get("icc_profile"):
        return pixels
    (decoded := Image.fromarray(pixels)).info = image.info
    return to_rgb(decoded)


def _decode_sound(file: IO[bytes], size: Size) -> np.ndarray | None:
    """Straight into an array, which saves two copies. None when libjpeg has any complaint."""
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    data = file.read(min(length, _MOST_READ))
    try:
        return simplejpeg.decode_jpeg(data, min_width=size[0], min_height=size[1], strict=True)
    except ValueError:
        return None


def fit_image(image: Image.Image, recipe: Recipe, always_on_white: bool = False) -> NDArray[np.uint8]:
    """An image in any mode and orientation as uint8 RGB `[S, S, 3]`."""
    image = to_rgb(upright(image), always_on_white)
    return apply_placement(image, place(image.size, recipe), recipe.interpolation)


def upright(image: Image.Image) -> Image.Image:
    """The image turned as its metadata says. Doing this twice changes nothing."""
    image.load()  # Pillow turns a TIFF as it loads it, and then drops its orientation
    if (orientation := _orientation(image)) == 1:
        return image
    return _turn(to_8_bits(image), orientation)


def _orientation(image: Image.Image) -> int:
    """Like a viewer, we show a picture as it is stored when its EXIF cannot be read."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _turn(image: Image.Image, orientation: int) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not write the EXIF again, which fails on faulty tags."""
    turned = image.transpose(_TURNS[orientation])
    turned.info = {key: image.info[key] for key in ("icc_profile", "transparency") if key in image.info}
    return turned


def _turned(picture: _Picture, orientation: int) -> _Picture:
    return picture if orientation == 1 else _turn(_as_image(picture), orientation)


def _as_image(picture: _Picture) -> Image.Image:
    return Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture


def _before_turn(box: Box, size: Size, orientation: int) -> Box:
    """Where a box in an upright picture of this size lies in the stored picture."""
    (left, top, right, bottom), (width, height) = box, size
    if orientation in (2, 3, 6, 7):
        left, right = width - right, width - left
    if orientation in (3, 4, 7, 8):
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if orientation >= 5 else (left, top, right, bottom)


def apply_placement(picture: _Picture, placement: Placement, interpolation: str) -> NDArray[np.uint8]:
    if placement.box:
        picture = _as_image(picture).crop(placement.box)
    if not placement.is_sliver:
        return placement.pad(_scale_and_crop(picture, placement.scaled, placement.visible, interpolation))
    image = _as_image(picture)
    left, top, right, bottom = placement.visible
    x, y = image.width / placement.scaled[0], image.height / placement.scaled[1]
    box = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
    return placement.pad(np.asarray(image.resize((right - left, bottom - top), _filter(interpolation), box)))


def _scale_and_crop(
    picture: _Picture, size: Size, visible: Box, interpolation: str, extent: tuple[float, float] | None = None
) -> NDArray[np.uint8]:
    """The pixels of `image.resize(size, box=(0, 0, *extent)).crop(visible)`."""
    width, height = picture.shape[1::-1] if isinstance(picture, np.ndarray) else picture.size
    (left, top, right, bottom), extent, area = visible, extent or (width, height), width * height
    if size == extent == (width, height):
        return np.asarray(picture)[top:bottom, left:right]
    if _scales_across_first((width, height), size) and area in _COMPILED:
        from prep.pixels.resize import scale_and_crop

        return scale_and_crop(np.asarray(picture), size, visible, interpolation, extent)
    return np.asarray(_scale_with_pillow(_as_image(picture), size, visible, _filter(interpolation), *extent))


def _scales_across_first(source: Size, size: Size) -> bool:
    """Whether Pillow is known to, as our kernel does. Version 13 begins with the height of a tall picture."""
    return _PILLOW <= 13 and source[1] - size[1] <= max(2 * (source[0] - size[0]), 0)


def _scale_with_pillow(
    image: Image.Image, size: Size, visible: Box, method: Image.Resampling, width: float, height: float
) -> Image.Image:
    """A wide picture is scaled across first, so the second pass can leave out the columns of no use."""
    left, top, right, bottom = visible
    if right - left < size[0]:
        if width != size[0]:
            image = image.resize((size[0], image.height), method, (0, 0, width, image.height))
        image, width = image.crop((left, 0, right, image.height)), right - left
    if (width, height) != (right - left, size[1]) or image.size != (width, height):
        image = image.resize((right - left, size[1]), method, (0, 0, width, height))
    return image if bottom - top == size[1] else image.crop((0, top, right - left, bottom))


def _filter(interpolation: str) -> Image.Resampling:
    return Image.Resampling[interpolation.upper()]
