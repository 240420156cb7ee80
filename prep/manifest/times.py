"""Times as people and spreadsheets write them."""

import math
import re
from typing import Any

from prep.errors import Reason
from prep.manifest.entries import RowError

_CLOCK = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):([0-5]?\d)(?:[.,](\d{1,18}))?")
_SECONDS = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(?:s|secs?|seconds?)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+\.\d+|[1-9]\d{0,2}(?:\.\d{3})+,\d+")
_THOUSAND_OR_FRACTION = re.compile(r"[1-9]\d{0,2},\d{3}")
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
    if type(value) is float or type(value) is int:
        seconds = value
    else:
        text = str(value).strip().lower()
        if text in _NO_VALUE:
            return None
        if "," in text and not decimal_comma and _THOUSAND_OR_FRACTION.fullmatch(text):
            readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
            raise RowError(
                Reason.BAD_SPAN, f"{name} {text!r} can mean {readings} seconds: write one of those"
            )
        seconds = _read(text) if len(text) < 64 else math.nan
    if not 0 <= seconds < _LONGEST:
        wanted = "a time from 0 on, in seconds, MM:SS or H:MM:SS.mmm"
        raise RowError(Reason.BAD_SPAN, f"{name} is {str(value)[:40]!r}; it must be {wanted}")
    return abs(float(seconds))  # without abs, -0.0 and 0.0 would make two spans


def _read(text: str) -> float:
    if match := _SECONDS.fullmatch(text):
        return float(match[1].replace(",", "."))
    if match := _CLOCK.fullmatch(text):
        hours, minutes, seconds, fraction = match.groups()
        if hours is not None and int(minutes) > 59:
            return math.nan
        # Parsed as one decimal number, so that 1:20.880 and 80.88 are the same float and the same span.
        return float(f"{int(hours or 0) * 3600 + int(minutes) * 60 + int(seconds)}.{fraction or 0}")
    if _GROUPED.fullmatch(text):
        *whole, fraction = re.split("[.,]", text)
        return float(f"{''.join(whole)}.{fraction}")
    return math.nan
