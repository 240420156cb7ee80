"""Fitting a layout to a table: which of the table's own columns has each role."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

from prep.errors import UsageError
from prep.manifest import evidence
from prep.manifest.cells import ABSENT, Captions, as_list, key_of, listed, look_up, needs, opened, paths
from prep.manifest.class_names import about_codes, label_column
from prep.manifest.entries import ROWS_CHECKED, Cells, Entry, Reader, RowError, Rows, Table
from prep.manifest.layouts import ROLES, TIMES, Choice, Layout, find_column, shipped
from prep.manifest.locating import MediaRoot
from prep.manifest.media_column import kind_of_media, locate, media_columns, refuse_thumbnails
from prep.manifest.tabular import Entries
from prep.manifest.times import as_pairs, as_span, as_time, positive


def fit_layout(table: Table, name: str, choice: Choice, root: MediaRoot) -> Reader:
    """Raises a UsageError that says which column is lacking."""
    if table.embedded and not choice.options.media_column:
        refuse_thumbnails(table, table.embedded, name)
        choice = Choice(choice.options.replace(media_column=table.embedded))
    named = choice.named
    table, first = _with_late_columns(table, [getattr(choice.general, one) for one in named & {*TIMES}])
    own = table.layout or choice.match(table.columns, first) or choice.general
    layout = _completed(own, table, first, named)
    if choice.options.uncaptioned and "caption" not in named:
        layout = layout.changed(caption=tuple(one for one in layout.caption if _found(one, table, first)))
    before = layout
    table, first, layout = _entering_lists(table, first, layout)
    first = [dict.fromkeys(table.columns) | row for row in first]

    roles = {role: _found(getattr(layout, role), table, first) for role in ROLES}
    roles |= {role: text for role in ("duration", "time_rate") if positive(text := getattr(layout, role))}
    is_guess = "media" not in named and layout.style == "text" and layout.name == "table" and bool(first)
    rivals = partial(media_columns, name, layout, roles["media"], root=root)
    best = rivals(first) if is_guess else []
    roles["media"] = best[0] if best else roles["media"]
    _require(name, table, first, layout, roles, choice)
    if own.name == "table" or own.span is None:
        roles |= {role: None for role in _unlike_their_names(roles, first) if role not in named}
    if layout.style == "dialogue" and "media" not in named:
        roles["media"] = layout.media  # the rows of one file may each use another of its names
    media = "" if table.keyed and roles["media"] == "video_id" else str(roles["media"])
    layout = layout.changed(holds=kind_of_media(layout, media, roles["url"]))
    fitted = layout.changed(**{role: roles[role] for role in ROLES if getattr(layout, role)})

    # JSON rows can differ in their keys: `start` may first appear a million rows down.
    later = ["url", "split", *([] if fitted.span or fitted.duration else ["start", "end"])]
    each_row = fitted.changed(**{role: getattr(layout, role) for role in later})

    def entries_of(rows: list[Cells]) -> list[Entry]:
        copies = ((name, dict(row)) for row in rows)
        return list(
            islice(Entries(replace(table, rows=lambda: copies), each_row, first)(), 10 * ROWS_CHECKED)
        )

    def measure(entries: list[Entry]) -> list[float | None]:
        return choice.lengths.of((media := locate(one, fitted, root)) and media.location for one in entries)

    def check(rows: list[Cells]) -> None:
        if (
            len(found := {*best, *(rivals(rows) if is_guess and rows is not first else []), roles["media"]})
            > 1
        ):
            both = listed(filter(found.__contains__, table.columns))
            raise UsageError(f"{name} names files that exist in each of {both}: choose with --media-column")
        usable = [entry for entry in entries_of(rows) if not entry.error]
        labels = (look_up(row, layout.label or label_column(layout)) for row in rows if not table.classes)
        doubt = evidence.about_times(name, fitted, usable, named, measure)
        if doubt := doubt or about_codes(name, layout, labels):
            raise UsageError(doubt)

    # Not on opening, so that a build which has its plan already can carry on.
    check_first = cache(partial(check, first))

    def checked_rows() -> Rows:
        check_first()
        return evidence.watched(table.rows(), str(fitted.media), check)

    entries = Entries(replace(table, rows=checked_rows), each_row, first)
    # Most tables name no video that their files were cut from, and asking each row takes time.
    sample = entries_of(first) if fitted.video else []
    video = [one for one in fitted.video if any(map(fitted.changed(video=[one]).video_of, sample))]
    shown = fitted.changed(caption=before.caption, video=tuple(video))
    shown = shown if before.media == layout.media else shown.changed(media=before.media)
    assert table.content
    return Reader(shown, entries, table.content, bool(fitted.split), table.decimal_comma, table.typed)


def _unlike_their_names(roles: Cells, rows: list[Cells]) -> Iterator[str]:
    """What was found by a usual name alone has to look like its role."""
    spans = [as_pairs(opened(look_up(row, roles["span"] or ""))) for row in rows]
    is_pairs = any(pairs and as_span(pairs[0]) for pairs in spans)
    is_blank = not any(spans) and not find_column("timestamp", (roles["span"] or "",))  # often a date
    if roles["start"] or roles["end"] or not (is_pairs or is_blank):
        yield "span"
    # A duration beside a start may be the video's, which is longer, and the same in all its rows.
    times = [[as_time(row.get(roles[role])) or 0 for role in ("duration", "start")] for row in rows]
    seen = {(str(row.get(roles["media"])), *two) for row, two in zip(rows, times, strict=True)}
    is_repeated = len({one[0] for one in seen}) == len({one[:2] for one in seen}) < len(seen)
    is_clips = any(one[0] for one in times) and not (is_repeated and all(one[0] > one[1] for one in times))
    if not (positive(roles["duration"]) or (roles["start"] and not roles["end"] and is_clips)):
        yield "duration"


def _with_late_columns(table: Table, names: list[Any]) -> tuple[Table, list[Cells]]:
    """A column that the user names may first appear far down. Its row then counts among the first."""
    first = table.first_rows()
    for name in names if table.ragged else ():
        if name and not positive(name) and not find_column(name, tuple(table.columns)):
            rows = (row for _, row in table.rows() if isinstance(row, dict) and find_column(name, tuple(row)))
            first = [*first, late := next(rows, {})]
            table = replace(table, columns=list(dict.fromkeys([*table.columns, *late])))
    return table, first


def _completed(layout: Layout, table: Table, rows: list[Cells], named: set[str]) -> Layout:
    """With the usual names for what it does not say, and with the table's own captions."""
    general = shipped()["table"]
    usual = ["media", "split", *([] if layout.span else ["start"] if layout.duration else TIMES)]
    changes = {role: getattr(general, role) for role in usual if getattr(layout, role) is None}
    # A file that is named after its start is cut already.
    is_cut = "start" not in named and find_column("@start", tuple(needs([layout.media or ""])))
    if layout.whole or is_cut or (layout.start == layout.end == "" and not (layout.span or layout.duration)):
        changes |= {"whole": True} | dict.fromkeys([*TIMES, "time_rate"])
    captions = layout.caption or (() if layout.template else general.caption)
    return layout.changed(caption=tuple(_found(one, table, rows) or one for one in captions), **changes)


