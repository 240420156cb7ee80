"""What some rows of a table show against the way that their times would be read.

A doubt names the column, and the flags that settle it either way.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import compress, pairwise
from typing import Any, NamedTuple

from prep.manifest.cells import is_blank, listed, look_up, needs, opened, paths, plain
from prep.manifest.entries import ROWS_CHECKED, Cells, Entry, RowError, Rows
from prep.manifest.layouts import ROLES, Layout, find_column, says
from prep.manifest.times import as_pairs, parse_time
from prep.media.files import MEDIA_SUFFIXES, STILLS, is_video_name, suffix
from prep.values import VIDEO_SUFFIXES

_TWINS = re.compile(r"(\w*)(?:[sb]|in)(\w*) \1(?:e|out)\2|(f|frame)\d \3\d")  # two plain names, as `sf ef`
_CLOCK = re.compile(r"(\d+:)+\d\d([.,;]\d+)?|PT\d[\d.HMS]+|(\d+[HM])+[\d.]+S", re.IGNORECASE)  # timecodes too
_UNFILLED: Any = (None, "", 0, -1, "0", "0.0", "-1", "-1.0", "-", "NA", "N/A", "nan", "NaN", "null", [])
_SHORTEST_IN_FRAMES = 8  # of a usual clip. Shorter spans are seconds
_MOST_COLUMNS = 1000  # that are watched; each row may have keys of its own
_BRIEFEST = 4  # seconds of a video whose clips would not all lie in its first one

Measure = Callable[[list[Entry]], list[float | None]]  # the lengths of those of their videos that are at hand


class _Span(NamedTuple):
    entry: Entry
    start: float
    end: float


def watched(rows: Rows, media: str, check: Callable[[list[Cells]], None]) -> Rows:
    """The same rows. After the last, some from all over are checked, with each first to fill a column."""
    spread, fillers, step, number = list[Cells](), list[Cells](), 1, 0
    known, has_video = set[str](), False
    unfilled: Cells = {}  # the columns that no row has filled, each with its latest cell
    for number, (place, row) in enumerate(rows):
        if type(row) is dict:
            if not number % step:
                spread.append(dict(row))
                spread, step = (spread, step) if len(spread) < 2 * ROWS_CHECKED else (spread[::2], 2 * step)
            name = None if has_video else row.get(media)
            if type(name) is str and name[name.rfind(".") :].lower() in VIDEO_SUFFIXES:
                known, has_video = set(), True  # what stills have filled says nothing of videos
            if not (known.issuperset(row) and unfilled.items() <= row.items()):
                new = {one: row[one] for one in row if one in unfilled or one not in known}
                if number >= ROWS_CHECKED > len(fillers) and any(x not in _UNFILLED for x in new.values()):
                    fillers.append(dict(row))
                if len(known) < _MOST_COLUMNS:
                    unfilled = {one: cell for one, cell in (unfilled | new).items() if cell in _UNFILLED}
                    known.update(row)
        yield place, row
    if number >= ROWS_CHECKED:
        check(spread + fillers)


def about_times(
    name: str, layout: Layout, entries: list[Entry], named: Collection[str], measure: Measure
) -> str | None:
    files = [entry.member.name if entry.member else entry.source for entry in entries]
    kinds = {suffix(file) in STILLS for file in files if suffix(file) in MEDIA_SUFFIXES}
    is_video = is_video_name if layout.holds == "stills" else lambda file: suffix(file) not in STILLS
    entries = list(compress(entries, map(is_video, files)))
    if layout.whole or kinds == {True}:
        return None
    begun = [entry for entry in entries if not is_blank(entry.start)]
    timed = [entry for entry in begun if layout.end == "" or not is_blank(entry.end)]
    if unused := _columns_of_times(layout, entries, timed, measure):
        return (
            f"{name} has times in {listed(unused)}, which would not be used: name them with --start-column "
            "and --end-column, --duration-column or --span-column, or pass --whole to take whole files"
        )
    if begun and not (timed or layout.end or layout.duration or layout.span):
        return (
            f"{name} has a start in {layout.start or 'start'!r}, and no end: name one with --end-column, or "
            "give the clips' length with --duration-column NAME or SECONDS. --end-column '' runs each to the "
            "end of its video, and --whole takes whole files"
        )
    spans = [_Span(entry, *span) for entry in timed if (span := as_span([entry.start, entry.end]))]
    is_cut = all(re.search(rf"[_-]0*{a:.0f}(\.0+)?[_-]0*{b:.0f}(?!\d)", one.source) for one, a, b in spans)
    # So may be a file of its own for each row, with a link to the video that it came from.
    has_links = layout.name == "table" and layout.span and layout.url and kinds
    is_cut |= bool(has_links and len({entry.source for entry in entries}) == len(spans))
    if spans and is_cut and not ({"start", "span"} & set(named) or layout.clips):
        flag = f"--span-column {layout.span!r}" if layout.span else f"--start-column {layout.start!r}"
        file = spans[0].entry.source
        return f"{name}: {file} may be cut to its times already: pass --whole if it is, or else {flag}"
    # Ego4D counts from the start of a clip and from that of its video.
    other = find_column("video_start_sec", tuple(spans[0].entry.extra or ())) if spans else None
    is_guess = layout.name == "table" and "start" not in named
    if other and is_guess and _times(spans, other) != [span.start for span in spans]:
        return f"{name} has starts in {layout.start!r} and {other!r}: pass --start-column and --end-column"
    if not spans or layout.time_rate:
        return None
    return _about_units(name, layout, spans, len(entries), measure)


def _about_units(name: str, layout: Layout, spans: list[_Span], count: int, measure: Measure) -> str | None:
    """The videos' lengths, in the table or in their files, tell seconds from frames and fractions."""
    first, used = spans[0].entry, [layout.span or layout.start or "start", layout.end, layout.duration]
    rate, total, other = (
        find_column(one, tuple(first.extra or ())) for one in ("@rate", "@length", "@start")
    )
    column = next((one for one in used if one and says(one, "other_unit")), None)
    advice = (
        f"say how many make a second with --time-rate {rate or 'N'} (1000 for milliseconds, 1 for seconds), "
        "or pass --whole to take whole files"
    )
    if column:
        return f"{name}: column {column!r} is not in seconds: {advice}"
    if any(start % 1 or end % 1 for _, start, end in spans):
        return _about_fractions(name, layout, spans, measure) if _most(len(spans), count) else None
    whole, stated = f"{name}: the whole numbers in {used[0]!r}", _times(spans, total)
    beside = [(span.start, time) for span, time in zip(spans, _times(spans, other), strict=True) if time]
    if ":" in str(first.start) or says(used[0] or "", "seconds"):
        rate = None
    elif layout.name == "table" and beside and all(start > 5 * time for start, time in beside):
        return f"{whole} are far above those in {other!r}: {advice}"
    are_long = _most(sum(end - start >= _SHORTEST_IN_FRAMES for _, start, end in spans), len(spans))
    if not (any(stated) or rate or are_long):
        return None
    lengths = stated if any(stated) else measure([span.entry for span in spans])
    known = [(*span, length) for span, length in zip(spans, lengths, strict=True) if length]
    outside = [one for one in known if one[2] > 1.1 * one[3] + 1]
    if any(stated):  # which may also be the clip's
        misfits = sum(abs(end - start - length) > 1 for _, start, end, length in outside)
        return (
            f"{whole} do not fit into {total!r} as seconds: {advice}" if _most(misfits, len(known)) else None
        )
    if rate:
        # As frames, seconds would make clips of a blink, and all near the starts of their videos.
        blink = (_times(spans, rate)[0] or 0) / 2
        are_brief = _most(sum(end - start < blink for _, start, end in spans), len(spans))
        fit = 10 * len(outside) <= len(known) and (are_brief or any(2 * one[2] > one[3] for one in known))
        return None if fit else f"{whole} stand beside {rate!r}, and may not be seconds: {advice}"
    if len(outside) < 2 or not _most(len(outside), len(known) + count - len(spans)):
        return None
    entry, _, end, length = outside[0]
    return f"{whole} lie past their videos, as {end:.0f} does in {length:.1f} s of {entry.source}: {advice}"


