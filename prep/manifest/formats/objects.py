"""Rows that a program hands over: dicts, a pandas or Arrow table, or a `datasets.Dataset`.

They are read once, so a generator will do. Media is known by a digest of its bytes, and the rows by a digest
of them all, so a resumed build notices any change.
"""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from PIL import Image

from prep.errors import UsageError
from prep.manifest.entries import MAX_NESTING, Embedded, Table, malformed
from prep.manifest.formats import embedded
from prep.manifest.layouts import Choice, find_column
from prep.media.listing import database
from prep.media.ref import GivenBytes, MediaRef
from prep.media.spool import Extent, Spool

NAME = "the source"
_BYTES = bytes | bytearray | memoryview
_UNREADABLE = (OSError, ValueError, AssertionError)  # Pillow asserts that a picture's file is still open


class GivenRows:
    def __init__(self, source: Any, choice: Choice) -> None:
        self._spool = Spool()
        self._places = database("places (digest, start, size)", [], "digest")
        # Media in an Arrow table can be fetched from there again, and is not copied.
        self._arrow: Any = None
        self._classes: dict[str, dict[str, str]] = {}
        rows = self._rows_of(source)
        first = list(map(_as_it_is_now, islice(rows, 100)))
        objects = [row for row in first if isinstance(row, Mapping)]
        columns = list({str(key): None for row in objects for key in row})
        if not columns:
            raise UsageError(f"{NAME} has no rows that are dicts" if first else f"{NAME} has no rows")
        binary = [one for one in columns if any(_holds_media(row.get(one)) for row in objects)]
        named = find_column(choice.general.media, tuple(columns))
        media = embedded.media_column(columns, binary, choice) or (named if "media" in choice.named else None)
        self._media = media or (named if named in columns else "")
        table = embedded.spooled_table(
            self._spooled(chain(first, rows), binary), columns, self._media, self._spool
        )
        kept = [column for column in columns if column == self._media or column not in binary]
        self.table: Table = replace(table, columns=kept, embedded=media, classes=self._classes)

    def read(self, location: str) -> bytes | None:
        """None when these rows do not have that media."""
        if not (place := self._place_of(location)):
            return None
        start, size = place
        if size is None:
            return _content(self._arrow(start)[self._media][0].as_py())[0]
        with Extent(self._spool, start, size).open() as file:
            return file.read()

    def _place_of(self, location: str) -> Any:
        return self._places.execute("SELECT start, size FROM places WHERE digest = ?", [location]).fetchone()

    def _rows_of(self, source: Any) -> Iterator[Any]:
        package = type(source).__module__.partition(".")[0]
        if isinstance(source, Mapping):
            split = next(iter(source), None) if package == "datasets" else None
            advice = f"one of its splits, as in source[{split!r}]" if split else "a list of dicts"
            raise UsageError(f"source is a {type(source).__name__}; give {advice}")
        if package == "datasets":
            if source.features:
                self._classes = embedded.class_names(source.features.arrow_schema)
            if not hasattr(source, "__len__"):
                return iter(source.decode(False) if source.features else source)
            if source.format["type"] != "custom":  # a transform's rows are not those that are stored
                rows = source.with_format("arrow")
                self._arrow = lambda at: rows[at]
                return (row for batch in rows.iter(16) for row in batch.to_pylist())
        if package == "pyarrow" and hasattr(source, "slice") and hasattr(source, "schema"):
            self._classes, self._arrow = embedded.class_names(source.schema), lambda at: source.slice(at, 1)
            return (row for at in range(0, len(source), 16) for row in source.slice(at, 16).to_pylist())
        if hasattr(source, "itertuples"):
            names = list(map(str, source.columns))
            return (dict(zip(names, row, strict=True)) for row in source.itertuples(index=False, name=None))
        try:
            return iter(source)
        except TypeError:
            raise UsageError(
                f"source is a {type(source).__name__}; give a path, a URL, a table or an iterable of dicts"
            ) from None

    def _spooled(self, rows: Iterator[Any], binary: list[str]) -> Iterator[embedded.SpooledRow]:
        for number, given in enumerate(rows):
            place = f"item {number} of {NAME}"
            if not isinstance(given, Mapping):
                yield place, malformed(f"it is a {type(given).__name__}, not a dict"), None
                continue
            row = {str(key): cell for key, cell in given.items() if key not in binary}
            if not _holds_media(cell := given.get(self._media)):
                # The cell goes through JSON with the rest of the row, which makes ids and paths plain.
                yield place, row | {self._media: cell} if self._media else row, None
                continue
            row.pop(self._media, None)
            try:
                data, name = _content(cell)
            except _UNREADABLE as error:
                yield place, malformed(f"its picture cannot be read: {str(error) or 'it is closed'}"), None
            else:
                yield place, row, name if data is None else self._keep(data, name, number)

    def _keep(self, data: bytes, name: str | None, number: int) -> Embedded:
        location = f"sha256:{hashlib.sha256(data).hexdigest()[:32]}"
        if not self._place_of(location):
            place = (number, None) if self._arrow else self._spool.add([data])[1:]
            self._places.execute("INSERT INTO places VALUES (?, ?, ?)", [location, *place])
        file = embedded.with_extension(name or "bytes", embedded.guess_extension(data))
        return Embedded(name or location, MediaRef(location, GivenBytes(len(data), file)))


def _as_it_is_now(value: Any, depth: int = 0) -> Any:
    """A copy of a row, because a generator may reuse or close what it gave before it gives the next."""
    if isinstance(value, Mapping) and depth < MAX_NESTING:
        return {key: _as_it_is_now(cell, depth + 1) for key, cell in value.items()}
    if isinstance(value, list) and 0 < depth < MAX_NESTING:
        return [_as_it_is_now(item, depth + 1) for item in value]
    if isinstance(value, Image.Image) and depth == 1:
        with suppress(*_UNREADABLE):  # its row is rejected when it is read again
            return _content(value)[0]
    return bytes(value) if isinstance(value, _BYTES) else value


def _holds_media(cell: Any) -> bool:
    return isinstance(cell, _BYTES | Image.Image) or (
        isinstance(cell, Mapping) and cell.keys() <= {"bytes", "path"} and bool(cell)
    )


def _content(cell: Any) -> tuple[bytes | None, str | None]:
    """A cell's bytes and its path. Either may be lacking."""
    if isinstance(cell, Mapping):
        data, path = cell.get("bytes"), cell.get("path")
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        return bytes(data) if isinstance(data, _BYTES) else None, name
    if not isinstance(cell, Image.Image):
        return bytes(cell), None
    opened = getattr(cell, "fp", None)
    is_lazy = opened and getattr(cell, "tile", None) and not getattr(cell, "decoderconfig", None)
    if opened and is_lazy and not cell.tell():
        # Its pixels have not been loaded, so it is still its file, and gives the frames of that file.
        position = opened.tell()
        opened.seek(0)
        data = opened.read()
        opened.seek(position)
        return data, None
    # Both formats keep every pixel. The orientation and the profile go along, as they would in a file.
    kind = "PNG" if cell.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    notes = {"exif": cell.getexif(), "icc_profile": cell.info.get("icc_profile")}
    cell.save(file := io.BytesIO(), kind, compress_level=1, **notes)
    return file.getvalue(), None
