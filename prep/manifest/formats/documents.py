"""Whole JSON files as tables: a list of rows, rows by id, columns, or two lists that refer to each other."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import IO, Any

from prep.errors import UsageError
from prep.manifest import entries
from prep.manifest.cells import listed
from prep.manifest.entries import MAX_ROW_CHARACTERS, SPLIT_WORD, Cells, NoRows, RowError, Rows, Table
from prep.manifest.formats.jsonlines import DECODER, as_object, parse_value, table_of_objects
from prep.manifest.layouts import Choice, Layout, find_column, shipped
from prep.media.files import MEDIA_SUFFIXES, open_stored, open_text, reading, suffix
from prep.media.listing import database

MAX_DOCUMENT_BYTES = 2**34  # a document may have to be read to its end before its first row is known
_MOST_BY_COLUMNS = 2**30  # bytes
_BLOCK, _HEAD = 2**16, 1000
_NOT_ROWS = frozenset({"info", "licenses", "meta", "metadata"})
_NEXT = re.compile(r"[^\s\ufeff]")
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_OPENING = re.compile(rf"{_STRING}|[\[{{]|[-\w]+", re.DOTALL)
_TO_BRACKET = re.compile(rf'(?:{_STRING}|[^"\[\]{{}}]++)++[\[\]{{}}]?|[\[\]{{}}]', re.DOTALL)
_IDLE_COMMA = re.compile(r",(?=\s*[\]}]$)")


class _Document:
    """Walks through the outer lists and objects, and holds one of their values at a time.

    ijson refuses the NaN that Python writes, alters half a surrogate pair, and stops at one bad item.
    """

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name, self._text, self._at, self._line = file, name, "", 0, 1

    def peek(self) -> str:
        while not (match := _NEXT.search(self._text, self._at)) and self._read_on():
            self._at = len(self._text) - len(self._text.lstrip())
        self._at = match.start() if match else len(self._text)
        return match[0] if match else ""

    def members(self) -> Iterator[Any]:
        """The keys of the object that starts here, or None for each item of a list. Take each one's value."""
        closing = "}" if self._take("{[") == "{" else "]"
        while self.peek() != closing:
            key = self.value() if closing == "}" else None
            if closing == "}":
                self._take(":")
            yield key if isinstance(key, str | None) else repr(key)
            if self.peek() != closing:
                self._take(",")
        self._at += 1

    def head(self) -> Any:
        """A value, but only the first items of a list or an object."""
        if (opening := self.peek()) not in ("[", "{"):
            return self.value()
        found = [(key, self.value()) for key in islice(self.members(), _HEAD)]
        if len(found) == _HEAD:
            self.skip(depth=1)
        return dict(found) if opening == "{" else [value for _, value in found]

    def value(self) -> Any:
        """A `RowError` stands for one that is over a limit, or has a text or number that cannot be read."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                # A number may go on in the next block.
                if end + 2 < len(self._text) or not self._read_on():
                    size, self._at = end - self._at, end
                    return value if size <= MAX_ROW_CHARACTERS else entries.row_too_large()
            except RecursionError:
                return self.skip(entries.nested_too_deeply())
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if comma := _IDLE_COMMA.search(self._text, max(self._at, error.pos - 200), error.pos + 1):
                    self._text = f"{self._text[: comma.start()]} {self._text[comma.end() :]}"
                elif is_cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    return self.skip(entries.row_too_large())
                elif not (is_cut and self._read_on()):
                    if "escape" not in error.msg:
                        raise self.broken(error.msg, error.pos) from None
                    return self.skip(entries.malformed(f"not valid JSON: {error.msg}"))
            except ValueError:
                return self.skip(entries.malformed("a number has too many digits"))

    def broken(self, cause: str, at: int | None = None) -> UsageError:
        at = self._at if at is None else at
        line, near = self._line + self._text.count("\n", 0, at), self._text[at : at + 30]
        return UsageError(f"{self._name}, line {line}, near {near!r}: not valid JSON: {cause}")

    def _take(self, wanted: str) -> str:
        if not (found := self.peek()) or found not in wanted:
            raise self.broken(f"Expecting {' or '.join(map(repr, wanted))}")
        self._at += 1
        return found

    def _read_on(self) -> bool:
        if block := self._file.read(max(_BLOCK, len(self._text) - self._at)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def skip(self, why: RowError | None = None, depth: int = 0) -> RowError | None:
        """Pass over a value unread, or over the rest of `depth` lists and objects. Gives `why` back."""
        while self.peek():
            if match := (_TO_BRACKET if depth else _OPENING).match(self._text, self._at):
                self._at, depth = match.end(), depth + (match[0][-1] in "[{") - (match[0][-1] in "]}")
                if not depth:
                    return why
            elif not self._read_on():
                break
        raise self.broken(why.message if why else "a value is not closed")


@contextmanager
def _document(location: str, name: str, encoding: str | None) -> Iterator[_Document]:
    with reading(location), open_text(location, encoding) as file:
        yield _Document(file, name)


def _require_at_most(limit: int, location: str, name: str) -> None:
    with reading(location), open_stored(location) as file:
        if file.seekable() and (size := file.seek(0, 2)) > limit:
            advice = "save its rows as JSON Lines or Parquet"
            raise UsageError(f"{name} has {size:,} bytes, and the limit for such JSON is {limit:,}: {advice}")


def open_document(location: str, name: str, choice: Choice) -> Table:
    _require_at_most(MAX_DOCUMENT_BYTES, location, name)
    rows, forced = partial(_rows, location, name, choice.encoding), choice.forced
    layouts = [*choice.tables[: bool(forced)], *shipped().values()]
    heads: dict[str, Any] = {}
    with _document(location, name, choice.encoding) as document:
        if document.peek() != "{":
            return table_of_objects(name, rows)
        for key in islice(document.members(), 100):
            if document.peek() == "{" and any(one.rows == key and not one.join for one in layouts):
                return table_of_objects(name, partial(rows, [key]), keyed=True)
            heads[key] = document.head()
    heads = {key: heads[key] for key in heads if key not in _NOT_ROWS or key == layouts[0].rows}
    # pandas's orient="split"
    if heads.keys() - {"index"} == {"columns", "data"} and all(type(one) is list for one in heads.values()):
        return table_of_objects(name, partial(rows, ["data"], list(map(str, heads["columns"]))))
    items = {key: list(filter(None, head)) for key, head in heads.items() if isinstance(head, list)}
    lists = {key: row for key in items for row in reversed(items[key]) if isinstance(row, dict)}  # the first
    objects = [row for row in heads.values() if isinstance(row, dict)]
    by_id = (row for row in objects if not min(row, default="").isdecimal())  # and not pandas's columns
    if not lists and sum(bool(choice.match(["video_id", *row])) for row in by_id) > 1:
        return table_of_objects(name, rows, keyed=True)
    for layout in layouts:
        if table := _joined(rows, layout, lists, choice):
            return table
    found = [key for key, row in lists.items() if choice.match(list(row), [row])]
    found = [forced.rows] if forced and forced.rows in lists else found
    if len(found) > 1 and not all(map(SPLIT_WORD.fullmatch, found)):
        raise NoRows(
            f"{name} holds several lists of rows, {listed(found)}: name one as `rows` in a --layout file"
        )
    has_role = len(heads) > 1 and not lists and find_column("@file|@id|@url|@caption", tuple(heads))
    if not found and len(items) + len(objects) == len(heads) and (has_role or choice.match(list(heads))):
        return table_of_objects(name, _by_columns(location, name, choice.encoding))
    # Beside a list of rows, a single object is a note about the file.
    is_named = any(suffix(key) in MEDIA_SUFFIXES for key in heads) or any(
        column.partition(".")[0] == "caption" for column in choice.general.caption
    )
    if found or (len(lists) == 1 and not is_named):
        return table_of_objects(name, partial(rows, found or list(lists)))
    if any(map(_lists_its_files, items, items.values())):
        return table_of_objects(name, rows)
    if is_named or (objects and not choice.match(list(heads))):
        return table_of_objects(name, rows, keyed=True)
    raise NoRows(
        f"{name} must be a list of objects, or have an object on each line. If it gives captions of media "
        f"by their ids, such as {listed(islice(heads, 2))}, build with --caption-column caption"
    )


def _lists_its_files(key: str, value: Any) -> bool:
    """As Food-101 has `"pho": ["pho/1", "pho/2"]`."""
    return isinstance(value, list) and bool(value) and all(str(one).startswith(f"{key}/") for one in value)


def _rows(
    location: str, name: str, encoding: str | None, under: Sequence[str] = (), columns: Sequence[str] = ()
) -> Rows:
    """The rows of the whole document, or of these members. When they are several, each is a split."""

    def members(place: str, shared: Cells) -> Rows:
        for number, key in enumerate(document.members(), 1):
            row, at = document.value(), f"{place} item {number if key is None else repr(key[:60])}"
            if isinstance(row, list) and columns and len(row) == len(columns):
                row = dict(zip(columns, row, strict=True))
            if key is None:
                yield at, shared | row if shared and isinstance(row, dict) else as_object(row)
            elif isinstance(row, RowError):
                yield at, RowError(row.reason, row.message, key)
            elif _lists_its_files(key, row):
                kind = "split" if SPLIT_WORD.fullmatch(key) else "label"
                yield from ((f"{at}, file {n}", {"media": one, kind: key}) for n, one in enumerate(row, 1))
            elif key not in _NOT_ROWS:
                yield at, {"video_id": key} | (row if isinstance(row, dict) else {"caption": row})

    with _document(location, name, encoding) as document:
        for key in document.members() if under else [None]:
            if not under or (key in under and document.peek() in "[{"):
                yield from members(f"{name}, {key or ''}".rstrip(), {"split": key} if under[1:] else {})
            else:
                document.skip()
        if document.peek():
            raise document.broken("text follows its end")


def _by_columns(location: str, name: str, encoding: str | None) -> Callable[[], Rows]:
    """Lists of one length, or objects with the same keys, as pandas writes them. They are held in memory."""
    _require_at_most(_MOST_BY_COLUMNS, location, name)
    with reading(location), open_text(location, encoding) as file:
        if isinstance(document := parse_value(file.read().removeprefix("\ufeff")), RowError):
            raise UsageError(f"{name}: {document.message}")
    columns = {column: cells for column, cells in document.items() if column not in _NOT_ROWS}
    keys, *others = (one.keys() if isinstance(one, dict) else range(len(one)) for one in columns.values())
    if any(other != keys for other in others):
        raise NoRows(f"the columns of {name} must be of one length, or have the same keys")
    return lambda: ((f"{name}, item {key}", {one: columns[one][key] for one in columns}) for key in keys)


def _joined(
    rows: Callable[..., Rows], layout: Layout, lists: dict[str, Cells], choice: Choice
) -> Table | None:
    """A list of captions, each of which refers to an item in a list of media."""
    reference, media, key = re.split(r" = |\.", layout.join or " = .")
    if not layout.rows or reference not in lists.get(layout.rows, ()) or media not in lists:
        return None

    def joined() -> Rows:
        # An item that cannot be used is left out here, and each caption that refers to it is rejected.
        usable = ((str(row[key]), row) for _, row in rows([media]) if isinstance(row, dict) and key in row)
        items = database("media (key, row)", ([ascii(one), json.dumps(row)] for one, row in usable), "key")
        for place, row in rows([layout.rows]):
            if not isinstance(row, RowError):
                wanted = str(row.get(reference))
                query = "SELECT DISTINCT row FROM media WHERE key = ? LIMIT 2"
                if len(found := items.execute(query, [ascii(wanted)]).fetchall()) == 1:
                    row = json.loads(found[0][0]) | row
                else:
                    count = "several items" if found else "no usable item"
                    row = entries.malformed(f"{media} has {count} with {key} {wanted[:60]!r}", wanted)
            yield place, row

    # The published layouts have no spans, so captions with times of their own make a plain table.
    is_timed = find_column("@start|@end|@span", tuple(lists[layout.rows]))
    own = choice.general if is_timed or choice.reader == "table" else layout.with_flags(choice.options)
    # The two lists' first rows show the columns.
    columns = list(lists[media] | lists[layout.rows])
    return Table(columns, joined, own.changed(rows=layout.rows, join=layout.join))
