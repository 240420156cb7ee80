"""Whole JSON files as tables: a list of rows, rows by id, columns, or two lists that refer to each other."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, repeat, zip_longest
from typing import IO, Any

from prep.errors import UsageError
from prep.manifest.cells import listed
from prep.manifest.entries import (
    MAX_ROW_CHARACTERS,
    SPLIT_WORD,
    Cells,
    NoRows,
    RowError,
    Rows,
    Table,
    malformed,
    nested_too_deeply,
    row_too_large,
)
from prep.manifest.formats.jsonlines import DECODER, as_object, table_of_objects
from prep.manifest.layouts import Choice, Layout, find_column, shipped
from prep.media.files import MEDIA_SUFFIXES, open_stored, open_text, reading, suffix
from prep.media.listing import database
from prep.media.spool import Spool

MAX_DOCUMENT_BYTES = 2**34  # a document may have to be read to its end before its first row is known
_BLOCK, _HEAD = 2**16, 1000
_NOT_ROWS = frozenset({"info", "licenses", "meta", "metadata"})
_LOST = "\0lost"  # in place of a cell that cannot be read
_NEXT = re.compile(r"[^\s\ufeff]")
_STRUCTURE = re.compile(r'\\.?|["\[\]{}]', re.DOTALL)
_NUMBER = re.compile(r"-?\d+")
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

    def runs(self) -> Iterator[Any]:
        """The list or object that starts here, in parts. One call decodes a block of small values."""
        opening, tried = self.peek(), None
        for key in self.members():
            yield [self.value()] if key is None else {key: self.value()}
            if tried is not self._text and self.peek() == ",":
                # The text around this comma shows where others are. A cut inside a value does not parse.
                tried, cut = (
                    self._text,
                    self._text.rfind(self._text[self._at - 1 : self._at + 2], self._at) + 1,
                )
                with suppress(ValueError, RecursionError):
                    run = DECODER.decode(opening + tried[self._at + 1 : cut] + {"[": "]", "{": "}"}[opening])
                    self._at = cut if run else self._at
                    yield run

    def head(self) -> Any:
        """A value, but only about the first block of a list or an object."""
        if self.peek() not in ("[", "{"):
            return self.value()
        found: Any = [] if self.peek() == "[" else {}
        for run in self.runs():
            if len(found) < _HEAD:
                found = found + run if isinstance(found, list) else found | run
        return found

    def value(self) -> Any:
        """A `RowError` stands for one that is over a limit, or has a text or number that cannot be read."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                # A number may go on in the next block.
                if end + 2 < len(self._text) or not self._read_on():
                    size, self._at = end - self._at, end
                    return value if size <= MAX_ROW_CHARACTERS else row_too_large()
            except RecursionError:
                return self._skip(nested_too_deeply())
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if comma := _IDLE_COMMA.search(self._text, max(self._at, error.pos - 200), error.pos + 1):
                    self._text = f"{self._text[: comma.start()]} {self._text[comma.end() :]}"
                elif is_cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    return self._skip(row_too_large())
                elif not (is_cut and self._read_on()):
                    if "escape" not in error.msg:
                        raise self.broken(error.msg, error.pos) from None
                    return self._skip(malformed(f"not valid JSON: {error.msg}"))
            except ValueError:
                return self._skip(malformed("a number has too many digits"))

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

    def _skip(self, why: RowError) -> RowError:
        depth, is_quoted = 0, False
        if number := _NUMBER.match(self._text, self._at):
            self._at = number.end()
            return why
        while self.peek() in '"[{' or depth or is_quoted:
            match = _STRUCTURE.search(self._text, self._at)
            if not match or match[0] == "\\":
                self._at = match.start() if match else len(self._text)
                if not self._read_on():
                    break
                continue
            self._at, is_quoted = match.end(), is_quoted != (match[0] == '"')
            depth += 0 if is_quoted else (match[0] in "[{") - (match[0] in "]}")
            if not (depth or is_quoted):
                return why
        raise self.broken(why.message)


@contextmanager
def _document(location: str, name: str, encoding: str | None) -> Iterator[_Document]:
    with reading(location), open_text(location, encoding) as file:
        yield _Document(file, name)


