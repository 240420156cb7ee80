"""An opened manifest: its entries checked, selected and numbered."""

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, compress, count, islice, repeat
from operator import lt
from typing import Any

from prep.errors import Reason, UsageError
from prep.manifest.entries import (
    MAX_CAPTION_BYTES,
    MAX_NESTING,
    Cells,
    Entry,
    Reader,
    RowError,
    malformed,
    nested_too_deeply,
    split_name,
)
from prep.manifest.layouts import Choice
from prep.manifest.locating import MediaRoot, Moved
from prep.manifest.rows import Record, Rejection, Unselected, batches
from prep.manifest.times import parse_span, positive
from prep.media.files import read_blocks
from prep.media.finding import unread_archive
from prep.media.locations import absolute
from prep.media.ref import MediaRef

_MAX_SOURCE = 8192  # characters; servers refuse longer URLs
_SURROGATE = re.compile("[\ud800-\udfff]")
_TO_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Manifest:
    def __init__(self, name: str, reader: Reader, root: MediaRoot, choice: Choice) -> None:
        self.name, self.options, self.media_root = name, choice.options, root.location
        if self.options.split is not None and not reader.has_splits:
            raise UsageError(f"{name} has no split or subset column, so --split cannot select from it")
        self.layout, self.layout_text = reader.layout.name, reader.layout.toml
        self.stills = reader.layout.holds == "stills"  # it calls its media images
        self.given, self.typed, self.warning = reader.given, reader.typed, reader.warning
        self._reader, self._root, self._layout = reader, root, reader.layout
        chunk = positive(reader.layout.time_rate) if reader.layout.inclusive else None
        self._slack = (chunk if reader.layout.inverse else 1 / chunk) if chunk else 0
        self._files = [absolute(file) for file in (choice.file, reader.layout.class_names) if file]
        self._moved = Moved(root, lambda: (e.source for e in reader.entries()), bool(self.options.media_root))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the manifest's content, and of files that say how to read it. Options are not in it."""
        digest = hashlib.sha256()
        for block in chain(self._reader.content(), *map(read_blocks, self._files)):
            digest.update(block)
        return digest.hexdigest()

    def advice(self, reason: Reason) -> str:
        """What to do when every row fails for this reason. It starts with a space, or is empty."""
        if reason is Reason.NEEDS_DOWNLOAD:
            return " Pass --download to fetch URLs, or --media-root if you have files of the same names."
        if reason is not Reason.MISSING or self._layout.reader != "table":
            return ""
        if unread := unread_archive(self.media_root):
            return f" {unread}."
        with suppress(UsageError):
            for entry in islice(self._reader.entries(), 20):
                *folders, name = entry.source.replace("\\", "/").split("/")
                for path in self._root.listing.named(name.rpartition(".")[0]):
                    *above, file = path.split("/")
                    while folders and above and folders[-1] == above[-1]:
                        del folders[-1], above[-1]
                    if file == name:
                        folder = shlex.quote(self._root.join("/".join(above) or "."))
                        return f" {path} has a row's name: if it is meant, pass --media-root {folder}."
        return (
            f" Names are looked for under {self.media_root}; --media-root names another folder. If the files "
            "are called otherwise, make their names from cells, as in --media-column 'clip_{id:06}'. "
            "If they are folders of frames, pass --layout frames."
        )

    def rows(self, *, locate: bool = True) -> Iterator[Record | Rejection | Unselected]:
        """Every row, numbered from 0. Its number does not depend on the split or the limit.

        Without `locate` no media is looked for, and a record's location is its source.
        """
        return (row for rows, _ in self.batches(locate) for row in rows)

    def batches(self, locate: bool = True) -> Iterator[tuple[list[Any], list[Entry]]]:
        """The same rows some hundreds at a time, beside the entries that they were made from."""
        # Not on opening, so that a build which has its plan already can carry on.
        if doubt := self._reader.doubt:
            raise UsageError(doubt)
        wanted = None if self.options.split is None else split_name(self.options.split)
        limit, taken, first = self.options.limit, count(), 0
        splits: set[str] = set()

        def is_in_split(entry: Entry) -> bool:
            if entry.error and entry.split is None:  # too broken to show its split, so reported under any
                return True
            if (split := split_name(entry.split)) == wanted or len(splits) < 20:
                splits.add(split)
            return split == wanted

        for entries in batches(self._reader.entries()):
            chosen = [(wanted is None or is_in_split(entry)) and entry.is_kept for entry in entries]
            chosen = [one and next(taken) < limit for one in chosen] if limit else chosen
            numbers, own = list(compress(count(first), chosen)), list(compress(entries, chosen))
            checked = iter(self._check(numbers, own, locate) if own else ())
            rows = (next(checked) if one else Unselected(n) for n, one in enumerate(chosen, first))
            yield list(checked if all(chosen) else rows), entries
            first += len(entries)
        if wanted is not None and wanted not in splits:
            found = ", ".join(repr(split[:40]) for split in sorted(splits))
            raise UsageError(f"no row of {self.name} is in split {self.options.split!r}; it has {found}")

    def _check(self, numbers: list[int], entries: list[Entry], locate: bool) -> list[Any]:
        """Each step takes whole columns. Where it cannot vouch for one, it goes through that cell by cell."""
        layout, uncaptioned = self._layout, self.options.uncaptioned
        texts = [None if entry.error else entry.caption for entry in entries]
        for entry in entries:
            if entry.error and uncaptioned and entry.error.reason is Reason.EMPTY_CAPTION:
                entry.error = None
            elif entry.error:
                entry.start = entry.end = None

        def each(step: Callable[..., Any], failed: Any, *columns: Iterable[Any]) -> list[Any]:
            results, cells = list[Any](), map(step, *columns)
            while len(results) < len(entries):
                try:
                    results.extend(cells)
                except RowError as error:
                    entries[len(results)].error = entries[len(results)].error or error.with_traceback(None)
                    results.append(failed)
            return results

        sources, cells = [entry.source for entry in entries], [entry.extra or {} for entry in entries]
        starts, ends = [entry.start for entry in entries], [entry.end for entry in entries]
        commas = repeat(self._reader.decimal_comma)
        spans: Any = _plain_spans(starts, ends) or each(parse_span, (None, None), starts, ends, commas)
        for entry, span in zip(entries, spans, strict=True):
            entry.start, entry.end = span
        captions = _plain_captions(texts) or each(_caption, "", texts, repeat(uncaptioned))
        extras = _plain_extras(cells) or each(_extra, "", cells)
        text = "".join(sources + captions + extras)
        if max(map(len, sources)) > _MAX_SOURCE or "\0" in text or _printable(text) != text:
            each(self._require_text, None, sources, captions, extras)
        stand_in = next((entry for entry in entries if not entry.error), entries[0])
        usable = [stand_in if entry.error else entry for entry in entries]
        if not (media := locate and not self._moved.is_likely and self._root.as_given(usable, layout)):
            media, spans = zip(*each(partial(self._locate, locate), (0, (0, 0)), entries), strict=True)
        videos = each(layout.video_of, None, entries) if layout.video else [entry.video for entry in entries]
        columns = numbers, sources, media, captions, *zip(*spans, strict=True), extras, repeat(None), videos
        rows = map(tuple.__new__, repeat(Record), zip(*columns, repeat(self._slack), repeat(None)))
        return [_rejection(one, e, e.error) if e.error else one for one, e in zip(rows, entries, strict=True)]

    def _locate(self, locate: bool, entry: Entry) -> tuple[MediaRef, Any]:
        span = None
        if entry.path or entry.error or not locate:
            media = MediaRef(entry.path or entry.source, entry.member)
        elif self._moved.is_likely and (moved := self._moved.find(entry.source)):
            media = moved
        else:
            media, span = self._root.locate(entry, self._layout)
        if _printable(media.location) != media.location:
            raise malformed("the name of the file or its folder is not valid UTF-8: rename it")
        return media, span or (entry.start, entry.end)

    def _require_text(self, source: str, caption: str, extra: str) -> None:
        if len(source) > _MAX_SOURCE or "\0" in source:
            raise malformed("the media cell is not a name, an id or a URL")
        if half := _SURROGATE.search(source + caption + extra):
            if not "\udc80" <= half[0] <= "\udcff":  # bytes that did not decode are kept as these
                raise malformed(f"the row has {half[0]!a}, which is half of a surrogate pair")
            encoding = self.options.encoding or "utf-8"
            raise malformed(f"the row is not {encoding} text; name the file's encoding with --encoding")


