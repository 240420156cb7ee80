"""Frames as JPEG files, and a JPEG file as a picture."""

import os
from typing import IO, Any

import numpy as np
import simplejpeg
from PIL import Image

from prep.pixels.colour import to_rgb
from prep.pixels.compiled import kernels_take
from prep.pixels.geometry import Size
from prep.recipe import Recipe

_MOST_READ = 64 << 20  # bytes at once; Pillow reads a longer picture in pieces
_PIECE = 4 << 20  # libjpeg takes a slower way through the end of each piece that it is handed
_LEAST_SIDE = 16  # below it, two of libjpeg's scales can give the same size


def encode_jpegs(pixels: Any, recipe: Recipe) -> list[bytes]:
    """A file for each frame of uint8 RGB `[T, H, W, 3]`. A tensor comes to the host in one copy."""
    pixels = np.ascontiguousarray(pixels if isinstance(pixels, np.ndarray) else pixels.cpu().numpy())
    images: list[bytes] = []
    for number, frame in enumerate(pixels):
        if number and np.array_equal(frame, pixels[number - 1]):
            images.append(images[-1])
        else:
            images.append(
                simplejpeg.encode_jpeg(
                    frame, recipe.jpeg_quality, colorsubsampling=recipe.jpeg_subsampling, fastdct=False
                )
            )
    return images


def decode_jpeg(image: Image.Image, file: IO[bytes], stored: Size) -> Image.Image | np.ndarray:
    """`to_rgb(image)` for a JPEG that Pillow has opened from `file`, and may have reduced from `stored`.

    Pillow decodes whatever is unusual or damaged, and so decides what becomes of it.
    """
    is_usual = image.mode == "RGB" and "progressive" not in image.info and min(stored) >= _LEAST_SIDE
    pixels = _decode_sound(file, image.size, stored) if is_usual else None
    if pixels is None or pixels.shape[1::-1] != image.size:
        image.decodermaxblock = _PIECE  # type: ignore[attr-defined]
        return to_rgb(image)
    if not image.info.get("icc_profile"):
        return pixels
    (decoded := Image.fromarray(pixels)).info = image.info
    return to_rgb(decoded)


def _decode_sound(file: IO[bytes], size: Size, stored: Size) -> np.ndarray | None:
    """Straight into an array, which saves two copies. None when libjpeg has any complaint."""
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    data = file.read(min(length, _MOST_READ))
    if size[0] == -(-stored[0] // 8) and kernels_take(len(data)):
        from prep.pixels.compiled.jpeg_eighth import decode_eighth

        if (pixels := decode_eighth(data)) is not None:
            return pixels
    try:
        return simplejpeg.decode_jpeg(data, min_width=size[0], min_height=size[1], strict=True)
    except ValueError:
        return None
