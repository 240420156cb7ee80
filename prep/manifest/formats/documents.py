"""Whole JSON files as tables: a list of rows, rows by id, or two lists that refer to each other."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from json import dumps, loads
from typing import Any, NamedTuple

from prep.errors import UsageError
from prep.manifest.columns import find_roles, match_layout
from prep.manifest.entries import RowError, Table, malformed
from prep.manifest.files import open_stored, reading
from prep.manifest.formats.jsonlines import Rows, as_object, table_of_objects
from prep.manifest.formats.jsonstream import Events, build, members, read_events, skip
from prep.manifest.layouts import LAYOUTS
from prep.manifest.options import ManifestOptions

MAX_DOCUMENT_BYTES = 2**34  # a document may have to be read to its end before its first row is known
_Opener = Callable[[], Events]
_NOT_ROWS = frozenset({"info", "licenses", "meta", "metadata"})


class _Join(NamedTuple):
    """A list of captions, each of which refers to an item in a list of media."""

    captions: str
    reference: str
    media: str
    key: str


_JOINS = {
    "coco": _Join("annotations", "image_id", "images", "id"),
    "msrvtt": _Join("sentences", "video_id", "videos", "video_id"),
}


def open_document(location: str, name: str, options: ManifestOptions) -> Table:
    with reading(location), open_stored(location) as file:
        if file.seekable() and (size := file.seek(0, 2)) > MAX_DOCUMENT_BYTES:
            raise UsageError(
                f"{name} has {size:,} bytes, and the limit for one JSON document is {MAX_DOCUMENT_BYTES:,}: "
                "save its rows as JSON Lines or Parquet"
            )
    opener = partial(read_events, location, name, options.encoding)
    events = opener()
    opening, _ = next(events)
    if opening != "start_map":
        return table_of_objects(name, partial(_rows, opener, name, None))
    lists: dict[str, list[str]] = {}  # each list in the document, with the columns of its first row
    keyed_rows = 0
    for key, kind, value in islice(members(events, opening), 100):
        if kind == "start_map" and key == "database":
            return table_of_objects(name, partial(_rows, opener, name, key), keyed=True)
        if kind == "start_array":
            items = (build(events, *first) for _, *first in members(events, kind))
            lists[key] = list(next((item for item in items if item and isinstance(item, dict)), []))
            skip(events, 1 if lists[key] else 0)
        elif isinstance(item := build(events, kind, value), dict) and key not in _NOT_ROWS:
            keyed_rows += bool(match_layout(["video_id", *item], options))
            if keyed_rows > 1:
                return table_of_objects(name, partial(_rows, opener, name, None), keyed=True)
    for layout, join in _JOINS.items():
        if join.reference in lists.get(join.captions, ()) and join.media in lists:
            # The two lists' first rows show the columns, so opening does not pay for the join.
            columns = list(dict.fromkeys(lists[join.media] + lists[join.captions]))
            # The published layouts have no spans, so captions with times of their own make a plain table.
            timed = {"start", "end"} & set(find_roles(LAYOUTS["table"], lists[join.captions]))
            return Table(columns, partial(_joined_rows, opener, name, join), "table" if timed else layout)
    found = [key for key, columns in lists.items() if match_layout(columns, options)]
    if len(found) > 1:
        raise UsageError(
            f"{name} holds several lists of rows ({', '.join(found)}): put each in a file of its own"
        )
    if keyed_rows and not found:  # beside a list of rows, a single object is a note about the file
        return table_of_objects(name, partial(_rows, opener, name, None), keyed=True)
    if not found:
        raise UsageError(f"{name} is JSON in no known layout; if it holds rows, name their --caption-column")
    return table_of_objects(name, partial(_rows, opener, name, found[0]))


def _rows(opener: _Opener, name: str, under: str | None) -> Rows:
    """The rows of the whole document, or of its member `under`."""
    events = opener()
    opening, _ = next(events)
    if not opening.startswith("start"):
        raise UsageError(f"{name} is JSON, but holds neither a list nor an object")
    if under is None:
        yield from _members(events, opening, f"{name},")
    else:
        for key, kind, _ in members(events, opening):
            if key == under and kind.startswith("start"):
                yield from _members(events, kind, f"{name}, {under}")
            else:
                skip(events, kind.startswith("start"))
    next(events, None)  # ijson refuses text after the end of the document only when it gets there


def _members(events: Events, opening: str, place: str) -> Rows:
    for number, (key, kind, value) in enumerate(members(events, opening), 1):
        row = as_object(build(events, kind, value))
        if not isinstance(key, str):
            yield f"{place} item {number}", key or row
        elif key not in _NOT_ROWS:
            keyed = (
                RowError(row.reason, row.message, key)
                if isinstance(row, RowError)
                else {"video_id": key} | row
            )
            yield f"{place} item {key[:60]!r}", keyed


def _joined_rows(opener: _Opener, name: str, join: _Join) -> Rows:
    # A database without a name lives in a temporary file, so millions of media take no memory.
    with closing(sqlite3.connect("", check_same_thread=False)) as media:
        media.execute("CREATE TABLE media (key TEXT, row TEXT)")
        media.executemany(
            "INSERT INTO media VALUES (?, ?)", _by_key(_rows(opener, name, join.media), join.key)
        )
        media.execute("CREATE INDEX by_key ON media (key)")
        for place, row in _rows(opener, name, join.captions):
            if not isinstance(row, RowError):
                key = str(row.get(join.reference))
                found = media.execute(
                    "SELECT DISTINCT row FROM media WHERE key = ? LIMIT 2", [ascii(key)]
                ).fetchall()
                if len(found) == 1:
                    row = loads(found[0][0]) | row
                else:
                    count = "several items" if found else "no usable item"
                    row = malformed(f"{join.media} has {count} with {join.key} {key[:60]!r}", key)
            yield place, row


def _by_key(rows: Rows, key: str) -> Iterator[tuple[str, Any]]:
    """An item that cannot be used is left out here, and each caption that refers to it is rejected."""
    for _, row in rows:
        if not isinstance(row, RowError) and key in row:
            yield ascii(str(row[key])), dumps(row)
