"""Telling the file formats of tables apart, by their content first."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from prep.errors import UsageError
from prep.manifest.entries import NoRows, RowError, Table, read_lines
from prep.manifest.formats.delimited import open_delimited
from prep.manifest.formats.documents import open_document
from prep.manifest.formats.embedded import open_parquet
from prep.manifest.formats.jsonlines import open_json_lines, parse_object
from prep.manifest.layouts import Choice
from prep.manifest.options import ManifestOptions
from prep.media.files import MEDIA_SUFFIXES, fetched, open_stored, open_text, read_blocks, reading, suffix
from prep.media.spool import Spool


def open_any(location: str, encoding: str | None = None, *, header: Collection[str]) -> Table:
    """Any table file, whatever its columns mean. A line with one of the names `header` is its header."""
    options = ManifestOptions(
        layout="table", media_column="|".join(header), uncaptioned=True, encoding=encoding
    )
    with suppress(NoRows):
        return open_table(location, location, Choice(options), Spool())
    raise UsageError(
        f"{location} has no header with a column {' or '.join(sorted(header))}. As JSON, it must be a list "
        "of objects, or have an object on each line"
    )


def open_table(location: str, name: str, choice: Choice, spool: Spool) -> Table:
    """A remote file is fetched once, into `spool`. Its table's `content` reads it from there."""
    extension = suffix(location.removesuffix(".gz"))
    with reading(location), open_stored(location) as file:
        magic = file.read(4)
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise UsageError(f"{name} is a workbook or an archive: save it as CSV (UTF-8), or unpack it")
        if magic == b"PAR1" or extension == ".parquet":
            return open_parquet(file, location, name, choice, spool)
        if extension in MEDIA_SUFFIXES:
            raise NoRows(
                f"{name} is media, not a manifest: give its folder, with a .txt caption beside each file"
            )
        location = fetched(location, file, spool)
    return replace(_open_text(location, name, extension, choice), content=partial(read_blocks, location))


def _open_text(location: str, name: str, extension: str, choice: Choice) -> Table:
    with reading(location), open_text(location, choice.encoding) as text:
        start = text.read(4096).lstrip("\ufeff \t\n")
    is_list = start.startswith("[") and start[1:].lstrip().startswith("{")
    is_object = start.startswith("{") and (extension == ".json" or start[1:].lstrip().startswith('"'))
    if not is_list and (extension in (".jsonl", ".ndjson") or (is_object and _is_by_line(location, choice))):
        return open_json_lines(location, name, choice.encoding)
    if is_list or is_object or (extension == ".json" and start and "\0" not in start):
        return open_document(location, name, choice)
    return open_delimited(location, name, choice)


def _is_by_line(location: str, choice: Choice) -> bool:
    """A single object is a row if it has a row's columns, and otherwise the whole document."""
    objects = 0
    for _, line in islice(read_lines(location, choice.encoding), 5):
        if isinstance(line, RowError) or line.strip() == "{" or line.rstrip().endswith(("[", ",")):
            return bool(objects)
        row = parse_object(line) if line.startswith("{") else None
        cells = row if isinstance(row, dict) and {*map(type, row.values())} != {dict} else {}
        if {*map(type, cells.values())} == {list} and len(set(map(len, cells.values()))) == 1:
            cells = {}  # they may be columns
        if choice.match(list(cells), [cells]) or (objects and line.strip()):
            return True
        objects += isinstance(row, dict)
    return False
