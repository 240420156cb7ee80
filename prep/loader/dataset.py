"""A built dataset as a map-style torch dataset, and the items that it shares with the streaming one."""

import operator
import os
from typing import Any

import numpy as np
import torch

from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.loader.choices import Chooser
from prep.loader.decode import SampleDecoder
from prep.loader.order import require_integer
from prep.loader.trainers import Epoch


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Item i is `{"pixel_values": [T, 3, S, S], "input_ids": [L], "keys": key}`. Options are `Loader`'s."""

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        /,
        *,
        seed: int = 0,
        evaluate: bool = False,
        dtype: torch.dtype = torch.float32,
        crop: int | None = None,
        flip: bool = False,
        frames: int | None = None,
    ) -> None:
        self._reader = DatasetReader(dataset)
        recipe = self._reader.recipe
        self._items = Items(SampleDecoder(recipe, dtype), Chooser(recipe, evaluate, crop, flip, frames), seed)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"sample {index} is out of range: the dataset has {len(self)}")
        number = index % len(self)
        return self._items.make(number, self._reader.sample(number), self._items.epoch.take())

    def set_epoch(self, epoch: int) -> None:
        """Draw other captions and augmentations. Until it is called, they follow the trainer's epoch."""
        self._items.epoch.set(epoch)


class Items:
    """Makes what `Loader` would for the same seed and epoch, under names that collate into its batches."""

    def __init__(self, decoder: SampleDecoder, chooser: Chooser, seed: int) -> None:
        self._decoder, self._chooser = decoder, chooser
        self.seed = require_integer("seed", seed, 0)
        self.epoch = Epoch()

    def make(self, number: int, sample: Sample, epoch: int) -> dict[str, Any]:
        decoder, chooser = self._decoder, self._chooser
        (choice,) = chooser.choose(np.array([number]), self.seed, epoch)
        pixels = torch.empty(chooser.frames, 3, chooser.size, chooser.size, dtype=decoder.dtype, device="cpu")
        decoder.normalize(decoder.pixels(sample, choice), pixels)
        input_ids = torch.from_numpy(decoder.tokens(sample, choice).astype(np.int64))
        return {"pixel_values": pixels, "input_ids": input_ids, "keys": sample.key}
