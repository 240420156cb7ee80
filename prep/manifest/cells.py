"""Reading a row's cells: by name, by a path into lists and objects, and through templates."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from prep.errors import Reason, UsageError
from prep.manifest.entries import Cells, RowError, malformed
from prep.manifest.formats.jsonlines import parse_value
from prep.manifest.options import TEMPLATE_PART

ABSENT: Any = object()
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_LIST_TEXT = re.compile(r"""\[\s*(?:[\[({'"\]]|[\d.]+\s*,)""")  # and not `[Music]`
_TUPLE_TEXT = re.compile(r"""\(\s*(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*,.*\)\s*$""", re.DOTALL)
_MAX_LIST_SYNTAX = 2**17  # characters outside strings; Python's parser takes hundreds of bytes for each
_STRING_OR_BLANK = re.compile(
    r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)(\s*+(?=['"]))?|\b(?:nan|null)\b""", re.DOTALL
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@lru_cache(4096)
def plain(name: str) -> str:
    """`Start Time`, `start_time` and `startTime` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def words(name: str) -> str:
    """`FlyingKite` and `flying_kite` are both `flying kite`."""
    return " ".join(_WORD_START.sub(" ", name).replace("_", " ").lower().split())


def listed(columns: Iterable[str]) -> str:
    return ", ".join(repr(column[:60]) for column in islice(dict.fromkeys(columns), 60))


def is_blank(cell: Any) -> bool:
    return cell is None or cell is ABSENT or (isinstance(cell, str) and not cell.strip())


def key_of(cells: Iterable[str], name: str) -> str:
    """The row's own spelling of a name."""
    return name if name in cells else next((key for key in cells if plain(key) == plain(name)), name)


def look_up(cell: Any, path: str) -> Any:
    """A dot leads into an object, or into a list: to the item with that number, or else to all of them."""
    if isinstance(cell := opened(cell), dict) and (key := key_of(cell, path)) in cell:
        return cell[key]
    outer, dot, inner = path.partition(".")
    if isinstance(cell, dict):
        return look_up(cell.get(key_of(cell, outer)), inner) if dot else ABSENT
    if isinstance(cell, list) and not outer.removeprefix("-").isdecimal():
        return [found for item in cell if (found := look_up(item, path)) is not ABSENT] or ABSENT
    if isinstance(cell, list) and -len(cell) <= int(outer) < len(cell):
        return look_up(cell[int(outer)], inner) if dot else cell[int(outer)]
    return ABSENT


def paths(cell: Any, depth: int = 3) -> Iterator[str]:
    """The paths into a row, as the first item of each list shows them."""
    for name, inner in cell.items():
        inner = inner[0] if isinstance(inner := opened(inner), list) and inner else inner
        if depth > 1 and isinstance(inner, dict) and inner:
            yield from (f"{name}.{path}" for path in paths(inner, depth - 1))
        else:
            yield name


def opened(cell: Any) -> Any:
    """The object or list that a cell holds as text. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.startswith("{"):
        with suppress(RowError):
            value = as_list(f"[{cell}]", "")[0] if cell.startswith("{'") else parse_value(cell)
            return value if isinstance(value, dict) else cell
    elif isinstance(cell, str) and (_LIST_TEXT.match(cell) or _TUPLE_TEXT.match(cell)):
        with suppress(RowError):
            return as_list(cell, "")
    return cell


def as_captions(cell: Any) -> Any:
    """A list of texts is one in any row, whatever the others hold. `[1, 2]` may be a caption."""
    items = opened(cell)
    is_list = isinstance(items, list) and (not items or any(isinstance(one, str | dict) for one in items))
    return items if is_list else cell


def as_list(cell: Any, column: str) -> Any:
    """A list as JSON, Python or NumPy prints it. Tuples become lists, and `nan` and `null` None."""
    if not (isinstance(cell, str) and (cell.startswith("[") or _TUPLE_TEXT.match(cell))):
        return cell
    if len(cell) > _MAX_LIST_SYNTAX and len(_STRING_OR_BLANK.sub("_", cell)) > _MAX_LIST_SYNTAX:
        message = f"{column} has over {_MAX_LIST_SYNTAX:,} characters outside its strings"
        raise RowError(Reason.TOO_LARGE, message)
    # Most cells are JSON, perhaps but for their quotes, and that parser is many times faster.
    with suppress(ValueError, RecursionError):
        text = cell if '"' in cell or "\\" in cell else cell.replace("'", '"')
        return _JSON.decode(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is, with a warning
            return json.loads(json.dumps(ast.literal_eval(_STRING_OR_BLANK.sub(_as_python, cell))))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise malformed(f"{column} is not a list: {cell[:60]!r}") from None


def _as_python(match: re.Match[str]) -> str:
    if match[2] == "":
        raise ValueError("Python would join two strings that have no comma between them")
    return match[1].replace("\n", "\\n") + "," * bool(match[2]) if match[1] else "None"


def needs(templates: Iterable[str]) -> list[str]:
    """The columns that templates name."""
    return [name for template in templates for name, _ in TEMPLATE_PART.findall(template) if name]


def fill(template: str, cell_of: Callable[[str], Any]) -> str | None:
    """None when a cell is blank, because the template's own words are no caption and no name."""
    text = ""
    for before, name, width in _parts(template):
        cell = cell_of(name) if name else ""
        if name and (type(cell) is not str or not cell):
            items = [item for item in (cell if isinstance(cell, list) else [cell]) if not is_blank(item)]
            if any(isinstance(item, dict | list | tuple) for item in items):
                raise malformed(f"{name} is not text")
            cell = ", ".join(str(item).strip() for item in items)
        if name and not (cell := cell.strip()):
            return None
        text += before + (cell.partition(".")[0].zfill(int(width)) if width else cell)
    return text


@lru_cache(256)
def _parts(template: str) -> list[tuple[str, str, str]]:
    """Each text, with the column and the width that follow it."""
    parts, at = [], 0
    for part in TEMPLATE_PART.finditer(template):
        parts.append((template[at : part.start() + (not part[1])], part[1], part[2]))
        at = part.end()
    return [*parts, (template[at:], "", "")]


@dataclass(frozen=True)
class Captions:
    """A row's captions from several columns and templates."""

    columns: Sequence[str]
    templates: Sequence[str] = ()
    classes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # names, by column and code

    def take(self, row: Cells) -> list[Any]:
        """Those that are not blank. Caption columns leave the row; a template's columns stay in it."""
        found: list[Any] = []
        for column in self.columns:
            found += cell if isinstance(cell := as_captions(self._cell(row, column)), list) else [cell]
        found += [fill(template, lambda column: self._cell(row, column)) for template in self.templates]
        for column in self.columns:
            if (key := key_of(row, column)) not in self.classes:
                row.pop(key, None)
        return [caption for caption in found if not is_blank(caption)]

    def require_in(self, rows: Sequence[Cells], file: str) -> None:
        """Raise unless each column that is needed is in one of these rows."""
        for flag, columns in (("column", self.columns), ("template", needs(self.templates))):
            for column in columns:
                if rows and all(look_up(row, column) is ABSENT for row in rows):
                    shown = listed(path for row in rows for path in paths(row))
                    raise UsageError(
                        f"{file} has no column {column!r} (--caption-{flag}); its columns are {shown}"
                    )

    def _cell(self, row: Cells, column: str) -> Any:
        cell = look_up(row, column)
        if names := self.classes and self.classes.get(key_of(row, column)):
            return names.get(class_code(cell))  # test splits have -1
        return cell


def class_code(cell: Any) -> str:
    """`007`, 7 and 7.0 are one class, and a blank is none."""
    code = str(cell).strip().removesuffix(".0")
    return code.lstrip("0") or code[:1]
