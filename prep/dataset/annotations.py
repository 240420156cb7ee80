"""Named columns that join a dataset's samples on `key`, in a Parquet file for each shard.

Each file records what made it and the checksum of its shard. A stopped run therefore keeps the shards that it
finished, and the columns of a shard that has since changed are never used.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.errors import DatasetError, PrepError, UsageError
from prep.media.store import Store

FOLDER = "annotations"
# The first release stored this one in `scores/`, with its record in two more columns, and it stays there.
SCORE = "score"
_RECORD_COLUMNS = ("model", "shard_sha256")
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json")

# What made the columns: a `kind` (embedding, score, caption, table, function or manifest), and what tells it
# from others of that kind. For a model, that is what `model_record` gives.
Origin = dict[str, Any]


class Annotation:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.folder = "scores" if name == SCORE else f"{FOLDER}/{name}"

    def file(self, shard: ShardInfo) -> str:
        return f"{self.folder}/{shard.stem}.parquet"

    def stored(self, shards: list[ShardInfo]) -> Iterator[tuple[ShardInfo, Origin, pa.Table]]:
        """Each shard that has current columns, with their origin and the columns after `key`."""
        names = {f"{self.folder}/{name}" for name in self._sizes()}
        shards = [shard for shard in shards if self.file(shard) in names]
        for shard, data in zip(shards, self.store.read_many(list(map(self.file, shards))), strict=True):
            if (found := self._parse(data)) and found[0].pop("shard_sha256") == shard.sha256:
                yield shard, *found

    def origins(self, shards: list[ShardInfo]) -> dict[str, Origin]:
        """The origin of each shard that has current columns, by the shard's name. Only footers are read."""
        if self.name == SCORE:
            return {shard.name: origin for shard, origin, _ in self.stored(shards)}
        sizes = self._sizes()
        with ThreadPoolExecutor(16) as threads:
            records = (threads.map if self.store.remote else map)(partial(self._footer, sizes), shards)
            found = zip(shards, records, strict=True)
            return {one.name: record for one, record in found if record.pop("shard_sha256", "") == one.sha256}

    def origin(self, shards: list[ShardInfo]) -> Origin | None:
        """None unless every shard has columns, all from one origin."""
        origins = list(self.origins(shards).values())
        return origins[0] if origins and origins.count(origins[0]) == len(shards) else None

    def columns(self, shard: ShardInfo, origin: Origin) -> pa.Table:
        """The columns that `origins` found for this shard."""
        if (found := self.read(shard)) is None or found[0] != origin:
            raise DatasetError(
                f"{self.store.url(self.file(shard))} is damaged, or changed while it was read:"
                " move it away, and run the command that wrote it again"
            )
        return found[1]

    def read(self, shard: ShardInfo) -> tuple[Origin, pa.Table] | None:
        if self.store.exists(self.file(shard)) and (found := self._parse(self.store.read(self.file(shard)))):
            return found if found[0].pop("shard_sha256") == shard.sha256 else None
        return None

    def write(self, shard: ShardInfo, origin: Origin, table: pa.Table) -> None:
        """`table` has `key` first, and a row for each sample in the shard's order. Hold the lock."""
        name = self.file(shard)
        if self.store.exists(name) and not self._parse(self.store.read(name)):
            raise PrepError(f"{self.store.url(name)} is damaged, or prep did not write it: move it away")
        record = origin | {"shard_sha256": shard.sha256}
        if self.name == SCORE:
            for column in _RECORD_COLUMNS:
                table = table.append_column(column, pa.repeat(record[column], len(table)))
        with self.store.create(name) as file:
            table = table.replace_schema_metadata({"prep": json.dumps(record)})
            try:
                pq.write_table(table, file, compression="zstd", write_page_checksum=True)
            except pa.ArrowNotImplementedError as error:
                raise UsageError(f"the columns of {self.name} cannot be stored: {error}") from None

    def _sizes(self) -> dict[str, int]:
        try:
            return self.store.sizes(self.folder)
        except NotADirectoryError:  # It is a file of the user's.
            return {}

    def _footer(self, sizes: dict[str, int], shard: ShardInfo) -> Origin:
        name, size = self.file(shard), sizes.get(f"{shard.stem}.parquet")
        if size == 0:  # A web server's listing gives no sizes.
            return found[0] if (found := self._parse(self.store.read(name))) else {}
        if size is None or size < 8:
            return {}
        # A Parquet file ends with its footer, the footer's length and four letters.
        length = min(size, 12 + int.from_bytes(self.store.read_range(name, size - 8, 4), "little"))
        try:
            footer = pq.read_metadata(pa.BufferReader(self.store.read_range(name, size - length, length)))
            return dict(json.loads(footer.metadata[b"prep"]))
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError):
            return {}

    def _parse(self, data: bytes) -> tuple[Origin, pa.Table] | None:
        try:
            table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(
                use_threads=False
            )
            record = json.loads((table.schema.metadata or {}).get(b"prep", "{}"))
            if self.name == SCORE:
                record["kind"] = "score"
                record |= {column: table[column][0].as_py() for column in _RECORD_COLUMNS}
                table = table.drop_columns(list(_RECORD_COLUMNS))
        except (pa.ArrowException, OSError, ValueError, LookupError):
            return None
        return (record, table) if "shard_sha256" in record else None


