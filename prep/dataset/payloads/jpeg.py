"""A JPEG file for each frame."""

from collections.abc import Sequence

import numpy as np
import simplejpeg

from prep.dataset.payloads import Payload
from prep.dataset.sample import Sample
from prep.pixels.jpeg import encode_jpegs
from prep.recipe import Recipe
from prep.values import Clip


class JpegPayload(Payload):
    holds_jpegs = True

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        numbered = [f"{number:03d}.jpg" for number in range(recipe.frame_count)]
        self.suffixes = ["jpg"] if recipe.frames == 1 else numbered

    def encode(self, clip: Clip) -> dict[str, bytes]:
        return dict(zip(self.suffixes, encode_jpegs(clip.pixels, self._recipe), strict=True))

    def jpegs(self, sample: Sample, frames: Sequence[int] | None = None) -> list[memoryview]:
        suffixes = self.suffixes if frames is None else [self.suffixes[frame] for frame in frames]
        return list(map(sample.member, suffixes))

    def decode(self, sample: Sample, frames: Sequence[int] | None = None) -> np.ndarray:
        files, recipe = self.jpegs(sample, frames), self._recipe
        try:
            shape = simplejpeg.decode_jpeg_header(files[0])[:2] if recipe.resize == "keep" else None
            pixels = np.empty((len(files), *(shape or (recipe.size, recipe.size)), 3), np.uint8)
            for frame, file in zip(pixels, files, strict=True):
                height, width, _ = simplejpeg.decode_jpeg(file, buffer=frame).shape
                if (height, width) != frame.shape[:2] or min(height, width) != recipe.size:
                    raise sample.damaged(f"has a JPEG of {width}x{height}, which the recipe does not make")
        except ValueError as error:
            raise sample.damaged(f"has a bad JPEG: {error}") from None
        return pixels


open_payload = JpegPayload
