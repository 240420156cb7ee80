"""Writing one shard with its offset index and its table."""

import hashlib
import io
from typing import Self

import numpy as np
from isal.isal_zlib import crc32

from prep.dataset.info import ShardInfo, shard_name
from prep.dataset.table import SampleRow, encode_table
from prep.dataset.tar import archive_end
from prep.media.store import Draft, Store

_GATHERED = 256 << 10  # each write and each hash lets other threads in, which costs more than a small sample


class ShardWriter:
    """Add at least one sample, then `finish`. Leaving a `with` block without it leaves no file behind."""

    def __init__(self, store: Store, number: int) -> None:
        self._store = store
        self._name = shard_name(number)
        self._draft = Draft(store, f"shards/{self._name}")
        self._digest = hashlib.sha256()
        self._size = self._written = 0
        self._gathered: list[bytes] = []
        self._entries: list[tuple[str, int, int, int]] = []
        self._rows: list[SampleRow] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def add(self, sample: bytes, row: SampleRow) -> None:
        """`sample` comes from `pack_sample`, or from another shard."""
        self._entries.append((row.key, self._size, len(sample), crc32(sample)))
        self._rows.append(row)
        self._gathered.append(sample)
        self._size += len(sample)
        if self._size - self._written >= _GATHERED:
            self._write()

    def sha256(self) -> str:
        """What the tar's checksum will be, if it is finished now."""
        digest = self._digest.copy()
        digest.update(b"".join([*self._gathered, archive_end(self._size)]))
        return digest.hexdigest()

    def finish(self) -> ShardInfo:
        self._gathered.append(archive_end(self._size))
        self._write()
        index, table = self._index(), encode_table(self._rows)
        info = ShardInfo(
            name=self._name,
            samples=len(self._rows),
            bytes=self._written,
            sha256=self._digest.hexdigest(),
            index_sha256=hashlib.sha256(index).hexdigest(),
            table_sha256=hashlib.sha256(table).hexdigest(),
        )
        self._store.write(info.index_file, index)
        self._store.write(info.table_file, table)
        self._draft.commit()
        return info

    def discard(self) -> None:
        self._draft.discard()

    def _write(self) -> None:
        data, self._gathered = b"".join(self._gathered), []
        self._draft.file.write(data)
        self._digest.update(data)
        self._written += len(data)

    def _index(self) -> bytes:
        width = max(len(row.key) for row in self._rows)
        fields = [("key", f"S{width}"), ("offset", "<u8"), ("size", "<u8"), ("crc32", "<u4")]
        buffer = io.BytesIO()
        np.save(buffer, np.array(self._entries, dtype=fields))
        return buffer.getvalue()
