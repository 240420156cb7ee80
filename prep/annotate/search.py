"""The samples whose stored embeddings are nearest to a text.

X-CLIP's text is not adapted to each clip here, so its cosines differ from its scores.
"""

from bisect import bisect_right
from functools import cache
from typing import Any

import numpy as np

from prep.annotate.annotator import Model, is_name, name_of, record_of
from prep.annotate.options import ModelOptions, SearchOptions
from prep.dataset.annotations import Annotation
from prep.dataset.embeddings import find_embeddings, vectors_of
from prep.dataset.origin import Origin, same_model
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.progress import Progress


def search_dataset(
    reader: Selection, text: str, model: Model | None, options: SearchOptions, progress: Progress
) -> list[dict[str, Any]]:
    """The best matches first, each with its `key`, `similarity`, `source`, `start`, `end` and `caption`."""
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"the text to search for is {text!r}; it must have some words")
    annotation, origin, model = _embeddings(reader, model, options)
    with progress.stage("Loading the model"):
        from prep.annotate.encoders import load_encoder

        running = ModelOptions(device=options.device, processor=options.processor)
        [query] = load_encoder(model, reader, running, progress, frames=False).texts([text])
    query /= np.linalg.norm(query)
    numbers, cosines = np.empty(0, np.int64), np.empty(0, np.float32)
    for shard, start in zip(reader.shards, reader.starts, strict=False):
        numbers = np.append(numbers, start + np.arange(shard.samples))
        cosines = np.append(cosines, vectors_of(annotation.columns(shard, origin)) @ query)
        best = np.argsort(-cosines, kind="stable")[: options.top]
        numbers, cosines = numbers[best], cosines[best]

    rows, matches = cache(lambda which: reader.table(reader.shards[which])), []
    for number, cosine in zip(numbers.tolist(), cosines.tolist(), strict=True):
        which = bisect_right(reader.starts, number) - 1
        row = rows(which)[number - reader.starts[which]]
        about = {field: getattr(row, field) for field in ("source", "start", "end", "caption")}
        matches.append({"key": row.key, "similarity": cosine, **about})
    return matches


def _embeddings(
    reader: Selection, model: Model | None, options: SearchOptions
) -> tuple[Annotation, Origin, Model]:
    """The stored vectors, and the model that made them. `model` may also be their column's name."""
    annotation, origin = find_embeddings(reader, name_of(model, options.processor))
    if model is not None and not is_name(model):
        return annotation, origin, model
    if origin["kind"] != "embedding":
        raise UsageError(f"{annotation.name} comes from no model that reads a text: run `prep embed` first")
    if origin.get("object"):
        raise UsageError(f"a model object made {annotation.name}: give the same one to `search`, from Python")
    for location in (model, origin["model"]):
        if location is not None and same_model(record_of(location), origin):
            return annotation, origin, location
    raise UsageError(
        f"{origin['model']} is gone, or has changed since it made the embeddings: name its new folder with"
        " --model, or run `prep embed --replace`"
    )