def _rejection(record: Record, entry: Entry, error: RowError) -> Rejection:
    source, message = map(_printable, (entry.source[:_MAX_SOURCE], f"{entry.place}: {error.message}"))
    # With a record it can be tried again, once the archive has been fetched anew.
    lost = Record(record.row, source, error.media, *record[3:7]) if error.media else None
    return Rejection(record.row, source, entry.start, entry.end, error.reason, message, lost)


def _plain_spans(starts: list[Any], ends: list[Any]) -> list[Any] | None:
    with suppress(RowError, TypeError, ValueError, OverflowError):
        if {*(cells := starts + ends)} <= {None, ""}:
            return [(None, None)] * len(starts)
        if {*map(type, cells)} <= {int, float} or not "".join(cells).strip("0123456789."):
            starts, ends = list(map(float, starts)), list(map(float, ends))
            if all(map(lt, starts, ends)) and parse_span(min(starts), max(ends), False):
                return list(zip(map(abs, starts), ends, strict=True))
    return None


def _plain_captions(cells: list[Any]) -> list[str] | None:
    texts = list(map(str.strip, cells)) if {*map(type, cells)} == {str} else [""]
    is_plain = all(texts) and 4 * max(map(len, texts)) <= MAX_CAPTION_BYTES and "\0" not in "".join(texts)
    return texts if is_plain else None


def _plain_extras(cells: list[Cells]) -> list[str] | None:
    with suppress(RecursionError):
        texts = _TO_JSON(cells)[1:-1].replace("}, {", "}\n{").split("\n")  # too many, if a cell has that
        depth = sum(max(map(str.count, texts, repeat(bracket))) for bracket in "[{")
        return texts if len(texts) == len(cells) and depth <= MAX_NESTING else None
    return None


def _extra(cells: Cells) -> str:
    level: list[Any] = [cells]
    for _ in range(MAX_NESTING + 1):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return _TO_JSON(cells)
    raise nested_too_deeply()


def _caption(cell: Any, may_be_empty: bool) -> str:
    if type(cell) is not str:
        if isinstance(cell, bool | dict | list):
            raise malformed("the caption is not text")
        cell = "" if cell is None else str(cell)
    caption = cell.strip()
    if not (caption or may_be_empty):
        raise RowError(Reason.EMPTY_CAPTION, "the caption is empty")
    if len(caption.encode(errors="replace")) > MAX_CAPTION_BYTES:
        raise RowError(Reason.TOO_LARGE, f"the caption is over the limit of {MAX_CAPTION_BYTES:,} bytes")
    if "\0" in caption:
        raise malformed("the caption has a NUL byte; if the file is UTF-16, pass --encoding utf-16")
    return caption


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
