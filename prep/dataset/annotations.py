"""Named columns that join a dataset's samples on `key`, in a Parquet file for each shard.

Each file records what made it and the checksum of its shard. A stopped run therefore keeps the shards that it
finished, and the columns of a shard that has since changed are never used.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection
from prep.errors import DatasetError, PrepError, UsageError
from prep.media.store import Store, draft_of

FOLDER = "annotations"
SCORE = "score"
# Releases kept `score` here, with its record in two more columns.
_OLD_SCORES, _OLD_RECORD = "scores", ("model", "shard_sha256")

# Two lists for each sample, of one length. Find a caption in them by its text: its place can change.
CAPTIONS, TEXT_EMBEDDINGS = "_captions", "_text_embeddings"
CAPTION = pa.struct({"column": pa.string(), "text": pa.string(), "score": pa.float32()})
_OF_CAPTIONS = ("score", "text")  # the kinds that have them

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json")

# What made the columns: a `kind` (embedding, text, score, caption, table, function or manifest), and what
# tells it from others of that kind. For a model, that is what `model_record` gives.
Origin = dict[str, Any]
_Content = TypeVar("_Content")


class Annotation:
    """A view has its parent's columns for every shard that it has none of its own for.

    The exception is a score that has not rated all the captions which the view has given its samples.
    """

    def __init__(self, home: Selection | Store, name: str) -> None:
        self.store, self.name = home if isinstance(home, Store) else home.store, name
        self._view, self._inherited, self._has_folder = None, None, True
        if isinstance(home, Selection) and home.parent is not None:
            self._view, self._inherited = home, Annotation(home.parent, name)
            self._has_folder = not home.is_in_memory
        self._folders = [f"{FOLDER}/{name}", *[_OLD_SCORES] * (name == SCORE)]

    @property
    def folder(self) -> str:
        """The one that holds its files, or else where they would be written."""
        return next(filter(self.store.sizes, self._folders[1:]), self._folders[0])

    def file(self, shard: ShardInfo) -> str:
        """Where the shard's columns are, or else where they would be written."""
        files = self._files(shard)
        return next(filter(self.store.exists, files), files[0])

    def origins(self, shards: Sequence[ShardInfo]) -> dict[str, Origin]:
        """The origin of each shard that has current columns, by the shard's name."""
        shards = self._listed(shards)
        with ThreadPoolExecutor(16) as threads:
            heads = (threads.map if self.store.remote else map)(self.head, shards)
            return {shard.name: head[0] for shard, head in zip(shards, heads, strict=True) if head}

    def origin(self, shards: Sequence[ShardInfo]) -> Origin | None:
        """None unless every shard has columns, all from one origin."""
        origins = list(self.origins(shards).values())
        return origins[0] if origins and origins.count(origins[0]) == len(shards) else None

    def head(self, shard: ShardInfo) -> tuple[Origin, pa.Schema] | None:
        """What `read` would find, from the file's footer."""
        found = self._current(shard, lambda _, schema: schema)
        if found or self._view is None or self._inherited is None:
            return found
        found = self._inherited.head(self._view.parent_shard(shard))
        return None if found and self._misses_captions(shard, found[0]) else found

    def first_head(self, shards: Sequence[ShardInfo]) -> tuple[Origin, pa.Schema] | None:
        """That of the first shard that has current columns."""
        return next(filter(None, map(self.head, self._listed(shards))), None)

    def read(self, shard: ShardInfo, fields: Sequence[str] | None = None) -> tuple[Origin, pa.Table] | None:
        """`key` and those of `fields` that there are, or all. None if the shard has no current columns."""
        found = self._current(shard, partial(_table, fields))
        if found or self._view is None or self._inherited is None:
            return found
        texts = None
        if self._view.changes_captions:
            if not (head := self.head(shard)):
                return None
            texts = self._view.captions(shard) if head[0].get("kind") in _OF_CAPTIONS else None
        wanted = fields if texts is None or fields is None else [*fields, CAPTIONS]
        if not (found := self._inherited.read(self._view.parent_shard(shard), wanted)):
            return None
        table = self._view.narrowed(shard, found[1])
        if texts is not None:
            table = keep_captions(found[0], table, texts)
        return found[0], table.select(_among(fields, table.schema))

    def stored(
        self, shards: Sequence[ShardInfo], fields: Sequence[str] | None = None
    ) -> Iterator[tuple[ShardInfo, Origin, pa.Table]]:
        """Each shard that has current columns, with what `read` gives."""
        shards = self._listed(shards)
        with ThreadPoolExecutor(16) as threads:
            for some in (shards[first : first + 64] for first in range(0, len(shards), 64)):
                read = (threads.map if self.store.remote else map)(partial(self.read, fields=fields), some)
                yield from ((shard, *found) for shard, found in zip(some, read, strict=True) if found)

    def columns(self, shard: ShardInfo, origin: Origin, fields: Sequence[str] | None = None) -> pa.Table:
        """The columns that `origins` found for this shard."""
        if (found := self.read(shard, fields)) is None or found[0] != origin:
            raise DatasetError(
                f"{self.store.url(self.file(shard))} is damaged, or changed while it was read:"
                " move it away, and run the command that wrote it again"
            )
        return found[1]

    def write(self, shard: ShardInfo, origin: Origin, table: pa.Table) -> None:
        """`table` has `key` first, and a row for each sample in the shard's order. Hold the lock."""
        assert self._has_folder
        files, replaced = self._files(shard), self._own_files(shard)
        record = json.dumps(origin | {"shard_sha256": shard.sha256})
        with self.store.create(files[0]) as file:
            table = table.replace_schema_metadata({"prep": record})
            try:
                pq.write_table(table, file, compression="zstd", write_page_checksum=True)
            except pa.ArrowNotImplementedError as error:
                raise UsageError(f"the columns of {self.name} cannot be stored: {error}") from None
        self._remove(set(replaced) - {files[0]})

    def remove(self, shard: ShardInfo) -> None:
        self._remove(set(self._own_files(shard)))

    def remove_drafts(self, shards: Sequence[ShardInfo]) -> None:
        """What a killed writer left of these shards' files. Hold their part's lock."""
        files = {file for shard in shards for file in self._files(shard)}
        self._remove({name for name in self._listing() if draft_of(name) in files})

    def _misses_captions(self, shard: ShardInfo, origin: Origin) -> bool:
        view, rated = self._view, origin.get("captions", ())
        assert view is not None and self._inherited is not None
        if origin.get("kind") not in _OF_CAPTIONS or "caption" not in rated:
            return False
        if not (changed := view.changed_captions(shard)) or changed.are_from(rated):
            return False
        if not (found := self._inherited.read(view.parent_shard(shard), [CAPTIONS])):
            return False
        stored = view.narrowed(shard, found[1])[CAPTIONS].to_pylist()
        return any(
            texts and {*texts} - {one["text"] for one in some or ()}
            for texts, some in zip(view.captions(shard) or (), stored, strict=True)
        )

    def _remove(self, names: set[str]) -> None:
        for name in names:
            self.store.remove(name)
            if name.startswith(_OLD_SCORES):
                self.store.remove_if_empty(_OLD_SCORES)

    def _files(self, shard: ShardInfo) -> list[str]:
        return [f"{folder}/{shard.stem}.parquet" for folder in self._folders]

    def _own_files(self, shard: ShardInfo) -> list[str]:
        names = list(filter(self.store.exists, self._files(shard)))
        for name in names:
            if not self._parse(name, partial(_table, None)):
                raise PrepError(f"{self.store.url(name)} is damaged, or prep did not write it: move it away")
        return names

    def _listed(self, shards: Sequence[ShardInfo]) -> list[ShardInfo]:
        names = self._all_names()
        return [shard for shard in shards if names.intersection(self._files(shard))]

    def _all_names(self) -> set[str]:
        return self._listing() | (self._inherited._all_names() if self._inherited else set())

    def _listing(self) -> set[str]:
        names: set[str] = set()
        for folder in self._folders * self._has_folder:
            with suppress(NotADirectoryError):  # It is a file of the user's.
                names |= {f"{folder}/{name}" for name in self.store.sizes(folder)}
        return names

    def _current(
        self, shard: ShardInfo, take: Callable[[pq.ParquetFile, pa.Schema], _Content]
    ) -> tuple[Origin, _Content] | None:
        for name in self._files(shard) * self._has_folder:
            with suppress(FileNotFoundError, NotADirectoryError), self.store.if_shown():
                found = self._parse(name, take)
                return found if found and found[0].pop("shard_sha256") == shard.sha256 else None
        return None

    def _parse(
        self, name: str, take: Callable[[pq.ParquetFile, pa.Schema], _Content]
    ) -> tuple[Origin, _Content] | None:
        """None for a file that is damaged, or not ours."""
        with self.store.open(name) as file:
            try:
                parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
                schema = parquet.schema_arrow
                record = dict(json.loads((schema.metadata or {}).get(b"prep", "{}")))
                if name.startswith(_OLD_SCORES):
                    record |= {"kind": "score"} | parquet.read(_OLD_RECORD, use_threads=False).to_pylist()[0]
                    schema = pa.schema(field for field in schema if field.name not in _OLD_RECORD)
                return (record, take(parquet, schema)) if "shard_sha256" in record else None
            except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
                if getattr(error, "errno", None):  # The storage failed, and not the file.
                    raise
                return None


