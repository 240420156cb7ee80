"""Rows in any order to one task for each piece of media. Rows wait on disk; memory holds 16 bytes of each."""

import marshal
import os
import tempfile
from array import array
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np

from prep.build.work import Planned, Task
from prep.values import Record

_CHUNK = 1 << 16


class Grouping:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._offsets = array("Q", [0])
        self._media = bytearray()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add(self, record: Record, clip: int | None) -> None:
        """`clip` is None for a span that is still to be cut."""
        self._offsets.append(self._offsets[-1] + self._file.write(marshal.dumps((*record, clip))))
        self._media += blake2b(f"{record.path}\0{record.member}".encode(), digest_size=8).digest()

    def tasks(self, shuffle: int | None) -> Iterator[Task]:
        """Media in the order of their first rows, or in one drawn from the seed."""
        self._file.flush()
        order, starts = self._sort(shuffle)
        descriptor, offsets = self._file.fileno(), self._offsets
        rows: list[Any] = []
        for first in range(0, len(order), _CHUNK):
            chunk = slice(first, first + _CHUNK)
            for at, is_start in zip(order[chunk].tolist(), starts[chunk].tolist(), strict=True):
                if is_start and rows:
                    yield from _tasks(rows)
                    rows = []
                rows.append(marshal.loads(os.pread(descriptor, offsets[at + 1] - offsets[at], offsets[at])))
        yield from _tasks(rows)

    def close(self) -> None:
        self._file.close()

    def _sort(self, shuffle: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Row positions with each media's together, and whether each is the first of its media."""
        media = np.frombuffer(self._media, np.uint64)
        order = np.argsort(media, kind="stable").astype(np.uint32)
        media, self._media = media[order], bytearray()
        starts = np.ones(len(order), bool)
        starts[1:] = media[1:] != media[:-1]
        del media
        rank = order[starts]
        if shuffle is not None:
            rank[np.argsort(rank)] = np.random.default_rng(shuffle).permutation(len(rank))
        again = np.argsort(rank[np.cumsum(starts, dtype=np.uint32) - 1], kind="stable")
        return order[again], starts[again]


def _tasks(rows: list[Any]) -> Iterator[Task]:
    """One task, unless two media share a hash."""
    found: dict[Any, dict[Any, Planned]] = {}
    rows.sort(key=lambda row: row[0])
    for row, source, path, caption, start, end, extra, member, clip in rows:
        samples = found.setdefault((path, member), {})
        span = start or 0, end, clip
        sample = samples.get(span) or samples.setdefault(span, Planned(source, start, end, [], [], [], clip))
        sample.rows.append(row)
        sample.captions.append(caption)
        sample.extra.append(extra)
    return (Task(path, member, list(samples.values())) for (path, member), samples in found.items())
