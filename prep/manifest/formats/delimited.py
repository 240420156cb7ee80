"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile, islice
from typing import Any

from prep.errors import UsageError
from prep.manifest.entries import MAX_ROW_CHARACTERS, RowError, Table, malformed
from prep.manifest.files import read_lines
from prep.manifest.formats.header import Header, find_header, names_media
from prep.manifest.options import ManifestOptions

_HEAD_LINES = 200
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+")

_Line = tuple[int, str | RowError]


def open_delimited(location: str, name: str, options: ManifestOptions) -> Table:
    # The csv module has no limit per reader, and its own is below the size of real Panda-70M cells.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(_head(location, options.encoding))
    if not head:
        raise UsageError(f"{name} is empty")
    header = find_header(name, head, options)
    cells = (cell for _, row in _split_rows(iter(head), header) if isinstance(row, list) for cell in row)
    decimal_comma = header.separator == ";" or any(_DECIMAL_COMMA.fullmatch(cell) for cell in cells)
    rows = partial(_rows, location, name, header, options.encoding)
    return Table(header.columns, rows, header.layout, decimal_comma)


def _head(location: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    size = 0
    for number, line in islice(read_lines(location, encoding), _HEAD_LINES):
        if isinstance(line, RowError):
            if not size:
                raise UsageError(f"{location}, line {number}: {line.message}")
            return
        if line.strip():
            yield number, line
            size += len(line)
        if size > 2**18:
            return


def _rows(
    location: str, name: str, header: Header, encoding: str | None
) -> Iterator[tuple[str, dict[str, Any] | RowError]]:
    lines = dropwhile(lambda line: line[0] <= header.line, read_lines(location, encoding))
    columns = list(header.columns)
    for number, cells in _split_rows(lines, header):
        place = f"{name}, line {number}"
        if isinstance(cells, RowError):
            yield place, cells
        elif cells == columns:
            yield place, malformed("the header is repeated")
        else:
            yield place, dict(zip(columns, cells, strict=True))


def _split_rows(lines: Iterator[_Line], header: Header) -> Iterator[tuple[int, list[str] | RowError]]:
    """Each row's cells, as many as the header has. Blank rows are not rows."""
    separator, width = header.separator, len(header.columns)
    returned: deque[_Line] = deque()

    def next_line() -> _Line | None:
        return returned.popleft() if returned else next(lines, None)

    for number, line in iter(next_line, None):
        if isinstance(line, RowError):
            yield number, line
            continue
        cells: list[str] | None = line.split(separator)
        if '"' in line:
            borrowed: list[_Line] = []
            quoted = _unquote(line, iter(next_line, None), borrowed, separator)
            if borrowed and not (quoted and _is_one_row(quoted, borrowed, header)):
                # A stray quote costs its own line, and the lines that it took in are read again.
                returned.extendleft(reversed(borrowed))
                quoted = None
            # Plain TSV has no quoting, so there a quote that does not parse is just a character.
            if quoted or separator != "\t":
                cells = quoted
        if cells is None:
            yield (
                number,
                malformed("a quote is not closed, or text follows a closing quote", _media_in(line, header)),
            )
            continue
        cells = [cell.strip() for cell in cells]
        if not any(cells):
            continue
        if len(cells) == width:
            yield number, cells
        elif _fits(cells, width):
            yield number, cells[:width]
        else:
            advice = f"; put quotes around a cell that holds {separator!r}" if len(cells) > width else ""
            message = f"the row has {len(cells)} cells where {width} are expected{advice}"
            yield number, malformed(message, _media_in(line, header))


def _unquote(first: str, more: Iterator[_Line], borrowed: list[_Line], separator: str) -> list[str] | None:
    """Split a row that has quotes. The further lines that this takes are noted in `borrowed`."""

    def lines() -> Iterator[str]:
        yield first
        size = len(first)
        for number, line in more:
            borrowed.append((number, line))
            if isinstance(line, RowError) or (size := size + len(line)) > MAX_ROW_CHARACTERS:
                return
            if len(borrowed) > 10_000:
                return
            yield line

    try:
        return next(csv.reader(lines(), delimiter=separator, strict=True, skipinitialspace=True))
    except csv.Error:
        return None


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cell.strip() for cell in cells[width:])


def _is_one_row(cells: list[str], borrowed: list[_Line], header: Header) -> bool:
    """Two stray quotes make valid CSV too, but the lines between them look like rows."""
    width = len(header.columns)
    pieces = (str(line).split(header.separator) for _, line in borrowed)
    return _fits(cells, width) and not any(
        len(piece) >= width and len(piece) > 1 and any(map(names_media, piece)) and _inside(piece, cells)
        for piece in pieces
    )


def _inside(piece: list[str], cells: list[str]) -> bool:
    """Whether a line's media name ended up within a cell of several lines."""
    return any(name.strip() in cell for name in filter(names_media, piece) for cell in cells if "\n" in cell)


def _media_in(line: str, header: Header) -> str:
    return next(filter(names_media, line.split(header.separator, 64)), "").strip('" \n')
