"""Frames as JPEG files."""

from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from prep.recipe import Recipe


def encode_jpegs(pixels: Any, recipe: Recipe) -> list[bytes]:
    """A file for each frame of uint8 RGB `[T, H, W, 3]`. A tensor is encoded on its own device."""
    return _jpegs(pixels, recipe) if isinstance(pixels, np.ndarray) else _device_jpegs(pixels, recipe)


def _jpegs(pixels: NDArray[np.uint8], recipe: Recipe) -> list[bytes]:
    images: list[bytes] = []
    for number, frame in enumerate(np.ascontiguousarray(pixels)):
        if number and np.array_equal(frame, pixels[number - 1]):
            images.append(images[-1])
        else:
            images.append(
                simplejpeg.encode_jpeg(
                    frame, recipe.jpeg_quality, colorsubsampling=recipe.jpeg_subsampling, fastdct=False
                )
            )
    return images


def _device_jpegs(pixels: Any, recipe: Recipe) -> list[bytes]:
    from torchcodec.encoders import JpegEncoder

    frames = pixels.permute(0, 3, 1, 2).contiguous()
    images = [JpegEncoder(frame).to_tensor(quality=recipe.jpeg_quality) for frame in frames]
    return [image.cpu().numpy().tobytes() for image in images]
