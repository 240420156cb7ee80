"""A user's table of columns, read with the types that its format or its cells show."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prep.errors import UsageError
from prep.manifest.entries import RowError, Table
from prep.manifest.files import open_stored, open_text, read_lines, reading
from prep.manifest.formats.jsonlines import open_json_lines, parse_object
from prep.manifest.formats.open import open_any
from prep.manifest.options import ManifestOptions
from prep.progress import Progress

_ROWS_AT_ONCE = 1 << 16
_NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
# Only what is written as numbers are is a number, so that 007 and an id of 20 digits stay as they are.
_WHOLE = r"[-+]?(0|[1-9]\d{0,17})"
_NUMBER = r"[-+]?(((0|[1-9]\d{0,17})(POINT\d*)?|POINT\d+)(e[-+]?\d+)?|inf)"
_DATE = r"\d{4}-\d\d-\d\d"


def read_user_table(location: str, encoding: str | None, progress: Progress) -> pa.Table:
    """Its column of keys is called `key`, in whichever case the file has it."""
    with reading(location), open_stored(location) as file:
        is_parquet = file.read(4) == b"PAR1"
        table = pq.ParquetFile(file).read() if is_parquet else None
    if table is None:
        table = _read_text(location, encoding, progress)
    names = ["key" if name.strip().lower() == "key" else name for name in table.column_names]
    if names.count("key") != 1:
        raise UsageError(
            f"{location} needs one column called key, with the keys of the dataset's samples;"
            f" its columns are {', '.join(repr(name[:40]) for name in names[:30])}"
        )
    # pandas saves its row numbers too, without a name in CSV, where that column is then called 1.
    unnamed = names[0] == "1" and not is_parquet and not re.match(r'"?1\b', _start(location, encoding))
    numbers = {"1"} if unnamed else {"__index_level_0__"}
    return table.rename_columns(names).select([at for at, name in enumerate(names) if name not in numbers])


def _read_text(location: str, encoding: str | None, progress: Progress) -> pa.Table:
    options = ManifestOptions(encoding=encoding)
    if _start(location, encoding).startswith("{"):
        source = _open_lines(location, encoding)
    else:
        source = open_any(location, encoding, header={"key"})
        _finding_the_header(location, options)
    if twice := [name for name in source.columns if source.columns.count(name) > 1]:
        raise UsageError(f"{location} has two columns called {twice[0]!r}: rename one")
    rows, parts = source.rows(), [pa.table({name: pa.nulls(0) for name in source.columns})]
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        parts.append(_as_table(batch))
    try:
        table = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(f"{location} has values of different types in one column: {error}") from None
    return table if source.typed else _with_types(table, source.decimal_comma, progress)


def _finding_the_header(location: str, options: ManifestOptions) -> ManifestOptions:
    """The reader of manifests knows the header by two of its names, and passes over titles above it."""
    for _, line in islice(read_lines(location, options.encoding), 200):
        names = [name.strip('" \r\n') for name in re.split("[\t,;|]", str(line))]
        if "key" in map(str.lower, names):
            if not (others := [name for name in names if name.lower() not in ("", "key")]):
                raise UsageError(f"{location} has no column beside key")
            return options.replace(layout="table", media_column="key", caption_column=others[0])
    return options


def _start(location: str, encoding: str | None) -> str:
    with reading(location), open_text(location, encoding) as text:
        return text.read(4096).lstrip("\ufeff \t\r\n")


def _open_lines(location: str, encoding: str | None) -> Table:
    """JSON that starts with an object is JSON Lines, whatever the file is called."""
    first = next(line for _, line in read_lines(location, encoding) if str(line).strip())
    row = first if isinstance(first, RowError) else parse_object(first)
    if isinstance(row, RowError) or all(isinstance(cell, dict | list) for cell in row.values()):
        raise UsageError(
            f"{location} must be a list of objects, or have an object on each line, with a key in each"
        )
    return open_json_lines(location, location, encoding)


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


def _with_types(table: pa.Table, decimal_comma: bool, progress: Progress) -> pa.Table:
    columns = {name: table[name].cast(pa.string()) for name in table.column_names}
    if (key := next((name for name in columns if name.lower() == "key"), None)) is None:
        return table
    # A row of units or of totals has no sample's key, and must not turn a column into text.
    keyed = pc.match_substring_regex(keys := columns.pop(key), r"^\d+_\d+$")
    columns = {name: pc.if_else(keyed, cells, None) for name, cells in columns.items()}
    # Where numbers have decimal commas, 1.200 may be twelve hundred, so it stays text.
    commas = decimal_comma and any(pc.any(_match(cells, r"-?\d+,\d+")).as_py() for cells in columns.values())
    typed = {name: _typed(name, cells, "," if commas else r"\.", progress) for name, cells in columns.items()}
    return pa.table({name: typed.get(name, keys) for name in table.column_names})


def _typed(name: str, cells: pa.ChunkedArray, point: str, progress: Progress) -> pa.ChunkedArray:
    """Whole numbers, numbers, truth values or dates when every cell is one, and otherwise text."""
    words, number = pc.utf8_lower(cells), _NUMBER.replace("POINT", point)
    words = pc.if_else(pc.is_in(words, pa.array(_NO_VALUE)), None, words)
    forms = {_WHOLE: pa.int64(), number: pa.float64(), "true|false": pa.bool_(), _DATE: pa.date32()}
    for pattern, kind in forms.items():
        if pc.all(_match(words, pattern)).as_py():
            with suppress(pa.ArrowInvalid):  # Such as the 30th of February.
                return pc.replace_substring(pc.utf8_ltrim(words, "+"), ",", ".").cast(kind)
    if pc.any(numeric := _match(words, number)).as_py():
        odd = cells.filter(pc.invert(numeric))[0].as_py()
        progress.tell(f"{name} has numbers, but is kept as text because it also holds {odd!r:.60}.")
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _match(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^({pattern})$")
