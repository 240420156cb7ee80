"""A stored sample's chosen frames, written straight into the caller's memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from prep.dataset.payloads import payload_for
from prep.dataset.sample import Sample
from prep.errors import require_choice
from prep.loader.choices import Choice, Chooser
from prep.loader.transform import SeededTransform
from prep.pixels.lookup.cpu import lookup
from prep.pixels.lookup.table import formula_of, lookup_table
from prep.pixels.normalize import BITS, DTYPES
from prep.processor.view import resized
from prep.recipe import Recipe


class Taken(NamedTuple):
    """A sample that has been read, with the caption and the places of the frames to take from it."""

    sample: Sample
    choice: Choice
    places: list[int]  # They never fall, and they may repeat.
    about: dict[str, Any]  # its description
    caption: int | str  # the text that was drawn, or its place among the sample's own
    ids: np.ndarray | None  # It is None when batches have no text.

    @property
    def distinct(self) -> list[int]:
        return sorted(set(self.places))


class SampleDecoder:
    """Holds nothing that changes, so threads share it."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        shared: Recipe,
        chooser: Chooser,
        dtype: torch.dtype,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        require_choice("dtype", dtype, DTYPES)
        self._recipes, self._chooser, self._payloads = recipes, chooser, list(map(payload_for, recipes))
        self.recipe, self.dtype = shared, dtype
        shape = (chooser.frames, 3, chooser.size, chooser.size)
        self._transform = None if transform is None else SeededTransform(transform, shape)
        self.shape = self._transform.shape if self._transform else shape
        self.normalized = not (chooser.scale or self._transform) and all(
            payload.normalized and (recipe.mean, recipe.std) == (shared.mean, shared.std)
            for payload, recipe in zip(self._payloads, recipes, strict=True)
        )
        table = torch.tensor(lookup_table(self.recipe.mean, self.recipe.std), dtype=dtype, device="cpu")
        self._table = table.view(BITS[dtype.itemsize]).numpy()
        self._formula = formula_of(self._table, self.recipe.mean, self.recipe.std)

    def jpegs(self, taken: Taken) -> list[memoryview]:
        return self._payloads[taken.choice.dataset].jpegs(taken.sample, taken.distinct)

    def pixels(self, taken: Taken) -> np.ndarray:
        """A [T, H, W, 3] view of the chosen pixels: uint8, or float16 where `normalized` says so."""
        sample, choice, distinct = taken.sample, taken.choice, taken.distinct
        payload = self._payloads[choice.dataset]
        if payload.normalized and not self.normalized:
            frames = payload.pictures(sample, distinct)
        else:
            frames = payload.decode(sample, distinct)
        rows, columns = self._box(taken, *frames.shape[1:3])
        if self._chooser.scale:
            from prep.pixels.resize import crop_and_scale  # Loading it takes time.

            scaled = [crop_and_scale(frame, rows, columns, self._chooser.size) for frame in frames]
            frames = np.stack(scaled) if len(scaled) > 1 else scaled[0][None]
        else:
            frames = frames[:, rows, columns]
        if self._transform:
            clip = torch.from_numpy(frames.copy()).permute(0, 3, 1, 2)
            return self._finish(taken, clip).permute(0, 2, 3, 1).numpy()
        if len(frames) == 1 < len(taken.places):
            frames = np.broadcast_to(frames, (len(taken.places), *frames.shape[1:]))
        elif len(frames) < len(taken.places):
            frames = frames[np.searchsorted(distinct, taken.places)]
        return frames[:, :, :: -1 if choice.flip else 1]

    def fit(self, taken: Taken, frames: torch.Tensor) -> torch.Tensor:
        """What `pixels` does after decoding, to the distinct frames as uint8 [N, 3, H, W] on any device."""
        rows, columns = self._box(taken, *frames.shape[2:])
        return self._finish(taken, frames[..., rows, columns])

    def places_in(self, out: torch.Tensor) -> np.ndarray:
        """The memory of a [..., 3, H, W] tensor of our dtype, as `normalize` takes it."""
        return np.moveaxis(out.view(BITS[out.itemsize]).numpy(), -3, -1)

    def normalize(self, pixels: np.ndarray, place: np.ndarray) -> None:
        """Write what `pixels` gave into one sample's place."""
        if pixels.dtype == np.float16:
            # torch widens half floats ten times faster than NumPy, but takes no flipped or read-only array.
            out = torch.from_numpy(place.transpose(0, 3, 1, 2)).view(self.dtype)
            out.copy_(torch.from_numpy(pixels.transpose(0, 3, 1, 2).copy()))
        else:
            lookup(self._table, pixels[None], place[None], formula=self._formula)

    def _box(self, taken: Taken, height: int, width: int) -> tuple[slice, slice]:
        if min(height, width) < self._recipes[taken.choice.dataset].size:
            raise taken.sample.damaged(f"has frames of {width}x{height}, which the recipe does not make")
        return self._chooser.box(taken.choice, height, width)

    def _finish(self, taken: Taken, clip: torch.Tensor) -> torch.Tensor:
        clip = resized(clip, self._chooser.size)
        if taken.choice.flip:
            clip = clip.flip(-1)
        if len(clip) < len(taken.places):
            clip = clip[np.searchsorted(taken.distinct, taken.places).tolist()]
        return self._transform(clip, taken.choice.seed) if self._transform else clip
