"""Scoring a dataset a shard at a time, so that a stopped run keeps what it has."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from prep.dataset.annotations import SCORE, Annotation
from prep.dataset.info import ShardInfo
from prep.dataset.lock import locked
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.annotate.similarity import Similarity


def score_dataset(
    reader: DatasetReader,
    model: str,
    *,
    batch_size: int,
    device: str | None,
    replace: bool,
    progress: Progress,
) -> int:
    """Score the shards that this model has not, and give the number of samples in them."""
    scores = Annotation(reader.store, SCORE)
    with locked(reader.store, "score", progress) as lock:
        models = {shard.name: origin["model"] for shard, origin, _ in scores.stored(reader.shards)}
        if not replace and (others := sorted(set(models.values()) - {model})):
            raise UsageError(
                f"{reader.store.root} has scores from {others[0]}: pass --replace to overwrite them"
            )
        shards = [shard for shard in reader.shards if models.get(shard.name) != model]
        if not shards:
            return 0
        from prep.annotate.similarity import Similarity

        similarity, count = Similarity(model, device), sum(shard.samples for shard in shards)
        with (
            progress.stage("Scoring", "samples", len(reader), len(reader) - count) as stage,
            ThreadPoolExecutor(1) as reading,
        ):
            for shard in shards:
                batches = _batches(reader, shard, similarity, batch_size)
                columns: dict[str, list[Any]] = {"key": [], SCORE: []}
                ahead = reading.submit(next, batches, None)
                while batch := ahead.result():
                    ahead = reading.submit(next, batches, None)
                    keys, inputs, counts = batch
                    columns["key"] += keys
                    columns[SCORE] += similarity(inputs, counts)
                    stage.done += len(keys)
                lock.check()
                scores.write(shard, {"model": model}, pa.table(columns))
    return count


def _batches(reader: DatasetReader, shard: ShardInfo, similarity: "Similarity", size: int) -> Iterator[Any]:
    samples = reader.samples(shard, range(shard.samples))
    while batch := list(islice(samples, size)):
        captions = [sample.description()["captions"] for sample in batch]
        inputs = similarity.prepare(list(map(reader.payload.pictures, batch)), captions)
        yield [sample.key for sample in batch], inputs, [len(group) for group in captions]
