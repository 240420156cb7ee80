"""A built dataset, or a mixture of them, as a map-style torch dataset."""

import operator
import sys
from typing import Any

import numpy as np
import torch

from prep.errors import UsageError
from prep.loader.items import Items, refuse_distinct
from prep.loader.mixture import Draws
from prep.loader.order import require_integer
from prep.loader.sources import Datasets
from prep.loader.trainers import Accelerate, Epoch
from prep.processor.processor import Processor


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Item i is `{"pixel_values": [T, 3, S, S], "input_ids": [L], "keys": key}`. Options are `Loader`'s.

    An item is always the same sample. A mixture has all samples of all its datasets, and keeps its weights by
    holding some datasets more than once.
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
        refuse_distinct("prep.Dataset", options)
        self._items = Items(dataset, evaluate, dtype, crop, flip, frames, **options)
        mixture = self._items.sources.mixture
        if any(lap.varies for lap in mixture.laps):
            raise UsageError(
                "an item of prep.Dataset is always the same sample, so its weights must be whole numbers:"
                " prep.Loader and prep.stream take any"
            )
        self._length = len(mixture) if evaluate or len(mixture.laps) == 1 else mixture.covering()
        turns = zip(mixture.turns(self._length, 0), mixture.laps, strict=True)
        self._repeats = self._length > sum(lap.different for lap in mixture.laps)
        self._parents_epoch: int | None = None
        self._laps_in_epoch = np.array([-(-count // max(lap.size, 1)) for count, lap in turns], object)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no Accelerator, so it takes the answer with it.
        return vars(self) | {"_parents_epoch": self._accelerates_epoch()}

    def __len__(self) -> int:
        # Asking for the length is all that a split by places ever does with a dataset.
        if self._repeats and sys._getframe(1).f_code is torch.utils.data.random_split.__code__:
            raise UsageError(
                "this dataset holds samples more than once to keep its weights, and random_split would put"
                " those on both sides: make the sides with `prep select --split train` and `--split val`"
            )
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"sample {index} is out of range: the dataset has {len(self)}")
        items, sources, position = self._items, self._items.sources, np.array([index % len(self)])
        draws = sources.mixture.in_order(position) if items.evaluate else self._draw(position)
        (choice,) = items.chooser.choose(draws, self._seed)
        return items.make(sources.readers[choice.dataset].sample(choice.number), choice)

    @property
    def processor(self) -> Processor:
        """Gives the pixels and ids that evaluation gives. Save it with the model."""
        return self._items.processor

    def set_epoch(self, epoch: int) -> None:
        """Fix the captions and augmentations. Until it is called, each pass draws others."""
        self._epoch.set(epoch)

    def _known_epoch(self) -> int | None:
        parents = self._parents_epoch if torch.utils.data.get_worker_info() else None
        known = (self._epoch.given, self._accelerates_epoch(), parents)
        return next((epoch for epoch in known if epoch is not None), None)

    def _accelerates_epoch(self) -> int | None:
        """It calls `set_epoch` only where no sampler has one, and never through a `Subset`."""
        found = Accelerate.now()
        return found.epoch if self._is_in(found.dataset) else None

    def _is_in(self, dataset: Any) -> bool:
        if isinstance(dataset, torch.utils.data.ConcatDataset):
            return any(map(self._is_in, dataset.datasets))
        return (
            self._is_in(dataset.dataset) if isinstance(dataset, torch.utils.data.Subset) else dataset is self
        )

    def _draw(self, position: np.ndarray) -> Draws:
        mixture, epoch = self._items.sources.mixture, self._known_epoch()
        if epoch is None:  # A `DataLoader` seeds each worker's generator anew for each pass.
            epoch = int(torch.randint(2**62, (), device="cpu"))
        if self._items.sources.mixed:
            draws = mixture.shuffled(position, self._seed, 0)
        else:
            (sample,), (copy,) = mixture.laps[0].at(position, self._seed, 0)
            draws = Draws.one(0, sample, 0, copy)
        return draws._replace(laps=draws.laps + epoch * self._laps_in_epoch[draws.datasets])