def _found(names: str | None, table: Table, rows: list[Cells]) -> str | None:
    """The first of these names that is a column, or leads to some row's cell."""
    columns = tuple(table.columns)
    for one in [names] if not names or names in columns else names.split("|"):
        column = find_column(one, columns)
        wanted = [] if not column or column in columns else needs([column]) or [column]
        if column and all(any(look_up(row, path) is not ABSENT for row in rows) for path in wanted):
            return column
    return None


def _require(
    name: str, table: Table, rows: list[Cells], layout: Layout, roles: Cells, choice: Choice
) -> None:
    inside = (path for row in rows or [dict.fromkeys(table.columns)] for path in paths(row))
    shown = f"its columns are {listed([*inside, *table.binary])}"
    for role in ROLES:
        if role in choice.named and getattr(layout, role) and not roles[role]:
            flag = "--time-rate" if role == "time_rate" else f"--{role}-column"
            raise UsageError(f"{name} has no column {getattr(layout, role)!r} ({flag}); {shown}")
    if not roles["media"]:
        raise UsageError(f"{name} has no media column; {shown}: name or number one with --media-column")
    if "caption" not in choice.named and not all(_found(one, table, rows) for one in layout.caption):
        raise UsageError(
            f"{name} has no caption column; {shown}: name one with --caption-column, make captions with "
            '--caption-template "a photo of {label}" or the like, or pass --uncaptioned'
        )
    labelled = [row | {"label": ""} for row in rows] if layout.label else rows
    Captions(layout.caption, layout.template).require_in(labelled, name)
    for column in layout.caption if layout.style == "text" and rows else ():
        if all(column not in (inner := list(paths({column: row.get(column)}))) for row in rows):
            raise UsageError(
                f"{name}: {column!r} holds objects: give --caption-column one of {listed(inner)}"
            )
    for column in [*roles.values(), *layout.caption]:
        if table.columns.count(column) > 1:
            raise UsageError(f"{name} has two columns called {column!r}: rename the one that is not meant")


