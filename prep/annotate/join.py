"""A user's table as columns, joined on `key`."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.annotate.annotator import Annotator, RunOptions, ShardWork, default_name
from prep.annotate.task import shard_keys
from prep.annotate.user_table import read_user_table
from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.manifest.files import read_blocks
from prep.media.locations import absolute
from prep.progress import Progress


def table_annotator(
    reader: DatasetReader,
    table: str | os.PathLike[str],
    progress: Progress,
    name: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    prefix: str = "",
    encoding: str | None = None,
) -> Annotator:
    """Keys that are unknown, repeated or missing are told to `progress`."""
    location, digest = absolute(table), hashlib.sha256()
    rows = read_user_table(location, encoding, progress)
    known = [column for column in rows.column_names if column != "key"]
    chosen = known if not columns else [columns] if isinstance(columns, str) else list(columns)
    if not known:
        raise UsageError(f"{location} has no column beside key")
    for column in chosen:
        if known.count(column) != 1:
            raise UsageError(f"{location} needs one column {column!r}; beside key it has {', '.join(known)}")
    joined = _in_dataset_order(reader, location, rows.select(["key", *chosen]), progress)
    joined = joined.rename_columns([prefix + column for column in chosen])
    kinds = (
        f"{field.name} ({'text' if field.type == pa.string() else field.type})" for field in joined.schema
    )
    progress.tell(f"The columns are {', '.join(kinds)}.")
    for block in read_blocks(location):
        digest.update(block)
    origin = {"kind": "table", "table": location, "content": digest.hexdigest()[:16]}
    origin |= {"encoding": encoding} if encoding else {}
    return Annotator(
        name or default_name("table", os.path.basename(location).partition(".")[0]),
        origin | {"columns": joined.column_names},
        tuple(joined.column_names),
        partial(_load, joined),
    )


def _in_dataset_order(reader: DatasetReader, location: str, rows: pa.Table, progress: Progress) -> pa.Table:
    ours = pa.concat_arrays([shard_keys(reader, shard) for shard in reader.shards])
    try:
        theirs = pc.utf8_trim_whitespace(rows["key"].cast(pa.string())).fill_null("").combine_chunks()
    except pa.ArrowException:
        raise UsageError(f"{location} has keys of {rows['key'].type}, and not text like {ours[0]}") from None
    rows, numbers = rows.drop_columns("key"), pc.index_in(theirs, value_set=ours).fill_null(-1).to_numpy()
    matched = np.flatnonzero(numbers >= 0)
    if not len(matched):
        found = f"its first key is {theirs[0].as_py()!r:.60}" if len(theirs) else "it has no rows"
        raise UsageError(f"{location} has no key of this dataset's, such as {ours[0]}: {found}")
    first = np.full(len(ours), -1)
    present, places = np.unique(numbers[matched], return_index=True)
    first[present] = matched[places]
    repeated = matched[first[numbers[matched]] != matched]
    for row in repeated.tolist():
        # Comparing their text lets a NaN agree with a NaN.
        one, other = (repr(rows.slice(at, 1).to_pylist()[0]) for at in (first[numbers[row]], row))
        if one != other:
            raise UsageError(
                f"{location} repeats the key {theirs[row]} with other values, {one:.100} and {other:.100}:"
                " keep one row for each key"
            )
    for keys, at, what in (
        (theirs, np.flatnonzero(numbers < 0), "Unknown keys, whose rows are left out"),
        (theirs, repeated, "Repeated keys, with the same values each time"),
        (ours, np.flatnonzero(first < 0), "Missing keys, whose samples get NULL"),
    ):
        if len(at):
            examples = ", ".join(f"{key!r:.60}" for key in keys.take(at[:3]).to_pylist())
            progress.tell(f"{what}: {len(at):,} ({examples}{', ...' * (len(at) > 3)}).")
    return rows.take(pa.array(first, mask=first < 0))


def _load(joined: pa.Table, reader: DatasetReader, options: RunOptions) -> ShardWork:
    starts = {shard.name: start for shard, start in zip(reader.shards, reader.starts, strict=False)}

    def work(shard: ShardInfo) -> Iterator[pa.Table]:
        # A slice would carry the whole table's buffers with it to another process.
        yield joined.take(np.arange(shard.samples) + starts[shard.name])

    return work
