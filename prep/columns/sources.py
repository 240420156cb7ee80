"""Where the columns of a dataset are stored: in the build's tables, and in annotations."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa

from prep.dataset.annotations import Annotation, annotations_of
from prep.dataset.caption_lists import sample_fields
from prep.dataset.history import command
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection
from prep.dataset.table import SampleRow
from prep.errors import DatasetError, UsageError

MANIFEST = "_manifest"  # the annotation that keeps the manifest's own columns
NUMBER = "number"  # the column that counts through all shards
_VERBS = {"embedding": "embed", "text": "embed", "score": "score", "caption": "caption", "balance": "balance"}


class ColumnSource(Protocol):
    prefix: str  # goes before the name of a column of its own when another source has taken that name

    @property
    def fields(self) -> list[str]: ...

    def read(self, shard: ShardInfo, fields: list[str]) -> pa.Table: ...

    def converted(self, field: str, cell: str) -> str:
        """The SQL that makes a value of the cell that `read` gave."""


class Column(NamedTuple):
    name: str
    source: ColumnSource
    field: str  # its name in that source


def add_names(columns: dict[str, Column], source: ColumnSource) -> None:
    """`columns` is by name in lower case. A name that is taken gets the source's prefix in front."""
    for field in source.fields:
        name = field.replace("\0", " ")
        while name.lower() in columns or name.lower() in (NUMBER, ""):
            name = f"{source.prefix}_{name}"
        columns[name.lower()] = Column(name, source, field)


class BuiltColumns:
    prefix = ""

    def __init__(self, reader: Selection) -> None:
        self._reader, self.fields = reader, list(SampleRow._fields)

    def read(self, shard: ShardInfo, fields: list[str]) -> pa.Table:
        return self._reader.columns(shard, fields)

    def converted(self, field: str, cell: str) -> str:
        return cell


class UnfinishedAnnotation(UsageError):
    """Some shard lacks a column that others have."""


class AnnotatedColumns:
    """An annotation is known by its first shard, and found to be unfinished when the others are read."""

    def __init__(self, annotation: Annotation, origin: Origin, schema: pa.Schema) -> None:
        self.annotation, self.origin, self.schema = annotation, origin, schema
        self.prefix, self.fields = annotation.name, sample_fields(origin, schema)

    def read(self, shard: ShardInfo, fields: list[str]) -> pa.Table:
        found = self.annotation.read(shard, fields)
        if found is None and self.annotation.origins([shard]):
            file = self.annotation.store.url(self.annotation.file(shard))
            raise DatasetError(f"{file} is damaged: move it away, and {self._remedy()}")
        if found is None or found[0] != self.origin or not set(fields) <= set(found[1].column_names):
            raise UnfinishedAnnotation(
                f"{', '.join(fields)} is only partly written ({shard.name} lacks it): {self._remedy()}"
            )
        return found[1].select(fields)

    def converted(self, field: str, cell: str) -> str:
        return cell

    def command(self, out: str) -> str | None:
        """The one that made it, with the options that its record has. A function has none."""
        origin, kind = self.origin, self.origin.get("kind", "")
        if kind == "table":
            return command("annotate", [out, origin.get("table", "TABLE")], {})
        flags = {name: origin.get(name) for name in ("model", "captions", "prompt", "concepts", "cap")}
        return (
            command(_VERBS[kind], [out], flags | {"name": self.annotation.name}) if kind in _VERBS else None
        )

    def _remedy(self) -> str:
        kind, out = self.origin.get("kind", ""), shlex.quote(self.annotation.store.root)
        if kind in _VERBS:
            return (
                f"run `{self.command(self.annotation.store.root)}` again, with any other options that it had"
            )
        if kind == "table":
            return f"run `prep annotate {out} TABLE` again"
        return f"call `annotate` again with the function that made {self.annotation.name}"


def annotated_columns(reader: Selection) -> Iterator[AnnotatedColumns]:
    for annotation in annotations_of(reader):
        if annotation.name != MANIFEST and (head := annotation.first_head(reader.shards)):
            yield AnnotatedColumns(annotation, *head)


def history_of(reader: Selection) -> list[str]:
    """The commands that led to the dataset, and those that have added columns since."""
    # Those that read other columns go last.
    sources = sorted(annotated_columns(reader), key=lambda source: "captions" in source.origin)
    added = (source.command("OUT") for source in sources)
    return reader.info.history + [line for line in added if line and line not in reader.info.history]