def _table(fields: Sequence[str] | None, parquet: pq.ParquetFile, schema: pa.Schema) -> pa.Table:
    names = _among(fields, schema)
    # To Parquet, a dot in a name leads into a struct, and may name more than was meant.
    return parquet.read(names, use_threads=False).select(names)


def _among(fields: Sequence[str] | None, schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if fields is None or name == "key" or name in fields]


def annotations_of(home: Selection | Store) -> list[Annotation]:
    store = home if isinstance(home, Store) else home.store
    names = set(store.sizes(FOLDER)) | ({SCORE} if store.sizes(_OLD_SCORES) else set())
    if isinstance(home, Selection) and home.parent is not None:
        names |= {annotation.name for annotation in annotations_of(home.parent)}
    ordered = sorted(names, key=lambda name: (name != SCORE, name))
    found = [Annotation(home, name) for name in ordered if re.fullmatch(r"\w[\w-]*", name)]
    return [annotation for annotation in found if annotation._all_names()]


def sample_fields(origin: Origin, schema: pa.Schema) -> list[str]:
    """The columns that hold one value for a sample."""
    of_captions = (CAPTIONS, TEXT_EMBEDDINGS) if origin.get("kind") in _OF_CAPTIONS else ()
    return [name for name in schema.names[1:] if name not in of_captions]


