"""Matching a file's columns to a layout and to the columns that the user named."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from prep.errors import UsageError
from prep.manifest.entries import RowError, Table
from prep.manifest.layouts import LAYOUTS, Layout, plain
from prep.manifest.options import ManifestOptions

_ROLES = ("media", "caption", "start", "end", "span", "url", "split")
CAPTIONS = "captions made by prep"  # the column that several columns or a template are gathered into
_NOT_SECONDS = re.compile(r"(start|end)(time)?(ms|msec|millis|milliseconds|frame|frames)")


def listed(columns: Iterable[str]) -> str:
    return ", ".join(repr(column[:60]) for column in islice(columns, 60))


def find_roles(layout: Layout, columns: Sequence[str]) -> dict[str, str]:
    """The file's own name for each role that it has a column for. A column has one role at most."""
    free = {plain(column): column for column in reversed(columns)}
    roles = {}
    for role in _ROLES:
        if found := next((name for name in getattr(layout, role) if plain(name) in free), None):
            column = free.pop(plain(found))
            roles[role] = found if found in columns else column
    return roles


def match_layout(
    columns: Sequence[str],
    options: ManifestOptions,
    rows: Callable[[], Iterable[tuple[str, Any]]] | None = None,
) -> str | None:
    """The name of the first layout that finds its media and captions among these columns.

    Given the rows, it also passes over a layout that the first rows do not fit.
    """
    present = set(map(plain, columns))
    for name in [options.layout] if options.layout in LAYOUTS else LAYOUTS:
        layout = LAYOUTS[name]
        if name == options.layout or _is_marked(layout, present):
            roles = find_roles(_with_flags(layout, options), columns)
            if "media" in roles and "caption" in roles and (rows is None or _fits(layout, rows)):
                return name
    return None


def _is_marked(layout: Layout, present: set[str]) -> bool:
    return (
        layout.marks is not None
        and all(present.intersection(map(plain, mark.split("|"))) for mark in layout.marks)
        and present.isdisjoint(map(plain, layout.unless))
    )


def _fits(layout: Layout, rows: Callable[[], Iterable[tuple[str, Any]]]) -> bool:
    return layout.fits is None or any(
        layout.fits(row) for _, row in islice(rows(), 100) if not isinstance(row, RowError)
    )


def choose_layout(file: str, table: Table, options: ManifestOptions) -> tuple[str, Layout]:
    """The layout to read a file with, or a UsageError that says which column is lacking."""
    columns, forced = table.columns, options.layout if options.layout in LAYOUTS else None
    name = forced or table.layout or match_layout(columns, options, table.rows) or "table"
    layout = _with_flags(LAYOUTS[name], options)
    roles = find_roles(layout, columns)
    shown = listed(column for column in [*columns, *table.binary] if column != CAPTIONS)
    for role, column in options.columns.items():
        if column and role not in roles:
            raise UsageError(f"{file} has no column {column!r} (--{role}-column); its columns are {shown}")
    for role in ("media", "caption"):
        if role not in roles:
            raise UsageError(
                f"{file} has no {role} column such as {getattr(LAYOUTS[name], role)[0]!r}; "
                f"its columns are {shown}: name one with --{role}-column"
                + (', or make captions with --caption-template "a video of {label}"' * (role == "caption"))
            )
    for role, column in roles.items():
        if columns.count(column) > 1:
            raise UsageError(
                f"{file} has two columns called {column!r}: rename the one that is not the {role}"
            )
    for column in columns:
        unit = _NOT_SECONDS.fullmatch(plain(column))
        if name in ("table", "webvid", "openvid") and unit and unit[1] not in roles | options.columns:
            raise UsageError(
                f"{file}: column {column!r} is not in seconds; convert it, "
                "or pass --start-column '' --end-column '' to take whole files"
            )
    # A JSON row that lacks these two must be rejected, not read from whichever other column it has.
    media = layout.media if layout.mixes_media else (roles["media"],)
    return name, replace(layout, media=media, caption=(roles["caption"],))


def _with_flags(layout: Layout, options: ManifestOptions) -> Layout:
    changes: dict[str, Any] = {role: (column,) if column else () for role, column in options.columns.items()}
    if "start" in changes or "end" in changes:
        changes["span"] = ()
    if options.media_column and options.media_column not in layout.media:
        changes["pairs"] = None
    if layout.caption == ("conversations",) and changes.get("caption", layout.caption) != layout.caption:
        changes["reshape"] = None  # they are then kept whole, as any other column is
    return replace(layout, **changes) if changes else layout
