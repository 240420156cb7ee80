"""What a table's first rows show against the way that it would be read.

A doubt names the column, and the flags that settle it either way.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from prep.errors import UsageError
from prep.manifest.cells import is_blank, listed, look_up, needs, opened, paths, plain, words
from prep.manifest.entries import Cells, Embedded, Entry, RowError, Rows, Table
from prep.manifest.layouts import ROLES, Layout, find_column
from prep.manifest.locating import MediaRoot
from prep.manifest.rows import Record
from prep.manifest.times import as_pairs, parse_time
from prep.media.files import MEDIA_SUFFIXES, STILLS, is_video_name, suffix
from prep.media.lengths import stated_lengths
from prep.media.locations import is_url

# These match the words of a column's name.
_DERIVED = re.compile(r"\b(mask|thumb|depth|segmentation|poster|preview|cover|control|condition|pose|refer)")
_EDGE = re.compile(r"\b(start|begin|beginning|end|stop|onset|offset)(s|time|frame|sec|ms)?\b")
_MOMENT = re.compile(
    r"timestamp|timecode|(first|last) frame|^(from|to)\b|\b(from|to)$"
    r"|(\btimes?|^(t\d?|ts|st|e[dt]|in|out|sec|second))( s| secs?| seconds| ms)?$"
)
_NO_SPAN = re.compile(
    r"(\bid\b|number|ids|idx|index|indices|size|shape|resolution|\bdims?|score|label|class|\bratio|box)"
    r"|\b(hw|wh|res|width|height|aspect|age|year|season|tag|like|view|count|categor\w+)s?\b"
)
_TWINS = re.compile(r"(\w*)(?:[sb]|in)(\w*) \1(?:e|out)\2|(f|frame)\d \3\d")  # two plain names, as `sf ef`
_AMOUNT = re.compile(r"\b(n|num|min|max|mean|avg|fps|word|char|token)s?\b|rate")
_LENGTH = re.compile(r"\b(dur|len|run ?time|total|creat|upload|publish|date|modif|updat|process|infer|elaps)")
_UNITS = re.compile(
    r"(\b|start|end|time)(frames?|ms|msecs?|milli\w*|us|micro\w*|min|minutes|chunks?|idx|index)\b"
)
_CLOCK = re.compile(r"(\d+:)+\d\d([.,;]\d+)?|PT\d[\d.HMS]+|(\d+[HM])+[\d.]+S", re.IGNORECASE)  # timecodes too
_RATE, _TOTAL = "fps|frame_rate|video_fps", "duration|video_duration|seconds"
_MOST_LATE_COLUMNS = 32
_SHORTEST_IN_FRAMES = 8  # of a usual clip. Shorter spans are seconds
_VIDEOS_OPENED = 8
_BRIEFEST = 4  # seconds of a video whose clips would not all lie in its first one


def kind_of_media(layout: Layout, roles: Cells, is_keyed: bool) -> str:
    """What an id stands for, going by the name of its column."""
    media = "" if is_keyed and roles["media"] == "video_id" else plain(roles["media"])
    if layout.style == "interleaved" or "|" in roles["media"]:
        return layout.holds
    if media.startswith(("image", "img")):
        return "stills"
    is_video = media.startswith(("video", "youtube", "clip")) or plain(roles["url"] or "") == "videourl"
    return "videos" if is_video else layout.holds


def refuse_thumbnails(table: Table, media: str, name: str) -> None:
    """Pictures beside the names of videos may be their thumbnails, or frames that were taken to train on."""
    named = find_column("@file|@id|id|@url", tuple(column for column in table.columns if column != media))
    for row in table.first_rows() if named else []:
        cell, other = row.get(media), row.get(named or "")
        if isinstance(cell, Embedded) and suffix(cell.media.name) in STILLS and is_video_name(str(other)):
            raise UsageError(
                f"{name} has pictures in {media!r} and names of videos in {named!r}: "
                "say which to take with --media-column"
            )


def best_media(
    name: str, layout: Layout, usual: str | None, rows: list[Cells], root: MediaRoot
) -> tuple[str | None, str | None]:
    """A column that names existing files wins over one with a usual name. Gives it, and any doubt."""
    if layout.name != "table" or not rows:
        return usual, None
    holds = kind_of_media(layout, {"media": usual or "", "url": None}, False)

    def cells(column: str) -> list[str]:
        return ["" if is_blank(cell := row.get(column)) else str(cell).strip() for row in rows]

    def has_names(column: str) -> bool:
        return any(suffix(cell) in MEDIA_SUFFIXES and not is_url(cell) for cell in cells(column))

    def files(column: str) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for at, cell in enumerate(cells(column)):
            with suppress(RowError, UsageError):
                if cell and len(cell) < 1024 and "\0" not in cell and not is_url(cell):
                    entry = Entry("", cell, folder=name.rpartition("/")[0])
                    media, _ = root.locate(entry, layout.changed(holds=holds))
                    found |= {at: media} if media.member or root.has(media.location) else {}
        return found

    others = [
        column
        for column in rows[0]
        if column not in (usual, *layout.caption) and not _DERIVED.search(words(column))
        if any(isinstance(row[column], str) and not row[column].isdecimal() for row in rows)
    ]
    for column in others if usual and not find_column("@start|@span", tuple(rows[0])) else ():
        # `video_id` and `clip_id`: each caption would get the whole video.
        is_finer = find_column("@file|@id", (column,)) and len(set(cells(column))) > len(
            set(cells(usual or ""))
        )
        clips = files(column).values() if is_finer and not root.archives.streams else ()
        if any(is_video_name(clip.name) for clip in clips) and files(usual or ""):
            return usual, _two_columns(name, [usual or "", column])
    named = list(filter(has_names, others))
    is_id = usual is not None and not has_names(usual) and not any(map(is_url, cells(usual)))
    if not (others if is_id else named) or (usual and not is_id and is_url(root.location)):
        return usual, None
    own = files(usual) if usual else {}
    # What is in a `tar.gz` is not known yet, so there only a bare `id` gives way.
    if (own and not is_id) or (usual and root.archives.streams and plain(usual) != "id"):
        return usual, None
    kinds = {is_video_name(media.name) for media in own.values()} or {holds == "videos", holds != "stills"}
    rivals: dict[str, Any] = {}
    for column in named if own or not is_id else others:
        found = {at: media for at, media in files(column).items() if is_video_name(media.name) in kinds}
        if found.items() - own.items() and found not in rivals.values():
            rivals[column] = found
    return next(iter(rivals), usual), _two_columns(name, rivals) if len(rivals) > 1 else None


def _two_columns(name: str, columns: Collection[str]) -> str:
    return f"{name} names files that exist in each of {listed(columns)}: choose with --media-column"


def has_lengths(roles: Cells, rows: list[Cells]) -> bool:
    """Whether a duration beside a start is the clip's. A video's is longer, and the same in all its rows."""
    if not (roles["start"] and roles["duration"]) or roles["end"]:
        return False
    media, start, length = (roles[role] for role in ("media", "start", "duration"))
    seen = {(str(row.get(media)), _time(row.get(length)) or 0, _time(row.get(start)) or 0) for row in rows}
    is_repeated = len({one[0] for one in seen}) == len({one[:2] for one in seen}) < len(seen)
    return any(one[1] for one in seen) and not (is_repeated and all(one[1] > one[2] for one in seen))


def watched(name: str, table: Table, layout: Layout, first: list[Cells], named: Collection[str]) -> Rows:
    """The table's rows. One that is the first to fill a column for a video is checked as the first were."""
    videos = (row for row in first if not _is_still(layout, row))
    seen = {column for row in videos for column, cell in row.items() if not is_blank(cell)}
    checks = 0
    for place, row in table.rows():
        if isinstance(row, dict) and checks < _MOST_LATE_COLUMNS and not seen.issuperset(row):
            new = [column for column in row.keys() - seen if not is_blank(row[column])]
            if new and not _is_still(layout, row):
                seen.update(new)
                columns, checks = (*table.columns, *seen), checks + 1
                edges = {role: getattr(layout, role) for role in ("start", "end")}
                own = layout.changed(
                    **{role: one and find_column(one, columns) for role, one in edges.items()}
                )
                if doubt := about_times(name, own, [row, *first], named):
                    raise UsageError(doubt)
                if (own.start in new or own.end in new) and (rate := about_rate(name, own, [row])):
                    raise UsageError(rate[1])
        yield place, row


