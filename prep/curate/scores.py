"""The `scores` folder: a Parquet file for each shard, which names the model and the shard's checksum."""

from collections.abc import Iterator
from typing import NamedTuple

from prep.dataset.info import ShardInfo
from prep.dataset.store import Store
from prep.dataset.table import decode_table, encode_table

FOLDER = "scores"


class ScoreRow(NamedTuple):
    key: str
    score: float
    model: str
    shard_sha256: str


def score_file(shard: ShardInfo) -> str:
    return f"{FOLDER}/{shard.stem}.parquet"


def write_scores(store: Store, shard: ShardInfo, model: str, scores: list[tuple[str, float]]) -> None:
    rows = [ScoreRow(key, score, model, shard.sha256) for key, score in scores]
    store.write(score_file(shard), encode_table(rows, ScoreRow))


def scored_shards(store: Store, shards: list[ShardInfo]) -> Iterator[tuple[ShardInfo, str, bytes]]:
    """Each shard that has scores, with their model and file. Damaged or outdated ones count as absent."""
    import duckdb

    names = {f"{FOLDER}/{name}" for name in store.sizes(FOLDER)}
    shards = [shard for shard in shards if score_file(shard) in names]
    for shard, data in zip(shards, store.read_many([score_file(shard) for shard in shards]), strict=True):
        try:
            rows = decode_table(data, ScoreRow)
        except (duckdb.Error, TypeError):
            continue
        if len(rows) == shard.samples and rows[0].shard_sha256 == shard.sha256:
            yield shard, rows[0].model, data
