"""What the readers of each kind of manifest hand on, before rows are checked and numbered."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from prep.errors import Reason, UsageError
from prep.media.ref import MediaRef, Member


class RowError(Exception):
    """One row cannot be used. `source` is its media, where that much could be read."""

    media: MediaRef | None = None  # set when a broken archive is the cause

    def __init__(self, reason: Reason, message: str, source: str = "") -> None:
        super().__init__(reason, message, source)
        self.reason, self.message, self.source = reason, message, source


class DamagedFile(UsageError):
    """A whole file cannot be read. Where it is one of many, the others still can."""


def malformed(message: str, source: str = "") -> RowError:
    return RowError(Reason.MALFORMED_ROW, message, source)


@dataclass(slots=True)
class Entry:
    """One row. The caption and times are still as the file has them."""

    place: str  # the file and line, for messages
    source: str = ""
    caption: Any = None
    start: Any = None
    end: Any = None
    extra: dict[str, Any] | None = None
    split: Any = None
    url: Any = None  # used when the media root has no file for the row
    path: str | None = None  # set when the reader knows where the media is; otherwise `source` is looked up
    member: Member | None = None
    error: RowError | None = None
    folder: str = ""  # of its table under the media root, when the source has several tables


class Embedded(NamedTuple):
    """A cell that holds the media itself."""

    source: str
    media: MediaRef


@dataclass(frozen=True)
class Table:
    """Rows of named cells, whatever the file format. Each comes with its place in the file."""

    columns: Sequence[str]
    rows: Callable[[], Iterator[tuple[str, dict[str, Any] | RowError]]]
    layout: str | None = None  # set when the file's structure, not its column names, shows the layout
    decimal_comma: bool = False
    typed: bool = True  # the format tells numbers from text
    keyed: bool = False  # its `video_id` column holds the keys of a JSON object, which may name stills too
    embedded: str | None = None  # the column whose cells may be `Embedded`
    binary: Sequence[str] = ()  # unread columns of bytes, one of which could be named as the media
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # names for a column's class numbers
    content: Callable[[], Iterator[bytes]] | None = None  # for the fingerprint, if not the file's own bytes


@dataclass(frozen=True)
class Reader:
    """An opened manifest of any kind."""

    layout: str
    entries: Callable[[], Iterator[Entry]]
    content: Callable[[], Iterator[bytes]]  # bytes for the fingerprint, which change when the rows do
    columns: dict[str, str] = field(default_factory=dict)
    holds: Literal["videos", "stills", "either"] = "either"  # what the file says that its media are
    decimal_comma: bool = False
    typed: bool = False
    given: Callable[[str], bytes | None] = lambda location: None  # the content of `GivenBytes`
    warning: str | None = None  # why the source may have more rows than these


def passed_over(unread: Sequence[str]) -> str | None:
    """The warning for archives and folders that may hold rows too."""
    if not unread:
        return None
    more = f" and {len(unread) - 1:,} more" * (len(unread) > 1)
    return f"{unread[0]}{more} may hold rows too, but only the folder's other files were read."


MAX_CAPTION_BYTES = 2**16
MAX_ROW_CHARACTERS = 2**22  # a row with all its cells, one item of a JSON file, or one subtitle cue
MAX_NESTING = 32  # lists and objects inside each other in a cell


def row_too_large() -> RowError:
    return RowError(Reason.TOO_LARGE, f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def nested_too_deeply() -> RowError:
    return RowError(Reason.TOO_LARGE, f"a cell is nested over the limit of {MAX_NESTING} levels")


def check_nesting(row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING + 1):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise nested_too_deeply()
