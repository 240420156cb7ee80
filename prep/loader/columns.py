"""The columns that a loader adds to its batches, with the names and types that they have in expressions."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from prep.columns.manifest import ManifestColumns
from prep.columns.sources import BuiltColumns, Column, add_names, ahead, annotated_columns
from prep.dataset.reader import DatasetReader
from prep.errors import UsageError
from prep.loader.choices import Choice
from prep.loader.sources import Sources
from prep.media.store import Store
from prep.progress import Progress


class Columns:
    """They are read whole at the start, because the samples come from all shards at once."""

    def __init__(self, sources: Sources, names: Sequence[str]) -> None:
        found = [_read(reader, names) for reader in sources.readers]
        self._starts = np.cumsum([0, *map(len, sources.readers)]).tolist()
        self._columns: dict[str, torch.Tensor | pa.Array] = {}
        for name in names:
            if not any(name in columns for columns, _ in found):
                known = ", ".join(dict.fromkeys(known for _, others in found for known in others))
                raise UsageError(f"there is no column {name!r} in {sources.names}. The columns are {known}")
            parts = [
                pa.table({name: columns.get(name, pa.nulls(len(reader)))})
                for (columns, _), reader in zip(found, sources.readers, strict=True)
            ]
            try:
                joined = pa.concat_tables(parts, promote_options="permissive")[name]
            except pa.ArrowException:
                kinds = " and ".join(str(part[name].type) for part in parts)
                raise UsageError(
                    f"the column {name!r} is {kinds} in {sources.names}: it needs one type"
                ) from None
            self._columns[name] = _as_tensor(joined)

    def values(self, choice: Choice) -> dict[str, Any]:
        row = self._starts[choice.dataset] + choice.number
        return {
            name: column[row].clone() if isinstance(column, torch.Tensor) else column[row].as_py()
            for name, column in self._columns.items()
        }


def _read(reader: DatasetReader, names: Sequence[str]) -> tuple[dict[str, pa.ChunkedArray], list[str]]:
    """Those of the named columns that the dataset has, and the names of all its columns."""
    columns: dict[str, Column] = {}
    add_names(columns, BuiltColumns(reader))
    for source in annotated_columns(reader):
        add_names(columns, source)
    with tempfile.TemporaryDirectory(prefix="prep-") as spare:
        if not {name.lower() for name in names} <= columns.keys():
            add_names(columns, ManifestColumns(reader, Store(spare), Progress(False)))
        found = {name: _values(reader, columns[name.lower()]) for name in names if name.lower() in columns}
    return found, [column.name for column in columns.values()]


def _values(reader: DatasetReader, column: Column) -> pa.ChunkedArray:
    parts = ahead(reader, lambda shard: column.source.read(shard, [column.field]), reader.shards)
    cells = pa.concat_tables(parts, promote_options="permissive").rename_columns(["cell"])
    if (converted := column.source.converted(column.field, "cell")) == "cell":
        return cells["cell"]
    with closing(duckdb.connect(config={"threads": 1})) as database:
        values = database.from_arrow(cells).select(converted).to_arrow_table().column(0)
    # A column with no value has no type to disagree with that of another dataset.
    return pa.chunked_array([pa.nulls(len(values))]) if values.null_count == len(values) else values


def _as_tensor(column: pa.ChunkedArray) -> torch.Tensor | pa.ChunkedArray:
    """Numbers and vectors become a tensor. Only floats can say in one that a value is missing."""
    values, shape = column, [len(column)]
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = pc.list_value_length(column).unique().to_pylist()
        if len(lengths) == 1 and lengths[0]:
            values, shape = pc.list_flatten(column), [len(column), *lengths]
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    whole = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
    if pa.types.is_floating(values.type) or (whole and not values.null_count):
        return torch.from_numpy(values.to_numpy(zero_copy_only=False).copy()).view(shape)
    return column
