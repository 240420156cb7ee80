"""Parquet, and other tables that hold their media: which column it is in, and their rows without it."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import IO, Any

from prep.errors import MediaError, Reason, UsageError
from prep.manifest import entries
from prep.manifest.cells import plain, words
from prep.manifest.entries import Cells, DamagedFile, Embedded, RowError, Rows, Table
from prep.manifest.formats.jsonlines import parse_object
from prep.manifest.layouts import Choice, find_column, shipped
from prep.media.files import MEDIA_SUFFIXES, fetched, open_stored, read_blocks, reading, suffix
from prep.media.parquet import (
    CellReader,
    ParquetCell,
    binary_leaves,
    parquet_errors,
    parquet_file,
    row_checksum,
    text_columns,
)
from prep.media.ref import MediaRef
from prep.media.spool import Extent, Spool
from prep.values import STILL_SUFFIXES, VIDEO_SUFFIXES

# A place, a row without its media, and its media: a name, or the media itself.
SpooledRow = tuple[str, Cells | RowError, Embedded | str | None]

_MOST_LOST = 1 << 20  # rejections for one row group, whose count of rows may be what is damaged
_STILL_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"BM")
_STILL_BRANDS = (b"WEBP", b"avif", b"heic", b"mif1")


def media_column(columns: Sequence[str], binary: Sequence[str], choice: Choice) -> str | None:
    """Which of the binary columns holds the rows' media. None when the rows name their media instead."""
    if "media" in choice.named:
        return find_column(choice.general.media, tuple(binary))
    named = find_column(shipped()["table"].media, tuple(column for column in columns if column not in binary))
    if named and choice.options.media_root:
        return None
    videos, stills = (
        [column for column in binary if _extension(column) == kind] for kind in (".mp4", ".jpg")
    )
    if videos:
        return videos[0]
    if named and plain(named).startswith(("video", "youtube", "clip")):
        return None  # a picture beside the name of a video is its thumbnail
    general = [column for column in binary if plain(column) in ("media", "bytes", "data", "content", "file")]
    return next(iter(stills + general), binary[0] if len(binary) == 1 and not named else None)


def _extension(column: str) -> str | None:
    """An extension of the kind of media that a column's name promises."""
    name = plain(column).removesuffix("bytes").removesuffix("data")
    if name in ("video", "clip") or f".{name}" in VIDEO_SUFFIXES:
        return ".mp4"
    return ".jpg" if name in ("image", "img", "photo", "picture") or f".{name}" in STILL_SUFFIXES else None


def guess_extension(data: bytes) -> str:
    """It only decides whether a dataset has one frame by default. Decoding goes by the content."""
    return ".jpg" if data.startswith(_STILL_STARTS) or data[8:12] in _STILL_BRANDS else ".mp4"


def with_extension(name: str, extension: str) -> str:
    return name if suffix(name) in MEDIA_SUFFIXES else name + extension


def class_names(schema: Any) -> dict[str, dict[str, str]]:
    """The names of each `ClassLabel` column, which `datasets` notes in an Arrow schema."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        return {
            column: {str(number): words(str(name)) for number, name in enumerate(kind["names"])}
            for column, kind in features
            if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
        }
    return {}


def spooled_table(rows: Iterable[SpooledRow], columns: Sequence[str], media: str, spool: Spool) -> Table:
    """Reads the rows, this once. They are all the content that a fingerprint needs."""
    extent = spool.add(map(_to_line, rows))
    return Table(columns, partial(_from_lines, extent, media), embedded=media, content=extent.lines)


def _to_line(spooled: SpooledRow) -> bytes:
    place, row, media = spooled
    if not isinstance(row, RowError):
        try:
            text = json.dumps(row, default=_plain_value, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            row = entries.malformed(f"the row cannot be kept as JSON: {error}")
        else:
            if len(text) <= entries.MAX_ROW_CHARACTERS:
                cell = [media.source, *media.media.stored()] if isinstance(media, Embedded) else media
                return f"{json.dumps([place, cell])}\t{text}\n".encode(errors="surrogatepass")
            row = entries.row_too_large()
    return f"{json.dumps([place, [row.reason, row.message]])}\t\n".encode()


def _from_lines(extent: Extent, media: str) -> Rows:
    for line in extent.lines():
        head, _, text = line.decode(errors="surrogatepass").partition("\t")
        place, cell = json.loads(head)
        row = RowError(Reason(cell[0]), cell[1]) if text == "\n" else parse_object(text)
        if cell is not None and not isinstance(row, RowError):
            row[media] = Embedded(cell[0], MediaRef.restore(*cell[1:])) if isinstance(cell, list) else cell
        yield place, row


def _plain_value(value: Any) -> Any:
    """What stands in JSON for NumPy's and pandas's values, paths, dates and decimals."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # An object's address would make the rows differ from one run to the next.
    unprintable = isinstance(value, bytes) or " at 0x" in str(value)
    return None if unprintable or type(value).__name__ in ("NAType", "NaTType") else str(value)


