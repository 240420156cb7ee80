"""Finding the separator and the header of a delimited file, under a title or where there is none."""

import csv
from collections.abc import Iterator
from typing import NamedTuple

from prep.errors import UsageError
from prep.manifest.columns import match_layout
from prep.manifest.files import suffix
from prep.manifest.options import ManifestOptions
from prep.media.locations import is_url
from prep.values import STILL_SUFFIXES, VIDEO_SUFFIXES

_SEPARATORS = "\t,;|"


class Header(NamedTuple):
    line: int  # the rows start after it; 0 when the file has no header
    separator: str
    columns: tuple[str, ...]
    layout: str | None = None


def names_media(cell: str) -> bool:
    cell = cell.strip('" \n')
    return (
        (is_url(cell) and " " not in cell) or suffix(cell) in VIDEO_SUFFIXES or suffix(cell) in STILL_SUFFIXES
    )


def find_header(file: str, head: list[tuple[int, str]], options: ManifestOptions) -> Header:
    """The first line that names a media and a caption column is the header, whichever separator shows it."""
    first = head[0][1]
    not_text = (
        f"{file} is not {options.encoding or 'utf-8'} text; name its encoding with --encoding, such as utf-16"
    )
    if "\0" in first:
        raise UsageError(not_text)
    numbered = all(options.columns.get(role, "").isdigit() for role in ("media", "caption"))
    unknown: Header | None = None
    for number, line in head:
        readings = list(_readings(line))
        for separator, cells in readings:
            if not numbered and match_layout(cells, options):
                return Header(number, separator, _named(cells))
        if data := next((each for each in readings if any(map(names_media, each[1]))), None):
            if unknown and unknown.separator == data[0] and not numbered:
                return unknown
            return _without_header(file, *data, numbered, options)
        if readings:
            separator, cells = max(readings, key=lambda reading: len(reading[1]))
            if unknown is None or len(cells) > len(unknown.columns):
                unknown = Header(number, separator, _named(cells))
    if any("\udc80" <= character <= "\udcff" for character in first):
        raise UsageError(not_text)
    if unknown is None:
        raise UsageError(f"{file} is not a table with a media and a caption column; it starts {first[:60]!r}")
    if numbered:
        return _without_header(file, unknown.separator, list(unknown.columns), numbered, options)
    return unknown


def _readings(line: str) -> Iterator[tuple[str, list[str]]]:
    """The line's cells under each separator that gives it two or more."""
    for separator in _SEPARATORS:
        if separator in line:
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if separator == "\t" and len(cells) < 2:  # a stray quote took in the tab
                cells = [cell.strip() for cell in line.split(separator)]
            while cells and not cells[-1]:
                cells.pop()
            if sum(map(bool, cells)) > 1:
                yield separator, cells


def _named(cells: list[str]) -> tuple[str, ...]:
    """A column without a name is called by its number."""
    return tuple(cell or str(position) for position, cell in enumerate(cells, 1))


def _without_header(
    file: str, separator: str, cells: list[str], numbered: bool, options: ManifestOptions
) -> Header:
    if numbered:
        return Header(0, separator, _named([""] * len(cells)), "table")
    if options.layout == "cc3m" or (len(cells) == 2 and separator == "\t" and is_url(cells[1])):
        return Header(0, separator, ("caption", "url"), "cc3m")
    if len(cells) == 2:
        return Header(0, separator, ("media", "caption") if names_media(cells[0]) else ("caption", "media"))
    raise UsageError(
        f"{file} has no header; add one, or give the columns by number, "
        "as in --media-column 1 --caption-column 2"
    )
