"""The cosine between each sample's clip and its captions, averaged over them."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import Annotator, RunOptions, ShardWork
from prep.annotate.embed import stored_views
from prep.dataset.annotations import SCORE, Origin, model_record
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.sample import Sample


def scorer(model: str | os.PathLike[str], name: str = SCORE) -> Annotator:
    record = model_record(model)
    return Annotator(
        name, {"kind": "score", **record}, (name,), partial(_load, record, name), "score", "Scoring"
    )


def _load(record: Origin, name: str, reader: DatasetReader, options: RunOptions) -> ShardWork:
    from prep.annotate.encoders import load_encoder

    encoder = load_encoder(record["model"], options, with_text=True)
    stored = None if encoder.adapts_texts else stored_views(reader, record)

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        batches = _paired(reader, shard, stored(shard), options) if stored else encoder.views(reader, shard)
        for samples, views in batches:
            yield pa.table({name: [float(own.mean()) for own in encoder.own_cosines(samples, views)]})

    return work


def _paired(
    reader: DatasetReader, shard: ShardInfo, views: np.ndarray, options: RunOptions
) -> Iterator[tuple[list[Sample], np.ndarray]]:
    samples, size = reader.samples(shard, range(shard.samples)), options.batch_size
    for first in range(0, shard.samples, size):
        yield list(islice(samples, size)), views[first : first + size]
