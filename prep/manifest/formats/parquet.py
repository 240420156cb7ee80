"""Parquet, read through DuckDB."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import IO, Any

import duckdb
from fsspec import AbstractFileSystem

from prep.manifest.entries import MAX_ROW_CHARACTERS, DamagedFile, Table, row_too_large
from prep.manifest.files import open_stored, reading
from prep.manifest.formats.jsonlines import Rows, parse_object
from prep.media.locations import is_url

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "512MB",
    "temp_directory": "",
    "threads": 1,
}


class _Remote(AbstractFileSystem):
    """One remote file under a plain name. DuckDB would take its URL for a pattern, or want an extension."""

    protocol, cachable = "manifest", False

    def __init__(self, location: str) -> None:
        super().__init__()
        self._location = location
        with reading(location), open_stored(location) as file:
            self._size = file.seek(0, 2)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "size": self._size, "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, **_: Any) -> IO[bytes]:
        return open_stored(self._location)


def open_parquet(location: str, name: str) -> Table:
    with _relation(location) as table:
        # Embedded bytes have no place among a sample's JSON columns, and can be most of the file.
        kinds = dict(zip(table.columns, map(str, table.types), strict=True))
    columns = [column for column, kind in kinds.items() if "BLOB" not in kind]
    binary = [column for column, kind in kinds.items() if "BLOB" in kind and "[]" not in kind]
    return Table(columns, partial(_rows, location, name, columns), binary=binary)


@contextmanager
def _relation(location: str) -> Iterator[duckdb.DuckDBPyRelation]:
    try:
        with duckdb.connect(config=dict(_SETTINGS)) as connection:
            connection.execute("SET enable_progress_bar = false")
            if is_url(location):
                connection.register_filesystem(_Remote(location))
            pattern = "manifest://table" if is_url(location) else glob.escape(location)
            yield connection.read_parquet(pattern, hive_partitioning=False)
    # A column whose name is not UTF-8 raises one of the last two.
    except (duckdb.Error, UnicodeError, RuntimeError) as error:
        raise DamagedFile(f"cannot read {location} as Parquet: {str(error).splitlines()[0]}") from None


def _rows(location: str, name: str, columns: list[str]) -> Rows:
    """Rows arrive as JSON, which gives dates, decimals and nested types the form that `extra` needs."""
    with _relation(location) as table:
        quoted = ", ".join('"{}"'.format(column.replace('"', '""')) for column in columns)
        rows = table.select(f"to_json(struct_pack({quoted}))::VARCHAR AS text")
        rows = rows.select(f"CASE WHEN length(text) <= {MAX_ROW_CHARACTERS} THEN text END")
        for number, (text,) in enumerate(rows.iter_rows(batch_size=64), 1):
            yield f"{name}, row {number}", row_too_large() if text is None else parse_object(text)
