"""The manifest's own columns, which the shards hold in each sample's JSON.

They are read from there once, and kept as an annotation. Its cells are text, and each column notes the
narrowest type that fits that shard, because its type is known only when every shard has been seen.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import pyarrow as pa

from prep.builder.plan.inherited import lineage
from prep.columns.cells import TYPES, converted, joined, type_of
from prep.columns.sources import MANIFEST
from prep.dataset.annotations import Annotation
from prep.dataset.info import ShardInfo
from prep.dataset.lock import locked
from prep.dataset.reader import Selection, ahead
from prep.errors import DatasetError, PrepError
from prep.media.locations import is_hub
from prep.media.store import Store
from prep.progress import Progress

ORIGIN = {"kind": "manifest"}
MAX_COLUMNS = 1000
_PREFIX = "manifest_"  # in the stored files, where a column of the manifest's must not be taken for `key`

Types = dict[str, str]  # DuckDB's type for each column, or "" for one that has had no value


class ManifestColumns:
    """`spare` is a temporary folder, for when the dataset is read-only or another command writes to it.

    Without `keep`, nothing is written to the dataset.
    """

    prefix = "manifest"

    def __init__(self, reader: Selection, spare: Store, progress: Progress, keep: bool = True) -> None:
        self._reader, self._progress = reader, progress
        self._keep = keep and not is_hub(reader.store.root)  # a command that only reads must make no commits
        self._kept, self._spare = Annotation(reader.store, MANIFEST), Annotation(spare, MANIFEST)
        if reader.is_in_memory:
            self._keep, self._kept = False, self._spare

    @cached_property
    def types(self) -> Types:
        """This reads every sample of the shards whose columns are not yet kept."""
        shards, found = self._reader.shards, {}
        for shard, stored in zip(shards, ahead(self._reader, self._kept.read, shards), strict=True):
            if stored:
                found[shard.name] = _noted(stored[1])
        if missing := [shard for shard in shards if shard.name not in found]:
            found |= self._derive(missing)
        types: Types = {}
        for noted in dict.fromkeys(found[shard.name] for shard in shards):
            types |= {name: joined(types.get(name, ""), kind) for name, kind in noted}
        return dict(list(types.items())[:MAX_COLUMNS])

    @property
    def fields(self) -> list[str]:
        return list(self.types)

    def are_at_hand(self) -> bool:
        """Whether `types` has little or nothing to read from the shards."""
        return "types" in vars(self) or bool(self._kept.store.sizes(self._kept.folder))

    def glimpse(self, count: int) -> set[str]:
        """The columns of a few samples, spread over the dataset."""
        names: set[str] = set()
        for number in range(0, len(self._reader), -(-len(self._reader) // count)):
            with suppress(DatasetError):  # The sound part of a damaged dataset can still be selected.
                names.update(json.loads(self._reader.sample(number).description()["extra"][0]))
        return names

    def read(self, shard: ShardInfo, fields: list[str]) -> pa.Table:
        _, table = self._spare.read(shard) or (ORIGIN, self._kept.columns(shard, ORIGIN))
        names, blank = set(table.column_names), pa.nulls(len(table), pa.string())
        columns = [table[_PREFIX + name] if _PREFIX + name in names else blank for name in fields]
        return pa.Table.from_arrays(columns, fields)

    def converted(self, field: str, cell: str) -> str:
        return converted(cell, self.types[field])

    def table(
        self, keys: list[str], rows: Iterable[tuple[int, str]], at_least: Mapping[str, str]
    ) -> pa.Table:
        """One shard's columns, from the number and the `extra` of each sample's first row."""
        types = dict(at_least)
        columns: dict[str, list[str | None]] = {name: [None] * len(keys) for name in types}
        firsts, typed_formats = self._formats
        for place, (row, extra) in enumerate(rows):
            typed = typed_formats[bisect_right(firsts, row) - 1]
            for name, cell in json.loads(extra).items():
                if name not in columns and len(columns) < MAX_COLUMNS:
                    columns[name], types[name] = [None] * len(keys), ""
                if name in columns and cell is not None and cell != "":
                    columns[name][place] = (
                        cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
                    )
                    if types[name] != "VARCHAR":
                        types[name] = joined(types[name], type_of(cell, typed))
        fields = [pa.field(_PREFIX + name, pa.string(), metadata={"type": types[name]}) for name in columns]
        return pa.table([keys, *columns.values()], schema=pa.schema([("key", pa.string()), *fields]))

    @cached_property
    def _formats(self) -> tuple[list[int], list[bool]]:
        """Each manifest's first row, and whether its format tells numbers from text."""
        _, plannings = lineage(self._reader)
        typed = [one.source.typed for one in plannings]
        return [0, *(one.first_row for one in plannings)], [False, *typed]

    def _rows_of(self, shard: ShardInfo) -> tuple[list[str], list[tuple[int, str]]]:
        keys, rows = [], []
        for sample in self._reader.scan(shard, range(shard.samples)):
            about = sample.description()
            keys.append(sample.key)
            rows.append((about["rows"][0], about["extra"][0]))
        return keys, rows

    def _derive(self, shards: list[ShardInfo]) -> Iterator[tuple[str, tuple[tuple[str, str], ...]]]:
        reader, homes = self._reader, [self._spare]

        def derive(shard: ShardInfo) -> tuple[str, tuple[tuple[str, str], ...]]:
            table = self.table(*self._rows_of(shard), {})
            try:
                homes[-1].write(shard, ORIGIN, table)
            except (OSError, PrepError):
                self._spare.write(shard, ORIGIN, table)
            return shard.name, _noted(table)

        with ExitStack() as stack:
            if self._keep:
                with suppress(OSError, PrepError):
                    stack.enter_context(locked(reader.store, "reading-of-columns", self._progress))
                    homes.append(self._kept)
            stage = stack.enter_context(self._progress.stage("Reading columns", "shards", len(shards)))
            yield from stage.counting(ahead(reader, derive, shards))


class RowColumns(ManifestColumns):
    """The same for some rows of a view in memory. `places` gives a shard's, each as a sample and a row."""

    def __init__(
        self,
        reader: Selection,
        spare: Store,
        progress: Progress,
        places: Callable[[ShardInfo], Iterable[Any]],
    ) -> None:
        super().__init__(reader, spare, progress)
        self._places = places

    def _rows_of(self, shard: ShardInfo) -> tuple[list[str], list[tuple[int, str]]]:
        abouts = [sample.description() for sample in self._reader.scan(shard, range(shard.samples))]
        rows = [(abouts[owner]["rows"][at], abouts[owner]["extra"][at]) for owner, at in self._places(shard)]
        return [""] * len(rows), rows


def _noted(table: pa.Table) -> tuple[tuple[str, str], ...]:
    """A type goes into SQL, so one that we did not write is taken for text."""
    kinds = ((one.name, (one.metadata or {}).get(b"type", b"").decode()) for one in list(table.schema)[1:])
    return tuple((name.removeprefix(_PREFIX), kind if kind in TYPES else "VARCHAR") for name, kind in kinds)
