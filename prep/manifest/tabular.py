"""Reading a table under a layout: each of its rows becomes an entry per caption."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from prep.errors import Reason, UsageError
from prep.manifest.captions import ROWS_CHECKED, captions_for
from prep.manifest.columns import CAPTIONS, choose_layout, find_roles
from prep.manifest.entries import Embedded, Entry, Reader, RowError, Table, malformed
from prep.manifest.files import suffix
from prep.manifest.formats.open import open_table
from prep.manifest.layouts import LAYOUTS, Cells, Layout, plain
from prep.manifest.locating import is_video_name, without_caption_number
from prep.manifest.options import ManifestOptions
from prep.manifest.spool import Spool
from prep.values import STILL_SUFFIXES


def read_table(location: str, name: str, options: ManifestOptions, spool: Spool | None = None) -> Reader:
    return read_rows(open_table(location, name, options, spool), name, options)


def read_rows(table: Table, name: str, options: ManifestOptions) -> Reader:
    if table.embedded and not options.media_column:
        _refuse_thumbnails(table, table.embedded, name)
    options = options.replace(media_column=table.embedded or options.media_column)
    if captions := captions_for(table, name, options):
        table = captions.added_to(table)
        options = options.replace(caption_column=CAPTIONS, caption_template=None)
    layout_name, layout = choose_layout(name, table, options)
    roles, holds = find_roles(layout, table.columns), layout.holds
    media = "" if table.keyed and roles["media"] == "video_id" else plain(roles["media"])
    if media.startswith(("image", "img")) and not layout.pairs:
        holds = "stills"
    elif media.startswith(("video", "youtube", "clip")) or plain(roles.get("url", "")) == "videourl":
        holds = "either" if layout.pairs else "videos"
    if captions:
        roles["caption"] = str(captions)
    assert table.content
    entries = partial(_entries, table, layout)
    return Reader(layout_name, entries, table.content, roles, holds, table.decimal_comma, table.typed)


def _refuse_thumbnails(table: Table, media: str, name: str) -> None:
    """Pictures beside the names of videos may be their thumbnails, or frames that were taken to train on."""
    named = find_roles(LAYOUTS["table"], [column for column in table.columns if column != media]).get("media")
    for _, row in islice(table.rows(), ROWS_CHECKED if named else 0):
        cell, other = (None, None) if isinstance(row, RowError) else (row.get(media), row.get(named or ""))
        is_picture = isinstance(cell, Embedded) and suffix(cell.media.name) in STILL_SUFFIXES
        if is_picture and isinstance(other, str) and is_video_name(other):
            raise UsageError(
                f"{name} has pictures in {media!r} and names of videos in {named!r}: "
                "say which to take with --media-column"
            )


def _entries(table: Table, layout: Layout) -> Iterator[Entry]:
    @lru_cache(256)
    def columns_for(keys: tuple[str, ...]) -> tuple[Any, ...]:
        # JSON rows can differ in their keys: `start` may first appear a million rows down.
        roles = find_roles(layout, keys)
        return tuple(map(roles.get, ("media", "caption", "start", "end", "span", "url", "split")))

    for place, row in table.rows():
        if isinstance(row, RowError):
            yield Entry(place, row.source, error=row)
            continue
        media, caption, start, end, span, url, split = columns_for(tuple(row))
        entry = Entry(place, split=row.get(split), url=row.get(url))
        try:
            if layout.pairs:
                entry.start, entry.end, entry.extra = row.pop(start, None), row.pop(end, None), row
                pairs = layout.pairs(row, row.pop(caption, None))
                yield from [replace(entry, source=_source(name, None), caption=text) for name, text in pairs]
                continue
            if isinstance(cell := row.pop(media, None), Embedded):
                entry.source, (entry.path, entry.member) = cell
            else:
                entry.source = _source(cell, entry.url)
            if layout.reshape:
                row = layout.reshape(row)
                _, _, start, end, span, _, _ = columns_for(tuple(row))
            entry.caption, entry.start, entry.end = (
                row.pop(caption, None),
                row.pop(start, None),
                row.pop(end, None),
            )
            entry.extra = row
            if layout.span or isinstance(entry.caption, list):
                yield from _per_caption(entry, row.pop(span, None), bool(layout.span))
                continue
        except RowError as error:
            entry.error = error
        yield entry


def _source(cell: Any, url: Any) -> str:
    if isinstance(cell, list) and len(cell) < 2:
        cell = cell[0] if cell else None
    if isinstance(cell, dict) and "path" in cell and cell.get("bytes") is None:  # as `datasets` saves a file
        cell = cell["path"]
    if type(cell) is int or (type(cell) is float and cell.is_integer()):  # pandas makes floats of ids
        return str(int(cell))
    if cell is not None and not isinstance(cell, str):
        raise malformed("the media cell is not a name, an id or a URL")
    if source := (cell or "").strip() or (url.strip() if isinstance(url, str) else ""):
        return without_caption_number(source)
    raise malformed("the row names no media")


def _per_caption(whole: Entry, spans: Any, needs_spans: bool) -> Iterator[Entry]:
    """With a span per caption, the row's other lists of that length are taken to be per caption too."""
    captions, extra = whole.caption, whole.extra or {}
    if not captions:
        raise RowError(Reason.EMPTY_CAPTION, "the row has no captions")
    if not isinstance(captions, list):
        raise malformed("the captions are not a list")
    if not needs_spans and (isinstance(whole.start, list) or isinstance(whole.end, list)):
        starts, ends = (
            _as_long(times, captions, name) for times, name in [(whole.start, "starts"), (whole.end, "ends")]
        )
        spans = [[start, end] for start, end in zip(starts, ends, strict=True)]
    elif needs_spans:
        spans = _as_long(spans, captions, "spans")
    for position, caption in enumerate(captions):
        place = f"{whole.place}, caption {position + 1}"
        entry = Entry(place, whole.source, caption, whole.start, whole.end, extra, whole.split, whole.url)
        entry.path, entry.member = whole.path, whole.member
        if spans is not None:
            entry.extra = _at(extra, position, len(captions))
            if isinstance(spans[position], list) and len(spans[position]) == 2:
                entry.start, entry.end = spans[position]
            else:
                entry.error = RowError(Reason.BAD_SPAN, "the span is not a pair of times")
        yield entry


def _as_long(cell: Any, captions: list[Any], name: str) -> list[Any]:
    """Lists of different lengths cannot be paired without shifting captions onto the wrong clips."""
    count = len(cell) if isinstance(cell, list) else 0
    if count != len(captions):
        raise malformed(f"the row has {len(captions)} captions and {count} {name}")
    return cell


def _at(row: Cells, position: int, count: int) -> Cells:
    return {
        name: cell[position] if isinstance(cell, list) and len(cell) == count else cell
        for name, cell in row.items()
    }
