"""Named columns that join a dataset's samples on `key`, in a Parquet file for each shard.

Each file records what made it and the checksum of its shard. A stopped run therefore keeps the shards that it
finished, and the columns of a shard that has since changed are never used.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from prep.dataset.caption_lists import CAPTIONS, OF_CAPTIONS, keep_captions
from prep.dataset.info import ShardInfo
from prep.dataset.origin import Origin
from prep.dataset.reader import Selection
from prep.errors import DatasetError, PrepError, UsageError
from prep.media.store import Store, draft_of

FOLDER = "annotations"
SCORE = "score"
# Releases kept `score` here, with its record in two more columns.
_OLD_SCORES, _OLD_RECORD = "scores", ("model", "shard_sha256")

_Content = TypeVar("_Content")


class Annotation:
    """A view has its parent's columns for every shard that it has none of its own for.

    The exception is a score that has not rated all the captions which the view has given its samples.
    """

    def __init__(self, home: Selection | Store, name: str) -> None:
        self.store, self.name = home if isinstance(home, Store) else home.store, name
        self._view, self._inherited, self._has_folder = None, None, True
        if isinstance(home, Selection) and home.parent is not None:
            self._view, self._inherited = home, Annotation(home.parent, name)
            self._has_folder = not home.is_in_memory
        self._folders = [f"{FOLDER}/{name}", *[_OLD_SCORES] * (name == SCORE)]

    @property
    def folder(self) -> str:
        """The one that holds its files, or else where they would be written."""
        return next(filter(self.store.sizes, self._folders[1:]), self._folders[0])

    def file(self, shard: ShardInfo) -> str:
        """Where the shard's columns are, or else where they would be written."""
        files = self._files(shard)
        return next(filter(self.store.exists, files), files[0])

    def origins(self, shards: Sequence[ShardInfo]) -> dict[str, Origin]:
        """The origin of each shard that has current columns, by the shard's name."""
        shards = self._listed(shards)
        with ThreadPoolExecutor(16) as threads:
            heads = (threads.map if self.store.remote else map)(self.head, shards)
            return {shard.name: head[0] for shard, head in zip(shards, heads, strict=True) if head}

    def origin(self, shards: Sequence[ShardInfo]) -> Origin | None:
        """None unless every shard has columns, all from one origin."""
        origins = list(self.origins(shards).values())
        return origins[0] if origins and origins.count(origins[0]) == len(shards) else None

    def head(self, shard: ShardInfo) -> tuple[Origin, pa.Schema] | None:
        """What `read` would find, from the file's footer."""
        found = self._current(shard, lambda _, schema: schema)
        if found or self._view is None or self._inherited is None:
            return found
        found = self._inherited.head(self._view.parent_shard(shard))
        return None if found and self._misses_captions(shard, found[0]) else found

    def heads(self, shards: Sequence[ShardInfo]) -> Iterator[tuple[Origin, pa.Schema]]:
        """Those of the shards that have current columns, read as they are needed."""
        return filter(None, map(self.head, self._listed(shards)))

    def first_head(self, shards: Sequence[ShardInfo]) -> tuple[Origin, pa.Schema] | None:
        return next(self.heads(shards), None)

    def read(self, shard: ShardInfo, fields: Sequence[str] | None = None) -> tuple[Origin, pa.Table] | None:
        """`key` and those of `fields` that there are, or all. None if the shard has no current columns."""
        found = self._current(shard, partial(_table, fields))
        if found or self._view is None or self._inherited is None:
            return found
        texts = None
        if self._view.changes_captions:
            if not (head := self.head(shard)):
                return None
            texts = self._view.captions(shard) if head[0].get("kind") in OF_CAPTIONS else None
        wanted = fields if texts is None or fields is None else [*fields, CAPTIONS]
        if not (found := self._inherited.read(self._view.parent_shard(shard), wanted)):
            return None
        table = self._view.narrowed(shard, found[1])
        if texts is not None:
            table = keep_captions(found[0], table, texts)
        return found[0], table.select(_among(fields, table.schema))

    def stored(
        self, shards: Sequence[ShardInfo], fields: Sequence[str] | None = None
    ) -> Iterator[tuple[ShardInfo, Origin, pa.Table]]:
        """Each shard that has current columns, with what `read` gives."""
        shards = self._listed(shards)
        with ThreadPoolExecutor(16) as threads:
            for some in (shards[first : first + 64] for first in range(0, len(shards), 64)):
                read = (threads.map if self.store.remote else map)(partial(self.read, fields=fields), some)
                yield from ((shard, *found) for shard, found in zip(some, read, strict=True) if found)

    def columns(self, shard: ShardInfo, origin: Origin, fields: Sequence[str] | None = None) -> pa.Table:
        """The columns that `origins` found for this shard."""
        if (found := self.read(shard, fields)) is None or found[0] != origin:
            raise DatasetError(
                f"{self.store.url(self.file(shard))} is damaged, or changed while it was read:"
                " move it away, and run the command that wrote it again"
            )
        return found[1]

    def write(self, shard: ShardInfo, origin: Origin, table: pa.Table) -> None:
        """`table` has `key` first, and a row for each sample in the shard's order. Hold the lock."""
        assert self._has_folder
        files, replaced = self._files(shard), self._own_files(shard)
        record = json.dumps(origin | {"shard_sha256": shard.sha256})
        with self.store.create(files[0]) as file:
            table = table.replace_schema_metadata({"prep": record})
            try:
                # With dictionaries, vectors take four times as long to write, and a fifth more room.
                pq.write_table(
                    table, file, compression="zstd", use_dictionary=False, write_page_checksum=True
                )
            except pa.ArrowNotImplementedError as error:
                raise UsageError(f"the columns of {self.name} cannot be stored: {error}") from None
        self._remove(set(replaced) - {files[0]})

    def remove(self, shard: ShardInfo) -> None:
        self._remove(set(self._own_files(shard)))

    def remove_drafts(self, shards: Sequence[ShardInfo]) -> None:
        """What a killed writer left of these shards' files. Hold their part's lock."""
        files = {file for shard in shards for file in self._files(shard)}
        self._remove({name for name in self._listing() if draft_of(name) in files})

    def _misses_captions(self, shard: ShardInfo, origin: Origin) -> bool:
        view, rated = self._view, origin.get("captions", ())
        assert view is not None and self._inherited is not None
        if origin.get("kind") not in OF_CAPTIONS or "caption" not in rated:
            return False
        if not (changed := view.changed_captions(shard)) or changed.are_from(rated):
            return False
        if not (found := self._inherited.read(view.parent_shard(shard), [CAPTIONS])):
            return False
        stored = view.narrowed(shard, found[1])[CAPTIONS].to_pylist()
        return any(
            texts and {*texts} - {one["text"] for one in some or ()}
            for texts, some in zip(view.captions(shard) or (), stored, strict=True)
        )

    def _remove(self, names: set[str]) -> None:
        for name in names:
            self.store.remove(name)
            if name.startswith(_OLD_SCORES):
                self.store.remove_if_empty(_OLD_SCORES)

    def _files(self, shard: ShardInfo) -> list[str]:
        return [f"{folder}/{shard.stem}.parquet" for folder in self._folders]

    def _own_files(self, shard: ShardInfo) -> list[str]:
        names = list(filter(self.store.exists, self._files(shard)))
        for name in names:
            if not self._parse(name, partial(_table, None)):
                raise PrepError(f"{self.store.url(name)} is damaged, or prep did not write it: move it away")
        return names

    def _listed(self, shards: Sequence[ShardInfo]) -> list[ShardInfo]:
        names = self._all_names()
        return [shard for shard in shards if names.intersection(self._files(shard))]

    def _all_names(self) -> set[str]:
        return self._listing() | (self._inherited._all_names() if self._inherited else set())

    def _listing(self) -> set[str]:
        names: set[str] = set()
        for folder in self._folders * self._has_folder:
            with suppress(NotADirectoryError):  # It is a file of the user's.
                names |= {f"{folder}/{name}" for name in self.store.sizes(folder)}
        return names

    def _current(
        self, shard: ShardInfo, take: Callable[[pq.ParquetFile, pa.Schema], _Content]
    ) -> tuple[Origin, _Content] | None:
        for name in self._files(shard) * self._has_folder:
            with suppress(FileNotFoundError, NotADirectoryError), self.store.if_shown():
                found = self._parse(name, take)
                return found if found and found[0].pop("shard_sha256") == shard.sha256 else None
        return None

    def _parse(
        self, name: str, take: Callable[[pq.ParquetFile, pa.Schema], _Content]
    ) -> tuple[Origin, _Content] | None:
        """None for a file that is damaged, or not ours."""
        with self.store.open(name) as file:
            try:
                parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
                schema = parquet.schema_arrow
                record = dict(json.loads((schema.metadata or {}).get(b"prep", "{}")))
                if name.startswith(_OLD_SCORES):
                    record |= {"kind": "score"} | parquet.read(_OLD_RECORD, use_threads=False).to_pylist()[0]
                    schema = pa.schema(field for field in schema if field.name not in _OLD_RECORD)
                return (record, take(parquet, schema)) if "shard_sha256" in record else None
            except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
                if getattr(error, "errno", None):  # The storage failed, and not the file.
                    raise
                return None


def _table(fields: Sequence[str] | None, parquet: pq.ParquetFile, schema: pa.Schema) -> pa.Table:
    names = _among(fields, schema)
    # To Parquet, a dot in a name leads into a struct, and may name more than was meant.
    return parquet.read(names, use_threads=False).select(names)


def _among(fields: Sequence[str] | None, schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if fields is None or name == "key" or name in fields]


def annotations_of(home: Selection | Store) -> list[Annotation]:
    store = home if isinstance(home, Store) else home.store
    names = set(store.sizes(FOLDER)) | ({SCORE} if store.sizes(_OLD_SCORES) else set())
    if isinstance(home, Selection) and home.parent is not None:
        names |= {annotation.name for annotation in annotations_of(home.parent)}
    ordered = sorted(names, key=lambda name: (name != SCORE, name))
    found = [Annotation(home, name) for name in ordered if re.fullmatch(r"\w[\w-]*", name)]
    return [annotation for annotation in found if annotation._all_names()]
