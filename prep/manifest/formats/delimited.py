"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

from prep.errors import UsageError
from prep.manifest.cells import needs
from prep.manifest.entries import (
    MAX_ROW_CHARACTERS,
    Cells,
    NoRows,
    RowError,
    Rows,
    Table,
    malformed,
    read_lines,
)
from prep.manifest.formats.jsonlines import rows_by_line
from prep.manifest.layouts import Choice, Layout
from prep.manifest.locating import without_caption_number
from prep.media.files import MEDIA_SUFFIXES, suffix
from prep.media.locations import is_url

_SEPARATORS = "\t,;|"
_HEAD_LINES = 200
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+")
_reader = partial(csv.reader, strict=True, skipinitialspace=True)

_Line = tuple[int, str | RowError]


class _Header(NamedTuple):
    line: int  # the rows start after it; 0 when the file has no header
    separator: str
    columns: tuple[str, ...]
    layout: Layout | None = None


def open_delimited(location: str, name: str, choice: Choice) -> Table:
    # The csv module has no limit per reader, and its own is below the size of real Panda-70M cells.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(_head(location, choice.encoding))
    if not head:
        raise UsageError(f"{name} is empty")
    lines = [line.strip() for _, line in head if not line.startswith("#")]
    for layout in choice.tables:
        count = sum(map(bool, map(pattern.fullmatch, lines))) if (pattern := layout.line) else 0
        if pattern and (layout is choice.forced or 2 * count > len(lines)):
            matched = partial(rows_by_line, partial(_matched, pattern), location, name, choice.encoding)
            return Table(list(pattern.groupindex), matched, layout, typed=False)
    header = _find_header(name, head, choice)
    first = (row for _, row in _split_rows(iter(head), name, header) if isinstance(row, dict))
    cells = (cell for row in first for cell in row.values())
    decimal_comma = header.separator == ";" or any(_DECIMAL_COMMA.fullmatch(cell) for cell in cells)

    def rows() -> Rows:
        return _split_rows(islice(read_lines(location, choice.encoding), header.line, None), name, header)

    return Table(header.columns, rows, header.layout, decimal_comma, typed=False)


def _matched(pattern: re.Pattern[str], line: str) -> Cells | RowError | None:
    if match := pattern.fullmatch(line.strip()):
        return match.groupdict()
    return None if line.startswith("#") else malformed("the line does not have the layout's pattern")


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


def _names_media(cell: str) -> bool:
    cell = cell.strip('" \n')
    return (is_url(cell) and " " not in cell) or suffix(without_caption_number(cell)) in MEDIA_SUFFIXES


def _find_header(file: str, head: list[tuple[int, str]], choice: Choice) -> _Header:
    """The first line that names a media and a caption column is the header, whichever separator shows it."""
    first = head[0][1]
    not_text = (
        f"{file} is not {choice.encoding or 'utf-8'} text; name its encoding with --encoding, such as utf-16"
    )
    if "\0" in first:
        raise UsageError(not_text)
    general = choice.general
    named = [*(needs([general.media or ""]) or [general.media or ""]), *needs(general.template)]
    numbered = all(map(str.isdigit, [*named, *(general.caption if "caption" in choice.named else ())]))
    numbered = numbered and bool(choice.named & {"caption", "template"} or choice.options.uncaptioned)
    if choice.options.uncaptioned and _names_media(first) and not any(_readings(first)):
        return _Header(0, "\t", ("media",))
    unknown: _Header | None = None
    for number, line in head:
        readings = list(_readings(line))
        for separator, cells in [] if numbered else readings:
            if layout := not unknown and choice.without_header(cells):
                return _Header(number - 1, separator, layout.columns, layout)
            if choice.match(cells):
                return _Header(number, separator, _named(cells))
        if data := next((each for each in readings if any(map(_names_media, each[1]))), None):
            if unknown and unknown.separator == data[0] and not numbered:
                return unknown
            return _without_header(file, *data, general if numbered else None)
        if readings:
            separator, cells = max(readings, key=lambda reading: len(reading[1]))
            if unknown is None or len(cells) > len(unknown.columns):
                unknown = _Header(number, separator, _named(cells))
    if any("\udc80" <= character <= "\udcff" for character in first):
        raise UsageError(not_text)
    if unknown:
        return _without_header(file, unknown.separator, unknown.columns, general) if numbered else unknown
    for number, line in head if choice.options.uncaptioned else []:  # a single column
        if choice.match([cell := line.strip('" \n,;\t')]):
            return _Header(number, next((one for one in ",;" if one in line), "\t"), (cell,))
    if choice.options.uncaptioned and "media" not in choice.named and suffix(file) in (".txt", ".lst", ""):
        return _Header(0, "\t", ("media",))
    raise NoRows(
        f"{file} is not a table with a media and a caption column; it starts {first[:60]!r}. For a list of "
        "files in a .txt pass --uncaptioned, and for other lines give a pattern as `line` in a --layout file"
    )


