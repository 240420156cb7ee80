"""A user's table of columns, read with the types that its format or its cells show."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.errors import UsageError
from prep.manifest.entries import RowError, Table
from prep.manifest.files import open_stored, read_lines, reading
from prep.manifest.formats.open import open_table
from prep.manifest.options import ManifestOptions

_ROWS_AT_ONCE = 1 << 16
_NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
# Only what is written as numbers are is a number, so that 007 and an id of 20 digits stay as they are.
_WHOLE = r"[-+]?(0|[1-9]\d{0,17})"
_NUMBER = r"[-+]?(((0|[1-9]\d{0,17})(POINT\d*)?|POINT\d+)(e[-+]?\d+)?|inf)"


def read_user_table(location: str, encoding: str | None) -> pa.Table:
    """Its column of keys is called `key`, in whichever case the file has it."""
    with reading(location), open_stored(location) as file:
        is_parquet = file.read(4) == b"PAR1"
        table = pq.ParquetFile(file).read() if is_parquet else None
    if table is None:
        table = _read_text(location, encoding)
    names = ["key" if name.strip().lower() == "key" else name for name in table.column_names]
    if names.count("key") != 1:
        raise UsageError(
            f"{location} needs one column called key, with the keys of the dataset's samples;"
            f" its columns are {', '.join(repr(name[:40]) for name in names[:30])}"
        )
    # pandas saves its row numbers too, without a name in CSV, where that column is then called 1.
    numbers = {"1"} if names[0] == "1" and not is_parquet else {"__index_level_0__"}
    return table.rename_columns(names).select([at for at, name in enumerate(names) if name not in numbers])


def _read_text(location: str, encoding: str | None) -> pa.Table:
    source = open_table(location, location, _finding_the_header(location, ManifestOptions(encoding=encoding)))
    if twice := [name for name in source.columns if source.columns.count(name) > 1]:
        raise UsageError(f"{location} has two columns called {twice[0]!r}: rename one")
    rows, parts = source.rows(), [pa.table({name: pa.nulls(0) for name in source.columns})]
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        parts.append(_as_table(batch))
    try:
        table = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(f"{location} has values of different types in one column: {error}") from None
    if _is_json(location, encoding):
        return table
    columns = zip(table.column_names, table.columns, strict=True)
    return pa.table(
        {name: cells if name.lower() == "key" else _typed(cells, source) for name, cells in columns}
    )


def _finding_the_header(location: str, options: ManifestOptions) -> ManifestOptions:
    """The reader of manifests knows the header by two of its names, and passes over titles above it."""
    for _, line in islice(read_lines(location, options.encoding), 200):
        names = [name.strip('" \r\n') for name in re.split("[\t,;|]", str(line))]
        if "key" in map(str.lower, names):
            if not (others := [name for name in names if name.lower() not in ("", "key")]):
                raise UsageError(f"{location} has no column beside key")
            return replace(options, layout="table", media_column="key", caption_column=others[0])
    return options


def _is_json(location: str, encoding: str | None) -> bool:
    lines = (str(line).strip() for _, line in read_lines(location, encoding))
    return bool(re.match(r"\{|\[\s*(\{|$)", next(filter(None, lines), "")))


def _as_table(batch: list[tuple[str, Any]]) -> pa.Table:
    for place, row in batch:
        if isinstance(row, RowError):
            raise UsageError(f"{place}: {row.message}")
    columns = {}
    for name in dict.fromkeys(name for _, row in batch for name in row):
        cells = [row.get(name) for _, row in batch]
        try:
            columns[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError, UnicodeError):
            at, error = _first_misfit(cells)
            advice = "name the file's encoding with --encoding" if isinstance(error, UnicodeError) else error
            raise UsageError(
                f"{batch[at][0]}: column {name!r} cannot hold {cells[at]!r:.60}: {advice}"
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


def _typed(cells: pa.ChunkedArray, source: Table) -> pa.ChunkedArray:
    """Whole numbers, numbers, truth values or dates when every cell is one, and otherwise text."""
    cells = cells.cast(pa.string())
    words = pc.utf8_lower(cells)
    words = pc.if_else(pc.is_in(words, pa.array(_NO_VALUE)), None, words)
    forms = [
        (_WHOLE, pa.int64()),
        *(
            (_NUMBER.replace("POINT", point), pa.float64())
            for point in [r"\.", ","][: 1 + source.decimal_comma]
        ),
        ("true|false", pa.bool_()),
        (r"\d{4}-\d\d-\d\d", pa.date32()),
    ]
    for pattern, kind in forms:
        if pc.all(pc.match_substring_regex(words, f"^({pattern})$")).as_py():
            with suppress(pa.ArrowInvalid):  # Such as the 30th of February.
                return pc.replace_substring(pc.utf8_ltrim(words, "+"), ",", ".").cast(kind)
    return pc.if_else(pc.equal(cells, ""), None, cells)
