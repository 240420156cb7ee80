"""Times as people and spreadsheets write them."""

import math
import re
from contextlib import suppress
from typing import Any

from prep.errors import Reason
from prep.manifest.entries import Entry, RowError
from prep.manifest.layouts import Layout

_CLOCK = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):([0-5]?\d)(?:[.,](\d{1,18}))?")
_SECONDS = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(?:s|secs?|seconds?)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+\.\d+|[1-9]\d{0,2}(?:\.\d{3})+,\d+")
_THOUSAND_OR_FRACTION = re.compile(r"[1-9]\d{0,2},\d{3}")
_IN_UNITS = re.compile(r"(?:pt)?(?=\d)(?:(\d+)h ?)?(?:(\d+)m ?)?(?:(\d+)(?:\.(\d+))?s)?")
_TIME = r"([\d:.]+(?:(?<=:\d\d:\d\d),\d{3})?) ?s?"
_RANGE = re.compile(rf"[(\[]? {{,9}}{_TIME} ?(?:-->|[-\u2013,~ ]|to) {{,9}}{_TIME} {{,9}}[)\]]?")
_NO_VALUE = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"})
_LONGEST = 1e9  # seconds; above it lie Unix times and milliseconds, not places in a video


def parse_span(start: Any, end: Any, decimal_comma: bool) -> tuple[float | None, float | None]:
    start, end = parse_time(start, "start", decimal_comma), parse_time(end, "end", decimal_comma)
    if end is not None and end <= (start or 0):
        raise RowError(Reason.BAD_SPAN, f"end ({end:g} s) is not after start ({start or 0:g} s)")
    return start, end


def parse_time(value: Any, name: str, decimal_comma: bool) -> float | None:
    """Seconds, or None for an empty cell."""
    if value is None:
        return None
    if type(value) in (float, int) or (type(value) is str and value.replace(".", "", 1).isdecimal()):
        seconds = float(value) if type(value) is str else value
    else:
        text = str(value).strip().lower()
        if text in _NO_VALUE:
            return None
        if "," in text and not decimal_comma and _THOUSAND_OR_FRACTION.fullmatch(text):
            readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
            raise RowError(Reason.BAD_SPAN, f"{name} {text!r} can mean {readings} seconds: write either")
        seconds = _read(text) if len(text) < 64 else math.nan
    if not 0 <= seconds < _LONGEST:
        wanted = "a time from 0 on, in seconds, MM:SS or H:MM:SS.mmm"
        raise RowError(Reason.BAD_SPAN, f"{name} is {str(value)[:40]!r}; it must be {wanted}")
    return abs(float(seconds))  # without abs, -0.0 and 0.0 would make two spans


def as_pairs(cell: Any) -> list[Any] | None:
    """The spans in a cell that holds a pair, a list of pairs, or a text such as `0:05-0:09`."""
    if isinstance(cell, str):
        return [list(match.groups())] if (match := _RANGE.fullmatch(cell)) else [cell] if cell else None
    is_several = isinstance(cell, list) and (not cell or any(isinstance(item, list) for item in cell))
    return cell if is_several or cell is None else [cell]


def as_time(cell: Any) -> float | None:
    with suppress(RowError):
        return parse_time(cell, "", decimal_comma=True)
    return None


def as_span(pair: Any) -> tuple[float, float] | None:
    start, end = map(as_time, pair) if isinstance(pair, list) and len(pair) == 2 else (None, None)
    return (start, end) if start is not None and end is not None and start < end else None


def positive(text: Any) -> float | None:
    """The number that stands in place of a column's name."""
    number = _read(str(text)) if text else math.nan
    return number if 0 < number < math.inf else None


def in_seconds(entry: Entry, length: Any, rate: Any, layout: Layout, decimal_comma: bool) -> None:
    """Turn a length, or frames or chunks, into a start and an end. An `inclusive` end is the last of them."""
    try:
        cells = {"start": entry.start, "end": entry.end, "duration": length}
        start, end, length = (parse_time(cell, name, decimal_comma) for name, cell in cells.items())
        if length is not None and end is None:
            end = (start or 0) + length
        if not (per_second := positive(rate)):
            raise RowError(Reason.BAD_SPAN, f"the rate is {str(rate)[:40]!r}; it must be a number above 0")
        per_second = 1 / per_second if layout.inverse else per_second
        entry.start = start and round(start / per_second, 6)
        entry.end = None if end is None else round((end + layout.inclusive) / per_second, 6)
    except RowError as error:
        entry.error = entry.error or error


def _read(text: str) -> float:
    if match := _SECONDS.fullmatch(text):
        return float(match[1].replace(",", "."))
    # pandas writes `0 days 00:01:20`.
    if match := _CLOCK.fullmatch(text.removeprefix("0 days ")) or _IN_UNITS.fullmatch(text):
        hours, minutes, seconds, fraction = (part or "0" for part in match.groups())
        if match[1] and int(minutes) > 59:
            return math.nan
        # Parsed as one decimal number, so that 1:20.880 and 80.88 are the same float and the same span.
        return float(f"{int(hours) * 3600 + int(minutes) * 60 + int(seconds)}.{fraction}")
    if _GROUPED.fullmatch(text):
        *whole, fraction = re.split("[.,]", text)
        return float(f"{''.join(whole)}.{fraction}")
    return math.nan
