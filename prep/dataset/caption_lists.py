"""The columns that hold a score and a vector for each caption of a sample."""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.dataset.origin import Origin

# Two lists for each sample, of one length. Find a caption in them by its text: its place can change.
CAPTIONS, TEXT_EMBEDDINGS = "_captions", "_text_embeddings"
CAPTION = pa.struct({"column": pa.string(), "text": pa.string(), "score": pa.float32()})
OF_CAPTIONS = ("score", "text")  # the kinds that have them


def sample_fields(origin: Origin, schema: pa.Schema) -> list[str]:
    """The columns that hold one value for a sample."""
    of_captions = (CAPTIONS, TEXT_EMBEDDINGS) if origin.get("kind") in OF_CAPTIONS else ()
    return [name for name in schema.names[1:] if name not in of_captions]


def mean_scores(captions: pa.ListArray) -> pa.Array:
    """Of each sample's list in CAPTIONS, or NULL for an empty one."""
    owners = pc.list_parent_indices(captions).to_numpy()
    scores = captions.flatten().field("score").to_numpy(zero_copy_only=False)
    counts = np.bincount(owners, minlength=len(captions))
    return pa.array(np.bincount(owners, scores, len(captions)) / np.maximum(counts, 1), mask=counts == 0)


def keep_captions(origin: Origin, table: pa.Table, texts: Sequence[Collection[str] | None]) -> pa.Table:
    """The rows of samples that keep only these captions, or all for None. A score is their mean."""
    if origin.get("kind") not in OF_CAPTIONS:
        return table
    if CAPTIONS not in table.column_names:  # A release stored only the mean, which no longer holds.
        unchanged = pa.array([own is None for own in texts])
        means = {name: pc.if_else(unchanged, table[name], None) for name in table.column_names[1:]}
        return pa.table({"key": table["key"]} | means)
    stored = table[CAPTIONS].to_pylist()
    kept = [
        [own is None or one["text"] in own for one in row or ()]
        for row, own in zip(stored, texts, strict=True)
    ]
    offsets = pa.array(np.cumsum([0, *map(sum, kept)]), pa.int32())
    return _with_lists(origin, table, table, offsets, pa.array(np.flatnonzero([*chain(*kept)])))


def add_captions(origin: Origin, table: pa.Table, others: pa.Table, owners: np.ndarray) -> pa.Table:
    """Each row of `others` gives its captions to the row of `table` that `owners` names, if they are new."""
    both = pa.concat_tables([table, others.cast(table.schema)])
    entries = both[CAPTIONS].combine_chunks()
    rows = np.append(np.arange(len(table)), owners)[pc.list_parent_indices(entries).to_numpy()]
    firsts: dict[tuple[int, str, str], int] = {}
    for at, (row, one) in enumerate(zip(rows.tolist(), entries.flatten().to_pylist(), strict=True)):
        firsts.setdefault((row, one["column"], one["text"]), at)
    kept = np.array(sorted(firsts.values(), key=rows.__getitem__), np.int64)
    offsets = pa.array(rows[kept].searchsorted(np.arange(len(table) + 1)), pa.int32())
    return _with_lists(origin, table, both, offsets, pa.array(kept))


def _with_lists(
    origin: Origin, table: pa.Table, source: pa.Table, offsets: pa.Array, kept: pa.Array
) -> pa.Table:
    """`table`, with lists that are made of these entries of those in `source`."""
    columns = {"key": table["key"]} | dict.fromkeys(table.column_names[1:])
    for name in {CAPTIONS, TEXT_EMBEDDINGS} & columns.keys():
        columns[name] = pa.ListArray.from_arrays(offsets, source[name].combine_chunks().flatten().take(kept))
    means = mean_scores(columns[CAPTIONS])
    return pa.table(columns | dict.fromkeys(sample_fields(origin, table.schema), means))


def caption_vectors(table: pa.Table) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Where each sample's captions begin and the last one's end, their texts, and their unit vectors."""
    captions, vectors = (table[name].combine_chunks() for name in (CAPTIONS, TEXT_EMBEDDINGS))
    offsets = np.cumsum([0, *captions.value_lengths().fill_null(0).to_numpy()])
    width = vectors.type.value_type.list_size
    return (
        offsets,
        captions.flatten().field("text"),
        vectors.flatten().flatten().to_numpy().reshape(-1, width),
    )
