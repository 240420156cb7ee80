"""Telling the file formats of tables apart, by their content first."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import islice

from prep.errors import UsageError
from prep.manifest.columns import match_layout
from prep.manifest.entries import RowError, Table
from prep.manifest.files import (
    MEDIA_SUFFIXES,
    FetchedLocation,
    open_stored,
    open_text,
    read_blocks,
    read_lines,
    reading,
    suffix,
)
from prep.manifest.formats.delimited import open_delimited
from prep.manifest.formats.documents import open_document
from prep.manifest.formats.embedded import open_embedded
from prep.manifest.formats.jsonlines import Rows, open_json_lines, parse_object
from prep.manifest.options import ManifestOptions
from prep.manifest.spool import Spool
from prep.media.locations import is_url


def open_any(location: str, encoding: str | None = None, *, header: Collection[str] = ()) -> Table:
    """Any table file, whatever its columns mean. A line with one of the names `header` is its header."""
    options = ManifestOptions(encoding=encoding)
    with reading(location), open_stored(location) as file:
        if file.read(4) == b"PAR1":
            from prep.manifest.formats.parquet import open_parquet

            return open_parquet(location, location)
    for number, line in islice(read_lines(location, encoding), 200):
        if str(line).lstrip().startswith("{") and isinstance(parse_object(str(line)), dict):
            return open_json_lines(location, location, encoding)
        names = [name.strip('" \r\n') for name in re.split("[\t,;|]", str(line))]
        if found := [name for name in names if name.lower() in header]:
            if not (others := [name for name in names if name and name not in found]):
                lines = partial(_single_cells, location, encoding, number, found[0])
                return Table(found, lines, typed=False)
            options = options.replace(layout="table", media_column=found[0], caption_column=others[0])
            break
    return open_table(location, location, options)


def _single_cells(location: str, encoding: str | None, header: int, column: str) -> Rows:
    for number, line in islice(read_lines(location, encoding), header, None):
        if cell := str(line).strip('" \r\n,;'):
            yield f"{location}, line {number}", line if isinstance(line, RowError) else {column: cell}


def open_table(location: str, name: str, options: ManifestOptions, spool: Spool | None = None) -> Table:
    """A remote file is fetched once, into `spool`. Its table's `content` reads it from there."""
    extension, spool = suffix(location.removesuffix(".gz")), spool or Spool()
    with reading(location), open_stored(location) as file:
        magic = file.read(4)
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise UsageError(f"{name} is a workbook or an archive: save it as CSV (UTF-8), or unpack it")
        if is_parquet := magic == b"PAR1" or extension == ".parquet":
            if table := open_embedded(file, location, name, options, spool):
                return table
        elif extension in MEDIA_SUFFIXES:
            raise UsageError(
                f"{name} is media, not a manifest: give its folder, with a .txt caption beside each file"
            )
        if is_url(location):
            file.seek(0)
            location = FetchedLocation(location)
            location.copy = spool.add(iter(partial(file.read, 2**20), b""))
    if is_parquet:
        # DuckDB is imported only here, because that takes longer than building a small CSV.
        from prep.manifest.formats.parquet import open_parquet

        table = open_parquet(location, name)
    else:
        table = _open_text(location, name, extension, options)
    return replace(table, content=partial(read_blocks, location))


def _open_text(location: str, name: str, extension: str, options: ManifestOptions) -> Table:
    with reading(location), open_text(location, options.encoding) as text:
        start = text.read(4096).lstrip("\ufeff \t\n")
    if start.startswith("[") and start[1:].lstrip().startswith("{"):
        return open_document(location, name, options)
    if extension in (".jsonl", ".ndjson"):
        return open_json_lines(location, name, options.encoding)
    if start.startswith("{") and (extension == ".json" or start[1:].lstrip().startswith('"')):
        if _has_an_object_a_line(location, options):
            return open_json_lines(location, name, options.encoding)
        return open_document(location, name, options)
    if extension == ".json" and start and "\0" not in start:
        return open_document(location, name, options)
    return open_delimited(location, name, options)


def _has_an_object_a_line(location: str, options: ManifestOptions) -> bool:
    for _, line in islice(read_lines(location, options.encoding), 5):
        if isinstance(line, RowError):
            return False
        if line.startswith("{") and isinstance(row := parse_object(line), dict):
            return match_layout(list(row), options, partial(iter, [("", row)])) is not None or not any(
                isinstance(cell, dict | list) for cell in row.values()
            )
        if line.strip() == "{" or line.rstrip().endswith(("[", ",")):
            return False
    return False
