"""What some rows of a table show against the way that their times would be read.

A doubt names the column, and the flags that settle it either way.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import compress, pairwise
from typing import Any, NamedTuple

from prep.manifest.cells import is_blank, listed, look_up, needs, opened, paths
from prep.manifest.entries import ROWS_CHECKED, Cells, Entry, Rows
from prep.manifest.layouts import ROLES, Layout, find_column, says
from prep.manifest.options import as_several
from prep.manifest.times import as_pairs, as_span, as_time
from prep.media.files import MEDIA_SUFFIXES, STILLS, is_video_name, suffix
from prep.values import VIDEO_SUFFIXES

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
    if unused := _unused_times(layout, entries, timed, measure):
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
    if not spans or layout.time_rate:
        return None
    # Frames may stand beside seconds, and Ego4D counts from the start of a clip and from that of its video.
    other = find_column("@start|video_start_sec", tuple(spans[0].entry.extra or ()))
    differ = any(time not in (None, one.start) for one, time in zip(spans, _times(spans, other), strict=True))
    is_guess = layout.name == "table" and "start" not in named
    if differ and is_guess and (other == "video_start_sec" or "." not in (layout.start or ".")):
        advice = "choose with --start-column and --end-column, or give their unit with --time-rate"
        return f"{name} has starts in {layout.start!r} and {other!r}: {advice}"
    return _about_units(name, layout, spans, len(entries), measure)


def _about_units(name: str, layout: Layout, spans: list[_Span], count: int, measure: Measure) -> str | None:
    """The videos' lengths, in the table or in their files, tell seconds from frames and fractions."""
    first, columns = spans[0].entry, tuple(spans[0].entry.extra or ())
    used = [column for column in (layout.span, layout.start, layout.end, layout.duration) if column]
    are_whole = not any(start % 1 or end % 1 for _, start, end in spans)
    is_plain = are_whole and ":" not in str(first.start) and not any(says(one, "seconds") for one in used)
    rate = find_column("@rate", columns) if is_plain else None
    total = find_column("@length" if are_whole else "@length|length", columns)
    are_tiny = len({span[1:] for span in spans}) > 1 and _most((span.end <= 1 for span in spans), 0.89)
    are_long = are_whole and _most(end - start >= _SHORTEST_IN_FRAMES for _, start, end in spans)
    if not (is_stated := any(lengths := _times(spans, total))) and (rate or are_long or are_tiny):
        lengths = measure([span.entry for span in spans])
    known = [(start, end, length) for (_, start, end), length in zip(spans, lengths, strict=True) if length]
    # A length in the table may also be the clip's.
    past = [(b, n) for a, b, n in known if b > 1.1 * n + 1 and not (is_stated and abs(b - a - n) <= 1)]
    are_long_videos = _most(length >= _BRIEFEST for *_, length in known) if known else len(spans) > 9
    if column := next((one for one in used if says(one, "other_unit")), None):
        sign = f"column {column!r} is not in seconds"
    elif are_whole and len(past) > (not is_stated) and 2 * len(past) > len(known) + count - len(spans):
        (end, length), source = past[0], repr(total) if is_stated else "its video"
        sign = f"most times lie outside their videos, as {end:.0f} is past the {length:.1f} s of {source}"
    elif rate and not is_stated:
        # As frames, seconds would make clips of a blink, and all near the starts of their videos.
        are_brief = _most(2 * (end - start) < (_times(spans[:1], rate)[0] or 0) for _, start, end in spans)
        if 10 * len(past) <= len(known) and (are_brief or any(2 * end > n for _, end, n in known)):
            return None
        sign = f"its whole numbers stand beside {rate!r}, and may not be seconds"
    elif are_tiny and are_long_videos and 2 * len(spans) > count:
        sign = f"{listed(used[-1:])} may be in fractions of the videos, whose lengths must then be a column"
        rate = f"1/{total or 'duration'}"
    else:
        return None
    return (
        f"{name}: {sign}: say how many make a second with --time-rate {rate or 'N'} (1000 for milliseconds, "
        "1 for seconds), or pass --whole to take whole files"
    )


def _unused_times(layout: Layout, entries: list[Entry], timed: list[Entry], measure: Measure) -> list[str]:
    """Columns of the rows without a span that have no role, and that the rows with one do not fill."""
    taken = {column for one in timed for column, cell in (one.extra or {}).items() if cell not in _UNFILLED}
    used = [*layout.caption, *(getattr(layout, role) or "" for role in ROLES)]
    captions = Counter(id(entry.extra) for entry in entries)
    bare = [one for one in entries if not timed or (is_blank(one.start) and is_blank(one.end))]
    found, numbers = [], {}
    for path in dict.fromkeys(path for one in bare for path in paths(one.extra or {})):
        if {path, path.partition(".")[0]} & taken or path in used + needs(used) or says(path, "no_moment"):
            continue
        # Objects in a list of their own describe something else, unless there is one for each caption.
        outer = ((opened(look_up(one.extra, path.rpartition(".")[0])), id(one.extra)) for one in bare)
        if any(isinstance(items, list) and len(items) != captions[row] for items, row in outer):
            continue
        cells = [None if is_blank(cell := opened(look_up(one.extra, path))) else cell for one in bare]
        times = [one for cell in cells for one in as_several(cell)]
        pairs = (as_span(pair) for cell in cells if cell not in _UNFILLED for pair in as_pairs(cell) or [])
        has_form = _most((_CLOCK.fullmatch(str(one)) for one in times), 0.9) or _most(pairs, 0.9)
        are_times = _most(as_time(time) is not None for time in times)
        if (are_times and says(path, "time")) or (has_form and not says(path, "no_time")):
            found.append(path)
        elif are_times and not says(path, "no_time") and path != "1":  # which is pandas's index
            numbers[path] = cells
    twos = (two for two in pairwise(numbers) if _are_spans(bare, {one: numbers[one] for one in two}, measure))
    return found or list(next(twos, ()))


def _are_spans(entries: list[Entry], columns: dict[str, list[Any]], measure: Measure) -> bool:
    """Whether two columns of numbers hold a start and an end, whatever they are called."""
    rows = zip(entries, *columns.values(), strict=True)
    pairs = [(entry, as_span(two)) for entry, *two in rows if not all(one in _UNFILLED for one in two)]
    if not _most((span for _, span in pairs), 0.9):
        return False
    own, starts, ends = zip(*((entry, *span) for entry, span in pairs if span), strict=True)
    videos = [entry.source for entry in own]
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
    fits = [end <= 1.1 * length + 1 for end, length in zip(ends, measure(list(own)), strict=True) if length]
    return all(fits) if fits else len(set(videos)) < 4


def _most(signs: Iterable[Any], share: float = 0.5) -> bool:
    found = list(map(bool, signs))
    return sum(found) > share * len(found)


def _times(spans: list[_Span], column: str | None) -> list[float | None]:
    return [as_time((span.entry.extra or {}).get(column or "")) for span in spans]