def _list_around(names: Sequence[str], rows: list[Cells]) -> tuple[str, str] | None:
    """The outermost list that all these paths lead into, and not to one of its items, and the path in it."""
    steps = names[0].split(".") if names else []
    for count in range(1, len(steps)):
        path = ".".join(steps[:count])
        is_shared = all(one.startswith(f"{path}.") for one in names)
        is_list = any(isinstance(opened(look_up(row, path)), list) for row in rows)
        if is_list and is_shared and not steps[count].removeprefix("-").isdecimal():
            return path, ".".join(steps[count:])
    return None


def _entering_lists(table: Table, rows: list[Cells], layout: Layout) -> tuple[Table, list[Cells], Layout]:
    """When the captions or media are in a list of objects, each is a row, with the cells around it too."""
    if not (found := _list_around(layout.caption, rows) or _list_around([layout.media or ""], rows)):
        return table, rows, layout
    path, leaf = found
    outer = [column for column in table.columns if column != key_of(table.columns, path)]

    def inner(name: str) -> str:
        """An object's cell keeps its path where the row has one of that name."""
        return f"{path}.{name}" if name.partition(".")[0] in outer else name

    def moved(name: str) -> str:
        return inner(name.removeprefix(f"{path}.")) if name.startswith(f"{path}.") else name

    def objects(place: str, row: Cells) -> Iterator[tuple[str, Cells]]:
        cell = as_list(look_up(row, path), path)
        row.pop(key_of(row, path), None)
        items = [{leaf: []}] if not cell or cell is ABSENT else cell if isinstance(cell, list) else [cell]
        for number, item in enumerate(items, 1):
            own = item.items() if isinstance(item, dict) else [(leaf, item)]
            yield f"{place}, caption {number}", row | {inner(key): value for key, value in own}

    def entered(around: Table) -> Rows:
        for place, row in around.rows():
            try:
                yield from [(place, row)] if isinstance(row, RowError) else objects(place, row)
            except RowError as error:
                yield place, error

    table = replace(table, rows=partial(entered, table))
    rows = table.first_rows()
    table = replace(table, columns=list(dict.fromkeys([*outer, *(key for row in rows for key in row)])))
    changes = {role: moved(names) for role in ROLES if (names := getattr(layout, role))}
    layout = layout.changed(caption=tuple(map(moved, layout.caption)), **changes)
    if _list_around(layout.caption, rows):
        return _entering_lists(table, rows, layout)
    # Times around the innermost list are not those of its objects, unless the user says so.
    own = tuple(column.removeprefix(f"{path}.") for column in table.columns if column not in outer)
    for role in (role for role in TIMES if changes.get(role, "").startswith("@")):
        changes[role] = inner(one) if (one := find_column(changes[role], own)) else f"{path}.{role}"
    return _entering_lists(table, rows, layout.changed(**changes))