def _media_name(layout: Layout, row: Cells) -> str:
    cell = row.get(layout.media or "")
    return cell.media.name if isinstance(cell, Embedded) else str(cell)


def _is_still(layout: Layout, row: Cells) -> bool:
    extension = suffix(_media_name(layout, row))
    return extension in STILLS or (layout.holds == "stills" and not is_video_name(extension))


def about_times(name: str, layout: Layout, rows: list[Cells], named: Collection[str]) -> str | None:
    names = [_media_name(layout, row) for row in rows]
    are_stills = [suffix(one) in STILLS for one in names if suffix(one) in MEDIA_SUFFIXES]
    if layout.whole or not rows or (all(are_stills) if are_stills else layout.holds == "stills"):
        return None
    has_end = layout.end or layout.duration or layout.end == ""
    if not (layout.span or (layout.start and has_end)) and (unused := _columns_of_times(layout, rows)):
        return (
            f"{name} has times in {listed(unused)}, which would not be used: name them with --start-column "
            "and --end-column, --duration-column or --span-column, or pass --whole to take whole files"
        )
    if layout.start and not has_end and not all(is_blank(look_up(row, layout.start)) for row in rows):
        return (
            f"{name} has a start in {layout.start!r}, and no end: name one with --end-column, or give the "
            "clips' length with --duration-column NAME or SECONDS. --end-column '' runs each to the end of "
            "its video, and --whole takes whole files"
        )
    spans = [(row, one, *span) for row, one in zip(rows, names, strict=True) for span in _spans(layout, row)]
    is_cut = all(re.search(rf"[_-]0*{a:.0f}(\.0+)?[_-]0*{b:.0f}(?!\d)", one) for _, one, a, b in spans)
    # So may be a file of its own for each row, with a link to the video that it came from.
    has_links = layout.name == "table" and layout.span and layout.url and are_stills
    is_cut |= bool(has_links and len(set(names)) == len(spans))
    if spans and is_cut and not ({"start", "span"} & set(named) or layout.clips):
        flag = f"--span-column {layout.span!r}" if layout.span else f"--start-column {layout.start!r}"
        return f"{name}: {spans[0][1]} may be cut to its times already: pass --whole if it is, or else {flag}"
    return None if layout.time_rate else _about_units(name, layout, spans, tuple(rows[0]))


