"""`embed` and `score`: unit vectors for samples and captions, and the cosines between them."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import (
    PRECISION,
    Annotator,
    Model,
    ShardWork,
    default_name,
    inputs_record,
    record_of,
)
from prep.annotate.options import EmbedOptions, RunOptions, ScoreOptions
from prep.columns.captions import OWN, CaptionColumns, own_captions
from prep.columns.table import SampleTable
from prep.dataset.caption_lists import CAPTION, CAPTIONS, TEXT_EMBEDDINGS, mean_scores
from prep.dataset.embeddings import find_embeddings, vector_column, vectors_of
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin, model_name
from prep.dataset.reader import Selection
from prep.dataset.view import Caption
from prep.errors import UsageError
from prep.progress import Progress

if TYPE_CHECKING:
    from prep.annotate.encoders import Encoder

_WITHOUT_FRAMES = 128  # samples in a batch, when only their captions go through the model

Views = Callable[[ShardInfo], Iterator[np.ndarray]]


def embedder(reader: Selection, model: Model, options: EmbedOptions, progress: Progress) -> Annotator:
    record = record_of(model, options.processor)
    kind, model = "text" if options.captions else "embedding", _anywhere(model, record)
    name = options.name or default_name(kind, os.path.basename(record["model"]))
    if options.captions:
        origin = {"kind": kind, **record, **_captions_record(reader, options.captions, progress)}
        load = partial(_load_texts, model, origin, None, progress)
        return Annotator(name, origin, (), load, "embed", "Embedding")
    load = partial(_load_frames, model, name, progress)
    return Annotator(name, {"kind": kind, **record}, (name,), load, "embed", "Embedding")


def scorer(reader: Selection, model: Model, options: ScoreOptions, progress: Progress) -> Annotator:
    captions = _captions_record(reader, options.captions or [OWN], progress)
    origin = {"kind": "score", **record_of(model, options.processor), **captions}
    load = partial(_load_texts, _anywhere(model, origin), origin, options.name, progress)
    return Annotator(options.name, origin, (options.name,), load, "score", "Scoring")


def stored_views(reader: Selection, record: Origin, precision: str) -> tuple[Views, str] | None:
    """This model's embeddings as views, and their precision, if the dataset has them in one that will do."""
    with suppress(UsageError):
        annotation, origin = find_embeddings(reader, model_name(record))

        def views(shard: ShardInfo) -> Iterator[np.ndarray]:
            vectors = vectors_of(annotation.columns(shard, origin))[:, None]
            return (vectors[at : at + _WITHOUT_FRAMES] for at in range(0, len(vectors), _WITHOUT_FRAMES))

        found = origin.get(PRECISION, "float32")
        return (views, found) if precision in ("auto", found) or found == "float32" else None
    return None


def _anywhere(model: Model, record: Origin) -> Model:
    """A worker may have another current folder."""
    return model if record.get("object") else record["model"]


def _captions_record(reader: Selection, names: Sequence[str], progress: Progress) -> Origin:
    if list(names) == [OWN]:
        if not any(reader.columns(shard, ["captions"])[0].to_numpy().any() for shard in reader.shards):
            raise UsageError(f"{reader.store.root} has no captions: name a column of them with --captions")
        return {"captions": [OWN]}
    with closing(SampleTable(reader, progress)) as table:
        columns = CaptionColumns(table, names).columns
        return {"captions": [one.name for one in columns], **inputs_record(columns)}


def _load_frames(
    model: Model, name: str, progress: Progress, reader: Selection, options: RunOptions
) -> ShardWork:
    from prep.annotate.encoders import load_encoder

    encoder = load_encoder(model, reader, options, progress, texts=False)
    encoder.hasten(reader, frames=True, captions=None)

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        for views in encoder.views(reader, shard):
            yield pa.table({name: vector_column(views[:, 0])}, metadata={PRECISION: encoder.precision})

    return work


def _load_texts(
    model: Model,
    origin: Origin,
    score: str | None,
    progress: Progress,
    reader: Selection,
    options: RunOptions,
) -> ShardWork:
    """`score` names the column of mean scores. Without it, no frames are looked at."""
    from prep.annotate.encoders import load_encoder

    # A run that read stored embeddings of another precision than its own has both, as in "float32+int8".
    own, _, reused = options.precision.partition("+")
    options = options.model_copy(update={"precision": own})
    encoder = load_encoder(model, reader, options, progress, frames=score is not None)
    stored = stored_views(reader, origin, reused or own) if score and not encoder.adapts_texts else None
    views_of = stored[0] if stored else partial(encoder.views, reader)
    captions_of: Callable[[ShardInfo], list[list[Caption]]] = partial(own_captions, reader)
    if origin["captions"] != [OWN]:
        captions_of = (columns := CaptionColumns(table := SampleTable(reader), origin["captions"])).of
        weakref.finalize(columns, table.close)
    encoder.hasten(reader, frames=bool(score) and not stored, captions=captions_of)
    precision = encoder.precision
    if stored and stored[1] not in ("float32", precision):
        precision += f"+{stored[1]}"

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        captions, first = captions_of(shard), 0
        for views in views_of(shard) if score else [None] * -(-len(captions) // _WITHOUT_FRAMES):
            last = first + (_WITHOUT_FRAMES if views is None else len(views))
            found = _of_captions(encoder, captions[first:last], views)
            means = {score: mean_scores(found[CAPTIONS])} if score else {}
            yield pa.table(means | found, metadata={PRECISION: precision})
            first = last

    return work


def _of_captions(
    encoder: "Encoder", captions: list[list[Caption]], views: np.ndarray | None
) -> dict[str, pa.Array]:
    from prep.annotate.encoders.encoder import unit

    flat, starts = [one for own in captions for one in own], np.cumsum([0, *map(len, captions)])
    features, scores = encoder.texts([one.text for one in flat]), list[float | None]([None] * len(flat))
    for at, view in enumerate(() if views is None else views):
        if captions[at]:
            own = slice(starts[at], starts[at + 1])
            scores[own] = encoder.cosines(view[None], features[own])[0].tolist()
    described = pa.array(
        [(one.column, one.text, score) for one, score in zip(flat, scores, strict=True)], CAPTION
    )
    offsets = pa.array(starts, pa.int32())
    return {
        CAPTIONS: pa.ListArray.from_arrays(offsets, described),
        TEXT_EMBEDDINGS: pa.ListArray.from_arrays(offsets, vector_column(unit(features))),
    }
