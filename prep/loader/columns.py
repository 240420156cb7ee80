"""The columns that a loader adds to its batches, with the names and types that they have in expressions.

Samples come from all shards at once, so a column is read whole at the start. It is kept in a temporary file
that is mapped into memory, because the vectors of ten million captions would not fit there.
"""

import mmap
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import pairwise
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from prep.columns.captions import CaptionColumns
from prep.columns.sources import BuiltColumns, Column, add_names
from prep.columns.table import SampleTable
from prep.dataset.caption_lists import CAPTIONS, TEXT_EMBEDDINGS
from prep.dataset.embeddings import find_text_embeddings
from prep.dataset.origin import model_name, same_model
from prep.dataset.reader import Selection, ahead
from prep.errors import UsageError
from prep.loader.captions import Captions
from prep.loader.decode import Taken

TEXT_EMBEDDING = "text_embedding"


class Columns:
    def __init__(self, readers: Sequence[Selection], names: Sequence[str], captions: Captions) -> None:
        self._starts = np.cumsum([0, *map(len, readers)]).tolist()
        self._columns: dict[str, _Cells | _TextVectors] = {}
        with ExitStack() as stack:
            tables = [stack.enter_context(closing(SampleTable(reader))) for reader in readers]
            for name in names:
                found = [_known(table, name).get(name.lower()) for table in tables]
                if name.partition(":")[0] == TEXT_EMBEDDING and not any(found):
                    self._columns[name] = _TextVectors(readers, name, captions)
                else:
                    self._columns[name] = _Cells(_joined(tables, name, found))

    def values(self, taken: Taken) -> dict[str, Any]:
        row = self._starts[taken.choice.dataset] + taken.choice.number
        return {name: column.value(row, taken) for name, column in self._columns.items()}


class _Cells:
    """Numbers and vectors become tensors. Only floats can say in one that a value is missing."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column, self._dtype, values = column, None, column
        if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            lengths = pc.list_value_length(column).unique().to_pylist()
            values = pc.list_flatten(column) if len(lengths) == 1 and lengths[0] else column
        whole = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        if pa.types.is_decimal(values.type):
            self._dtype = pa.float64()
        elif pa.types.is_floating(values.type) or (whole and not values.null_count):
            self._dtype = values.type
        self._numbers = self._tensor(column) if self._dtype and values is column else None

    def value(self, row: int, _: Taken) -> Any:
        if self._numbers is not None:
            return self._numbers[row].clone()
        return self._tensor(self._column[row].values) if self._dtype else self._column[row].as_py()

    def _tensor(self, values: pa.Array | pa.ChunkedArray) -> torch.Tensor:
        values = values if values.type == self._dtype else values.cast(self._dtype)
        return torch.from_numpy(values.to_numpy(zero_copy_only=False).copy())


class _TextVectors:
    """The stored vector of the caption that was drawn. `text_embedding:NAME` chooses among several models."""

    def __init__(self, readers: Sequence[Selection], name: str, captions: Captions) -> None:
        if not captions.weights:
            raise UsageError(f"{name} is the vector of a caption, and these batches have no captions")
        try:
            found = [find_text_embeddings(reader, name.partition(":")[2] or None) for reader in readers]
        except UsageError as error:
            raise UsageError(str(error).replace("with --model", f"as '{TEXT_EMBEDDING}:NAME'")) from None
        for dataset, (_, origin) in enumerate(found):
            root, scored = readers[dataset].store.root, map(str.lower, origin.get("captions", ["caption"]))
            if not same_model(origin, found[0][1]):
                raise UsageError(
                    f"{name} is from {model_name(found[0][1])} in {readers[0].store.root} and from"
                    f" {model_name(origin)} in {root}: it needs one model"
                )
            # A view or a copy may have made a column's captions its own, so its own are checked later.
            if missing := set(captions.columns(dataset)) - {"caption", *scored}:
                raise UsageError(
                    f"{root} has no {name} for the captions in {min(missing)}: run `prep score` with"
                    " --captions for each column that is drawn"
                )
        fields = [CAPTIONS, TEXT_EMBEDDINGS]
        self._captions, self._vectors = _mapped(
            table.select(fields)
            for reader, (annotation, origin) in zip(readers, found, strict=True)
            for table in ahead(
                reader, partial(annotation.columns, origin=origin, fields=fields), reader.shards
            )
        ).columns

    def value(self, row: int, taken: Taken) -> torch.Tensor:
        text = taken.caption if isinstance(taken.caption, str) else taken.about["captions"][taken.caption]
        if not text:
            return torch.full((self._vectors.type.value_type.list_size,), torch.nan, device="cpu")
        if text not in (texts := self._captions[row].values.field("text").to_pylist()):
            raise UsageError(
                f"the caption {text!r:.60} of {taken.sample.key} in {taken.sample.shard} has no"
                f" {TEXT_EMBEDDING}: run `prep score --replace` with --captions for each column that is drawn"
            )
        return torch.from_numpy(self._vectors[row].values[texts.index(text)].values.to_numpy().copy())


def caption_texts(readers: Sequence[Selection], names: Sequence[str]) -> list[dict[str, pa.ChunkedArray]]:
    """For each dataset those of the columns that it has, with a list of texts for each sample."""
    found: list[dict[str, pa.ChunkedArray]] = [{} for _ in readers]
    with ExitStack() as stack:
        tables = [stack.enter_context(closing(SampleTable(reader))) for reader in readers]
        for name in names:
            if not any(name in _known(table, name) for table in tables):
                raise _unknown(tables, name)
            for table, texts in zip(tables, found, strict=True):
                if name in _known(table, name):
                    shards = ahead(
                        table.reader, CaptionColumns(table, [name], "captions").of, table.reader.shards
                    )
                    lists = ([[one.text for one in captions] for captions in shard] for shard in shards)
                    texts[name] = _mapped(
                        pa.table([pa.array(one, pa.list_(pa.string()))], [name]) for one in lists
                    )[0]
    return found


def _known(table: SampleTable, name: str) -> dict[str, Column]:
    """By their names in lower case. The manifest's take long to find, so they wait until one may be meant."""
    columns: dict[str, Column] = {}
    add_names(columns, BuiltColumns(table.reader))
    for source in table.annotations:
        add_names(columns, source)
    if name.lower() not in columns and (
        not name.startswith(TEXT_EMBEDDING) or name in table.manifest.glimpse(1)
    ):
        add_names(columns, table.manifest)
    return columns