def _about_units(name: str, layout: Layout, spans: list[Any], columns: tuple[str, ...]) -> str | None:
    used = [column for column in (layout.span, layout.start, layout.end, layout.duration) if column]
    advice = _rate_advice(find_column(_RATE, columns) or "N")
    if column := next((column for column in used if _UNITS.search(words(column))), None):
        return f"{name}: column {column!r} is not in seconds: {advice}"
    if not _may_be_frames(layout, spans):
        return None
    others = tuple(column for column in columns if column not in used)
    if layout.name == "table" and (other := find_column("@start", others)):
        times = [(start, time) for row, _, start, _ in spans if (time := _time(row.get(other)))]
        if times and all(start > 5 * time for start, time in times):
            return f"{name}: the numbers in {used[0]!r} are far above those in {other!r}: {advice}"
    # A duration settles it when they fit into it, or are as long as it.
    total = find_column(_TOTAL, columns)
    lengths = [
        (length, start, end) for row, _, start, end in spans if (length := _time(row.get(total or "")))
    ]
    fits = [end <= 1.1 * length + 1 or abs(end - start - length) <= 1 for length, start, end in lengths]
    if 2 * sum(fits) < len(fits):
        return f"{name}: the whole numbers in {used[0]!r} do not fit into {total!r} as seconds: {advice}"
    return None


def _may_be_frames(layout: Layout, spans: list[Any]) -> bool:
    column = layout.span or layout.start or layout.end or ""
    if not spans or any(time % 1 for *_, start, end in spans for time in (start, end)):
        return False
    return not (":" in str(spans[0][0].get(column)) or re.search(r"\b(s|sec\w*)$", words(column)))


