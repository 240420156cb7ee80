"""The stored plan: which samples go into which shard. It is what lets a build resume.

A run is one planning: the first build, an append or a retry. Its `.json` is written last, and makes it count.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from prep.build.identity import Settings, Source
from prep.build.work import PASSING, Failure, Task
from prep.dataset.store import Store
from prep.errors import DatasetError, UsageError

FOLDER = "plan"
_MARK = "made-by-prep"
_NOT_CONTENT = {".DS_Store", "lost+found"}


class Block(NamedTuple):
    """The tasks of some adjacent shards, as a range of the run's `.tasks` file."""

    offset: int
    size: int
    shards: int


class Run(BaseModel, frozen=True, defer_build=True):
    number: int
    retry: bool
    settings: Settings
    source: Source
    first_row: int
    rows: int
    unselected: int
    first_shard: int
    samples: int
    captions: int
    blocks: list[Block]
    rows_sha256: str

    @property
    def shards(self) -> range:
        return range(self.first_shard, self.first_shard + sum(block.shards for block in self.blocks))

    def shard_size(self, shard: int) -> int:
        full = self.settings.recipe.shard_size
        return min(full, self.samples - (shard - self.first_shard) * full)


def run_file(number: int, kind: str) -> str:
    return f"{FOLDER}/{number:03d}.{kind}"


def pack(values: Any) -> bytes:
    return zlib.compress(json.dumps(values).encode(), 1)


def adopt_folder(store: Store) -> None:
    """Mark an empty folder as a build's. Refuse one that holds anything else."""
    try:
        found = sorted(store.sizes().keys() - _NOT_CONTENT)
        inside = store.sizes(FOLDER)
    except NotADirectoryError:
        raise UsageError(f"{store.root} is in the way of the output folder: it is not a folder") from None
    if _MARK in inside:
        return
    if found not in ([], [FOLDER]) or not all(name.startswith(_MARK) for name in inside):
        raise UsageError(f"{store.root} holds {found[0]!r}, which no build put there: choose an empty folder")
    store.write(f"{FOLDER}/{_MARK}", b"The files here let `prep build` resume, append and repair.\n")


class Plan:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs: list[Run] = []
        for number in range(sum(bool(re.fullmatch(r"\d+\.json", name)) for name in store.sizes(FOLDER))):
            with self._reading(run_file(number, "json")) as name:
                self.runs.append(Run.model_validate_json(store.read(name)))

    def add(self, run: Run) -> None:
        self.store.write(run_file(run.number, "json"), run.model_dump_json().encode())
        self.runs.append(run)

    def erase(self) -> None:
        while self.runs:
            number = self.runs.pop().number
            for kind in ("json", "tasks", "failures", "rows"):
                self.store.remove(run_file(number, kind))

    @property
    def rows(self) -> int:
        return sum(run.rows for run in self.runs)

    @property
    def shard_count(self) -> int:
        return self.runs[-1].shards.stop if self.runs else 0

    def stands(self, failure: Failure) -> bool:
        """False once a retry has taken the sample over."""
        return failure.reason not in PASSING or not any(run.retry for run in self.runs[failure.run + 1 :])

    def tasks(self, run: Run, shards: Collection[int]) -> Iterator[Task]:
        """The work for some shards. Media that lies across two blocks is still one task."""
        size, first = run.settings.recipe.shard_size, run.first_shard
        held: Task | None = None
        for block in run.blocks:
            first += block.shards
            if not any(shard in shards for shard in range(first - block.shards, first)):
                continue
            with self._reading(run_file(run.number, "tasks")) as name:
                stored = json.loads(zlib.decompress(self.store.read_range(name, block.offset, block.size)))
            for task in map(Task.restore, stored):
                samples = [sample for sample in task.samples if sample.position // size in shards]
                if held and held[:2] == task[:2]:
                    held.samples.extend(samples)
                elif samples:
                    if held:
                        yield held
                    held = task._replace(samples=samples)
        if held:
            yield held

    def failures(self, run: Run) -> Iterator[Failure]:
        """The rows that were rejected before they reached a shard."""
        with self._reading(run_file(run.number, "failures")) as name:
            inflater, rest = zlib.decompressobj(), b""
            for chunk in self.store.chunks(name, 1 << 20):
                *lines, rest = (rest + inflater.decompress(chunk)).split(b"\n")
                yield from (Failure.restore(json.loads(line)) for line in lines)
            if not inflater.eof:
                raise ValueError

    def identities(self, run: Run) -> np.ndarray:
        """Those of `Manifest.identified_rows`, in the order of the run's row numbers."""
        with self._reading(run_file(run.number, "rows")) as name:
            data = self.store.read(name)
            if hashlib.sha256(data).hexdigest() != run.rows_sha256:
                raise ValueError
        return np.frombuffer(data, np.uint64)

    @contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        try:
            yield name
        except (FileNotFoundError, ValueError, zlib.error):
            raise DatasetError(
                f"{self.store.url(name)} is damaged or missing: restore it, or build into a new folder"
            ) from None
