"""A shard's samples in batches, which are made ready while the model works on the one before."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample
from prep.engines.engine import usable_cores

if TYPE_CHECKING:
    import torch

_Prepared = TypeVar("_Prepared")


def prepared_batches(
    reader: DatasetReader,
    shard: ShardInfo,
    prepare: Callable[[list[Sample]], _Prepared],
    size: int,
    device: "torch.device",
) -> Iterator[_Prepared]:
    """`prepare` runs in other threads: one beside a model that needs the cores itself, and more for a GPU."""
    threads = 1 if device.type == "cpu" else min(usable_cores(), 8)
    samples = reader.samples(shard, range(shard.samples))
    ahead: deque[Future[_Prepared]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(samples, size)):
            ahead.append(pool.submit(prepare, batch))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def evenly_spaced(length: int, most: int) -> list[int]:
    """The middles of equal stretches of `length` frames, or all of them when they are few."""
    count = min(length, most)
    return [(2 * number + 1) * length // (2 * count) for number in range(count)]


def frames_of(reader: DatasetReader, sample: Sample, most: int | None = None) -> np.ndarray:
    """Evenly spaced uint8 frames: by default as many as the recipe names, which a stored clip exceeds."""
    usual = reader.recipe.frame_count
    stored = len(sample.description()["timestamps"]) if reader.recipe.stores_clips else usual
    frames = reader.payload.pictures(sample, evenly_spaced(stored, most or usual))
    # They may be a read-only view of the shard, which torch warns of and a user's function cannot change.
    return np.require(frames, requirements="W")


def captions_of(samples: list[Sample]) -> list[list[str]]:
    return [sample.description()["captions"] for sample in samples]
