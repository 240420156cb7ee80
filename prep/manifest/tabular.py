"""Reading a table under a fitted layout: each of its rows becomes an entry for each caption and span."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from prep.errors import Reason
from prep.manifest.cells import (
    ABSENT,
    Captions,
    as_captions,
    as_list,
    class_code,
    fill,
    key_of,
    look_up,
    needs,
    opened,
)
from prep.manifest.class_names import label_column, read_class_names
from prep.manifest.entries import Cells, Embedded, Entry, RowError, Table, malformed
from prep.manifest.layouts import ROLES, Layout, find_column, has_marks
from prep.manifest.locating import without_caption_number
from prep.manifest.times import as_pairs, in_seconds, positive

_CAPTIONS = "captions made by prep"  # the cell that several columns or a template are gathered into
_MEDIA_TOKEN = re.compile(r"<(?:__dj__)?(video|image|audio)>")


class Entries:
    def __init__(self, table: Table, layout: Layout, first: list[Cells]) -> None:
        self._table, self._layout = table, layout
        self._roles: Any = lru_cache(256)(lambda keys: [find_column(getattr(layout, n), keys) for n in ROLES])
        self._classes = dict(table.classes)
        if layout.class_names:
            self._classes[key_of(table.columns, label_column(layout))] = read_class_names(layout.class_names)
        self._captions = Captions(layout.caption, layout.template, self._classes)
        only = layout.caption[0] if len(layout.caption) == 1 and not layout.template else ""
        self._caption = only if only in table.columns and only not in self._classes else _CAPTIONS
        roles = [name for role in ROLES if (name := getattr(layout, role))]
        self._paths = [name for name in roles if name not in table.columns and re.search(r"\D\.|\{", name)]
        used = {key_of(table.columns, name) for name in [*roles, *layout.caption, *needs(layout.template)]}
        self._lists = [name for name in used if _holds_lists([row.get(name) for row in first])]
        self._is_dialogue = layout.style == "dialogue" and any(
            isinstance(opened(row.get(only)), list | dict) for row in first
        )
        # A template joins the items of a list, so it cannot stand for each of a row's spans.
        self._needs_list = layout.lists or any(
            isinstance(opened(look_up(row, name)), list) for row in first for name in needs(layout.template)
        )

    def __call__(self) -> Iterator[Entry]:
        layout, caption, typed = self._layout, self._caption, self._table.typed
        made = self._lists or self._paths or self._classes or self._is_dialogue or caption == _CAPTIONS
        is_prepared = bool(made or layout.lists or layout.label or layout.keep)
        is_scaled = bool(layout.duration or layout.time_rate or layout.inclusive)
        is_interleaved, has_spans = layout.style == "interleaved", bool(layout.span)
        length, per_second = positive(layout.duration), positive(layout.time_rate)
        may_be_list = layout.style == "text" and caption != _CAPTIONS
        keys: Any = None
        for place, row in self._table.rows():
            if isinstance(row, RowError):
                yield Entry(place, row.source, error=row)
                continue
            entry = Entry(place, "", None, None, None, row)
            if is_prepared:
                self._prepare(row, entry)
            if (typed or is_prepared or not keys) and keys != (keys := tuple(row)):
                media, start, end, duration, span, rate, url, split = self._roles(keys)
            entry.split, entry.url = row.get(split), row.get(url)
            try:
                if is_interleaved and media in ("videos", "images"):
                    entry.start, entry.end = row.pop(start, None), row.pop(end, None)
                    pairs = _interleaved(row, row.pop(caption, None))
                    yield from [
                        replace(entry, source=_source(one, None), caption=text) for one, text in pairs
                    ]
                    continue
                if type(cell := row.pop(media, None)) is str and "#" not in cell and (cell := cell.strip()):
                    entry.source = cell
                elif isinstance(cell, Embedded):
                    entry.source, (entry.path, entry.member) = cell
                else:
                    entry.source = _source(cell, entry.url)
                if entry.error:
                    raise entry.error
                entry.caption = text = row.pop(caption, None)
                if may_be_list and type(text) is str and text[:1] in "[(":
                    entry.caption = as_captions(text)
                entry.start, entry.end = row.pop(start, None), row.pop(end, None)
                if has_spans or is_scaled or type(entry.caption) is list:
                    scale = row.pop(duration, length), row.get(rate, per_second) if layout.time_rate else 1
                    for one in self._each(entry, row.pop(span, None)):
                        if is_scaled:
                            in_seconds(one, *scale, layout, self._table.decimal_comma)
                        yield one
                    continue
            except RowError as error:
                entry.error = error
            yield entry

    def _prepare(self, row: Cells, entry: Entry) -> None:
        """Make a cell of all that the layout takes from inside cells, or from several."""
        layout = self._layout
        entry.is_kept = not layout.keep or has_marks(layout.keep, tuple(row), [row])
        try:
            for column in row if layout.lists else row.keys() & self._lists:
                row[column] = as_list(row[column], column)
            for path in self._paths:
                cell = fill(path, partial(look_up, row)) if "{" in path else look_up(row, path)
                row[path] = None if cell is ABSENT else cell
            if layout.label and (label := look_up(row, layout.label)) is not ABSENT:
                row["label"] = label
            for column, names in self._classes.items():
                row.setdefault(f"{column}_name", names.get(class_code(row.get(column))))
            if self._is_dialogue and self._caption in row:
                row[self._caption] = _first_answer(row[self._caption])
            if self._caption == _CAPTIONS:
                captions = self._captions.take(row) if layout.caption or layout.template else [None]
                row[_CAPTIONS] = captions[0] if len(captions) == 1 else captions
        except RowError as error:
            entry.error = error

    def _each(self, whole: Entry, cell: Any) -> Iterator[Entry]:
        """With a span for each caption, the row's other lists of that length are per caption too."""
        layout, captions, extra = self._layout, whole.caption, whole.extra or {}
        spans = as_pairs(cell)
        if spans and layout.vote:
            spans = [max(spans, key=spans.count)]
        if not isinstance(captions, list):
            if self._needs_list and spans and len(spans) > 1:
                raise malformed("the captions are not a list")
            yield from [whole] if spans is None else (_cut(replace(whole), span) for span in spans or [None])
            return
        if not captions:
            raise RowError(Reason.EMPTY_CAPTION, "the row has no captions")
        if layout.span:
            is_shared = spans and spans != cell and len(spans) == 1  # one pair, not a list of them
            spans = _as_long(spans and spans * len(captions) if is_shared else spans, captions, "spans")
        elif isinstance(whole.start, list) or isinstance(whole.end, list):
            starts, ends = _as_long(whole.start, captions, "starts"), _as_long(whole.end, captions, "ends")
            spans = list(map(list, zip(starts, ends, strict=True)))
        for at, caption in enumerate(captions):
            place = f"{whole.place}, caption {at + 1}"
            entry = Entry(place, whole.source, caption, whole.start, whole.end, extra, whole.split, whole.url)
            entry.path, entry.member, entry.is_kept = whole.path, whole.member, whole.is_kept
            if spans is not None:
                entry.extra = {
                    name: one[at] if isinstance(one, list) and len(one) == len(spans) else one
                    for name, one in extra.items()
                }
            yield entry if spans is None else _cut(entry, spans[at])


