"""The type that a user's cells get, in a manifest and in any other table. Types have DuckDB's names."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

# Only what is written as numbers are is a number, so that 007 and a telephone's +4471234 stay as they are.
_WHOLE = r"-?(0|[1-9][0-9]*)|\+(0|[1-9][0-9]{0,5})"
_INTEGER = re.compile(_WHOLE)
_NUMBER = re.compile(rf"({_WHOLE}|[-+]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+))(e[-+]?[0-9]+)?|[-+]?inf(inity)?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d+)?(?P<zone>Z|[-+]\d\d(:?\d\d)?)?)?")
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_WIDER = {"BIGINT": "DOUBLE", "BIGINT[]": "DOUBLE[]", "DATE": "TIMESTAMP"}
_LISTS: dict[str, set[type]] = {"": set(), "BIGINT[]": {int}, "DOUBLE[]": {int, float}, "VARCHAR[]": {str}}
TYPES = ("", "VARCHAR", "VARCHAR[]", "BOOLEAN", "JSON", "TIMESTAMPTZ", *_WIDER, *_WIDER.values())


def type_of(cell: Any, typed: bool) -> str:
    """The narrowest, or "" for no value. `typed` says that the file's format tells numbers from text."""
    if isinstance(cell, str):
        return _type_of_text(cell, typed)
    if isinstance(cell, bool):
        return "BOOLEAN"
    if isinstance(cell, int):
        return "BIGINT" if -(2**63) <= cell < 2**63 else "VARCHAR"
    if isinstance(cell, list):
        kinds = frozenset(type(item) for item in cell if item is not None)
        return next((name for name, allowed in _LISTS.items() if kinds <= allowed), "JSON")
    return "DOUBLE" if isinstance(cell, float) else "JSON"


def joined(one: str, other: str) -> str:
    """The type that fits the cells of both."""
    if one == other or not one or not other:
        return one or other
    wider = _WIDER.get(one, one)
    return wider if wider == _WIDER.get(other, other) else "VARCHAR"


def converted(cell: str, kind: str) -> str:
    """The SQL that gives a cell of text its column's type."""
    value = f"TRY_CAST({f'TRY_CAST({cell} AS JSON)' if kind.endswith('[]') else cell} AS {kind or 'VARCHAR'})"
    return f"nullif({value}, 'nan')" if kind == "DOUBLE" else value


def is_number(cell: str) -> str:
    """The SQL condition for text that is written as a number."""
    return f"regexp_full_match(lower(trim({cell})), '{_NUMBER.pattern}')"


def is_no_number(cell: str) -> str:
    """The SQL condition for a cell that has made its column text."""
    return f"NOT {is_number(cell)} AND lower(trim({cell})) NOT IN {_NO_VALUE}"


def _type_of_text(cell: str, typed: bool) -> str:
    if moment := _MOMENT.fullmatch(cell):
        with suppress(ValueError):
            datetime.fromisoformat(cell)
            return "DATE" if len(cell) == 10 else "TIMESTAMPTZ" if moment["zone"] else "TIMESTAMP"
    if cell in ("Infinity", "-Infinity"):  # JSON has no such number, so the shards hold it as text.
        return "DOUBLE"
    if typed or len(word := cell.strip().lower()) > 40:
        return "VARCHAR"
    if _INTEGER.fullmatch(word):
        return type_of(int(word), typed)
    if _NUMBER.fullmatch(word):
        return "DOUBLE"
    return "BOOLEAN" if word in ("true", "false") else "" if word in _NO_VALUE else "VARCHAR"
