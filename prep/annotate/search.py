"""The samples whose stored embeddings are nearest to a text."""

import os
from bisect import bisect_right
from functools import cache
from typing import Any

import numpy as np

from prep.annotate.annotator import RunOptions, require_count
from prep.dataset.annotations import find_embeddings, model_record, same_model, vectors_of
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError


def search_dataset(
    reader: DatasetReader,
    text: str,
    *,
    model: str | os.PathLike[str] | None = None,
    top: int = 10,
    device: str | None = None,
) -> list[dict[str, Any]]:
    """The best matches first, each with its `key`, `similarity`, `source`, `start`, `end` and `caption`."""
    require_count("top", top)
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"the text to search for is {text!r}; it must have some words")
    annotation, origin = find_embeddings(reader, None if model is None else os.fspath(model))
    location = os.fspath(model) if model and os.path.isdir(model) else origin["model"]
    if not same_model(model_record(location), origin):
        raise UsageError(
            f"{location} is gone, or has changed since it made the embeddings: name its new folder with"
            " --model, or run `prep embed --replace`"
        )
    from prep.annotate.encoders import load_encoder

    encoder = load_encoder(location, RunOptions(device=device), with_text=True)
    [[query]] = encoder.texts([text])
    query /= np.linalg.norm(query)
    numbers, cosines = np.empty(0, np.int64), np.empty(0, np.float32)
    for shard, start in zip(reader.shards, reader.starts, strict=False):
        numbers = np.append(numbers, start + np.arange(shard.samples))
        cosines = np.append(cosines, vectors_of(annotation.columns(shard, origin)) @ query)
        best = np.argsort(-cosines, kind="stable")[:top]
        numbers, cosines = numbers[best], cosines[best]

    rows, matches = cache(lambda which: reader.table(reader.shards[which])), []
    for number, cosine in zip(numbers.tolist(), cosines.tolist(), strict=True):
        which = bisect_right(reader.starts, number) - 1
        row = rows(which)[number - reader.starts[which]]
        about = {field: getattr(row, field) for field in ("source", "start", "end", "caption")}
        matches.append({"key": row.key, "similarity": cosine, **about})
    return matches
