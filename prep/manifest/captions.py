"""A row's captions from several columns, from cells inside cells, and from templates."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from prep.errors import UsageError
from prep.manifest.columns import CAPTIONS, listed, match_layout
from prep.manifest.entries import RowError, Table, malformed
from prep.manifest.formats.jsonlines import Rows, parse_value
from prep.manifest.layouts import Cells, plain
from prep.manifest.options import TEMPLATE_PART, ManifestOptions

ROWS_CHECKED = 100
# FineVideo, and WebDataset tars that the hub has turned into Parquet, keep their text in a `json` column.
_NESTED_CAPTIONS = ("json.content_metadata.description", "json.caption")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_ABSENT: Any = object()


def class_words(name: str) -> str:
    """`FlyingKite` and `flying_kite` are both `flying kite`."""
    return " ".join(_WORD_START.sub(" ", name).replace("_", " ").lower().split())


@dataclass(frozen=True)
class Captions:
    columns: Sequence[str]
    templates: Sequence[str] = ()
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __str__(self) -> str:
        return " + ".join([*self.columns, *map(repr, self.templates)])

    def take(self, row: Cells) -> list[Any]:
        """Those that are not blank. Caption columns leave the row; a template's columns stay in it."""
        found: list[Any] = []
        for column in self.columns:
            cell = self._cell(row, column)
            found += cell if isinstance(cell, list) else [cell]
        found += [self._fill(template, row) for template in self.templates]
        for column in self.columns:
            if (key := _key(row, column)) not in self.classes:
                row.pop(key, None)
        return [caption for caption in found if not _is_blank(caption)]

    def require_in(self, rows: Sequence[Cells], file: str) -> None:
        """Raise unless each column that is needed is in one of these rows."""
        needed = dict.fromkeys(self.columns, "--caption-column")
        needed |= {
            name: "--caption-template" for text in self.templates for name in TEMPLATE_PART.findall(text)
        }
        for column, flag in needed.items():
            if column and rows and all(_look_up(row, column) is _ABSENT for row in rows):
                shown = listed(dict.fromkeys(name for row in rows for name in _paths(row)))
                raise UsageError(f"{file} has no column {column!r} ({flag}); its columns are {shown}")

    def added_to(self, table: Table) -> Table:
        return replace(table, columns=[*table.columns, CAPTIONS], rows=partial(self._rows, table))

    def _rows(self, table: Table) -> Rows:
        for place, row in table.rows():
            if not isinstance(row, RowError):
                try:
                    captions = self.take(row)
                    row[CAPTIONS] = captions[0] if len(captions) == 1 else captions
                except RowError as error:
                    row = error
            yield place, row

    def _cell(self, row: Cells, column: str) -> Any:
        cell, names = _look_up(row, column), self.classes.get(_key(row, column))
        if names and type(cell) is int:
            return class_words(names[cell]) if 0 <= cell < len(names) else None  # test splits have -1
        return None if cell is _ABSENT else cell

    def _fill(self, template: str, row: Cells) -> str | None:
        """None when a cell is blank, because the template's own words are no caption."""
        texts = {}
        for column in filter(None, TEMPLATE_PART.findall(template)):
            cell = self._cell(row, column)
            items = [item for item in (cell if isinstance(cell, list) else [cell]) if not _is_blank(item)]
            if any(isinstance(item, dict | list | tuple) for item in items):
                raise malformed(f"{column} is not text")
            texts[column] = ", ".join(str(item).strip() for item in items)
        if not all(texts.values()):
            return None
        return TEMPLATE_PART.sub(lambda part: texts[part[1]] if part[1] else part[0][0], template)


def captions_for(table: Table, file: str, options: ManifestOptions) -> Captions | None:
    """None when one of the table's own columns holds the captions as they are."""
    columns, own = options.caption_columns, dict.fromkeys(table.columns)
    if not options.templates:
        if len(columns) == 1 and "." not in columns[0] and _key(own, columns[0]) not in table.classes:
            return None
        if len(columns) == 1 and _key(own, columns[0]) in own.keys() - table.classes:
            return None
        if not columns and ("json" not in own or match_layout(table.columns, options)):
            return None
    rows = [own | row for _, row in islice(table.rows(), ROWS_CHECKED) if not isinstance(row, RowError)]
    if not columns and not options.templates:
        found = (name for name in _NESTED_CAPTIONS if any(_look_up(row, name) is not _ABSENT for row in rows))
        columns = [next(found, "caption")]
    captions = Captions(columns, options.templates, table.classes)
    captions.require_in(rows, file)
    return captions


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _key(cells: Iterable[str], name: str) -> str:
    """The row's own spelling of a name."""
    return name if name in cells else next((key for key in cells if plain(key) == plain(name)), name)


def _look_up(cell: Any, name: str) -> Any:
    """A dot leads into a cell that is an object, or the JSON text of one."""
    if not isinstance(cell := _parsed(cell), dict):
        return _ABSENT
    if (key := _key(cell, name)) in cell:
        return cell[key]
    outer, dot, inner = name.partition(".")
    return _look_up(cell.get(_key(cell, outer)), inner) if dot else _ABSENT


def _parsed(cell: Any) -> Any:
    return parse_value(cell) if isinstance(cell, str) and cell.startswith("{") else cell


def _paths(row: Cells, depth: int = 3) -> Iterator[str]:
    for name, cell in row.items():
        if depth > 1 and isinstance(cell := _parsed(cell), dict) and cell:
            yield from (f"{name}.{inner}" for inner in _paths(cell, depth - 1))
        else:
            yield name
