"""A clip's frames as the members of a sample."""

from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.pixels.jpeg import encode_jpegs
from prep.pixels.lookup.table import lookup_table
from prep.recipe import Recipe


def encode_frames(pixels: Any, recipe: Recipe) -> dict[str, bytes]:
    """Member suffix to bytes, for uint8 RGB `[T, S, S, 3]`. A tensor is encoded on its own device."""
    on_host = isinstance(pixels, np.ndarray)
    if recipe.storage == "jpeg":
        images = encode_jpegs(pixels, recipe)
        if len(images) == 1:
            return {"jpg": images[0]}
        return {f"{number:03d}.jpg": image for number, image in enumerate(images)}
    if recipe.storage == "float16":
        pixels = _normalize(pixels, recipe) if on_host else _device_normalize(pixels, recipe)
    file = BytesIO()
    np.save(file, np.ascontiguousarray(pixels if on_host else pixels.cpu().numpy()))
    return {"frames.npy": file.getvalue()}


def _normalize(pixels: NDArray[np.uint8], recipe: Recipe) -> NDArray[np.float16]:
    table = lookup_table(recipe.mean, recipe.std).astype(np.float16)
    return np.stack([table[channel].take(pixels[..., channel]) for channel in range(3)], axis=1)


def _device_normalize(pixels: Any, recipe: Recipe) -> Any:
    import torch

    from prep.pixels.normalize import Normalize

    return Normalize(recipe.mean, recipe.std, dtype=torch.float16)(pixels, layout="THWC")
