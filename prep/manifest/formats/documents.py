"""Whole JSON files as tables: a list of rows, rows by id, or two lists that refer to each other."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import islice
from json import dumps, loads
from typing import Any, NamedTuple

from prep.errors import UsageError
from prep.manifest.columns import match_layout
from prep.manifest.entries import RowError, Table, check_nesting, malformed
from prep.manifest.formats.jsonlines import Rows, as_object, table_of_objects
from prep.manifest.formats.jsonstream import JsonCursor, open_json
from prep.manifest.options import ManifestOptions

_Opener = Callable[[], AbstractContextManager[JsonCursor]]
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
    opener = partial(open_json, location, name, options.encoding)
    with opener() as cursor:
        if cursor.peek() == "[":
            return table_of_objects(name, partial(_rows, opener, name, None))
        lists: dict[str, list[str]] = {}  # with the columns of their first rows
        for key in islice(cursor.members(), 100):
            if cursor.peek() == "{" and key == "database":
                return table_of_objects(name, partial(_rows, opener, name, key))
            if cursor.peek() == "[":
                lists[key] = []
                for _ in cursor.items():
                    if isinstance(item := cursor.value(), dict) and not lists[key]:
                        lists[key] = list(item)
                continue
            item = cursor.value()
            if isinstance(item, dict) and key not in _NOT_ROWS and match_layout(["video_id", *item], options):
                return table_of_objects(name, partial(_rows, opener, name, None))
    for layout, join in _JOINS.items():
        if join.captions in lists and join.media in lists:
            # The two lists' first rows show the columns, so opening does not pay for the join.
            columns = list(dict.fromkeys(lists[join.media] + lists[join.captions]))
            return Table(columns, partial(_joined_rows, opener, name, join), layout)
    found = [key for key, columns in lists.items() if match_layout(columns, options)]
    if len(found) > 1:
        raise UsageError(
            f"{name} holds several lists of rows ({', '.join(found)}): put each in a file of its own"
        )
    if not found:
        raise UsageError(f"{name} is JSON in no known layout; if it holds rows, name their --caption-column")
    return table_of_objects(name, partial(_rows, opener, name, found[0]))


def _rows(opener: _Opener, name: str, under: str | None) -> Rows:
    """The rows of the whole document, or of its member `under`."""
    with opener() as cursor:
        if under is None:
            yield from _members(cursor, f"{name},")
        else:
            for key in cursor.members():
                if key == under:
                    yield from _members(cursor, f"{name}, {under}")
                else:
                    cursor.skip()
        cursor.finish()


def _members(cursor: JsonCursor, place: str) -> Rows:
    if cursor.peek() == "[":
        for number, _ in enumerate(cursor.items(), 1):
            yield f"{place} item {number}", as_object(cursor.value())
        return
    for key in cursor.members():
        row = as_object(cursor.value())
        if key not in _NOT_ROWS:
            keyed = malformed(row.message, key) if isinstance(row, RowError) else {"video_id": key} | row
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
            try:
                check_nesting(row)
            except RowError:
                continue
            yield ascii(str(row[key])), dumps(row)
