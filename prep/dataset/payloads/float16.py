"""The frames as one normalized array, `[T, 3, H, W]`."""

from collections.abc import Sequence

import numpy as np

from prep.dataset.payloads.uint8 import ArrayPayload
from prep.dataset.sample import Sample
from prep.pixels.lookup.table import lookup_table


class NormalizedPayload(ArrayPayload):
    normalized = True

    def pictures(self, sample: Sample, frames: Sequence[int] | None = None) -> np.ndarray:
        unit = self.decode(sample, frames) * np.array(self._recipe.std) + self._recipe.mean
        return np.rint(unit * 255).clip(0, 255).astype(np.uint8)

    def _to_stored(self, pixels: np.ndarray) -> np.ndarray:
        table = lookup_table(self._recipe.mean, self._recipe.std).astype(np.float16)
        return np.stack([table[channel].take(pixels[..., channel]) for channel in range(3)], axis=1)

    def _from_stored(self, sample: Sample) -> np.ndarray:
        size = self._recipe.size
        return sample.array("frames.npy", np.float16, (3, size, size)).transpose(0, 2, 3, 1)


open_payload = NormalizedPayload
