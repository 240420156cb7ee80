"""What the readers of each kind of manifest hand on, before rows are checked and numbered."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.errors import Reason, UsageError
from prep.media.files import open_text, reading
from prep.media.ref import MediaRef, Member

if TYPE_CHECKING:
    from prep.manifest.layouts import Layout

MAX_CAPTION_BYTES = 2**16
MAX_ROW_CHARACTERS = 2**22  # a row with all its cells, one item of a JSON file, or one subtitle cue
MAX_NESTING = 32  # lists and objects inside each other in a cell
ROWS_CHECKED = 100  # the first rows, which show what a table's columns hold

_SPLITS = {"training": "train", "testing": "test", "valid": "val", "validate": "val", "validation": "val"}
SPLIT_WORD = re.compile(rf"(?<![a-z])(?:train|test|val|dev|{'|'.join(_SPLITS)})(?![a-z])", re.IGNORECASE)


class RowError(Exception):
    """One row cannot be used. `source` is its media, where that much could be read."""

    media: MediaRef | None = None  # set when a broken archive is the cause

    def __init__(self, reason: Reason, message: str, source: str = "") -> None:
        super().__init__(reason, message, source)
        self.reason, self.message, self.source = reason, message, source


class DamagedFile(UsageError):
    """A whole file cannot be read. Where it is one of many, the others still can."""


class NoRows(UsageError):
    """A file is no table with the columns that were sought."""


Cells = dict[str, Any]
Rows = Iterator[tuple[str, Cells | RowError]]  # each with its place in the file


@dataclass(slots=True)
class Entry:
    """One row. The caption and times are still as the file has them."""

    place: str  # the file and line, for messages
    source: str = ""
    caption: Any = None
    start: Any = None
    end: Any = None
    extra: Cells | None = None
    split: Any = None
    url: Any = None  # used when the media root has no file for the row
    path: str | None = None  # set when the reader knows where the media is; otherwise `source` is looked up
    member: Member | None = None
    error: RowError | None = None
    folder: str = ""  # of its table under the media root, when the source has several tables
    video: str | None = None  # that its file was cut from, when the reader knows that
    is_kept: bool = True  # False when the layout leaves it out


class Embedded(NamedTuple):
    """A cell that holds the media itself."""

    source: str
    media: MediaRef


@dataclass(frozen=True)
class Table:
    """Rows of named cells, whatever the file format."""

    columns: Sequence[str]
    rows: Callable[[], Rows]
    layout: "Layout | None" = None  # set when the file's structure, not its column names, shows the layout
    decimal_comma: bool = False
    typed: bool = True  # the format tells numbers from text
    keyed: bool = False  # its `video_id` column holds the keys of a JSON object, which may name stills too
    ragged: bool = False  # later rows may have columns that the first ones lack
    embedded: str | None = None  # the column whose cells may be `Embedded`
    binary: Sequence[str] = ()  # unread columns of bytes, one of which could be named as the media
    classes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # names, by column and number
    content: Callable[[], Iterator[bytes]] | None = None  # for the fingerprint, if not the file's own bytes

    def first_rows(self) -> list[Cells]:
        return [row for _, row in islice(self.rows(), ROWS_CHECKED) if not isinstance(row, RowError)]


@dataclass(frozen=True)
class Reader:
    """An opened manifest of any kind."""

    layout: "Layout"  # with the source's own columns in it
    entries: Callable[[], Iterator[Entry]]
    content: Callable[[], Iterator[bytes]]  # bytes for the fingerprint, which change when the rows do
    has_splits: bool = False
    decimal_comma: bool = False
    typed: bool = False
    given: Callable[[str], bytes | None] = lambda location: None  # the content of `GivenBytes`
    warning: str | None = None  # why the source may have more rows than these
    doubt: str | None = None  # why its rows may be wrong, and how to settle that


def read_lines(location: str, encoding: str | None) -> Iterator[tuple[int, str | RowError]]:
    """Lines with their numbers. One over the size limit is passed over without being held."""
    with reading(location), open_text(location, encoding) as file:
        number = 0
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) <= MAX_ROW_CHARACTERS:
                yield number, line.removeprefix("\ufeff")  # joined files have a BOM in each part
                continue
            yield number, row_too_large()
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)


def split_name(cell: Any) -> str:
    name = "" if cell is None or isinstance(cell, dict | list) else str(cell).strip().lower()
    return _SPLITS.get(name, name)


def malformed(message: str, source: str = "") -> RowError:
    return RowError(Reason.MALFORMED_ROW, message, source)


def row_too_large() -> RowError:
    return RowError(Reason.TOO_LARGE, f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def nested_too_deeply() -> RowError:
    return RowError(Reason.TOO_LARGE, f"a cell is nested over the limit of {MAX_NESTING} levels")