def open_document(location: str, name: str, choice: Choice) -> Table:
    with reading(location), open_stored(location) as file:
        if file.seekable() and (size := file.seek(0, 2)) > MAX_DOCUMENT_BYTES:
            raise UsageError(
                f"{name} has {size:,} bytes, and the limit for one JSON document is {MAX_DOCUMENT_BYTES:,}: "
                "save its rows as JSON Lines or Parquet"
            )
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
    firsts = {key: _first_object(head) for key, head in heads.items() if isinstance(head, list)}
    lists = {key: row for key, row in firsts.items() if row}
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
    if not found and len(firsts) + len(objects) == len(heads) and (has_role or choice.match(list(heads))):
        return table_of_objects(name, _by_columns(location, name, choice.encoding))
    # Beside a list of rows, a single object is a note about the file.
    is_named = any(suffix(key) in MEDIA_SUFFIXES for key in heads) or any(
        column.partition(".")[0] == "caption" for column in choice.general.caption
    )
    if found or (len(lists) == 1 and not is_named):
        return table_of_objects(name, partial(rows, found or list(lists)))
    if is_named or (objects and not choice.match(list(heads))):
        return table_of_objects(name, rows, keyed=True)
    raise NoRows(
        f"{name} must be a list of objects, or have an object on each line. If it gives captions of media "
        f"by their ids, such as {listed(islice(heads, 2))}, build with --caption-column caption"
    )


def _first_object(items: list[Any]) -> Cells | None:
    return next((item for item in items if item and isinstance(item, dict)), None)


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
            elif key not in _NOT_ROWS:
                yield at, {"video_id": key} | (row if isinstance(row, dict) else {"caption": row})

    with _document(location, name, encoding) as document:
        for key in document.members() if under else [None]:
            if not under or (key in under and document.peek() in "[{"):
                yield from members(f"{name}, {key or ''}".rstrip(), {"split": key} if under[1:] else {})
            else:
                document.head()
        if document.peek():
            raise document.broken("text follows its end")


def _by_columns(location: str, name: str, encoding: str | None) -> Callable[[], Rows]:
    """Lists of one length, or objects with the same keys in the same order, as pandas writes them."""
    spool, columns = Spool(), {}
    with _document(location, name, encoding) as document:
        for column in document.members():
            if column in _NOT_ROWS:
                document.head()
            else:
                columns[column] = spool.add(map(_as_line, document.runs()))

    def rows() -> Rows:
        cells = (chain.from_iterable(map(json.loads, column.lines())) for column in columns.values())
        for number, pairs in enumerate(zip_longest(*cells, fillvalue=(False, None)), 1):
            keys, row = zip(*pairs, strict=True)
            if keys.count(keys[0]) < len(keys):
                raise NoRows(
                    f"the columns of {name} part at item {number}: they must be of one length and in one "
                    'order. pandas saves rows with orient="records"'
                )
            error = _LOST in row and malformed("a cell is not valid JSON, or is over a limit")
            yield f"{name}, item {number}", error or dict(zip(columns, row, strict=True))

    return rows


def _as_line(run: Any) -> bytes:
    pairs = list(run.items() if isinstance(run, dict) else zip(repeat(None), run))
    return json.dumps(pairs, default=lambda _: _LOST).encode() + b"\n"


def _joined(
    rows: Callable[..., Rows], layout: Layout, lists: dict[str, Cells], choice: Choice
) -> Table | None:
    """A list of captions, each of which refers to an item in a list of media."""
    reference, media, key = re.split(r" = |\.", layout.join or " = .")
    if not layout.rows or reference not in lists.get(layout.rows, ()) or media not in lists:
        return None

    def joined() -> Rows:
        # An item that cannot be used is left out here, and each caption that refers to it is rejected.
        usable = (row for _, row in rows([media]) if not isinstance(row, RowError) and key in row)
        items = database(
            "media (key, row)", ([ascii(str(row[key])), json.dumps(row)] for row in usable), "key"
        )
        for place, row in rows([layout.rows]):
            if not isinstance(row, RowError):
                wanted = str(row.get(reference))
                query = "SELECT DISTINCT row FROM media WHERE key = ? LIMIT 2"
                if len(found := items.execute(query, [ascii(wanted)]).fetchall()) == 1:
                    row = json.loads(found[0][0]) | row
                else:
                    count = "several items" if found else "no usable item"
                    row = malformed(f"{media} has {count} with {key} {wanted[:60]!r}", wanted)
            yield place, row

    # The published layouts have no spans, so captions with times of their own make a plain table.
    is_timed = find_column("@start|@end|@span", tuple(lists[layout.rows]))
    own = choice.general if is_timed or choice.reader == "table" else layout.with_flags(choice.options)
    # The two lists' first rows show the columns.
    return Table(
        list(lists[media] | lists[layout.rows]), joined, own.changed(rows=layout.rows, join=layout.join)
    )