def about_rate(name: str, layout: Layout, rows: list[Cells]) -> tuple[float, str] | None:
    """Whole numbers beside a frame rate, with no duration to compare them with. Gives the rate too."""
    spans = [(row, *span) for row in rows if not _is_still(layout, row) for span in _spans(layout, row)]
    if layout.time_rate or not _may_be_frames(layout, spans):
        return None
    rate, total = (find_column(names, tuple(spans[0][0])) for names in (_RATE, _TOTAL))
    if not rate or any(_time(row.get(total or "")) for row in rows):
        return None
    return _time(spans[0][0][rate]) or 0, (
        f"{name}: the whole numbers in {layout.span or layout.start!r} stand beside {rate!r}, and may not be "
        f"seconds: {_rate_advice(rate)}"
    )


def _rate_advice(rate: str) -> str:
    return (
        f"say how many make a second with --time-rate {rate} (1000 for milliseconds, 1 for seconds), "
        "or pass --whole to take whole files"
    )


def about_lengths(
    name: str, layout: Layout, records: Sequence[Record], rate_doubt: tuple[float, str] | None
) -> str | None:
    """The videos' lengths tell seconds from frames, milliseconds and fractions where the table does not."""
    spans = [(one.media.location, one.start or 0, one.end) for one in records if one.end]
    are_whole = not any(start % 1 or end % 1 for _, start, end in spans)
    if rate_doubt:
        # As frames, seconds would make clips of a blink, and all near the starts of their videos.
        lengths, (rate, doubt) = _real_lengths(spans), rate_doubt
        known = [(end, lengths[file]) for file, _, end in spans if file in lengths]
        are_brief = 2 * sum(end - start < rate / 2 for _, start, end in spans) > len(spans)
        fit = [end / length for end, length in known if end <= 1.1 * length + 1]
        return None if len(fit) >= 0.9 * len(known) and (are_brief or max(fit, default=0) > 0.5) else doubt
    if 2 * len(spans) <= len(records):
        return None
    if not are_whole:
        return _about_fractions(name, layout, spans, [json.loads(one.extra) for one in records])
    if 2 * sum(end - start >= _SHORTEST_IN_FRAMES for _, start, end in spans) <= len(spans):
        return None
    lengths = _real_lengths(spans)
    ends = [(file, end) for file, _, end in spans if file in lengths]
    outside = [(file, end) for file, end in ends if end > 1.5 * lengths[file] + 1]
    if len(outside) < 2 or 2 * len(outside) <= len(ends) + len(records) - len(spans):
        return None
    file, end = outside[0]
    return (
        f"most of the first times in {name} lie outside their videos, as {end:.0f} does in the "
        f"{lengths[file]:.1f} s of {file}: {_rate_advice('N')}"
    )


def _about_fractions(name: str, layout: Layout, spans: list[Any], rows: list[Cells]) -> str | None:
    count = len({(start, end) for _, start, end in spans})
    if count < 2 or sum(end > 1 for *_, end in spans) > len(spans) // 10:
        return None
    total = find_column(f"{_TOTAL}|length|video_length", tuple(rows[0]))
    lengths = [length for row in rows if (length := _time(row.get(total or "")))] or _real_lengths(
        spans
    ).values()
    if 2 * sum(length >= _BRIEFEST for length in lengths) <= len(lengths) if lengths else count < 10:
        return None
    return (
        f"{name}: the times in {layout.span or layout.end or layout.duration!r} may be fractions of their "
        f"videos: {'' if total else 'add their lengths as a column `duration` and '}pass --time-rate "
        f"1/{total or 'duration'} if they are, --time-rate 1 if they are seconds, or --whole for whole files"
    )


def _real_lengths(spans: list[Any]) -> dict[str, float]:
    files = list(filter(os.path.isfile, dict.fromkeys(file for file, *_ in spans if is_video_name(file))))
    return stated_lengths(files[:_VIDEOS_OPENED]) if files else {}


