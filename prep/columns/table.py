"""All of a dataset's columns as one table to ask questions of. Each is loaded when a question names it."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Protocol

import duckdb
import numpy as np
import pyarrow as pa

from prep.columns.cells import is_no_number, is_number
from prep.columns.manifest import ManifestColumns, RowColumns
from prep.columns.sources import (
    NUMBER,
    AnnotatedColumns,
    BuiltColumns,
    Column,
    ColumnSource,
    UnfinishedAnnotation,
    add_names,
    annotated_columns,
)
from prep.dataset.annotations import SCORE
from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection, ahead, arrow_numbers
from prep.errors import UsageError
from prep.media.store import Store
from prep.progress import Progress

_BATCH_BYTES = 8 << 20
_BATCH_SHARDS = 256
_QUICKLY_READ = 20_000  # samples
_GLIMPSED = 64
_QUOTING = """A name such as "end" or "aesthetic score" goes in double quotes, and 'text' in single ones"""
_NOT_ONE_VALUE = "it must give one value for each sample"


class Rows(ColumnSource, Protocol):
    """Any number of rows for each sample. Its columns come first, and the sample's are repeated."""

    def __len__(self) -> int: ...

    def owners(self, shard: ShardInfo) -> pa.ChunkedArray:
        """For each row, the place of its sample in the shard."""

    def places(self, shard: ShardInfo) -> Iterable[tuple[int, int]]:
        """The same, each with the place of the manifest's row among its sample's."""


