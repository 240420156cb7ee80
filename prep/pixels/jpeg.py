"""Frames as JPEG files."""

from typing import Any

import numpy as np
import simplejpeg

from prep.recipe import Recipe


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