def annotations_of(store: Store) -> list[Annotation]:
    names = [SCORE] * bool(store.sizes("scores")) + sorted(store.sizes(FOLDER))
    found = [Annotation(store, name) for name in names if re.fullmatch(r"\w[\w-]*", name)]
    return [annotation for annotation in found if annotation._sizes()]


def model_record(model: str | os.PathLike[str]) -> Origin:
    """A hub id, or a folder with a digest of its `weights`, because training replaces those in place."""
    if not os.path.isdir(model):
        return {"model": os.fspath(model)}
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _MODEL_FILES for path in Path(model).glob(pattern)}):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return {"model": os.path.abspath(model), "weights": digest.hexdigest()[:16]}


def model_name(origin: Origin) -> str:
    """Two models have the same name only when they are the same."""
    return origin["model"] + (f"@{origin['weights']}" if "weights" in origin else "")


def same_model(one: Origin, other: Origin) -> bool:
    """A folder that was moved holds the same model."""
    return one.get("weights", one.get("model")) == other.get("weights", other.get("model"))


def find_embeddings(reader: DatasetReader, model: str | None = None) -> tuple[Annotation, Origin]:
    """`model` is a folder, a hub id, a name from `model_name`, or the name of the embeddings' column."""
    found = [
        (annotation, origin)
        for annotation in annotations_of(reader.store)
        if (origin := annotation.origin(reader.shards)) and origin.get("kind") == "embedding"
    ]
    names = ", ".join(f"{model_name(origin)} (as {annotation.name})" for annotation, origin in found)
    if model is not None:
        named = re.fullmatch(r".+@([0-9a-f]{16})", model)
        wanted = {"weights": named[1]} if named else model_record(model)
        found = [each for each in found if same_model(each[1], wanted) or each[0].name == model]
    if not found:
        raise UsageError(
            f"{reader.store.root} has no complete embeddings{f' from {model}' if model else ''}"
            f"{f', only from {names}' if names else ''}: run `prep embed` first"
        )
    if not all(same_model(origin, found[0][1]) for _, origin in found):
        raise UsageError(f"{reader.store.root} has embeddings from {names}: choose one with --model")
    return found[0]


def embeddings(reader: DatasetReader, model: str | None = None) -> tuple[str, Iterator[np.ndarray]]:
    """The model's name, and each shard's unit vectors as float32 `[samples, D]`, read as they are needed.

    To get the same model's embeddings of another dataset, pass the name as `model`.
    """
    annotation, origin = find_embeddings(reader, model)
    return model_name(origin), (vectors_of(annotation.columns(shard, origin)) for shard in reader.shards)


def vectors_of(table: pa.Table) -> np.ndarray:
    """The column after `key`, which has lists of one length."""
    return table.column(1).combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
