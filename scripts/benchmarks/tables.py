"""Large datasets that are quick to make."""

import hashlib
import io
import os
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from prep import Recipe
from prep.dataset.info import INFO_FILE, Counts, DatasetInfo, ShardInfo, shard_files, shard_name
from prep.dataset.reader import Selection
from prep.media.store import Store

SHARD_SIZE = 1000
_ROWS = """
SELECT printf('%09d_0000', n) AS key, n AS row, printf('videos/%05d/%d.mp4', n // 4000, n // 4) AS source,
    'clip ' || n || ' shows a dog that runs in a park' AS caption, 1::BIGINT AS captions,
    n % 4 * 10e0 AS start, start + hash(n) % 10000 / 1e3 AS "end", "end" - start AS duration, 30e0 AS fps,
    640::BIGINT AS width, 360::BIGINT AS height, 12::BIGINT AS tokens, round(random(), 5) AS brightness,
    round(random() / 10, 5) AS motion, sha256(n::VARCHAR) AS phash, md5((n // 4)::VARCHAR) AS media_id
FROM range(?, ?) AS numbers(n)
"""


def write_tables(out: Path, count: int) -> list[ShardInfo]:
    """A dataset with tables and no shards, which choosing does not read."""
    shards, database = [], duckdb.connect()
    (out / "tables").mkdir(parents=True)
    for number, first in enumerate(range(0, count, SHARD_SIZE)):
        rows = database.sql(_ROWS, params=[first, first + SHARD_SIZE]).to_arrow_table()
        pq.write_table(rows, file := io.BytesIO(), compression="zstd", store_schema=False)
        digest = hashlib.sha256(file.getvalue()).hexdigest()
        checksums = dict.fromkeys(("sha256", "index_sha256", "table_sha256"), digest)
        shards.append(ShardInfo(name=shard_name(number), samples=SHARD_SIZE, bytes=0, **checksums))
        (out / shards[-1].table_file).write_bytes(file.getvalue())
    counts = Counts(rows=count, samples=count, captions=count)
    info = DatasetInfo(
        recipe=Recipe(frames=8), decoder="", device="", versions={}, counts=counts, shards=shards
    )
    Store(out).write(INFO_FILE, info.model_dump_json().encode())
    return shards


def repeat_first_shard(out: Path, count: int) -> None:
    info = Selection(out).info
    for number in range(1, count):
        for first, link in zip(shard_files(0), shard_files(number), strict=True):
            (out / link).unlink(missing_ok=True)
            os.link(out / first, out / link)
    shards = [info.shards[0].model_copy(update={"name": shard_name(number)}) for number in range(count)]
    (out / INFO_FILE).write_text(info.model_copy(update={"shards": shards}).model_dump_json(indent=2))


def keys_of(out: Path, shard: ShardInfo) -> pa.Table:
    return pq.ParquetFile(out / shard.table_file).read(["key"])