def mean_scores(captions: pa.ListArray) -> pa.Array:
    """Of each sample's list in CAPTIONS, or NULL for an empty one."""
    owners = pc.list_parent_indices(captions).to_numpy()
    scores = captions.flatten().field("score").to_numpy(zero_copy_only=False)
    counts = np.bincount(owners, minlength=len(captions))
    return pa.array(np.bincount(owners, scores, len(captions)) / np.maximum(counts, 1), mask=counts == 0)


def keep_captions(origin: Origin, table: pa.Table, texts: Sequence[Collection[str] | None]) -> pa.Table:
    """The rows of samples that keep only these captions, or all for None. A score is their mean."""
    if origin.get("kind") not in _OF_CAPTIONS:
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


def model_record(model: str | os.PathLike[str]) -> Origin:
    """A hub's model, or one on disk with a digest of its `weights`, as training replaces those in place."""
    prefix, path = "", os.fspath(model)
    if not os.path.exists(path) and (named := re.fullmatch(r"([\w.-]+:)(.+)", path)):
        prefix, path = named.groups()  # open_clip's `local-dir:FOLDER`, or `ARCHITECTURE:CHECKPOINT`
    if os.path.isdir(path) and prefix in ("", "local-dir:"):
        of_transformers = not prefix and os.path.exists(f"{path}/config.json")
        patterns = _MODEL_FILES + (() if of_transformers else ("*.bin", "*.pth"))
        files = sorted({file for pattern in patterns for file in Path(path).glob(pattern)})
    elif os.path.isfile(path):
        files = [Path(path)]
    else:
        return {"model": os.fspath(model)}
    digest = hashlib.sha256(prefix.removeprefix("local-dir:").encode())
    for name in files:
        with name.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return {"model": prefix + os.path.abspath(path), "weights": digest.hexdigest()[:16]}


def model_name(origin: Origin) -> str:
    """Two models have the same name only when they are the same. A user's function or table counts as one."""
    name = origin.get("model") or origin.get("function") or origin["table"]
    return name + (f"@{digest}" if (digest := _digest(origin)) else "")


def same_model(one: Origin, other: Origin) -> bool:
    """A folder that was moved holds the same model."""
    return (_digest(one) or one.get("model")) == (_digest(other) or other.get("model"))


def _digest(origin: Origin) -> str | None:
    return next((origin[key] for key in ("weights", "state", "code", "content") if key in origin), None)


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
