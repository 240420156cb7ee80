"""A built dataset as a map-style torch dataset."""

import operator
import os
from typing import Any

import torch

from prep.dataset.reader import DatasetReader
from prep.loader.choices import Chooser
from prep.loader.decode import SampleDecoder
from prep.loader.items import Items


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
        return self._items.make(number, self._reader.sample(number))

    def set_epoch(self, epoch: int) -> None:
        """Draw other captions and augmentations."""
        self._items.set_epoch(epoch)
