"""The Parquet table beside each shard, with a row for each sample in the shard's order."""

import errno
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class SampleRow(NamedTuple):
    key: str
    row: int  # the sample's first row
    source: str  # as the manifest gives it
    caption: str  # the first caption
    captions: int  # how many there are
    start: float
    end: float
    duration: float
    fps: float
    width: int  # of the source, as displayed
    height: int
    tokens: int  # in the first caption, with bos and eos
    brightness: float
    motion: float
    phash: str  # 256 bits, in hexadecimal


def encode_table(rows: list[SampleRow]) -> bytes:
    import duckdb

    kinds: dict[type, Any] = {str: object, int: np.int64, float: np.float64}
    columns = zip(SampleRow.__annotations__.items(), zip(*rows, strict=True), strict=True)
    # DuckDB writes only to files. It takes NumPy arrays without importing pandas, which pyarrow does not.
    with tempfile.TemporaryDirectory(prefix="prep-") as folder, _database(os.getpid()).cursor() as cursor:
        cursor.register("samples", {name: np.array(values, kinds[kind]) for (name, kind), values in columns})
        try:
            cursor.table("samples").write_parquet(f"{folder}/table", compression="zstd")
        except duckdb.IOException as error:
            raise OSError(errno.EIO, str(error), folder) from None
        return Path(folder, "table").read_bytes()


def decode_table(data: bytes) -> list[SampleRow]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(SampleRow._fields, use_threads=False)
    return list(map(SampleRow, *table.to_pydict().values()))


def load_table_library() -> None:
    _database(os.getpid())


@cache
def _database(_pid: int) -> Any:
    """Opening a database takes ten times as long as writing a table, so each process keeps one."""
    import duckdb

    return duckdb.connect(config={"threads": 1})
