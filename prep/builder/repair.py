"""What is left of a shard that is damaged, or that has lost its receipt.

Its sound samples are copied and not decoded again, since their media may be gone or changed.
"""

import io
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np

from prep.dataset.info import ShardInfo, shard_files
from prep.dataset.reader import read_checked
from prep.dataset.sample import Sample, checked_sample
from prep.dataset.table import SampleRow, decode_table
from prep.errors import DatasetError
from prep.media.store import Store


class OldShard:
    def __init__(self, store: Store, number: int, known: ShardInfo | None, planned: int) -> None:
        self._store, (self._tar, index, table) = store, shard_files(number)
        entries = self._load(
            index, known.index_sha256 if known else None, lambda data: np.load(io.BytesIO(data)).tolist()
        )
        self._entries = {entry[0].decode(): entry for entry in entries}
        self._rows = {
            row.key: row for row in self._load(table, known.table_sha256 if known else None, decode_table)
        }
        self._keys = self._entries.keys() | self._rows.keys()
        self._known = known
        self._count = len(self._keys) or (known.samples if known else planned)

    def sound(self, key: str) -> tuple[Sample, SampleRow] | None:
        if key in self._entries and key in self._rows:
            name, offset, size, checksum = self._entries[key]
            with suppress(FileNotFoundError, DatasetError):
                packed = self._store.read_range(self._tar, offset, size)
                return checked_sample(self._tar, name, packed, size, checksum), self._rows[key]
        return None

    def left_out(self, key: str) -> bool:
        """Whether the finished shard is known not to have had this sample."""
        return bool(self._known and self._keys) and key not in self._keys

    def would_lose(self, keys: Collection[str]) -> int:
        """How many of its samples a replacement with these keys lacks."""
        return len(self._keys - set(keys)) or max(self._count - len(keys), 0)

    def _load(self, name: str, sha256: str | None, parse: Callable[[bytes], list[Any]]) -> list[Any]:
        try:
            data = read_checked(self._store, name, sha256) if sha256 else self._store.read(name)
        except (FileNotFoundError, DatasetError):
            return []
        with suppress(Exception):  # each library has its own errors for a damaged file
            return parse(data)
        return []