def _cut(entry: Entry, span: Any) -> Entry:
    if isinstance(span, list) and len(span) == 2:
        entry.start, entry.end = span
    else:
        entry.error = RowError(Reason.BAD_SPAN, "the span is not a pair of times")
    return entry


def _as_long(cell: Any, captions: list[Any], name: str) -> list[Any]:
    """Lists of different lengths cannot be paired without shifting captions onto the wrong clips."""
    count = len(cell) if isinstance(cell, list) else 0
    if count != len(captions):
        raise malformed(f"the row has {len(captions)} captions and {count} {name}")
    return cell


def _holds_lists(cells: list[Any]) -> bool:
    """One caption may start with a bracket, so it takes most of a column to make it one of lists."""
    texts = [cell for cell in cells if cell and isinstance(cell, str)]
    return 2 * sum(isinstance(opened(text), list) for text in texts) > len(texts)


def _source(cell: Any, url: Any) -> str:
    if type(cell) is not str:
        if isinstance(cell, list) and len(cell) < 2:
            cell = cell[0] if cell else None
        if isinstance(cell, dict) and "path" in cell and cell.get("bytes") is None:  # as `datasets` saves it
            cell = cell["path"]
        if type(cell) is int or (type(cell) is float and cell.is_integer()):  # pandas makes floats of ids
            return str(int(cell))
        if cell is not None and not isinstance(cell, str):
            raise malformed("the media cell is not one name, id or URL")
    if source := (cell or "").strip() or (url.strip() if isinstance(url, str) else ""):
        return without_caption_number(source)
    raise malformed("the row names no media")


def _first_answer(turns: Any) -> Any:
    if isinstance(turns, dict) and all(isinstance(cells, list) for cells in turns.values()):
        turns = [dict(zip(turns, cells, strict=True)) for cells in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise malformed("the conversation is not a list of objects")
    answers = (turn for turn in turns if turn.get("from", turn.get("role")) in ("gpt", "assistant"))
    text = next((turn.get("value", turn.get("content")) for turn in answers), None)
    if isinstance(text, list):  # parts, as chat templates take them
        text = " ".join(str(part["text"]) for part in text if isinstance(part, dict) and part.get("text"))
    return _MEDIA_TOKEN.sub("", text) if isinstance(text, str) else text


def _interleaved(row: Cells, text: Any) -> list[tuple[Any, str]]:
    """Each token in the text stands for the next medium of its kind, whose caption is the chunk around it."""
    media = {kind: row.pop(f"{kind}s", None) or [] for kind in ("video", "image")}
    if not isinstance(text, str | None) or not all(isinstance(names, list) for names in media.values()):
        raise malformed("the text is not a string, or the media are not a list")
    chunks = (text or "").split("<|__dj__eoc|>")
    captions = [" ".join(filter(None, map(str.strip, _MEDIA_TOKEN.split(chunk)[::2]))) for chunk in chunks]
    tokens = [
        (kind, n) for n, chunk in enumerate(chunks) for kind in _MEDIA_TOKEN.findall(chunk) if kind in media
    ]
    names = media["video"] + media["image"]
    if not tokens and len(names) < 2:
        return [(names, " ".join(captions))]
    for kind in media:
        if (count := sum(token == kind for token, _ in tokens)) != len(media[kind]):
            raise malformed(f"the row has {len(media[kind])} {kind}s and {count} <__dj__{kind}> tokens")
    unused = {kind: iter(media[kind]) for kind in media}
    return [(next(unused[kind]), captions[chunk]) for kind, chunk in tokens]