class SampleTable:
    """`samples` has `number`, the build's columns, each annotation's, and the manifest's own.

    Of two with one name, the earlier keeps it, and the later gets its source's name in front.
    With `keep`, the manifest's columns are stored in the dataset once they have been read from its shards.
    """

    def __init__(
        self,
        reader: Selection,
        progress: Progress | None = None,
        *,
        keep: bool = True,
        rows: Rows | None = None,
    ) -> None:
        self.reader, self.progress, self.keep = reader, progress or Progress(False), keep
        self._rows, self._count = rows, len(reader if rows is None else rows)
        self.annotations = list(annotated_columns(reader))
        self._folder = tempfile.TemporaryDirectory(prefix="prep-")
        self.manifest = ManifestColumns(_with_own_rows(reader), Store(self._folder.name), self.progress, keep)
        if rows is not None and _has_several_rows(reader):
            self.manifest = RowColumns(reader, Store(self._folder.name), self.progress, rows.places)
        self._sources: list[ColumnSource] = []
        self._columns: dict[str, Column] = {}  # by name in lower case, as SQL does not tell cases apart
        self._loaded: dict[str, tuple[str, str]] = {}  # each name's table and column in the database
        if rows is not None:
            self._add(rows)
        self._add(BuiltColumns(reader))
        for source in self.annotations:
            self._add(source)
        limit = max(256 << 20, 32 * self._count)  # Beyond this the database moves columns to its folder.
        self._database = duckdb.connect(
            config={"temp_directory": f"{self._folder.name}/spill", "memory_limit": f"{limit}B"}
        )
        self._run("SET enable_progress_bar = false")
        self._run("SET GLOBAL TimeZone = 'UTC'")  # An expression keeps the same samples on every machine.
        self._run(f"CREATE VIEW samples AS SELECT range AS {NUMBER} FROM range({self._count})")
        # An expression is about this table, and has no business with files or extensions.
        self._run("SET enable_external_access = false; SET lock_configuration = true")

    def close(self) -> None:
        self._database.close()
        self._folder.cleanup()

    def columns(self, *, manifest: bool = True) -> list[Column]:
        """Those that hold a value for each sample: not embeddings, nor an annotation that is unfinished."""
        if manifest:
            self._add(self.manifest)
        unusable: list[ColumnSource] = []
        for source in self.annotations:
            if source.origin.get("kind") == "embedding" or not self._is_complete(source):
                unusable.append(source)
        return [column for column in self._columns.values() if column.source not in unusable]

    def column(self, name: str) -> Column:
        self.load([name])
        if name.lower() not in self._columns:
            raise UsageError(f"{self.reader.store.root} has no column {name!r}. {self._known([name])}")
        return self._columns[name.lower()]

    def arrow(self, columns: Sequence[str] | None = None, numbers: np.ndarray | None = None) -> pa.Table:
        """These columns, or all of `columns()`, for the samples with these rising numbers, or for all."""
        names = [column.name for column in self.columns()] if columns is None else columns
        self.load(names)
        listed = ", ".join(quoted(name if name == NUMBER else self.column(name).name) for name in names)
        return pa.Table.from_batches(*self._batches(listed, numbers))

    def batches(self, expressions: str, numbers: np.ndarray | None = None) -> Iterator[pa.RecordBatch]:
        """The values of our own SQL, in the samples' order. Ask nothing else until the last has come."""
        self.load(self.named_in(expressions))
        return self._batches(expressions, numbers)[0]

    def query(self, sql: str, *parameters: object) -> Any:
        """Our own SQL, never a user's. The result has `fetchone`, `fetchall` and `fetchnumpy`."""
        self.load(self._named(sql))
        return self.loaded(sql, *parameters)

    def loaded(self, sql: str, *parameters: object) -> Any:
        """As `query`, for columns that are loaded. It takes no alias for a column of the manifest's."""
        return self._database.cursor().execute(sql, parameters)

    def subset(self, numbers: np.ndarray) -> str:
        """What to put after FROM for only these samples, until this is called again."""
        self._offer(pa.Table.from_arrays([arrow_numbers(numbers)], [NUMBER]))
        self._run("CREATE OR REPLACE TABLE subset AS FROM batch")
        return f"samples SEMI JOIN subset USING ({NUMBER})"

    def prepare(self, expressions: Mapping[str, str]) -> list[Column]:
        """Check a user's expressions by their flags, load their columns together, and give those columns."""
        names = [name.lower() for text in expressions.values() for name in self.named_in(text)]
        self.load(names)
        for flag, expression in expressions.items():
            self.type_of(flag, expression)
        columns = [self._columns[name] for name in dict.fromkeys(names) if name in self._columns]
        theirs = {name.lower(): name for name in self.manifest.glimpse(1)} if columns else {}
        for name, source, _ in columns:
            for other in self._columns.values():
                if (
                    other.field.lower() == name.lower()
                    and other.source in self.annotations
                    and other.name != name
                ):
                    self.progress.tell(
                        f"{name} is prep's own column here. The one you added is {other.name}."
                    )
            if source is not self.manifest and name.lower() in theirs:
                self.progress.tell(
                    f"{name} is prep's own column here. The manifest's is manifest_{theirs[name.lower()]}."
                )
        return columns

    def numbers_where(self, expression: str | None, flag: str = "--where") -> np.ndarray:
        """The rising numbers of the samples for which an SQL condition holds."""
        if expression is None:
            return np.arange(self._count)
        with self._asking(flag, expression) as (values, kind):
            if kind != "BOOLEAN":
                raise UsageError(f"{_asked(flag, expression)} gives {kind}, not true or false")
            return np.flatnonzero(self._fetch(values, "coalesce(value, false)::UTINYINT", np.uint8))

    def numbers(self, flag: str, expression: str) -> np.ndarray:
        """Each sample's value of an expression that gives numbers, or NaN where it has none."""
        with self._asking(flag, expression) as (values, kind):
            if not re.fullmatch(r'U?[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*|BOOLEAN|"NULL"', kind):
                advice = self._advice(self.named_in(expression))
                raise UsageError(f"{_asked(flag, expression)} gives {kind}, not a number. {advice}".strip())
            return self._fetch(values, "coalesce(value::DOUBLE, 'nan')", np.float64)

    def ranks(self, flag: str, expression: str) -> np.ndarray:
        """For each sample a number that rises with the expression, or NaN where that has no value."""
        with self._asking(flag, expression) as (values, kind):
            if kind.startswith(("DATE", "TIME", "INTERVAL")):
                return self._fetch(values, "coalesce(epoch(value), 'nan')", np.float64)
            if kind == "VARCHAR":
                _require_words(flag, expression, values)
                return self._fetch(
                    values,
                    "if(value IS NULL, 'nan'::DOUBLE, dense_rank() OVER (ORDER BY value))",
                    np.float64,
                )
            return self._fetch(values, "coalesce(value::DOUBLE, 'nan')", np.float64)

    def ranks_that_differ(self, flag: str, expression: str, *, strictly: bool = False) -> np.ndarray:
        """Refuses a constant, and a column with no value. `strictly` also refuses one with a single value."""
        ranks = self.ranks(flag, expression)
        if np.isnan(ranks).all():
            raise UsageError(f"{_asked(flag, expression)} cannot rank: it has no value for any sample")
        if (ranks == ranks[0]).all():
            if not self.named_in(expression) and (len(ranks) > 1 or "(" not in expression):
                raise UsageError(f"{_asked(flag, expression)} cannot rank: it is a constant. {_QUOTING}")
            if strictly and len(ranks) > 1:
                raise UsageError(f"{_asked(flag, expression)} cannot rank: it is the same for every sample")
        return ranks

    def texts(self, flag: str, expression: str) -> pa.ChunkedArray:
        """Each sample's value as text, or NULL where it is missing or empty."""
        with self._asking(flag, expression) as (values, _):
            found = values.order(NUMBER).select("nullif(value::VARCHAR, '')").to_arrow_table()[0]
            if len(found) != self._count:
                raise duckdb.InvalidInputException(_NOT_ONE_VALUE)
            return found

    def groups(self, flag: str, expression: str) -> np.ndarray:
        """For each sample a number that is the same wherever the expression is."""
        with self._asking(flag, expression) as (values, _):
            return self._fetch(values, "hash(value)", np.uint64)

    def type_of(self, flag: str, expression: str) -> str:
        with self._asking(flag, expression) as (_, kind):
            return kind

    def named_in(self, expression: str) -> list[str]:
        return self._named(f"SELECT {expression}")

    def load(self, names: Iterable[str]) -> None:
        """Columns that are named together share one pass over the files. Unknown names are left out."""
        wanted = dict.fromkeys(name.lower() for name in names if name.lower() != NUMBER)
        if (unknown := wanted.keys() - self._columns.keys()) and self._may_be_in_manifest(unknown):
            self._add(self.manifest)
        new = [self._columns[name] for name in wanted if name in self._columns]
        for source in self._sources:
            if columns := [one for one in new if one.source is source and one.name not in self._loaded]:
                self._load(source, columns)

    def read(self, source: ColumnSource, shard: ShardInfo, fields: list[str]) -> pa.Table:
        """One shard's cells, as they are stored."""

        def of(level: Selection, shard: ShardInfo) -> pa.Table:
            if source is not self.manifest or level is _with_own_rows(level):
                return source.read(shard, fields)
            assert level.parent is not None
            return level.narrowed(shard, of(level.parent, level.parent_shard(shard)))

        if isinstance(source, RowColumns):
            return source.read(shard, fields)
        table = of(self.reader, shard)
        return table if self._rows is None or source is self._rows else table.take(self._rows.owners(shard))

    def _may_be_in_manifest(self, names: set[str]) -> bool:
        """A misspelt name must not cost a reading of every shard of a large dataset."""
        if len(self.reader.whole) <= _QUICKLY_READ or self.manifest.are_at_hand():
            return True
        seen = {spelling.lower() for name in self._glimpsed for spelling in (name, f"manifest_{name}")}
        # Only a few rows may have a column, so a name that is like no other is still looked for.
        known = [*seen, *self._columns, SCORE]
        return any(name in seen or not get_close_matches(name, known, 1, 0.75) for name in names)

    @cached_property
    def _glimpsed(self) -> list[str]:
        """The manifest's columns in some samples, and in the last, which an append may have given others."""
        last = self.reader.whole.only(np.array([len(self.reader.whole) - 1]))
        newest = ManifestColumns(last, Store(self._folder.name), self.progress, False)
        return sorted(self.manifest.glimpse(_GLIMPSED) | newest.glimpse(1))

    def _add(self, source: ColumnSource) -> None:
        if source not in self._sources:
            add_names(self._columns, source)
            self._sources.append(source)

    def _is_complete(self, source: AnnotatedColumns) -> bool:
        with suppress(UnfinishedAnnotation):
            self.load(column.name for column in self._columns.values() if column.source is source)
            return True
        return False

    def _load(self, source: ColumnSource, columns: list[Column]) -> None:
        part, fields, schema = f"part{len(self._loaded)}", [column.field for column in columns], None
        cells = [f"c{place}" for place in range(len(fields))]
        for batch in self._read(source, fields):
            values = ", ".join(f"{source.converted(f, c)} AS {c}" for f, c in zip(fields, cells, strict=True))
            self._offer(batch.rename_columns(cells))
            if schema is None:
                self._run(f"CREATE OR REPLACE TABLE {part} AS SELECT {values} FROM batch")
            elif schema == batch.schema:
                self._run(f"INSERT INTO {part} SELECT {values} FROM batch")
            else:
                self._run(
                    f"CREATE OR REPLACE TABLE {part} AS FROM {part} UNION ALL SELECT {values} FROM batch"
                )
            self._database.unregister("batch")
            schema = batch.schema
        for column, cell, kind in zip(columns, cells, self._database.table(part).types, strict=True):
            # DuckDB holds NaN to be greater than every number, so it would pass any threshold.
            value = f"nullif({part}.{cell}, 'nan')" if str(kind) in ("FLOAT", "DOUBLE") else f"{part}.{cell}"
            self._loaded[column.name] = part, value
        parts = list(dict.fromkeys(part for part, _ in self._loaded.values()))
        listed = ", ".join(f"{value} AS {quoted(name)}" for name, (_, value) in self._loaded.items())
        self._run(
            f"CREATE OR REPLACE VIEW samples AS SELECT {parts[0]}.rowid AS {NUMBER}, {listed}"
            f" FROM {' POSITIONAL JOIN '.join(parts)}"
        )

    def _offer(self, batch: pa.Table) -> None:
        self._database.register("batch", batch)

    def _read(self, source: ColumnSource, fields: list[str]) -> Iterator[pa.Table]:
        """A few shards at a time: each shard's own table costs kilobytes, however few its rows."""
        shards, held, size = self.reader.shards, [], 0
        with self.progress.stage("Loading columns", "shards", len(shards)) as stage:
            for table in stage.counting(
                ahead(self.reader, lambda one: self.read(source, one, fields), shards)
            ):
                held.append(table)
                size += table.get_total_buffer_size()
                if size > _BATCH_BYTES or len(held) == _BATCH_SHARDS or stage.done == len(shards):
                    yield pa.concat_tables(held, promote_options="permissive").combine_chunks()
                    held, size = [], 0

    def _named(self, sql: str) -> list[str]:
        """The names in a statement that may be columns."""
        names: list[str] = []
        [(tree,)] = self._run("SELECT json_serialize_sql(?::VARCHAR)", sql)
        for found in re.finditer('"column_names":', tree):  # The whole may be nested too deeply for Python.
            parts, _ = json.JSONDecoder().raw_decode(tree, found.end())
            names.extend(parts[1:] if len(parts) > 1 and parts[0].lower() == "samples" else parts)
        return list(dict.fromkeys(names))

    @contextmanager
    def _asking(self, flag: str, expression: str) -> Iterator[tuple[Any, str]]:
        """A user's expression as a relation of `number` and `value`, and the type of its values."""
        names: list[str] = []
        if not isinstance(expression, str):
            raise UsageError(f"{flag} is {expression!r:.80}; it must be an expression, as text")
        try:
            parsed = duckdb.SQLExpression(expression)
            self.load(names := self.named_in(expression))
            values = self._database.view("samples").select(
                duckdb.ColumnExpression(NUMBER), parsed.alias("value")
            )
            if len(values.columns) != 2:
                raise duckdb.InvalidInputException(_NOT_ONE_VALUE)
            yield values, str(values.types[1])
        except (duckdb.Error, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # An error in a stream of results has no number.
                raise
            cause = str(error).splitlines()[0][:300].rstrip(".!")
            advice = _QUOTING if isinstance(error, duckdb.ParserException) else self._advice(names)
            if "expression depth" in cause:
                cause, advice = "it is too long", "Use `name IN (a, b, ...)`, or list samples with --keys"
            raise UsageError(f"{_asked(flag, expression)}: {cause}. {advice}".strip()) from None

    def _fetch(self, values: Any, sql: str, dtype: type[np.generic]) -> np.ndarray:
        found, count = np.empty(self._count, dtype), 0
        for batch in values.select(f"{NUMBER}, {sql}").to_arrow_reader(1 << 16):
            found.put(np.from_dlpack(batch[0]).view(np.int64), np.from_dlpack(batch[1]))
            count += len(batch)
        if count != len(found):
            raise duckdb.InvalidInputException(_NOT_ONE_VALUE)
        return found

    def _batches(self, listed: str, numbers: np.ndarray | None) -> tuple[Iterator[pa.RecordBatch], pa.Schema]:
        rows = self._database.sql(f"SELECT {listed} FROM samples").to_arrow_reader(1 << 16)

        def batches() -> Iterator[pa.RecordBatch]:
            first = 0
            for batch in rows:
                first, start = first + len(batch), first
                if numbers is None:
                    yield batch
                elif len(places := numbers[slice(*numbers.searchsorted([start, first]))]):
                    yield batch.take(arrow_numbers(places - start))

        return batches(), rows.schema

    def _advice(self, names: list[str]) -> str:
        if unknown := [name for name in names if name.lower() not in (*self._columns, NUMBER)]:
            return self._known(unknown) + "; text goes in single quotes"
        for column in (self._columns.get(name.lower()) for name in names):
            if column and column.source is self.manifest and self.manifest.types[column.field] == "VARCHAR":
                name = quoted(column.name)
                odd = is_no_number(name)
                (cell,) = self._run(f"SELECT {name} FROM samples ORDER BY {odd} DESC, {NUMBER} LIMIT 1")[0]
                return (
                    f"{name} is text, as it holds {cell!r:.60}; TRY_CAST({name} AS DOUBLE) reads its numbers"
                )
        return ""

    def _known(self, unknown: list[str]) -> str:
        scoring = "For a score, run `prep score` first. " * (SCORE in map(str.lower, unknown))
        names, rare = [one.name for one in self._columns.values()], ""
        if self.manifest not in self._sources:
            names += self._glimpsed
            rare = " (and any that only a few rows have, once `prep.open(OUT).table` has read them all)"
        listed = ", ".join(name if name.isidentifier() else quoted(name) for name in names)
        return f"{scoring}The columns are {listed}{rare}"

    def _run(self, sql: str, *parameters: object) -> list[Any]:
        return self._database.execute(sql, parameters).fetchall()


def narrowed(
    selection: Selection, where: str | None, flag: str = "--where", progress: Progress | None = None
) -> Selection:
    """The samples for which a condition holds. There is at least one."""
    if where is None:
        return selection
    with closing(SampleTable(selection, progress)) as table:
        if not len(numbers := table.numbers_where(where, flag)):
            raise UsageError(f"{_asked(flag, where)} holds for no sample of {selection.store.root}")
    return selection.only(numbers)


def _with_own_rows(reader: Selection) -> Selection:
    """A view shares its parent's columns of the manifest, unless it may have other first rows."""
    if reader.parent is None or (reader.changes_captions and _has_several_rows(reader.parent)):
        return reader
    return _with_own_rows(reader.parent)


def _has_several_rows(reader: Selection) -> bool:
    """Whether a sample may have. A view in memory has not counted its captions."""
    if reader.parent is not None and reader.is_in_memory:
        return _has_several_rows(reader.parent)
    return reader.info.counts.captions + reader.info.counts.uncaptioned > len(reader)


def _asked(flag: str, expression: str) -> str:
    return f"{flag} {expression[:200]!r}" + "..." * (len(expression) > 200)


def _require_words(flag: str, expression: str, values: Any) -> None:
    """One odd cell makes a column of numbers text, which would rank 9 above 10."""
    [(share, odd)] = values.aggregate(
        f"avg({is_number('value')}::INT), arg_max(value, ({is_no_number('value')})::INT)"
    ).fetchall()
    if share and share >= 0.5:
        raise UsageError(
            f"{_asked(flag, expression)} would rank numbers by their spelling. It is text, as it holds"
            f" {odd!r:.60}; TRY_CAST({expression} AS DOUBLE) reads its numbers"
        )


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
