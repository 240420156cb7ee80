"""A clip's frames as the members of a sample."""

from io import BytesIO
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from prep.pixels.table import lookup_table
from prep.recipe import Recipe


def encode_frames(pixels: Any, recipe: Recipe) -> dict[str, bytes]:
    """Member suffix to bytes, for uint8 RGB `[T, S, S, 3]`. A tensor is encoded on its own device."""
    on_host = isinstance(pixels, np.ndarray)
    if recipe.storage == "jpeg":
        images = _jpegs(pixels, recipe) if on_host else _device_jpegs(pixels, recipe)
        if len(images) == 1:
            return {"jpg": images[0]}
        return {f"{number:03d}.jpg": image for number, image in enumerate(images)}
    if recipe.storage == "float16":
        pixels = _normalize(pixels, recipe) if on_host else _device_normalize(pixels, recipe)
    file = BytesIO()
    np.save(file, np.ascontiguousarray(pixels if on_host else pixels.cpu().numpy()))
    return {"frames.npy": file.getvalue()}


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


def _normalize(pixels: NDArray[np.uint8], recipe: Recipe) -> NDArray[np.float16]:
    table = lookup_table(recipe.mean, recipe.std).astype(np.float16)
    return np.stack([table[channel].take(pixels[..., channel]) for channel in range(3)], axis=1)


def _device_jpegs(pixels: Any, recipe: Recipe) -> list[bytes]:
    from torchcodec.encoders import JpegEncoder

    frames = pixels.permute(0, 3, 1, 2).contiguous()
    images = [JpegEncoder(frame).to_tensor(quality=recipe.jpeg_quality) for frame in frames]
    return [image.cpu().numpy().tobytes() for image in images]


def _device_normalize(pixels: Any, recipe: Recipe) -> Any:
    import torch

    from prep.pixels.normalize import Normalize

    return Normalize(recipe.mean, recipe.std, dtype=torch.float16)(pixels, layout="THWC")
