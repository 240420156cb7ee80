"""Scoring a dataset a shard at a time, so that a stopped run keeps what it has."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any

from prep.curate.samples import description, frames, read_places
from prep.curate.scores import scored_shards, write_scores
from prep.dataset.info import ShardInfo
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
    models = {shard.name: by for shard, by, _ in scored_shards(reader.store, reader.info.shards)}
    if not replace and (others := sorted(set(models.values()) - {model})):
        raise UsageError(f"{reader.store.root} has scores from {others[0]}: pass --replace to overwrite them")
    shards = [shard for shard in reader.info.shards if models.get(shard.name) != model]
    if not shards:
        return 0
    from prep.annotate.similarity import Similarity

    similarity = Similarity(model, device)
    count, total = sum(shard.samples for shard in shards), reader.info.counts.samples
    with (
        progress.stage("Scoring", "samples", total, total - count) as stage,
        ThreadPoolExecutor(1) as reading,
    ):
        for shard in shards:
            batches = _batches(reader, shard, similarity, batch_size)
            scores: list[tuple[str, float]] = []
            ahead = reading.submit(next, batches, None)
            while batch := ahead.result():
                ahead = reading.submit(next, batches, None)
                keys, inputs, counts = batch
                scores += zip(keys, similarity(inputs, counts), strict=True)
                stage.done += len(keys)
            write_scores(reader.store, shard, model, scores)
    return count


def _batches(reader: DatasetReader, shard: ShardInfo, similarity: "Similarity", size: int) -> Iterator[Any]:
    samples = (sample for _, sample in read_places(reader, shard, range(shard.samples)))
    while batch := list(islice(samples, size)):
        captions = [description(sample)["captions"] for sample in batch]
        inputs = similarity.prepare([frames(sample, reader.info.recipe) for sample in batch], captions)
        yield [sample.key for sample in batch], inputs, [len(group) for group in captions]
