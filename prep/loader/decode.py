"""A stored sample's chosen caption and frames, written straight into the caller's memory."""

import numpy as np
import torch

from prep.dataset.payloads import payload_for
from prep.dataset.payloads.jpeg import JpegPayload
from prep.dataset.sample import Sample
from prep.errors import require_choice
from prep.loader.choices import Choice
from prep.pixels.lookup.cpu import lookup
from prep.pixels.lookup.table import lookup_table
from prep.pixels.normalize import BITS, DTYPES
from prep.recipe import Recipe


class SampleDecoder:
    """Holds nothing that changes, so threads share it."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype) -> None:
        require_choice("dtype", dtype, DTYPES)
        self.recipe, self.dtype, self.payload = recipe, dtype, payload_for(recipe)
        table = torch.tensor(lookup_table(recipe.mean, recipe.std), dtype=dtype, device="cpu")
        self._table = table.view(BITS[dtype.itemsize]).numpy()

    def tokens(self, sample: Sample, choice: Choice) -> np.ndarray:
        captions = sample.tokens(self.recipe.context_length)
        return captions[choice.caption % len(captions)]

    def jpegs(self, sample: Sample, choice: Choice) -> list[memoryview]:
        assert isinstance(self.payload, JpegPayload)
        return self.payload.files(sample, choice.frames)

    def pixels(self, sample: Sample, choice: Choice) -> np.ndarray:
        """A [T, H, W, 3] view of the chosen pixels: uint8, or normalized float16 where that is stored."""
        frames = self.payload.decode(sample, choice.frames)
        return frames[:, choice.rows, choice.columns][:, :, :: -1 if choice.flip else 1]

    def normalize(self, pixels: np.ndarray, out: torch.Tensor) -> None:
        """Write what `pixels` gave into `out`, a [T, 3, H, W] tensor of our dtype."""
        if pixels.dtype == np.float16:
            # torch widens half floats ten times faster than NumPy, but takes no flipped or read-only array.
            out.copy_(torch.from_numpy(pixels.transpose(0, 3, 1, 2).copy()))
        else:
            bits = out.view(BITS[out.itemsize]).numpy()
            lookup(self._table, pixels[None], bits.transpose(0, 2, 3, 1)[None])