def _about_fractions(name: str, layout: Layout, spans: list[_Span], measure: Measure) -> str | None:
    count = len({span[1:] for span in spans})
    if count < 2 or sum(span.end > 1 for span in spans) > len(spans) // 10:
        return None
    total = find_column("@length|length", tuple(spans[0].entry.extra or ()))
    lengths = list(filter(None, _times(spans, total) if total else measure([span.entry for span in spans])))
    if not (_most(sum(length >= _BRIEFEST for length in lengths), len(lengths)) if lengths else count >= 10):
        return None
    return (
        f"{name}: the times in {layout.span or layout.end or layout.duration!r} may be fractions of their "
        f"videos: {'' if total else 'add their lengths as a column `duration` and '}pass --time-rate "
        f"1/{total or 'duration'} if they are, --time-rate 1 if they are seconds, or --whole for whole files"
    )


def _columns_of_times(
    layout: Layout, entries: list[Entry], timed: list[Entry], measure: Measure
) -> list[str]:
    """Those of the rows without a span that have no role, and that the rows with one do not fill."""
    taken = {column for one in timed for column, cell in (one.extra or {}).items() if cell not in _UNFILLED}
    used = [*layout.caption, *(getattr(layout, role) or "" for role in ROLES)]
    captions = Counter(id(entry.extra) for entry in entries)
    rest = (one for one in entries if not timed or (is_blank(one.start) and is_blank(one.end)))
    bare = [(entry, entry.extra) for entry in rest if entry.extra]
    found, numbers = [], {}
    for path in dict.fromkeys(path for _, row in bare for path in paths(row)):
        if {path, path.partition(".")[0]} & taken or path in used + needs(used) or says(path, "no_moment"):
            continue
        cells = [opened(look_up(row, path)) for _, row in bare]
        # Objects in a list of their own describe something else, unless there is one for each caption.
        sizes = ((cell, captions[id(row)]) for cell, (_, row) in zip(cells, bare, strict=True))
        outer = (opened(look_up(row, path.rpartition(".")[0])) for _, row in bare)
        if any(isinstance(one, list) for one in outer) and any(
            type(a) is not list or len(a) != n for a, n in sizes
        ):
            continue
        filled = [cell for cell in cells if not is_blank(cell)]
        times = [item for cell in filled for item in (cell if isinstance(cell, list) else [cell])]
        pairs = [pair for cell in filled if cell not in _UNFILLED for pair in as_pairs(cell) or []]
        are_times = _most(sum(as_time(time) is not None for time in times), len(times))
        has_form = (times and all(_CLOCK.fullmatch(str(one)) for one in times)) or (pairs and _rise(pairs))
        if (are_times and says(path, "time")) or (has_form and not says(path, "no_time")):
            found.append(path)
        elif any(as_time(cell) for cell in filled) or not set(map(str, filled)) - {"0", "0.0"}:
            numbers[path] = cells
    twins = [two for two in pairwise(numbers) if _TWINS.fullmatch(" ".join(map(plain, two)))]
    others = pairwise(path for path in numbers if not says(path, "no_time") and path != "1")  # pandas's index
    for two in [] if found else [*twins, *others]:
        rows = zip((entry for entry, _ in bare), *map(numbers.__getitem__, two), strict=True)
        pairs = [
            (one, [a, b]) for one, a, b in rows if not all(x in _UNFILLED or is_blank(x) for x in (a, b))
        ]
        spans = [_Span(entry, *span) for entry, pair in pairs if (span := as_span(pair))]
        if _rise(pair for _, pair in pairs) and (two in twins or _are_spans(spans, two, measure)):
            return list(two)
    return found


