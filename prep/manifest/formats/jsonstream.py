"""Reading a JSON file through ijson, with one item in memory at a time."""

import re
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

import ijson

from prep.errors import UsageError
from prep.manifest.entries import MAX_NESTING, MAX_ROW_CHARACTERS, RowError, nested_too_deeply, row_too_large
from prep.manifest.files import open_text, reading
from prep.manifest.formats.jsonlines import parse_value

Events = Iterator[tuple[str, Any]]

_BLOCK = 2**16
_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_SHORTENED = '"\0\udfff'  # replaces the start of a string that is too long to hold
# ijson gives up on a whole file for NaN, a tab in a string or a very long number, and it turns half a
# surrogate pair into another character. Python's decoder reads these odd values, and ijson gets a stand-in.
_TOKENS = re.compile(
    r"""(?: [\s:\[\]{}]++ | ,(?!\s*+(?:[\]}]|\Z)) | (?!NaN|-?Inf)[-+.\w]{1,20}+(?![-+.\w]|\Z)
          | "(?:[^"\\\0-\x1f\ud800-\udfff]++|\\["\\/bfnrt]|\\u(?![dD]|0000)[0-9a-fA-F]{4})*+" )++
    | (?P<unfinished> (?: "(?:[^"\\]++|\\.)*+(?P<escape>\\)? | [-+.\w]++ | ,\s*+ ) \Z )
    | (?P<odd> "(?:[^"\\]++|\\.)*+" | [-+.\w]++ )
    | (?P<idle> [,\ufeff] )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)


def read_events(location: str, name: str, encoding: str | None) -> Events:
    """ijson's events. A string or number that cannot be read has a `RowError` as its value."""
    return chain.from_iterable(_batches(location, name, encoding))


def _batches(location: str, name: str, encoding: str | None) -> Iterator[list[tuple[str, Any]]]:
    odd: deque[Any] = deque()
    held, number = "", 1

    def make_strict(token: re.Match[str]) -> str:
        nonlocal held
        text = token[0]
        if token["odd"]:
            odd.append(row_too_large() if text.startswith(_SHORTENED) else parse_value(text))
            return '"\\u0000"' + "\n" * text.count("\n")
        if token["unfinished"]:
            held = text
            if len(text) > MAX_ROW_CHARACTERS or text.startswith(_SHORTENED):
                held = _SHORTENED + (token["escape"] or "") if text[0] == '"' else text[:_BLOCK]
        return "" if token.lastgroup else text

    def taken() -> list[tuple[str, Any]]:
        batch, events[:] = events[:], []
        return [(kind, odd.popleft() if value == "\0" else value) for kind, value in batch] if odd else batch

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    with reading(location), open_text(location, encoding) as file:
        try:
            while block := file.read(max(_BLOCK, len(held))):
                block, held = held + block, ""
                for line in _TOKENS.sub(make_strict, block).encode(errors="replace").splitlines(True):
                    parser.send(line)  # by the line, so that an error has its line number
                    number += line[-1] == ord("\n")
                yield taken()
            parser.send(held.encode(errors="replace") + b" ")
            parser.close()
        except ijson.JSONError as error:
            yield taken()
            text = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            cause, near, *_ = [*map(str.strip, text.split("\n")), ""]
            raise UsageError(f"{name}, line {number}, near {near!r}: not valid JSON: {cause}") from None
        yield taken()


def members(events: Events, kind: str) -> Iterator[tuple[Any, str, Any]]:
    """The key (None in a list) and first event of each value in the list or object that `kind` has opened.

    The caller takes the rest of each value from `events`, with `build` or `skip`.
    """
    for first, value in events:
        if first.startswith("end"):
            return
        yield (value, *next(events)) if kind == "start_map" else (None, first, value)


def skip(events: Events, depth: int) -> None:
    """Pass over events until `depth` open lists and objects have been closed."""
    if depth > 0:
        for kind, _ in events:
            if kind in _DEPTH and not (depth := depth + _DEPTH[kind]):
                return


def build(events: Events, kind: str, value: Any) -> Any:
    """The value that starts with this event, or a `RowError` when it is over a limit or cannot be read."""
    if kind not in _DEPTH:
        return value
    inner: Any = {} if kind == "start_map" else []
    opened, key, size = [inner], None, 0
    for kind, value in events:
        size += len(value) + 1 if type(value) is str else 1
        if kind == "map_key" and type(value) is str:
            key = value
            continue
        if kind == "end_map" or kind == "end_array":
            if len(opened) == 1:
                break
            opened.pop()
            inner = opened[-1]
            continue
        outer = inner
        if kind in _DEPTH:
            opened.append(inner := {} if kind == "start_map" else [])
            value = inner if len(opened) <= MAX_NESTING + 1 else nested_too_deeply()
        elif type(value) is Decimal:
            value = float(value)
        if size > MAX_ROW_CHARACTERS or type(value) is RowError:
            skip(events, len(opened))
            return row_too_large() if size > MAX_ROW_CHARACTERS else value
        if type(outer) is dict:
            outer[key] = value
        else:
            outer.append(value)
    return inner
