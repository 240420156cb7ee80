"""The Parquet table beside each shard, with a row for each sample in the shard's order."""

import errno
import os
import tempfile
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_NUMBERS = {int: np.int64, float: np.float64, int | None: np.int64, float | None: np.float64}


class SampleRow(NamedTuple):
    """A new column goes last, with the default None, which is what it reads as in shards that lack it."""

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
    media_id: str | None = None
    cut_from: str | None = None  # the video that the media is a clip of, where its layout says so
    media_bytes: int | None = None  # the size of the media's file


def encode_table(rows: list[SampleRow]) -> bytes:
    import duckdb

    columns = zip(SampleRow.__annotations__.items(), zip(*rows, strict=True), strict=True)
    # A column without any value is left out, so a mended shard gets the table that it had.
    arrays = {
        name: np.array(values, object if None in values or isinstance(values[0], str) else _NUMBERS[kind])
        for (name, kind), values in columns
        if values.count(None) < len(values)
    }
    # DuckDB writes only to files. It takes NumPy arrays without importing pandas, which pyarrow does not.
    with tempfile.TemporaryDirectory(prefix="prep-") as folder, _database(os.getpid()).cursor() as cursor:
        cursor.register("samples", arrays)
        try:
            cursor.table("samples").write_parquet(f"{folder}/table", compression="zstd")
        except duckdb.IOException as error:
            raise OSError(errno.EIO, str(error), folder) from None
        return Path(folder, "table").read_bytes()


def decode_table(data: bytes) -> list[SampleRow]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False).to_pydict()
    return list(
        map(SampleRow, *(table.get(name, repeat(None, len(table["key"]))) for name in SampleRow._fields))
    )


def load_table_library() -> None:
    _database(os.getpid())


@cache
def _database(_pid: int) -> Any:
    """Opening a database takes ten times as long as writing a table, so each process keeps one."""
    import duckdb

    return duckdb.connect(config={"threads": 1, "pandas_analyze_sample": 2**31})
