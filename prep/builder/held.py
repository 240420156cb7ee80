"""Samples that were built in the order of an archive, and wait for their turn in the shards."""

import hashlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from prep.builder.plan.tasks import BuiltSample, PlannedSample, restore_error, stored_error
from prep.dataset.table import SampleRow
from prep.errors import MediaError, PrepError, Reason
from prep.media.identity import Identity
from prep.values import Span

FILES = r"held-\d+-of-\d+\.sqlite(-journal)?"
_COMMIT_EVERY = 10.0  # seconds of work that a killed build can lose
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA cache_size = -65536;
CREATE TABLE IF NOT EXISTS wanted (id BLOB PRIMARY KEY, place BLOB, media TEXT, sample TEXT, turn INTEGER);
CREATE INDEX IF NOT EXISTS by_place ON wanted (place);
CREATE TABLE IF NOT EXISTS finished (root TEXT, archive TEXT, PRIMARY KEY (root, archive));
CREATE TABLE IF NOT EXISTS members (stem BLOB, root TEXT, archive TEXT, offset INT, path TEXT, content TEXT);
CREATE INDEX IF NOT EXISTS by_stem ON members (stem);
CREATE INDEX IF NOT EXISTS by_archive ON members (archive);
CREATE TABLE IF NOT EXISTS results (id BLOB, content TEXT, facts TEXT, packed BLOB, UNIQUE (id, content));
"""


class HeldSamples:
    """A database that any thread may use. `salt` stands for all that a sample's bytes depend on but its rows.

    A result is also filed under the size and checksum of its media, so one from an archive that has
    been replaced is never taken.
    """

    def __init__(self, path: str, salt: str) -> None:
        self._path, self._salt = path, salt.encode()
        self._lock, self._committed = threading.Lock(), time.monotonic()
        # The dataset's own lock keeps others out, and SQLite's fails on many cluster file systems.
        address = f"file:{quote(os.fsencode(path))}?nolock=1"
        with self._using():
            self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
            self._database.executescript(_SCHEMA)

    def sql(self, query: str, *values: Any) -> list[Any]:
        with self._using():
            return self._database.execute(query, values).fetchall()

    def want(self, samples: Iterable[tuple[bytes, str, PlannedSample]]) -> int:
        """Replace the samples that are looked out for, and count them. New ones make all archives unread."""
        [(turn, before)] = self.sql("SELECT coalesce(max(turn), 0) + 1, count(*) FROM wanted")
        for place, media, sample in samples:
            self.sql(
                "REPLACE INTO wanted VALUES (?, ?, ?, ?, ?)",
                self._id(sample),
                place,
                media,
                json.dumps(sample),
                turn,
            )
        if self.sql("SELECT count(*) FROM wanted")[0][0] > before:
            self.sql("DELETE FROM finished")
        self.sql("DELETE FROM wanted WHERE turn < ?", turn)
        return self.sql("SELECT count(*) FROM wanted")[0][0]

    def has(self, sample: PlannedSample, content: str) -> bool:
        return bool(self.sql("SELECT 1 FROM results WHERE id = ? AND content = ?", self._id(sample), content))

    def put(self, sample: PlannedSample, content: str, result: Any) -> None:
        packed, facts = (result.packed, result[1:]) if isinstance(result, BuiltSample) else (None, result)
        text = json.dumps(stored_error(result) if isinstance(result, MediaError) else facts)
        self.sql("REPLACE INTO results VALUES (?, ?, ?, ?)", self._id(sample), content, text, packed)
        # A clip that was built as soon as it was cut has not been asked for yet.
        self.sql("INSERT OR IGNORE INTO wanted (id, turn) VALUES (?, 0)", self._id(sample))
        if time.monotonic() > self._committed + _COMMIT_EVERY:
            self.commit()

    def get(self, sample: PlannedSample, content: str) -> Any:
        query = "SELECT facts, packed FROM results WHERE id = ? AND content = ?"
        for text, packed in self.sql(query, self._id(sample), content):
            if isinstance(facts := json.loads(text), dict):
                return restore_error(facts)
            if packed is not None:
                return BuiltSample(packed, SampleRow(*facts[0]), facts[1], Identity(*facts[2]))
            return [Span(*span) for span in facts] if sample.step == "cut" else Identity(*facts)
        return MediaError(Reason.UNREADABLE, "its archive changed while it was being read")

    def commit(self) -> None:
        with self._using():
            self._database.commit()
            self._committed = time.monotonic()

    def close(self) -> None:
        with self._lock:
            with suppress(sqlite3.Error):  # the disk may be full, and that error is on its way already
                self._database.commit()
            self._database.close()

    def _id(self, sample: PlannedSample) -> bytes:
        return hashlib.sha256(self._salt + json.dumps(sample._replace(position=-1)).encode()).digest()[:16]

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise PrepError(
                f"cannot use {self._path}: {error}. If the disk is not full, remove that file. "
                "The same command then carries on"
            ) from None