def _unknown(tables: Sequence[SampleTable], name: str) -> UsageError:
    known = dict.fromkeys(column.name for table in tables for column in _known(table, "").values())
    roots = " and ".join(table.reader.store.root for table in tables)
    return UsageError(f"there is no column {name!r} in {roots}. The columns are {', '.join(known)}")


def _joined(tables: Sequence[SampleTable], name: str, found: Sequence[Column | None]) -> pa.ChunkedArray:
    if not any(found):
        raise _unknown(tables, name)
    parts = [
        _values(table, column) if column else pa.table({"cell": pa.nulls(len(table.reader))})
        for table, column in zip(tables, found, strict=True)
    ]
    try:
        return pa.concat_tables(parts, promote_options="permissive")[0]
    except pa.ArrowException:
        kinds = " and ".join(str(part[0].type) for part in parts)
        roots = " and ".join(table.reader.store.root for table in tables)
        raise UsageError(f"the column {name!r} is {kinds} in {roots}: it needs one type") from None


def _values(table: SampleTable, column: Column) -> pa.Table:
    read = partial(table.read, column.source, fields=[column.field])
    cells = _mapped(ahead(table.reader, read, table.reader.shards)).rename_columns(["cell"])
    if (converted := column.source.converted(column.field, "cell")) == "cell":
        return cells
    with closing(duckdb.connect(config={"threads": 1})) as database:
        values = database.from_arrow(cells).select(converted).to_arrow_table().column(0)
    # A column with no value has no type to disagree with that of another dataset.
    return pa.table({"cell": pa.nulls(len(values)) if values.null_count == len(values) else values})


def _mapped(tables: Iterable[pa.Table]) -> pa.Table:
    with tempfile.TemporaryFile(prefix="prep-") as file:
        bounds = [0]
        for table in tables:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            bounds.append(file.tell())
        file.flush()
        data = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    parts = [pa.ipc.open_stream(data[start:stop]).read_all() for start, stop in pairwise(bounds)]
    return pa.concat_tables(parts, promote_options="permissive")
