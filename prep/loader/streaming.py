"""A webdataset pipeline that reads shards from front to back, for storage that cannot seek."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import webdataset

from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.items import Items
from prep.loader.mixture import Draws
from prep.loader.order import require_integer, share
from prep.loader.randomness import shuffled
from prep.loader.sources import Datasets
from prep.loader.trainers import Epoch, Ranks
from prep.processor.processor import Processor

_POSITIONS_AT_ONCE = 1024


def stream(
    dataset: Datasets,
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
    **options: Any,
) -> "_Stream":
    """An iterable dataset of `Dataset`'s items, with `set_epoch` and `len`, to give to a `DataLoader`.

    Shards are shuffled, then the samples that each worker holds in a buffer of `shuffle_buffer`. Every rank
    gets the same number of samples, unless `evaluate` asks for all of them. Other options are `Loader`'s.
    """
    items = Items(dataset, evaluate, dtype, crop, flip, frames, **options)
    buffer = require_integer("shuffle_buffer", shuffle_buffer, 1)
    source = _Source(items, require_integer("seed", seed, 0), Ranks(rank, world_size), buffer)
    source.stretch()  # This refuses a dataset with fewer samples than ranks.
    return _Stream(source)


class _Source:
    """Lays the epoch's shards end to end and reads one stretch of them.

    webdataset would deal out whole shards, which leaves ranks unequal and some workers with nothing.
    """

    def __init__(self, items: Items, seed: int, ranks: Ranks, buffer: int) -> None:
        self.items, self.seed, self.ranks, self.buffer, self.epoch = items, seed, ranks, buffer, Epoch()
        self.readers, self.mixture = items.sources.readers, items.sources.mixture

    def stretch(self) -> range:
        """This rank's part of the shards, or all of them when Accelerate will deal them out."""
        dealt_out = self.epoch.callers().accelerate and not self.ranks.given
        rank, world_size = (0, 1) if dealt_out else self.ranks.find()
        count = len(self.mixture)
        if self.items.evaluate:
            return share(0, count, rank, world_size)
        if count < world_size:
            raise UsageError(f"the dataset has {count} samples, fewer than the {world_size} ranks")
        return share(0, count - count % world_size, rank, world_size)

    def __call__(self) -> Iterator[dict[str, Any]]:
        worker, own = torch.utils.data.get_worker_info(), self.stretch()
        if worker is not None:
            own = share(own.start, own.stop, worker.id, worker.num_workers)
        epoch = self.epoch.take()
        if self.items.evaluate:
            stored = self._in_order(own)
        else:
            rng = random.Random(f"{self.seed} {epoch} {own.start}")
            stored = webdataset.shuffle(self.buffer, self.buffer, rng=rng)(self._by_weight(own, epoch))
        tensors_only = self.epoch.callers().dispatches
        for draw, sample in stored:
            item = self.items.make(sample, *self.items.chooser.choose(draw, self.seed))
            if tensors_only:
                del item["keys"]
            yield item

    def _in_order(self, own: range) -> Iterator[tuple[Draws, Sample]]:
        for dataset, reader in enumerate(self.readers):
            yield from self._read_stretch(dataset, 0, np.arange(len(reader.shards)), own)
            own = range(own.start - len(reader), own.stop - len(reader))

    def _by_weight(self, own: range, epoch: int) -> Iterator[tuple[Draws, Sample]]:
        """The datasets take turns as in `Loader`, each with the next sample of its own shards."""
        turns = map(range, self.mixture.turns(own.start, epoch), self.mixture.turns(own.stop, epoch))
        streams = [self._laps(dataset, its_turns) for dataset, its_turns in enumerate(turns)]
        for first in own[::_POSITIONS_AT_ONCE]:
            positions = np.arange(first, min(first + _POSITIONS_AT_ONCE, own.stop))
            for dataset in self.mixture.shuffled(positions, self.seed, epoch).datasets.tolist():
                yield next(streams[dataset])

    def _laps(self, dataset: int, turns: range) -> Iterator[tuple[Draws, Sample]]:
        size, count = len(self.readers[dataset]), len(self.readers[dataset].shards)
        for lap in range(turns.start // size, -(-turns.stop // size)):
            shards = shuffled(np.arange(count), count, self.seed, lap, dataset)
            within = range(turns.start - lap * size, turns.stop - lap * size)
            yield from self._read_stretch(dataset, lap, shards, within)

    def _read_stretch(
        self, dataset: int, lap: int, shards: np.ndarray, own: range
    ) -> Iterator[tuple[Draws, Sample]]:
        at, reader = 0, self.readers[dataset]
        for which in shards.tolist():
            count = reader.shards[which].samples
            if wanted := range(max(own.start - at, 0), min(own.stop - at, count)):
                samples = reader.scan(reader.shards[which], wanted)
                for number, sample in enumerate(samples, reader.starts[which] + wanted.start):
                    yield Draws.one(dataset, number, lap), sample
            at += count


class _Stream(webdataset.DataPipeline):
    def __init__(self, source: _Source) -> None:
        super().__init__(source)
        self._source = source

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        return len(self._source.stretch())

    @property
    def processor(self) -> Processor:
        """Gives the pixels and ids that evaluation gives. Save it with the model."""
        return self._source.items.processor

    def set_epoch(self, epoch: int) -> None:
        """Draw another order, other captions and other augmentations."""
        self._source.epoch.set(epoch)