def _readings(line: str) -> Iterator[tuple[str, list[str]]]:
    """The line's cells under each separator that gives it two or more."""
    for separator in _SEPARATORS:
        if separator in line:
            cells = list(map(str.strip, next(_reader([line], delimiter=separator, strict=False))))
            if separator == "\t" and len(cells) < 2:  # a stray quote took in the tab
                cells = [cell.strip() for cell in line.split(separator)]
            while cells and not cells[-1]:
                cells.pop()
            if sum(map(bool, cells)) > 1:
                yield separator, cells


def _named(cells: list[str]) -> tuple[str, ...]:
    """A column without a name is called by its number."""
    return tuple(cell or str(position) for position, cell in enumerate(cells, 1))


def _without_header(file: str, separator: str, cells: Sequence[str], numbered: Layout | None) -> _Header:
    if numbered:
        return _Header(0, separator, _named([""] * len(cells)), numbered)
    # Two names, such as a file and its URL, leave no column for a caption.
    if len(cells) == 2 and not all(_names_media(cell) and " " not in cell for cell in cells):
        text = "label" if any(map(str.isdecimal, cells)) else "caption"
        return _Header(0, separator, ("media", text) if _names_media(cells[0]) else (text, "media"))
    raise NoRows(
        f"{file} has no header; add one, or give the columns by number, "
        "as in --media-column 1 --caption-column 2"
    )


def _split_rows(lines: Iterator[_Line], name: str, header: _Header) -> Rows:
    """The csv module splits many lines at once. Only if each is not one whole row are they gone through."""
    _, separator, columns, _ = header
    while waiting := deque(islice(lines, _HEAD_LINES)):
        with suppress(csv.Error):
            numbers, texts = zip(*waiting, strict=True)
            split = list(_reader(texts, delimiter=separator))
            rows = list(zip(*[map(str.strip, chain.from_iterable(split))] * len(columns), strict=False))
            are_whole = [*map(len, split)] == [len(columns)] * len(texts)
            if are_whole and all(map(any, rows)) and columns not in rows:
                waiting.clear()
                places = [f"{name}, line {number}" for number in numbers]
                yield from zip(places, map(dict, map(zip, repeat(columns), rows)), strict=True)
        while waiting:
            number, line = waiting.popleft()
            if row := line if isinstance(line, RowError) else _row(line, waiting, lines, header):
                yield f"{name}, line {number}", row


def _row(line: str, waiting: deque[_Line], rest: Iterator[_Line], header: _Header) -> Cells | RowError | None:
    """None for a blank one. Quotes may take in further lines."""
    (_, separator, columns, _), borrowed, cells = header, list[_Line](), None

    def lines() -> Iterator[str]:
        yield line
        size = len(line)
        while len(borrowed) < 10_000 and (more := waiting.popleft() if waiting else next(rest, None)):
            borrowed.append(more)
            if isinstance(more[1], RowError) or (size := size + len(more[1])) > MAX_ROW_CHARACTERS:
                return
            yield more[1]

    with suppress(csv.Error):
        cells = next(_reader(lines(), delimiter=separator)) if '"' in line else line.split(separator)
    if borrowed and not (cells and _fits(cells, len(columns)) and not _are_rows(line, borrowed, header)):
        # A stray quote costs its own line, and the lines that it took in are read again.
        waiting.extendleft(reversed(borrowed))
        cells = None
    # Plain TSV has no quoting, so there a quote that does not parse is just a character.
    if cells is None and separator != "\t":
        problem = "a quote is not closed, or text follows a closing quote"
    elif not any(cells := list(map(str.strip, cells or line.split(separator)))):
        return None
    elif not _fits(cells, width := len(columns)):
        problem = f"the row has {len(cells)} cells where {width} are expected"
        problem += f"; put quotes around a cell that holds {separator!r}" * (len(cells) > width)
    elif tuple(cells[:width]) == columns:
        return malformed("the header is repeated")
    else:
        return dict(zip(columns, cells, strict=False))
    return malformed(problem, next(filter(_names_media, line.split(separator, 64)), "").strip('" \n'))


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _are_rows(first: str, borrowed: list[_Line], header: _Header) -> bool:
    """Whether the quotes around several lines are two stray ones, which make valid CSV too.

    They are when the first line, the last and most of the others are whole rows, all written alike.
    """
    lines = [first, *(str(line) for _, line in borrowed)]
    shapes = [_shape(line, header) for line in lines if line.strip()]
    return shapes[0] is not None and shapes[0] == shapes[-1] and 2 * shapes.count(shapes[0]) > len(shapes)


def _shape(line: str, header: _Header) -> tuple[bool, bool] | None:
    """Whether a whole row starts with its media, and whether a space follows the separator after that."""
    pieces = line.split(header.separator)
    at = next((at for at, piece in enumerate(pieces) if _names_media(piece)), None)
    if at is None or len(pieces) < len(header.columns):
        return None
    return at == 0, "".join(pieces[at + 1 : at + 2]).startswith(" ")
