"""JSON Lines: an object a line."""

import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from prep.errors import UsageError
from prep.manifest import entries
from prep.manifest.entries import ROWS_CHECKED, RowError, Rows, Table, malformed, read_lines

# pandas and Python write NaN for a missing value, and people leave tabs inside strings.
DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else word, strict=False)


def open_json_lines(location: str, name: str, encoding: str | None) -> Table:
    return table_of_objects(name, partial(rows_by_line, parse_object, location, name, encoding))


def table_of_objects(name: str, rows: Callable[[], Rows], keyed: bool = False) -> Table:
    """A table whose columns are the keys of its first rows."""
    columns: dict[str, None] = {}
    problem = f"{name} has no rows"
    for position, (place, row) in enumerate(islice(rows(), ROWS_CHECKED)):
        if not isinstance(row, RowError):
            columns |= dict.fromkeys(islice(row, 1000))
        elif position == 0:
            problem = f"{place}: {row.message}"
    if not columns:
        raise UsageError(problem)
    return Table(list(columns), rows, keyed=keyed, ragged=True)


def parse_object(text: str) -> dict[str, Any] | RowError:
    return as_object(parse_value(text))


def parse_value(text: str) -> Any:
    """The value of a JSON text, or a `RowError` that says why it has none."""
    try:
        try:
            return msgspec.json.decode(text)  # four times as fast, but strict
        except (msgspec.DecodeError, UnicodeError):
            return DECODER.decode(text)
    except RecursionError:
        return entries.nested_too_deeply()
    except json.JSONDecodeError as error:
        if "\0" in text:
            return malformed("the text has NUL bytes; name its encoding with --encoding, such as utf-16")
        return malformed(f"not valid JSON at character {error.pos + 1}: {error.msg}")
    except ValueError:
        return malformed("a number has too many digits")


def as_object(value: Any) -> dict[str, Any] | RowError:
    return value if isinstance(value, dict | RowError) else malformed("the row is not a JSON object")


def rows_by_line(parse: Callable[[str], Any], location: str, name: str, encoding: str | None) -> Rows:
    """`parse` gives a line's cells or its error, or None for a line that is no row."""
    for number, line in read_lines(location, encoding):
        row = line if isinstance(line, RowError) else parse(line) if line.strip() else None
        if row is not None:
            yield f"{name}, line {number}", row
