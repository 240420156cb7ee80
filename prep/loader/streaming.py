"""A webdataset pipeline that reads shards from front to back, for storage that cannot seek."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import webdataset

from prep.dataset.reader import Selection
from prep.dataset.sample import Sample
from prep.errors import UsageError
from prep.loader.items import Items, refuse_distinct
from prep.loader.mixture import Draws
from prep.loader.order import require_integer, share
from prep.loader.randomness import shuffled
from prep.loader.sources import Datasets
from prep.loader.trainers import Accelerate, Epoch, Ranks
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

    `accelerator.prepare` reads the whole stream in its first process and sends out tensors, so those batches
    have no `keys`. With `dispatch_batches=False` they do, and every process reads the whole stream. Beside an
    `Accelerator`, give `rank` and `world_size` to a stream that is not prepared.
    """
    refuse_distinct("prep.stream", options)
    items = Items(dataset, evaluate, dtype, crop, flip, frames, **options)
    buffer = require_integer("shuffle_buffer", shuffle_buffer, 1)
    source = _Source(items, require_integer("seed", seed, 0), Ranks(rank, world_size), buffer)
    source.stretch(Accelerate())  # This refuses a dataset with fewer samples than ranks.
    return _Stream(source)


class _Source:
    """Lays the epoch's shards end to end and reads one stretch of them.

    webdataset would deal out whole shards, which leaves ranks unequal and some workers with nothing.
    """

    def __init__(self, items: Items, seed: int, ranks: Ranks, buffer: int) -> None:
        self.items, self.seed, self.ranks, self.buffer, self.epoch = items, seed, ranks, buffer, Epoch()
        self.readers, self.mixture = items.sources.readers, items.sources.mixture
        self.use = 0, 0  # how often this process began to iterate, and how often it came round since
        self._parents: Accelerate | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no Accelerator, so it takes the answer with it.
        return vars(self) | {"_parents": self._accelerate()._replace(dataset=None)}

    def stretch(self, accelerate: Accelerate) -> range:
        """This rank's part of the shards, or all of them when Accelerate will deal them out."""
        rank, world_size = (0, 1) if accelerate.deals_out and not self.ranks.given else self.ranks.find()
        count = len(self.mixture)
        if self.items.evaluate:
            return share(0, count, rank, world_size)
        if count < world_size:
            raise UsageError(f"the dataset has {count} samples, fewer than the {world_size} ranks")
        return share(0, count - count % world_size, rank, world_size)

    def __call__(self) -> Iterator[dict[str, Any]]:
        worker, accelerate = torch.utils.data.get_worker_info(), self._accelerate()
        own, epoch = self.stretch(accelerate), self.epoch.of_pass(self.ranks.find()[0], self.use)
        self.use = self.use[0], self.use[1] + 1
        if worker is not None:
            own = share(own.start, own.stop, worker.id, worker.num_workers)
        if self.items.evaluate:
            stored = self._in_order(own)
        else:
            rng = random.Random(f"{self.seed} {epoch} {own.start}")
            stored = webdataset.shuffle(self.buffer, self.buffer, rng=rng)(self._by_weight(own, epoch))
        for draw, sample in stored:
            item = self.items.make(sample, *self.items.chooser.choose(draw, self.seed))
            if accelerate.sends:
                del item["keys"]
            yield item

    def _accelerate(self) -> Accelerate:
        """What Accelerate does with this pass: nothing, unless it prepared the `DataLoader` that reads us."""
        if self._parents and torch.utils.data.get_worker_info():
            return self._parents
        found = Accelerate.now()
        if isinstance(found.dataset, _Stream):
            return found if found.dataset._source is self else Accelerate()
        return found if isinstance(found.dataset, torch.utils.data.IterableDataset) else Accelerate()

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
        size, count = self.mixture.laps[dataset].size, len(self.readers[dataset].shards)
        for lap in range(turns.start // size, -(-turns.stop // size)):
            shards = shuffled(np.arange(count), count, self.seed, lap, dataset)
            within = range(turns.start - lap * size, turns.stop - lap * size)
            yield from self._read_stretch(dataset, lap, shards, within)

    def _read_stretch(
        self, dataset: int, lap: int, shards: np.ndarray, own: range
    ) -> Iterator[tuple[Draws, Sample]]:
        at, reader, held = 0, self.readers[dataset], self.mixture.laps[dataset]
        counts = np.diff(held.before(np.array(reader.starts), self.seed, lap)).tolist()
        for which in shards.tolist():
            if wanted := range(max(own.start - at, 0), min(own.stop - at, counts[which])):
                first, stop = reader.starts[which : which + 2]
                before = held.before(np.arange(first, stop + 1), self.seed, lap)
                for place, copy, sample in _copies(reader, which, before - before[0], wanted):
                    yield Draws.one(dataset, first + place, lap, copy), sample
            at += counts[which]


def _copies(
    reader: Selection, which: int, before: np.ndarray, wanted: range
) -> Iterator[tuple[int, int, Sample]]:
    """A shard's samples for some of its slots, where `before` gives each sample's first slot."""
    first, last = (before.searchsorted([wanted[0], wanted[-1]], "right") - 1).tolist()
    for place, sample in enumerate(reader.scan(reader.shards[which], range(first, last + 1)), first):
        start, stop = before[place : place + 2].tolist()
        for slot in range(max(start, wanted.start), min(stop, wanted.stop)):
            yield place, slot - start, sample


class _Stream(webdataset.DataPipeline):
    def __init__(self, source: _Source) -> None:
        super().__init__(source)
        self._source = source

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        return len(self._source.stretch(Accelerate.now()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Every worker gets this far in every pass, even in one that ends before its first item.
        self._source.use = self._source.use[0] + 1, 0
        return super().__iter__()

    @property
    def processor(self) -> Processor:
        """Gives the pixels and ids that evaluation gives. Save it with the model."""
        return self._source.items.processor

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, captions and augmentations. Until it is called, each pass is the next epoch."""
        self._source.epoch.set(epoch)
