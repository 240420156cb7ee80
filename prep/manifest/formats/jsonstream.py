"""Walking a JSON file of any size, with one item in memory at a time.

The standard decoder parses each item from a sliding window. Unlike an event parser, that bounds the size
of one string too.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from prep.errors import UsageError
from prep.manifest.entries import MAX_ROW_CHARACTERS, nested_too_deeply, row_too_large
from prep.manifest.files import open_text, reading
from prep.manifest.formats.jsonlines import json_decoder

_WINDOW = 2**18
_CONTENT = re.compile(r"[^\s\ufeff]")


class JsonCursor:
    """A position in a JSON file. Inside `members` and `items`, read or skip each value before going on."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = json_decoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise self._error(nested_too_deeply().message) from None
            except json.JSONDecodeError as error:
                # The window may have cut the value short, which shows at its very end or as an open string.
                cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                at = error.pos - self._at
                if cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self._error(row_too_large().message) from None
                if not (cut and self._read_more()):
                    self._at += at
                    raise self._error(f"not valid JSON: {error.msg.removesuffix(' at')}") from None
            except ValueError:
                raise self._error("a number has too many digits") from None
            else:
                # So may a number that still parses.
                if end < len(self._text) - 2 or not isinstance(value, int | float) or not self._read_more():
                    self._at = end
                    return value

    def items(self) -> Iterator[None]:
        """Stop before each item of an array."""
        return self._each("[", "]")

    def members(self) -> Iterator[str]:
        """Stop before each value of an object."""
        for _ in self._each("{", "}"):
            if self.peek() != '"':
                raise self._error("not valid JSON: expected a name in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def skip(self) -> None:
        """Pass over a value, which may be too large to hold as long as its items are not."""
        opening = self.peek()
        for _ in self.items() if opening == "[" else self.members() if opening == "{" else [None]:
            self.value()

    def finish(self) -> None:
        if self.peek():
            raise self._error("not valid JSON: more follows the end of the document")

    def _each(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._at += 1

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self._error(
                f"not valid JSON: expected {character!r}, found {repr(found) if found else 'the end'}"
            )
        self._at += 1

    def _read_more(self) -> bool:
        more = self._file.read(_WINDOW)
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, message: str) -> UsageError:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        near = self._text[max(self._at - 20, 0) : self._at + 20]
        return UsageError(f"{self._name}, line {line}, near {near!r}: {message}")


@contextmanager
def open_json(location: str, name: str, encoding: str | None) -> Iterator[JsonCursor]:
    with reading(location), open_text(location, encoding) as file:
        yield JsonCursor(file, name)
