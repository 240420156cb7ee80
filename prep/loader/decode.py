"""A stored sample's chosen caption and frames, written straight into the caller's memory."""

import numpy as np
import simplejpeg
import torch

from prep.errors import require_choice
from prep.loader.choices import Choice
from prep.loader.samples import Stored
from prep.pixels.lookup.cpu import lookup
from prep.pixels.lookup.table import lookup_table
from prep.pixels.normalize import BITS, DTYPES
from prep.recipe import Recipe


class SampleDecoder:
    """Holds nothing that changes, so threads share it."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype) -> None:
        require_choice("dtype", dtype, DTYPES)
        self.recipe, self.dtype = recipe, dtype
        table = torch.tensor(lookup_table(recipe.mean, recipe.std), dtype=dtype, device="cpu")
        self._table = table.view(BITS[dtype.itemsize]).numpy()

    def tokens(self, sample: Stored, choice: Choice) -> np.ndarray:
        captions = sample.array("tokens.npy", np.int32, (self.recipe.context_length,))
        return captions[choice.caption % len(captions)]

    def jpegs(self, sample: Stored, choice: Choice) -> list[memoryview]:
        if self.recipe.frames == 1:
            return [sample.member("jpg")]
        return [sample.member(f"{frame:03d}.jpg") for frame in choice.frames]

    def pixels(self, sample: Stored, choice: Choice) -> np.ndarray:
        """A [T, H, W, 3] view of the chosen pixels: uint8, or normalized float16 where that is stored."""
        size = self.recipe.size
        if self.recipe.storage == "jpeg":
            frames = self._decode_jpegs(sample, choice)
        else:
            if self.recipe.storage == "uint8":
                frames = sample.array("frames.npy", np.uint8, (size, size, 3))
            else:
                frames = sample.array("frames.npy", np.float16, (3, size, size)).transpose(0, 2, 3, 1)
            if len(frames) != self.recipe.frames:
                raise sample.damaged(f"has {len(frames)} frames, not {self.recipe.frames}")
            if len(choice.frames) < len(frames):
                frames = frames[choice.frames]
        return frames[:, choice.rows, choice.columns][:, :, :: -1 if choice.flip else 1]

    def normalize(self, pixels: np.ndarray, out: torch.Tensor) -> None:
        """Write what `pixels` gave into `out`, a [T, 3, H, W] tensor of our dtype."""
        if pixels.dtype == np.float16:
            # torch widens half floats ten times faster than NumPy, but takes no flipped or read-only array.
            out.copy_(torch.from_numpy(pixels.transpose(0, 3, 1, 2).copy()))
        else:
            bits = out.view(BITS[out.itemsize]).numpy()
            lookup(self._table, pixels[None], bits.transpose(0, 2, 3, 1)[None])

    def _decode_jpegs(self, sample: Stored, choice: Choice) -> np.ndarray:
        frames = np.empty((len(choice.frames), self.recipe.size, self.recipe.size, 3), np.uint8)
        for frame, jpeg in zip(frames, self.jpegs(sample, choice), strict=True):
            try:
                shape = simplejpeg.decode_jpeg(jpeg, buffer=frame).shape
            except ValueError as error:
                raise sample.damaged(f"has a bad JPEG: {error}") from None
            if shape != frame.shape:
                raise sample.damaged(f"has a JPEG of {shape[1]}x{shape[0]}, which the recipe does not make")
        return frames
