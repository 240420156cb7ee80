"""A webdataset pipeline that reads shards from front to back, for storage that cannot seek."""

import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import webdataset

from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.choices import Chooser
from prep.loader.dataset import Items
from prep.loader.decode import SampleDecoder
from prep.loader.order import require_integer, share
from prep.loader.randomness import shuffled
from prep.loader.trainers import Ranks


def stream(
    dataset: str | os.PathLike[str],
    /,
    *,
    seed: int = 0,
    shuffle_buffer: int = 1000,
    rank: int | None = None,
    world_size: int | None = None,
    evaluate: bool = False,
    dtype: torch.dtype = torch.float32,
    crop: int | None = None,
    flip: bool = False,
    frames: int | None = None,
) -> "_Stream":
    """An iterable dataset of `Dataset`'s items, with `set_epoch` and `len`, to give to a `DataLoader`.

    Shards are shuffled, then the samples that each worker holds in a buffer of `shuffle_buffer`. Every rank
    gets the same number of samples, unless `evaluate` asks for all of them. Other options are `Loader`'s.
    """
    samples = DatasetReader(dataset)
    items = Items(
        SampleDecoder(samples.recipe, dtype), Chooser(samples.recipe, evaluate, crop, flip, frames), seed
    )
    buffer = require_integer("shuffle_buffer", shuffle_buffer, 1)
    source = _Source(samples, items, Ranks(rank, world_size), None if evaluate else buffer)
    source.stretch()  # This refuses a dataset with fewer samples than ranks.
    return _Stream(source)


class _Source:
    """Lays the epoch's shards end to end and reads one stretch of them.

    webdataset would deal out whole shards, which leaves ranks unequal and some workers with nothing.
    """

    def __init__(self, samples: DatasetReader, items: Items, ranks: Ranks, buffer: int | None) -> None:
        self.samples, self.items, self.ranks = samples, items, ranks
        self.buffer = buffer  # It is None when evaluating.

    def stretch(self) -> range:
        """This rank's part of the shards, or all of them when Accelerate will deal them out."""
        dealt_out = self.items.epoch.callers().accelerate and not self.ranks.given
        rank, world_size = (0, 1) if dealt_out else self.ranks.find()
        count = len(self.samples)
        if self.buffer is None:
            return share(0, count, rank, world_size)
        if count < world_size:
            raise UsageError(f"the dataset has {count} samples, fewer than the {world_size} ranks")
        return share(0, count - count % world_size, rank, world_size)

    def __call__(self) -> Iterator[dict[str, Any]]:
        worker, own = torch.utils.data.get_worker_info(), self.stretch()
        if worker is not None:
            own = share(own.start, own.stop, worker.id, worker.num_workers)
        seed, epoch, shards = self.items.seed, self.items.epoch.take(), np.arange(len(self.samples.shards))
        if self.buffer is None:
            stored = self._read_stretch(shards, own)
        else:
            mix = webdataset.shuffle(
                self.buffer, self.buffer, rng=random.Random(f"{seed} {epoch} {own.start}")
            )
            stored = mix(self._read_stretch(shuffled(shards, len(shards), seed, epoch), own))
        tensors_only = self.items.epoch.callers().dispatches
        for number, sample in stored:
            item = self.items.make(number, sample, epoch)
            if tensors_only:
                del item["keys"]
            yield item

    def _read_stretch(self, shards: np.ndarray, own: range) -> Iterator[tuple[int, Sample]]:
        at = 0
        for which in shards.tolist():
            count = self.samples.shards[which].samples
            if wanted := range(max(own.start - at, 0), min(own.stop - at, count)):
                yield from self._read_shard(which, wanted)
            at += count

    def _read_shard(self, which: int, wanted: range) -> Iterator[tuple[int, Sample]]:
        samples = self.samples.scan(self.samples.shards[which], wanted)
        return enumerate(samples, self.samples.starts[which] + wanted.start)


class _Stream(webdataset.DataPipeline):
    def __init__(self, source: _Source) -> None:
        super().__init__(source)
        self._source = source

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        return len(self._source.stretch())

    def set_epoch(self, epoch: int) -> None:
        """Draw another order, other captions and other augmentations."""
        self._source.items.epoch.set(epoch)
