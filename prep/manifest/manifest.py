"""An opened manifest: its entries checked, selected and numbered."""

import hashlib
import json
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

from prep.errors import Reason, UsageError
from prep.manifest.entries import (
    MAX_CAPTION_BYTES,
    MAX_NESTING,
    Entry,
    Reader,
    RowError,
    malformed,
    nested_too_deeply,
    split_name,
)
from prep.manifest.layouts import Choice
from prep.manifest.locating import MediaRoot, Moved
from prep.manifest.rows import Record, Rejection, Unselected
from prep.manifest.times import parse_span, positive
from prep.media.files import is_video_name, read_blocks
from prep.media.finding import unread_archive, without_query
from prep.media.locations import absolute
from prep.media.parquet import ParquetCell
from prep.media.ref import MediaRef

_MAX_SOURCE = 8192  # characters; servers refuse longer URLs
_TO_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Manifest:
    def __init__(self, name: str, reader: Reader, root: MediaRoot, choice: Choice) -> None:
        self.name, self.options, self.media_root = name, choice.options, root.location
        if self.options.split is not None and not reader.has_splits:
            raise UsageError(f"{name} has no split or subset column, so --split cannot select from it")
        self.layout, self.layout_text = reader.layout.name, reader.layout.toml
        # The file calls its media images, so names without an extension are too. Reading a row that names a
        # video takes this back, which makes it final only once the rows have been read.
        self.stills = reader.layout.holds == "stills"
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
            "are called otherwise, make their names from cells, as in --media-column 'clip_{id:06}'."
        )

    def rows(self, *, locate: bool = True) -> Iterator[Record | Rejection | Unselected]:
        """Every row, numbered from 0. Its number does not depend on the split or the limit.

        Without `locate` no media is looked for, and a record's location is its source.
        """
        return (row for row, _ in self._rows(locate))

    def identified_rows(
        self, earlier_roots: Collection[str] = ()
    ) -> Iterator[tuple[Record | Rejection | Unselected, int, list[int]]]:
        """Each row with a 64-bit identity, by which `--append` knows it again. An unselected row has 0.

        The identity stays the same when the row moves in the file, or when its missing media arrives. That of
        a row inside an archive has the archive's path, so those that it had under `earlier_roots` follow.
        """
        for row, entry in self._rows(locate=True):
            if isinstance(row, Unselected):
                yield row, 0, []
                continue
            tar = entry.path if entry.member else None
            if isinstance(entry.member, ParquetCell):
                file = posixpath.basename(without_query(tar or ""))  # its folder and its signature may change
                yield row, _identity(row, entry, file), []
            else:
                before = (self.as_under(root, tar) for root in earlier_roots) if tar else ()
                yield row, _identity(row, entry, tar), [_identity(row, entry, old) for old in before if old]

    def as_under(self, root: str, location: str) -> str | None:
        """Where a file under this media root would have been under another. None when it is not under it."""
        old, new = root.split("/"), self.media_root.split("/")
        while min(len(old), len(new)) > 1 and old[-1] == new[-1] and re.search(r"[*?\[{]", new[-1]):
            del old[-1], new[-1]  # the pattern of a glob
        folder = "/".join(new)
        return "/".join(old) + location[len(folder) :] if f"{location}/".startswith(f"{folder}/") else None

    def _rows(self, locate: bool) -> Iterator[tuple[Record | Rejection | Unselected, Entry]]:
        # Not on opening, so that a build which has its plan already can carry on.
        if doubt := self._reader.doubt:
            raise UsageError(doubt)
        wanted = None if self.options.split is None else split_name(self.options.split)
        limit, taken = self.options.limit, 0
        splits: set[str] = set()
        for number, entry in enumerate(self._reader.entries()):
            # A row too broken to show its split is reported under any split.
            if wanted is not None and not (entry.error and entry.split is None):
                split = split_name(entry.split)
                if len(splits) < 20 or split == wanted:
                    splits.add(split)
                if split != wanted:
                    yield Unselected(number), entry
                    continue
            if taken == limit or not entry.is_kept:
                yield Unselected(number), entry
                continue
            taken += 1
            yield self._check(number, entry, locate), entry
        if wanted is not None and wanted not in splits:
            found = ", ".join(repr(split[:40]) for split in sorted(splits))
            raise UsageError(f"no row of {self.name} is in split {self.options.split!r}; it has {found}")

    def _check(self, number: int, entry: Entry, locate: bool) -> Record | Rejection:
        start = end = None
        caption = extra = ""
        error, source, layout, uncaptioned = entry.error, entry.source, self._layout, self.options.uncaptioned
        try:
            if error is None or (uncaptioned and error.reason is Reason.EMPTY_CAPTION):
                if entry.start is not None or entry.end is not None:
                    start, end = parse_span(entry.start, entry.end, self._reader.decimal_comma)
                    entry.start, entry.end = start, end
                caption = "" if error else _caption(entry.caption, uncaptioned)
                extra = _extra(entry.extra) if entry.extra else "{}"
                if len(source) > _MAX_SOURCE or "\0" in source:
                    raise malformed("the media cell is not a name, an id or a URL")
                if not (source.isascii() and caption.isascii() and extra.isascii()):
                    self._require_text(source + caption + extra)
                if entry.path or not locate:
                    media = MediaRef(entry.path or source, entry.member)
                elif self._moved.is_likely and (moved := self._moved.find(source)):
                    media = moved
                else:
                    media, span = self._root.locate(entry, layout)
                    start, end = span or (start, end)
                if not (path := media.location).isascii() and _printable(path) != path:
                    raise malformed("the name of the file or its folder is not valid UTF-8: rename it")
                self.stills = self.stills and not is_video_name(media.name)
                video = layout.video_of(entry) if layout.video else entry.video
                return Record(number, source, media, caption, start, end, extra, None, video, self._slack)
        except RowError as raised:
            error = raised
        source, message = (
            _printable(entry.source[:_MAX_SOURCE]),
            _printable(f"{entry.place}: {error.message}"),
        )
        # With a record it can be tried again, once the archive has been fetched anew.
        lost = Record(number, source, error.media, caption, start, end, extra) if error.media else None
        return Rejection(number, source, start, end, error.reason, message, lost)

    def _require_text(self, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            # Bytes that did not decode are kept as the surrogates in this range.
            if not "\udc80" <= (half := text[error.start]) <= "\udcff":
                raise malformed(f"the row has {half!a}, which is half of a surrogate pair") from None
            encoding = self.options.encoding or "utf-8"
            raise malformed(
                f"the row is not {encoding} text; name the file's encoding with --encoding"
            ) from None


def _extra(cells: dict[str, Any]) -> str:
    try:
        text = _TO_JSON(cells)
    except RecursionError:
        raise nested_too_deeply() from None
    level: list[Any] = [cells]
    if len(text) > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING:
        for _ in range(MAX_NESTING + 1):
            children = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise nested_too_deeply()
    return text


def _identity(row: Record | Rejection, entry: Entry, container: str | None) -> int:
    caption = entry.caption.strip() if isinstance(entry.caption, str) else entry.caption
    # A clip that is cut already keeps the times that it had while its file was missing.
    cut = isinstance(row, Record) and row.start is None and row.end is None
    start, end = (entry.start, entry.end) if cut else (row.start, row.end)
    identity = ascii((entry.source, container, start, end, caption)).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest()) or 1


def _caption(cell: Any, may_be_empty: bool) -> str:
    if type(cell) is not str:
        if isinstance(cell, bool | dict | list):
            raise malformed("the caption is not text")
        cell = "" if cell is None else str(cell)
    caption = cell.strip()
    if not (caption or may_be_empty):
        raise RowError(Reason.EMPTY_CAPTION, "the caption is empty")
    if len(caption) > MAX_CAPTION_BYTES // 4 and len(caption.encode(errors="replace")) > MAX_CAPTION_BYTES:
        raise RowError(Reason.TOO_LARGE, f"the caption is over the limit of {MAX_CAPTION_BYTES:,} bytes")
    if "\0" in caption:
        raise malformed("the caption has a NUL byte; if the file is UTF-16, pass --encoding utf-16")
    return caption


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
