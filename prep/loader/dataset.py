"""A built dataset, or a mixture of them, as a map-style torch dataset."""

import operator
from typing import Any

import numpy as np
import torch

from prep.loader.items import Items
from prep.loader.mixture import Draws
from prep.loader.order import require_integer
from prep.loader.sources import Datasets
from prep.loader.trainers import Epoch
from prep.processor.processor import Processor


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Item i is `{"pixel_values": [T, 3, S, S], "input_ids": [L], "keys": key}`. Options are `Loader`'s.

    In training on a mixture, item i is what `Loader` has at position i of the epoch.
    """

    def __init__(
        self,
        dataset: Datasets,
        /,
        *,
        seed: int = 0,
        evaluate: bool = False,
        dtype: torch.dtype = torch.float32,
        crop: int | None = None,
        flip: bool = False,
        frames: int | None = None,
        **options: Any,
    ) -> None:
        self._seed, self._epoch = require_integer("seed", seed, 0), Epoch()
        self._items = Items(dataset, evaluate, dtype, crop, flip, frames, **options)

    def __len__(self) -> int:
        return len(self._items.sources.mixture)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"sample {index} is out of range: the dataset has {len(self)}")
        items, sources, position = self._items, self._items.sources, np.array([index % len(self)])
        if items.evaluate:
            draws = sources.mixture.in_order(position)
        elif sources.mixed:
            draws = sources.mixture.shuffled(position, self._seed, self._epoch.take())
        else:
            draws = Draws.one(0, index % len(self), self._epoch.take())
        (choice,) = items.chooser.choose(draws, self._seed)
        return items.make(sources.readers[choice.dataset].sample(choice.number), choice)

    @property
    def processor(self) -> Processor:
        """Gives the pixels and ids that evaluation gives. Save it with the model."""
        return self._items.processor

    def set_epoch(self, epoch: int) -> None:
        """Draw other captions and augmentations. Until it is called, they follow the trainer's epoch."""
        self._epoch.set(epoch)
