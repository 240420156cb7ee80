"""Rows in any order to one task for each piece of media, and each sample to its place in a shard."""

import marshal
import random
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest

from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.manifest.rows import Record
from prep.media.disk import read_at, temporary_file
from prep.media.ref import MediaRef
from prep.recipe import Recipe

_CHUNK = 1 << 16
# A video is decoded once, so its clips can be spread only over shards that are open together.
_MEDIA_TO_MIX = 256
_MAX_OPEN_SHARDS = 32
_new = partial(tuple.__new__, PlannedSample)  # from all its fields, in a third of the usual time


class Grouping:
    """Rows wait on disk, and memory holds 16 bytes of each."""

    def __init__(self) -> None:
        self._file = temporary_file(1 << 20)
        self._offsets = array("Q", [0])
        self._media = bytearray()
        self._sorted: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add(self, record: Record, clip: int | None) -> None:
        """`clip` is None for a span that is still to be cut."""
        media = record.media.stored()
        fields = marshal.dumps((record.row, record.source, media, *record[3:7], clip, *record[8:]))
        self._offsets.append(self._offsets[-1] + self._file.write(fields))
        self._media += xxh3_64_digest((ascii(media) if media[1] else media[0]).encode())

    def tasks(self, shuffle: int | None, stills_only: bool = False) -> Iterator[MediaTask]:
        """Media in the order of their first rows, or in one drawn from the seed. The first call decides."""
        self._file.flush()
        order, starts = self._sorted = self._sorted or self._sort(shuffle)
        descriptor, offsets = self._file.fileno(), self._offsets
        rows: list[Any] = []
        for first in range(0, len(order), _CHUNK):
            chunk = slice(first, first + _CHUNK)
            for at, is_start in zip(order[chunk].tolist(), starts[chunk].tolist(), strict=True):
                if is_start and rows:
                    yield from _tasks(rows, stills_only)
                    rows = []
                rows.append(marshal.loads(read_at(descriptor, offsets[at + 1] - offsets[at], offsets[at])))
        yield from _tasks(rows, stills_only)

    def close(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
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


def _tasks(rows: list[Any], stills_only: bool) -> Iterable[MediaTask]:
    """One task, unless two media share a hash."""
    if len(rows) == 1:
        row, source, media, caption, start, end, extra, clip, cut_from, slack = rows[0]
        fields = (
            source,
            start,
            end,
            [row],
            [caption],
            [extra],
            clip,
            -1,
            cut_from,
            stills_only,
            False,
            None,
            slack,
        )
        return [MediaTask(MediaRef.restore(*media), [_new(fields)])]
    found: dict[Any, dict[Any, PlannedSample]] = {}
    rows.sort(key=lambda row: row[0])
    for row, source, media, caption, start, end, extra, clip, cut_from, slack in rows:
        samples = found.setdefault(MediaRef.restore(*media), {})
        span = start or 0, end, clip
        sample = samples.get(span) or samples.setdefault(
            span, PlannedSample(source, start, end, [], [], [], clip, -1, cut_from, stills_only, slack=slack)
        )
        sample.rows.append(row)
        sample.captions.append(caption)
        sample.extra.append(extra)
    return (MediaTask(media, list(samples.values())) for media, samples in found.items())


def place(
    tasks: Iterable[MediaTask], recipe: Recipe, first_shard: int
) -> Iterator[tuple[list[MediaTask], int]]:
    """Blocks of tasks that fill whole shards, each with its count of samples. The last may fall short."""
    position = first_shard * recipe.shard_size
    for block, count in _blocks(tasks, recipe):
        places = list(range(position, position + count))
        if recipe.shuffle is not None:
            random.Random(f"{recipe.shuffle} {position}").shuffle(places)
        following = iter(places)
        for task in block:
            task.items[:] = [_new((*one[:7], next(following), *one[8:])) for one in task.items]
        position += count
        yield block, count


def _blocks(tasks: Iterable[MediaTask], recipe: Recipe) -> Iterator[tuple[list[MediaTask], int]]:
    size = recipe.shard_size
    enough = 1 if recipe.shuffle is None else min(size, _MEDIA_TO_MIX)
    block: list[MediaTask] = []
    count = 0
    for task in tasks:
        done, joined = 0, False
        while done < len(task.items):
            samples = task.items[done : done + size - count % size]
            if joined:
                block[-1].items.extend(samples)
            else:
                block.append(MediaTask(task.subject, samples))
            done, count, joined = done + len(samples), count + len(samples), True
            if count % size == 0 and (len(block) >= enough or count == size * _MAX_OPEN_SHARDS):
                yield block, count
                block, count, joined = [], 0, False
    if block:
        yield block, count
