"""A user's table, from a file or from memory, as Arrow columns."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.columns.cells import converted, is_no_number, is_number, joined, type_of
from prep.errors import UsageError
from prep.manifest.entries import RowError
from prep.manifest.formats.open import open_any
from prep.media.files import open_stored, open_text, reading
from prep.progress import Progress

_ROWS_AT_ONCE = 1 << 16


class UserTable(NamedTuple):
    name: str
    on: str  # the column that names the samples, in lower case whichever case the table has it in
    rows: pa.Table
    typed: bool = True
    decimal_comma: bool = False


def read_file(location: str, encoding: str | None, on: Sequence[str], *, alone: bool = False) -> UserTable:
    """The first of the columns `on` that it has names the samples. With `alone`, no other is read."""
    with reading(location), open_stored(location) as file:
        if file.read(4) == b"PAR1":  # Arrow keeps its types, such as a vector's
            parquet = pq.ParquetFile(file)
            naming = _naming(location, parquet.schema_arrow.names, on)
            return _named(location, parquet.read([naming] if alone else None), on)
    source = open_any(location, encoding, header=on)
    naming = _naming(location, source.columns, on)
    if twice := [name for name in source.columns if source.columns.count(name) > 1 and not alone]:
        raise UsageError(f"{location} has two columns called {twice[0]!r}: rename one")
    rows, parts = source.rows(), [pa.table({name: pa.nulls(0) for name in source.columns})]
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        parts.append(_as_table(batch, [naming] * alone))
    try:
        table = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(f"{location} has values of different types in one column: {error}") from None
    # pandas saves its row numbers without a name, and a column without one is called by its place.
    if source.columns[0] == "1" and not source.typed:
        with reading(location), open_text(location, encoding) as text:
            table = table if re.match(r'\ufeff?\s*"?1\b', text.read(99)) else table.drop_columns("1")
    return _named(location, table, on)._replace(typed=source.typed, decimal_comma=source.decimal_comma)


def read_object(table: Any, on: Sequence[str]) -> UserTable:
    """A DataFrame, an Arrow table, or whatever else Arrow makes a table of."""
    name = f"the {type(table).__name__}"
    try:
        return _named(name, pa.table(table), on)
    except UsageError:
        raise
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise UsageError(
            f"annotate takes a table or a function, and {name} is neither: {cause:.300}"
        ) from None


def with_types(table: UserTable, columns: pa.Table, progress: Progress) -> pa.Table:
    """Some of the table's columns and rows, with the types that a manifest's cells would get."""
    texts = {name: columns[name] for name in columns.column_names if columns[name].type == pa.string()}
    decimal_comma = table.decimal_comma and any(
        pc.any(pc.match_substring_regex(cells, r"^[-+]?\d+,\d+$")).as_py() for cells in texts.values()
    )
    with duckdb.connect() as database:
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        for name, cells in texts.items():
            cells = written = pc.if_else(pc.equal(cells, ""), None, cells)
            if decimal_comma:  # 1.200 may then be twelve hundred, and so is no number
                written = pc.replace_substring_regex(cells, r"^([-+]?\d+)\.(\d+)$", r"\1_\2")
                written = pc.replace_substring_regex(written, r"^([-+]?\d*),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
            relation = database.from_arrow(pa.table({"cell": cells, "written": written}))
            if (kind := _type_of_all(written, table.typed)) not in ("", "VARCHAR"):
                cells = relation.project(converted("written", kind)).to_arrow_table()[0]
            elif not table.typed and relation.filter(is_number("written")).limit(1).fetchall():
                for (odd,) in relation.filter(is_no_number("written")).project("cell").limit(1).fetchall():
                    progress.tell(
                        f"{name} has numbers, but is kept as text because it also holds {odd!r:.60}."
                    )
            columns = columns.set_column(columns.column_names.index(name), name, cells)
    return columns


def _type_of_all(cells: pa.ChunkedArray, typed: bool) -> str:
    kind, distinct = "", cells.drop_null().unique()
    for start in range(0, len(distinct), _ROWS_AT_ONCE):
        for cell in distinct.slice(start, _ROWS_AT_ONCE).to_pylist():
            if (kind := joined(kind, type_of(cell, typed))) == "VARCHAR":
                return kind
    return kind


def _naming(table: str, names: Sequence[str], on: Sequence[str]) -> str:
    for wanted in on:
        if len(found := [name for name in names if name.strip().lower() == wanted]) == 1:
            return found[0]
        if found:
            break
    raise UsageError(
        f"{table} needs one column called {' or '.join(on)}, which names each row's sample;"
        f" its columns are {', '.join(repr(name[:40]) for name in names[:30])}"
    )


def _named(table: str, rows: pa.Table, on: Sequence[str]) -> UserTable:
    """Text comes in one form, however a library held it. pandas' row numbers are left out."""
    naming, names, columns = _naming(table, rows.column_names, on), [], []
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
        if name != "__index_level_0__":
            names.append(name.strip().lower() if name == naming else name)
            columns.append(cells.cast(pa.string() if kind in (pa.large_string(), pa.string_view()) else kind))
    return UserTable(table, naming.strip().lower(), pa.Table.from_arrays(columns, names))


def _as_table(batch: list[tuple[str, Any]], only: list[str]) -> pa.Table:
    for place, row in batch:
        if isinstance(row, RowError):
            raise UsageError(f"{place}: {row.message}")
    columns = {}
    for name in only or dict.fromkeys(name for _, row in batch for name in row):
        cells = [row.get(name) for _, row in batch]
        if any(isinstance(cell, float) for cell in cells):  # JSON's reader gives these two as text
            cells = [float(cell) if cell in ("Infinity", "-Infinity") else cell for cell in cells]
        try:
            columns[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError, UnicodeError):
            at, error = _first_misfit(cells)
            cause = str(error)
            if isinstance(error, UnicodeError):
                cause = "name the file's encoding with --encoding"
            elif earlier := [cell for cell in cells[:at] if cell is not None]:
                cause = f"an earlier row has {earlier[0]!r:.60}, and a column has one type"
            raise UsageError(
                f"{batch[at][0]}: column {name!r} cannot hold {cells[at]!r:.60}: {cause}"
            ) from None
    return pa.table(columns)


def _first_misfit(cells: list[Any]) -> tuple[int, Exception | None]:
    """Arrow does not say which cell it stopped at, so this halves the rows until one is left."""
    fitting, failing, cause = 0, len(cells) + 1, None
    while failing - fitting > 1:
        try:
            pa.array(cells[: (middle := (fitting + failing) // 2)])
            fitting = middle
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            failing, cause = middle, error
    return fitting, cause