def timed_field(cells: Cells, captions: int) -> str | None:
    """One that has a span for each of a sample's captions."""
    lists = (name for name, cell in cells.items() if isinstance(cell, list) and len(cell) == captions > 1)
    return next(
        (one for one in lists if all(map(as_span, cells[one])) and not _NO_SPAN.search(words(one))), None
    )


def _columns_of_times(layout: Layout, rows: list[Cells]) -> list[str]:
    """Those that have no role, and are not in a list that the captions are not in."""
    used = [*layout.caption, *(getattr(layout, role) or "" for role in ROLES)]
    found = []
    for path in dict.fromkeys(path for row in rows for path in paths(row)):
        steps, called = path.split("."), words(re.sub(r"\W+", " ", path.rpartition(".")[2]))
        above = [".".join(steps[:count]) for count in range(1, len(steps))]
        lists = [one for one in above if any(isinstance(opened(look_up(row, one)), list) for row in rows)]
        is_apart = lists and not any(one.rpartition(".")[0] == lists[-1] for one in layout.caption)
        twos = ([look_up(row, one) for one in (path, *layout.caption[:1])] for row in rows)
        is_beside = all(type(a[-1]) is type(a[0]) is list and len(a[-1]) == len(a[0]) for a in twos)
        if path in used or path in needs(used) or (is_apart and not is_beside) or _LENGTH.search(called):
            continue
        cells = [cell for row in rows if not is_blank(cell := opened(look_up(row, path)))]
        times = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
        pairs = [pair for cell in cells for pair in as_pairs(cell) or []]
        are_times = 2 * sum(_time(time) is not None for time in times) > len(times)
        is_clock = (
            times and all(_CLOCK.fullmatch(str(time)) for time in times) and not _NO_SPAN.search(called)
        )
        is_named = _EDGE.search(called) or _MOMENT.search(called)
        are_pairs = pairs and all(map(as_span, pairs)) and not _NO_SPAN.search(called)
        if is_clock or (is_named and are_times) or are_pairs:
            found.append(path)
    free = [column for column in rows[0] if column not in used]
    twins = [pair for pair in pairwise(free) if _TWINS.fullmatch(" ".join(map(plain, pair)))]
    others = pairwise(column for column in free if not _NO_SPAN.search(words(column)))
    return found or next(
        (list(two) for two in [*twins, *others] if _rise(layout, rows, two, two in twins)), []
    )


def _rise(layout: Layout, rows: list[Cells], columns: tuple[str, str], are_twins: bool) -> bool:
    """Whether two columns hold a start and an end, whatever they are called."""
    filled = [row for row in rows if not all(is_blank(row.get(one)) for one in columns)]
    pairs = [(_media_name(layout, row), as_span([row.get(one) for one in columns])) for row in filled]
    spans = [(media, *span) for media, span in pairs if span]
    if len(spans) <= 0.9 * len(filled):
        return False
    videos, starts, ends = zip(*spans, strict=True)
    # A video has one size and one score, but many spans.
    differ = min(len(set(zip(videos, each, strict=True))) for each in (starts, ends)) > len(set(videos))
    # Unrelated numbers whose ranges overlap would not rise in row after row.
    are_amounts = any(_AMOUNT.search(one) or _LENGTH.search(one) for one in map(words, columns))
    return are_twins or differ or (not are_amounts and len(set(starts)) > 3 and max(starts) >= min(ends))


def _spans(layout: Layout, row: Cells) -> list[tuple[float, float]]:
    start, end, span = (opened(look_up(row, role or "")) for role in (layout.start, layout.end, layout.span))
    pairs = as_pairs(span) if layout.span else [[start, end]]
    if isinstance(start, list) and isinstance(end, list):
        pairs = list(map(list, zip(start, end, strict=False)))
    return list(filter(None, map(as_span, pairs or [])))


def as_span(pair: Any) -> tuple[float, float] | None:
    start, end = map(_time, pair) if isinstance(pair, list) and len(pair) == 2 else (None, None)
    return (start, end) if start is not None and end is not None and start < end else None


def _time(cell: Any) -> float | None:
    with suppress(RowError):
        return parse_time(cell, "", decimal_comma=True)
    return None
