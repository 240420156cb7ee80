"""The Parquet table beside each shard, with a row for each sample in the shard's order."""

import json
import os
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

_Row = TypeVar("_Row", bound=NamedTuple)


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


def encode_table(rows: Iterable[_Row], row_type: type[_Row]) -> bytes:
    import duckdb

    kinds = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE"}
    columns = {name: kinds[kind] for name, kind in get_type_hints(row_type).items()}
    with tempfile.TemporaryDirectory(prefix="prep-") as folder, _database(os.getpid()).cursor() as cursor:
        # DuckDB takes Python rows quickly only through pandas or pyarrow, which are slow to import.
        lines, table = Path(folder, "rows.jsonl"), Path(folder, "table.parquet")
        lines.write_text("".join(json.dumps(row._asdict()) + "\n" for row in rows))
        try:
            relation = cursor.read_json(str(lines), columns=columns, format="newline_delimited")
            relation.write_parquet(str(table), compression="zstd")
        except duckdb.IOException as error:
            raise OSError(str(error)) from None
        return table.read_bytes()


def decode_table(data: bytes, row_type: type[_Row]) -> list[_Row]:
    with tempfile.NamedTemporaryFile(prefix="prep-") as file, _database(os.getpid()).cursor() as cursor:
        file.write(data)
        file.flush()
        return [row_type._make(row) for row in cursor.read_parquet(file.name).fetchall()]


def load_table_library() -> None:
    _database(os.getpid())


@cache
def _database(_pid: int) -> Any:
    """Opening a database takes ten times as long as writing a table, so each process keeps one."""
    import duckdb

    return duckdb.connect(config={"threads": 1})
