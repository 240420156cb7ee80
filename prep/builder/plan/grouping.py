"""Rows in any order to one task for each piece of media, and each sample to its place in a shard.

A row is encoded once, in the form that the plan stores. From there on only its bytes are moved about.
"""

import random
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from prep.builder.plan.tasks import MediaTask, load_json, stored_lines, tasks_of
from prep.manifest.rows import BATCH, Record
from prep.media.disk import read_at, temporary_file
from prep.recipe import Recipe

# A video is decoded once, so its clips can be spread only over shards that are open together.
_MEDIA_TO_MIX = 256
_MAX_OPEN_SHARDS = 32
_SAMPLE, _TASK = 1, 2


class Ordered(NamedTuple):
    """Stored rows, with those of each task and of each sample together."""

    lines: list[bytes]
    opens: bytearray  # for each: `_TASK` or `_SAMPLE` if it is the first row of one, and otherwise 0

    @classmethod
    def of(cls, task: MediaTask) -> "Ordered":
        records = [record for sample in task.items for record in sample.records(task.subject)]
        opens = bytearray(not at for sample in task.items for at in range(len(sample.rows)))
        opens[:1] = [_TASK] if opens else []
        return cls(stored_lines(records).splitlines(), opens)

    @property
    def task_count(self) -> int:
        return self.opens.count(_TASK)

    def sample_numbers(self) -> np.ndarray:
        return np.cumsum(np.array(self.opens, bool)) - 1


class Grouping:
    """Rows wait on disk, and memory holds 16 bytes of each. With `cutting`, spans are still to be cut."""

    def __init__(self, cutting: bool = False) -> None:
        self._file, self._clip = temporary_file(1 << 20), None if cutting else 0
        self._offsets = array("Q", [0])
        self._media = bytearray()
        self._sorted: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add(self, records: list[Record]) -> None:
        self._file.write(lines := stored_lines(records))
        ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n")) + 1 + self._offsets[-1]
        self._offsets.frombytes(ends.astype(np.uint64).tobytes())
        names = [ascii(one.media.stored()) if one.media.member else one.media.location for one in records]
        self._media += b"".join(map(xxh3_64_digest, map(str.encode, names)))

    def ordered(self, shuffle: int | None) -> Iterator[Ordered]:
        """Media in the order of their first rows, or in one drawn from the seed. The first call decides."""
        self._file.flush()
        order, starts = self._sorted = self._sorted or self._sort(shuffle)
        first = 0
        while first < len(order):
            end = min(first + BATCH, len(order))
            end += int(starts[end:].argmax())
            yield self._in_samples(self._read(order[first:end].astype(np.int64)), starts[first:end])
            first = end

    def tasks(self, shuffle: int | None, stills_only: bool = False) -> Iterator[MediaTask]:
        for part in self.ordered(shuffle):
            yield from tasks_of(_loaded(part.lines), part.sample_numbers().tolist(), stills_only, self._clip)

    def close(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()

    def _sort(self, shuffle: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Row positions with each media's together, and whether each is its media's first, as is the end."""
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
        return order[again], np.append(starts[again], True)

    def _read(self, positions: np.ndarray) -> list[bytes]:
        """Rows that follow each other in the file take one read."""
        offsets, gaps = np.frombuffer(self._offsets, np.uint64), np.diff(positions) != 1
        starts, ends = (
            offsets[positions[np.append(True, gaps)]],
            offsets[positions[np.append(gaps, True)] + 1],
        )
        runs = map(read_at, repeat(self._file.fileno()), (ends - starts).tolist(), starts.tolist())
        return b"".join(runs).split(b"\n")[:-1]

    def _in_samples(self, lines: list[bytes], starts: np.ndarray) -> Ordered:
        """Rows of one hash are compared in full, because two media may share it."""
        if starts.all():
            return Ordered(lines, bytearray([_TASK]) * len(lines))
        rows, uncut = _loaded(lines), self._clip
        by_row = np.lexsort(([row[0] for row in rows], np.cumsum(starts)))  # a retry's come in any order
        rows = [rows[at] for at in by_row.tolist()]
        media = _firsts([(place, *member) if member else place for place, member in map(itemgetter(2), rows)])
        samples = _firsts(
            (own, row[4] or 0, row[5], uncut if row[7] is None else row[7])
            for own, row in zip(media, rows, strict=True)
        )
        order = np.lexsort((samples, media))
        opens = sum(np.diff(np.take(firsts, order), prepend=-1) != 0 for firsts in (media, samples))
        return Ordered([lines[at] for at in by_row[order].tolist()], bytearray(np.uint8(opens).data))


def _loaded(lines: list[bytes]) -> list[Any]:
    return load_json(b"[%b]" % b",".join(lines))


def _firsts(keys: Iterable[Any]) -> list[int]:
    """For each, where its value first stands."""
    return list(map(dict[Any, int]().setdefault, keys, count()))


def place(
    parts: Iterable[Ordered], recipe: Recipe, first_shard: int
) -> Iterator[tuple[list[bytes], np.ndarray]]:
    """Blocks of rows that fill whole shards, with each row's sample's position. The last may fall short."""
    position = first_shard * recipe.shard_size
    for block in _blocks(parts, recipe):
        numbers = block.sample_numbers()
        places = list(range(position, position + numbers[-1] + 1))
        if recipe.shuffle is not None:
            random.Random(f"{recipe.shuffle} {position}").shuffle(places)
        position += len(places)
        yield block.lines, np.take(places, numbers)


def _blocks(parts: Iterable[Ordered], recipe: Recipe) -> Iterator[Ordered]:
    size, samples = recipe.shard_size, 0
    enough = 1 if recipe.shuffle is None else min(size, _MEDIA_TO_MIX)
    lines, opens = list[bytes](), bytearray()
    for part in parts:
        firsts = np.flatnonzero(np.array(part.opens)) + len(lines)
        lines += part.lines
        opens += part.opens
        start = 0  # of the open block
        for end in firsts[-samples % size :: size].tolist():  # the rows that begin shards
            tasks = 1 + opens.count(_TASK, start + 1, end)
            is_full = end - start - opens.count(0, start, end) == size * _MAX_OPEN_SHARDS
            if end > start and (tasks >= enough or is_full):
                yield Ordered(lines[start:end], opens[start:end])
                start = end
        samples += len(firsts)
        del lines[:start], opens[:start]
    if lines:
        yield Ordered(lines, opens)
