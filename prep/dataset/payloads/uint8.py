"""The frames as one array of bytes, `[T, H, W, 3]`."""

from collections.abc import Sequence

import numpy as np

from prep.dataset.payloads import Payload
from prep.dataset.sample import Sample, to_npy
from prep.recipe import Recipe
from prep.values import Clip


class ArrayPayload(Payload):
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.suffixes = recipe, ["frames.npy"]

    def encode(self, clip: Clip) -> dict[str, bytes]:
        return {"frames.npy": to_npy(self._to_stored(clip.host_pixels))}

    def decode(self, sample: Sample, frames: Sequence[int] | None = None) -> np.ndarray:
        pixels = self._from_stored(sample)
        if len(pixels) != self._recipe.frames:
            raise sample.damaged(f"has {len(pixels)} frames, not {self._recipe.frames}")
        return pixels if frames is None or len(frames) == len(pixels) else pixels[list(frames)]

    def _to_stored(self, pixels: np.ndarray) -> np.ndarray:
        return pixels

    def _from_stored(self, sample: Sample) -> np.ndarray:
        return sample.array("frames.npy", np.uint8, (self._recipe.size, self._recipe.size, 3))


open_payload = ArrayPayload
