"""Finding the vectors that a dataset has from a model, and reading them."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.dataset.annotations import Annotation, annotations_of
from prep.dataset.caption_lists import TEXT_EMBEDDINGS
from prep.dataset.origin import Origin, model_name, model_record, same_model
from prep.dataset.reader import Selection
from prep.errors import UsageError


def find_embeddings(reader: Selection, model: str | None = None) -> tuple[Annotation, Origin]:
    """`model` is what `embed` was given, a name from `model_name`, or the name of a column of vectors.

    Without it, vectors that `annotate` added are taken only where there are none of `embed`.
    """
    found = _complete(reader, lambda origin, schema: len(_vector_fields(origin, schema)) == 1)
    of_embed = [one for one in found if one.origin["kind"] == "embedding"]
    return _choose(reader, of_embed if of_embed and model is None else found, model, "embeddings", "embed")


def find_text_embeddings(reader: Selection, model: str | None = None) -> tuple[Annotation, Origin]:
    """The same for the vectors of captions, which `score` stores, or `embed` with a model of text alone."""
    found = _complete(reader, lambda _, schema: TEXT_EMBEDDINGS in schema.names)
    return _choose(reader, found, model, "text embeddings", "score")


class _Found(NamedTuple):
    annotation: Annotation
    origin: Origin
    names: list[str]


def _complete(reader: Selection, fits: Callable[[Origin, pa.Schema], bool]) -> list[_Found]:
    return [
        _Found(annotation, origin, [annotation.name, *_vector_fields(*head)])
        for annotation in annotations_of(reader)
        if (head := annotation.head(reader.shards[0])) and fits(*head)
        if (origin := annotation.origin(reader.shards))
    ]


def _choose(
    reader: Selection, found: list[_Found], model: str | None, what: str, verb: str
) -> tuple[Annotation, Origin]:
    names = ", ".join(f"{model_name(one.origin)} (as {one.annotation.name})" for one in found)
    if model is not None:
        named = re.fullmatch(r".+@([0-9a-f]{16})", model)
        wanted = {"weights": named[1]} if named else model_record(model)
        by_name = [one for one in found if model in one.names]
        found = by_name or [one for one in found if same_model(one.origin, wanted)]
    if not found:
        raise UsageError(
            f"{reader.store.root} has no complete {what}{f' from {model}' if model else ''}"
            f"{f', only from {names}' if names else ''}: run `prep {verb}` first"
        )
    if not all(same_model(one.origin, found[0].origin) for one in found):
        raise UsageError(f"{reader.store.root} has {what} from {names}: choose one with --model")
    return found[0][:2]


def embeddings(reader: Selection, model: str | None = None) -> tuple[str, Iterator[np.ndarray]]:
    """The model's name, and each shard's unit vectors as float32 `[samples, D]`, read as they are needed.

    To get the same model's embeddings of another dataset, pass the name as `model`.
    """
    annotation, origin = find_embeddings(reader, model)
    tables = (annotation.columns(shard, origin) for shard in reader.shards)
    return model_name(origin), map(vectors_of if origin["kind"] == "embedding" else _unit_vectors, tables)


def vectors_of(table: pa.Table) -> np.ndarray:
    """The column after `key`, which has lists of one length."""
    return table.column(1).combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _vector_fields(origin: Origin, schema: pa.Schema) -> list[str]:
    lists = (field for field in schema if hasattr(field.type, "value_field"))
    floats = [field.name for field in lists if pa.types.is_floating(field.type.value_type)]
    return floats if origin.get("kind") in ("embedding", "function", "table") else []


def _unit_vectors(table: pa.Table) -> np.ndarray:
    """A user's vectors, which may have any norm."""
    [name] = _vector_fields({"kind": "table"}, table.schema)
    column = table[name].combine_chunks()
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if not (usable := (lengths == lengths.max()) & (lengths > 0)).all():
        key = table["key"][usable.argmin()]
        raise UsageError(f"{name} cannot serve as embeddings: the vector of {key} is missing, or too short")
    vectors = column.flatten().to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(table), -1)
    if not (usable := np.isfinite(vectors).all(1)).all():
        key = table["key"][usable.argmin()]
        raise UsageError(f"{name} cannot serve as embeddings: the vector of {key} holds a NaN or a NULL")
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
