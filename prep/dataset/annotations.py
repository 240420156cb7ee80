"""Named columns that join a dataset's samples on `key`, in a Parquet file for each shard.

Each file records what made it and the checksum of its shard. A stopped run therefore keeps the shards that it
finished, and the columns of a shard that has since changed are never used.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prep.dataset.info import ShardInfo
from prep.errors import PrepError
from prep.media.store import Store

FOLDER = "annotations"
# The first release stored this one in `scores/`, with its record in two more columns, and it stays there.
SCORE = "score"
_RECORD_COLUMNS = ("model", "shard_sha256")

Origin = dict[str, Any]  # what made the columns, such as {"model": ID}


class Annotation:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.folder = "scores" if name == SCORE else f"{FOLDER}/{name}"

    def file(self, shard: ShardInfo) -> str:
        return f"{self.folder}/{shard.stem}.parquet"

    def stored(self, shards: list[ShardInfo]) -> Iterator[tuple[ShardInfo, Origin, pa.Table]]:
        """Each shard that has current columns, with their origin and the columns after `key`."""
        names = {f"{self.folder}/{name}" for name in self.store.sizes(self.folder)}
        shards = [shard for shard in shards if self.file(shard) in names]
        for shard, data in zip(shards, self.store.read_many(list(map(self.file, shards))), strict=True):
            if (found := self._parse(data)) and found[0].pop("shard_sha256") == shard.sha256:
                yield shard, *found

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
            pq.write_table(
                table.replace_schema_metadata({"prep": json.dumps(record)}), file, compression="zstd"
            )

    def _parse(self, data: bytes) -> tuple[Origin, pa.Table] | None:
        try:
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
            record = json.loads((table.schema.metadata or {}).get(b"prep", "{}"))
            if self.name == SCORE:
                record |= {column: table[column][0].as_py() for column in _RECORD_COLUMNS}
                table = table.drop_columns(list(_RECORD_COLUMNS))
        except (pa.ArrowException, OSError, ValueError, LookupError):
            return None
        return (record, table) if "shard_sha256" in record else None


def annotations_of(store: Store) -> list[Annotation]:
    names = [SCORE] * bool(store.sizes("scores")) + sorted(store.sizes(FOLDER))
    return [Annotation(store, name) for name in names if re.fullmatch(r"\w[\w-]*", name)]