@contextmanager
def _whole_file(location: str) -> Iterator[None]:
    try:
        with parquet_errors():
            yield
    except MediaError as error:
        kind = DamagedFile if error.reason is Reason.DAMAGED else UsageError
        raise kind(f"cannot read {location} as Parquet: {error}") from None


def open_parquet(file: IO[bytes], location: str, name: str, choice: Choice, spool: Spool) -> Table:
    """A column of media is not read. Nor is any other of bytes, which has no place in a sample's JSON."""
    with _whole_file(location):
        parquet = parquet_file(file)
        schema, is_binary = parquet.schema_arrow, binary_leaves(parquet)
    binary = {top: path for top in schema.names for path in (top, f"{top}.bytes") if is_binary.get(path)}
    if not (media := media_column(schema.names, list(binary), choice)):
        texts = [column for column in text_columns(parquet, "") if column in schema.names]
        plain_rows = partial(_rows_as_json, location := fetched(location, file, spool), name, texts)
        content = partial(read_blocks, location)
        return Table(texts, plain_rows, binary=list(binary), classes=class_names(schema), content=content)
    wanted = text_columns(parquet, media)
    texts = [column for column in wanted if column in schema.names]
    sizes = [parquet.metadata.row_group(n).total_byte_size for n in range(parquet.num_row_groups)]
    rows = _parquet_rows(parquet, location, name, wanted, media, binary[media], sum(sizes))
    table = spooled_table(rows, [media, *texts], media, spool)

    def without_place() -> Iterator[bytes]:
        """The sizes of the row groups, and the rows. The location is left out, so that the file may move."""
        assert table.content
        yield ascii(sizes).encode()
        place = json.dumps(str(location)).encode()
        yield from (line.replace(place, b"", 1) for line in table.content())

    return replace(table, classes=class_names(schema), content=without_place)


def _rows_as_json(location: str, name: str, columns: list[str]) -> Rows:
    """DuckDB gives dates, decimals and nested types the form that `extra` needs."""
    import duckdb  # this takes longer than building a small CSV

    quoted = ", ".join('"{}"'.format(column.replace('"', '""')) for column in columns)
    text = f"to_json(struct_pack({quoted}))::VARCHAR"
    settings: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    with reading(location), open_stored(location) as file, duckdb.connect(config=settings) as connection:
        number = 0
        with _whole_file(location):
            for batch in parquet_file(file).iter_batches(4096, columns=columns, use_threads=False):
                try:
                    rows = connection.from_arrow(batch).select(text).fetchall()
                except (duckdb.Error, RuntimeError) as error:
                    raise ValueError(error) from None
                for number, (row,) in enumerate(rows, number + 1):  # noqa: B020
                    is_large = len(row) > entries.MAX_ROW_CHARACTERS
                    yield f"{name}, row {number}", entries.row_too_large() if is_large else parse_object(row)


def _parquet_rows(
    parquet: Any, location: str, name: str, wanted: list[str], media: str, column: str, size: int
) -> Iterator[SpooledRow]:
    extension, number = _extension(media), 0
    for group in range(parquet.num_row_groups):
        for at, (row, is_null) in enumerate(_read_group(parquet, group, wanted, column)):
            place, number = f"{name}, row {number + 1}", number + 1
            if isinstance(row, RowError):
                yield place, row, None
                continue
            checksum, path = row_checksum(row), (row.pop(media, None) or {}).get("path")
            if (path := path if isinstance(path, str) else None) and is_null:
                yield place, row, path
                continue
            source = path or f"{name}#{number}"
            cell = ParquetCell(column, group, at, source, path, checksum, size)
            if suffix(source) not in MEDIA_SUFFIXES:
                extension = extension or _peek(location, cell)
                cell = cell._replace(name=source + extension)
            yield place, row, Embedded(source, MediaRef(location, cell))


def _read_group(
    parquet: Any, group: int, wanted: list[str], column: str
) -> Iterator[tuple[Cells | RowError, bool]]:
    """Each row, and whether it is known to have no bytes, so that its `path` is a name like any other."""
    facts, done = parquet.metadata.row_group(group), 0
    try:
        with parquet_errors():
            texts = parquet.read_row_group(group, wanted, use_threads=False)
            nulls: Iterator[bool] = repeat(False)
            # The column's own statistics would say this, but Arrow aborts the process when they are damaged.
            if column.endswith(".bytes") and facts.total_byte_size < 2 * texts.nbytes + 1024:
                cells = parquet.read_row_group(group, [column], use_threads=False).column(0)
                nulls = (not (cell.as_py() or {}).get("bytes") for cell in cells)
            for batch in texts.to_batches(256):
                rows = list(zip(batch.to_pylist(), nulls, strict=False))
                done += len(rows)
                yield from rows
    except MediaError as error:
        if error.reason is not Reason.DAMAGED:
            raise OSError(error.message) from None
        lost = RowError(error.reason, error.message), False
        yield from repeat(lost, min(facts.num_rows - done, _MOST_LOST))


def _peek(location: str, cell: ParquetCell) -> str:
    with closing(CellReader()) as reader:
        data = reader.read(location, cell)
    return guess_extension(data if isinstance(data, bytes) else b"")