def _are_spans(spans: list[_Span], columns: tuple[str, str], measure: Measure) -> bool:
    """Whether two columns whose numbers rise hold a start and an end, whatever they are called."""
    entries, starts, ends = zip(*spans, strict=True)
    videos = [entry.source for entry in entries]
    # A video has one size and one score, but many spans.
    if min(len(set(zip(videos, each, strict=True))) for each in (starts, ends)) > len(set(videos)):
        return True
    if any(says(column, "amount") for column in columns):
        return False
    # Unrelated numbers whose ranges overlap would not rise in row after row.
    if len(set(starts)) > 3 and max(starts) >= min(ends):
        return True
    # Where the rows cannot tell, what would fit into its video may be a span. Scores have more decimals.
    if any(round(time, 3) != time for time in (*starts, *ends)):
        return False
    fits = [
        end <= 1.1 * length + 1 for end, length in zip(ends, measure(list(entries)), strict=True) if length
    ]
    return all(fits) if fits else len(set(videos)) < 4


def _rise(pairs: Iterable[Any]) -> bool:
    spans = list(map(as_span, pairs))
    return sum(map(bool, spans)) > 0.9 * len(spans)


def _most(part: int, whole: int) -> bool:
    return 2 * part > whole


def _times(spans: list[_Span], column: str | None) -> list[float | None]:
    return [as_time((span.entry.extra or {}).get(column or "")) for span in spans]


def as_span(pair: Any) -> tuple[float, float] | None:
    start, end = map(as_time, pair) if isinstance(pair, list) and len(pair) == 2 else (None, None)
    return (start, end) if start is not None and end is not None and start < end else None


def as_time(cell: Any) -> float | None:
    with suppress(RowError):
        return parse_time(cell, "", decimal_comma=True)
    return None
