"""A user's table as columns, joined on `key` or `source`."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.annotate.annotator import Annotator, ShardWork, default_name
from prep.annotate.options import RunOptions, TableOptions
from prep.columns.user_table import UserTable, read_file, read_object, with_types
from prep.dataset.info import ShardInfo
from prep.dataset.reader import Selection
from prep.errors import UsageError
from prep.media.files import read_blocks
from prep.media.locations import absolute
from prep.progress import Progress


def table_annotator(reader: Selection, source: Any, options: TableOptions, progress: Progress) -> Annotator:
    """`source` is a file or a table in memory. Unknown, repeated and missing rows are told to `progress`."""
    is_file, on = isinstance(source, str | os.PathLike), [options.on] if options.on else ["key", "source"]
    table = read_file(absolute(source), options.encoding, on) if is_file else read_object(source, on)
    known = [column for column in table.rows.column_names if column != table.on]
    if not known:
        raise UsageError(f"{table.name} has no column beside {table.on}")
    for column in (chosen := list(dict.fromkeys(options.columns)) or known):
        if known.count(column) != 1:
            raise UsageError(
                f"{table.name} needs one column {column!r}; beside {table.on} it has {', '.join(known)}"
            )
    table = table._replace(rows=table.rows.select([table.on, *chosen]))
    joined = _in_dataset_order(reader, table, progress)
    joined = joined.rename_columns([options.prefix + column for column in chosen])
    kinds = (
        f"{field.name} ({'text' if field.type == pa.string() else field.type})" for field in joined.schema
    )
    progress.tell(f"The columns are {', '.join(kinds)}.")
    digest = hashlib.sha256()
    for block in read_blocks(table.name) if is_file else _serialized(table.rows):
        digest.update(block)
    origin = {"kind": "table", "table": table.name, "content": digest.hexdigest()[:16]}
    origin |= {"encoding": options.encoding} if options.encoding else {}
    origin |= {"on": table.on} if table.on != "key" else {}
    stem = os.path.basename(table.name).partition(".")[0] if is_file else joined.column_names[0]
    return Annotator(
        options.name or default_name("table", stem),
        origin | {"columns": joined.column_names},
        tuple(joined.column_names),
        partial(_load, joined),
    )


def _serialized(rows: pa.Table) -> Iterable[Any]:
    return [rows.schema.serialize(), *(batch.serialize() for batch in rows.combine_chunks().to_batches())]


def _in_dataset_order(reader: Selection, table: UserTable, progress: Progress) -> pa.Table:
    name, on, fields = table.name, table.on, [table.on, *["media_id"] * (table.on == "source")]
    samples = pa.concat_tables(reader.columns(shard, fields) for shard in reader.shards)
    ours = samples[on].unique()  # the clips of a video have one source
    try:
        theirs = pc.utf8_trim_whitespace(table.rows[on].cast(pa.string())).fill_null("").combine_chunks()
    except pa.ArrowException:
        raise UsageError(f"{name} has {on}s of {table.rows[on].type}, and not text like {ours[0]}") from None
    numbers = pc.index_in(theirs, value_set=ours).fill_null(-1).to_numpy()
    if not len(matched := np.flatnonzero(numbers >= 0)):
        found = f"its first {on} is {theirs[0].as_py()!r:.60}" if len(theirs) else "it has no rows"
        raise UsageError(f"{name} has no {on} of this dataset's, such as {ours[0]}: {found}")
    if on == "source":
        _refuse_namesakes(name, samples.filter(pc.is_in(samples[on], theirs)))
    # A row of units or of totals names no sample, and so does not turn a column into text.
    rows = with_types(table, table.rows.drop_columns(on).take(matched), progress)
    first = np.full(len(ours), -1)
    present, places = np.unique(numbers[matched], return_index=True)
    first[present] = places
    repeated = np.flatnonzero(first[numbers[matched]] != np.arange(len(matched)))
    for row in repeated.tolist():
        # Comparing their text lets a NaN agree with a NaN.
        one, other = (repr(rows.slice(at, 1).to_pylist()[0]) for at in (first[numbers[matched[row]]], row))
        if one != other:
            raise UsageError(
                f"{name} repeats the {on} {theirs[matched[row]]} with other values,"
                f" {one:.100} and {other:.100}: keep one row for each {on}"
            )
    for names, at, what in (
        (theirs, np.flatnonzero(numbers < 0), f"Unknown {on}s, whose rows are left out"),
        (theirs, matched[repeated], f"Repeated {on}s, with the same values each time"),
        (ours, np.flatnonzero(first < 0), f"Missing {on}s, whose samples get NULL"),
    ):
        if len(at):
            examples = ", ".join(f"{one!r:.60}" for one in names.take(at[:3]).to_pylist())
            progress.tell(f"{what}: {len(at):,} ({examples}{', ...' * (len(at) > 3)}).")
    first = first[pc.index_in(samples[on], value_set=ours).to_numpy()]
    return rows.take(pa.array(first, mask=first < 0))


def _refuse_namesakes(table: str, samples: pa.Table) -> None:
    """Two batches may each have had a `0.jpg`. A URL stands for one video, also for clips in many files."""
    files = samples.filter(pc.invert(pc.match_substring(samples["source"], "://")))
    counts = files.group_by("source").aggregate([("media_id", "count_distinct")])
    if shared := counts.filter(pc.field("media_id_count_distinct") > 1)["source"]:
        raise UsageError(
            f"{table} has a row for {shared[0].as_py()!r}, which is the source of several different files"
            " in this dataset: join on key"
        )


def _load(joined: pa.Table, reader: Selection, options: RunOptions) -> ShardWork:
    starts = {shard.name: start for shard, start in zip(reader.shards, reader.starts, strict=False)}

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        # A slice would carry the whole table's buffers with it to another process.
        yield joined.take(np.arange(shard.samples) + starts[shard.name])

    return work
