"""A unit vector for each sample."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import Annotator, RunOptions, ShardWork, default_name
from prep.dataset.annotations import (
    Origin,
    find_embeddings,
    model_name,
    model_record,
    vector_column,
    vectors_of,
)
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError


def embedder(model: str | os.PathLike[str], name: str | None = None) -> Annotator:
    record = model_record(model)
    name = name or default_name("embedding", os.path.basename(record["model"]))
    load = partial(_load, record["model"], name)
    return Annotator(name, {"kind": "embedding", **record}, (name,), load, "embed", "Embedding")


def stored_views(reader: DatasetReader, record: Origin) -> Callable[[ShardInfo], np.ndarray] | None:
    """Reads this model's embeddings of a shard as `[samples, 1, D]`, if the dataset has them."""
    with suppress(UsageError):
        annotation, origin = find_embeddings(reader, model_name(record))
        return lambda shard: vectors_of(annotation.columns(shard, origin))[:, None]
    return None


def _load(model: str, name: str, reader: DatasetReader, options: RunOptions) -> ShardWork:
    from prep.annotate.encoders import load_encoder

    encoder = load_encoder(model, options, with_text=False)

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        for _, views in encoder.views(reader, shard):
            yield pa.table({name: vector_column(views[:, 0])})

    return work
