"""What a view stores: which of its parent's samples it has, and the captions of those that it changes.

A view lists a shard for each of its parent's that it takes samples from, under the same name. There, `sha256`
stands for the parent's shard together with the choice, `index_sha256` for the chosen samples' own checksums,
and `table_sha256` is that of the file of changed captions, or empty.
"""

import hashlib
import os
import posixpath
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prep.dataset.history import without_secrets
from prep.dataset.info import Parent, ShardInfo
from prep.errors import UsageError
from prep.media.locations import is_url
from prep.media.store import Store

if TYPE_CHECKING:  # A loader of a whole dataset does without pyarrow, which takes long to import.
    import pyarrow as pa

FOLDER = "view"
KEYS_FILE = f"{FOLDER}/keys.parquet"  # each sample's `key`, and its `place` in the parent's shard


class Caption(NamedTuple):
    column: str  # where the text was found; "caption" for a sample's own
    text: str
    place: int  # of the sample's row that it belongs to
    row: int | None = None  # These two are set when it belongs to a row of another sample.
    extra: str | None = None


def described(about: dict[str, Any], captions: Sequence[Caption]) -> dict[str, Any]:
    """A sample's description with these captions."""
    return about | {
        "rows": [about["rows"][one.place] if one.row is None else one.row for one in captions],
        "captions": [one.text for one in captions],
        "extra": [about["extra"][one.place] if one.row is None else one.extra for one in captions],
    }


class ChangedCaptions:
    """Those of one shard. `table` has a sample's `key`, its `captions`, and the `tokens` of the first."""

    def __init__(self, table: "pa.Table") -> None:
        self.table = table
        self._keys = np.array(table["key"].to_pylist(), "S")

    @classmethod
    def of(cls, captions: Mapping[str, Sequence[Caption]], tokens: Sequence[int]) -> "ChangedCaptions":
        import pyarrow as pa

        kinds = (pa.string(), pa.string(), pa.int32(), pa.int64(), pa.string())
        lists = pa.array(captions.values(), pa.list_(pa.struct(zip(Caption._fields, kinds, strict=True))))
        return cls(pa.table({"key": list(captions), "captions": lists, "tokens": tokens}))

    def get(self, key: str) -> list[Caption] | None:
        for at in np.flatnonzero(self._keys == key.encode()):
            return [Caption(**one) for one in self.table["captions"][at].as_py()]
        return None

    def by_key(self) -> dict[str, list[Caption]]:
        keys, lists = (self.table[name].to_pylist() for name in ("key", "captions"))
        return {key: [Caption(**one) for one in found] for key, found in zip(keys, lists, strict=True)}

    def are_from(self, columns: Collection[str]) -> bool:
        """Whether each was found in one of these columns, and in its own sample."""
        captions = self.table["captions"].combine_chunks().flatten()
        found = captions.field("column").unique().to_pylist()
        return captions.field("row").null_count == len(captions) and {*found} <= {*columns}

    def applied(self, keys: "pa.ChunkedArray", built: "pa.Table") -> "pa.Table":
        """Columns of the build's table, with these captions in place of the stored ones."""
        import pyarrow.compute as pc

        own = self.table.take(pc.index_in(keys, self.table["key"].combine_chunks()))
        new = {
            "caption": pc.struct_field(pc.list_element(own["captions"], 0), "text"),
            "captions": pc.list_value_length(own["captions"]),
            "tokens": own["tokens"],
        }
        for at, field in enumerate(built.schema):
            if field.name in new:
                built = built.set_column(at, field, pc.coalesce(new[field.name].cast(field.type), built[at]))
        return built


class CaptionFiles(NamedTuple):
    """A folder of changed captions, with each file's checksum by the name of its shard."""

    store: Store
    checksums: dict[str, str]

    @staticmethod
    def file(shard: ShardInfo) -> str:
        return f"{FOLDER}/{shard.stem}.parquet"

    def write(self, shard: ShardInfo, changed: ChangedCaptions) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(changed.table, buffer := pa.BufferOutputStream(), compression="zstd")
        self.store.write(self.file(shard), data := buffer.getvalue().to_pybytes())
        self.checksums[shard.name] = hashlib.sha256(data).hexdigest()


def choice_digest(parent: ShardInfo, places: np.ndarray, captions: str) -> str:
    return hashlib.sha256(
        f"{parent.sha256} {captions} ".encode() + places.astype("<u4").tobytes()
    ).hexdigest()


def parent_of(view: Store, parent: Store) -> Parent:
    """How a view in the one place records the other."""
    relative, public = None, without_secrets(parent.root)
    if not view.remote and not parent.remote:
        relative = os.path.relpath(os.path.realpath(parent.root), os.path.realpath(view.root))
    elif view.root.split("/")[:3] == parent.root.split("/")[:3]:
        relative = posixpath.relpath(f"/{public}", f"/{without_secrets(view.root)}")
    if public != parent.root and not relative:
        raise UsageError(
            f"a view would have to record the password or signature in the address of {public}:"
            " give it through ~/.netrc or the environment, or make a copy"
        )
    return Parent(location=public, relative=relative)


def places_of(view: Store, parent: Parent) -> list[str]:
    """Where to look for a view's parent."""
    if not parent.relative:
        return [parent.location]
    if is_url(view.root):
        scheme, _, path = view.root.partition("://")
        beside = f"{scheme}://{posixpath.normpath(f'{path}/{parent.relative}')}"
    else:
        beside = os.path.normpath(os.path.join(os.path.realpath(view.root), parent.relative))
    return list(dict.fromkeys([beside, parent.location]))
