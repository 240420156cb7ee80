"""The stored plan: which samples go into which shard. It is what lets a build resume.

The first build, each append and each retry adds a planning. Its `.json` is written last, and makes it count.
"""

import hashlib
import json
import re
import zlib
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import numpy as np
from isal import isal_zlib
from pydantic import BaseModel

from prep.builder.plan import upgrade
from prep.builder.plan.identity import DatasetSettings, RowOrigin
from prep.builder.plan.tasks import MediaTask, load_json, tasks_of
from prep.errors import DatasetError, Reason
from prep.manifest.rows import Rejection
from prep.media.store import Store

FOLDER = "plan"
KINDS = ("json", "tasks", "failures", "rows")  # the files of one planning


class Block(NamedTuple):
    """The tasks of some adjacent shards, as a range of the planning's `.tasks` file."""

    offset: int
    size: int
    shards: int


class Planning(BaseModel, frozen=True, defer_build=True):
    version: int = upgrade.VERSION  # of its files
    number: int
    retried: list[Reason] = []  # it took over the earlier rejections that can pass, of these reasons
    settings: DatasetSettings
    source: RowOrigin
    first_row: int
    rows: int
    unselected: int
    first_shard: int
    samples: int
    captions: int
    blocks: list[Block]
    rows_sha256: str
    swept: bool = False  # some of its media is read in the order of an archive, and not of the shards
    command: str = ""  # for the history of the dataset, if it added rows

    @property
    def shards(self) -> range:
        return range(self.first_shard, self.first_shard + sum(block.shards for block in self.blocks))

    def shard_size(self, shard: int) -> int:
        full = self.settings.recipe.shard_size
        return min(full, self.samples - (shard - self.first_shard) * full)


def planning_file(number: int, kind: str) -> str:
    return f"{FOLDER}/{number:03d}.{kind}"


def packed_block(lines: list[bytes], positions: list[int], stills_only: bool) -> bytes:
    """Its keys are the arguments of `tasks_of`."""
    rows = msgspec.Raw(b"[%b]" % b",".join(lines))
    block = {"rows": rows, "positions": positions, "stills_only": stills_only}
    return isal_zlib.compress(msgspec.json.encode(block), 1)


class Plan:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.plannings: list[Planning] = []
        for number in range(sum(bool(re.fullmatch(r"\d{3,}\.json", name)) for name in store.sizes(FOLDER))):
            with self._reading(planning_file(number, "json")) as name:
                fields = json.loads(store.read(name))
                if isinstance(fields, dict) and fields.get("version", 1) not in range(1, upgrade.VERSION + 1):
                    raise DatasetError(f"{store.url(name)} has version {fields['version']!r}: upgrade prep")
                self.plannings.append(Planning.model_validate(upgrade.planning(fields)))

    def add(self, planning: Planning) -> None:
        self.store.write(planning_file(planning.number, "json"), planning.model_dump_json().encode())
        self.plannings.append(planning)

    def erase(self) -> None:
        while self.plannings:
            number = self.plannings.pop().number
            for kind in KINDS:
                self.store.remove(planning_file(number, kind))

    def remove_drafts(self) -> None:
        self.store.remove_matching(FOLDER, rf"\d{{3,}}\.({'|'.join(KINDS)})|made-by-prep", drafts_only=True)

    @property
    def settings(self) -> DatasetSettings:
        return self.plannings[0].settings

    @property
    def rows(self) -> int:
        return sum(planning.rows for planning in self.plannings)

    @property
    def shard_count(self) -> int:
        return self.plannings[-1].shards.stop if self.plannings else 0

    def planning_of(self, row: int) -> Planning:
        return self.plannings[bisect_right(self.plannings, row, key=lambda one: one.first_row + one.rows)]

    def stands(self, rejection: Rejection, planning: int) -> bool:
        """False once a retry has taken the row over. `planning` was the newest when it was rejected."""
        later = self.plannings[planning + 1 :]
        return not (rejection.can_pass and any(rejection.reason in one.retried for one in later))

    def tasks(self, shards: Collection[int]) -> Iterator[MediaTask]:
        """The work for some shards. Media that lies across two blocks is still one task."""
        for planning in self.plannings:
            yield from self._tasks(planning, shards)

    def retried_after(self, shard: int) -> dict[tuple[int, int | None], int]:
        """By row and clip, the first shard of the last retry after `shard` that took it over.

        A damaged shard that is built again leaves those samples out, or they would be in the dataset twice.
        """
        retried: dict[tuple[int, int | None], int] = {}
        for later in self.plannings:
            if later.retried and later.first_shard > shard:
                samples = (sample for task in self._tasks(later, later.shards) for sample in task.items)
                retried |= {(row, one.clip): later.first_shard for one in samples for row in one.rows}
                for one in self.rejections(later):
                    retried[one.row, one.record.clip if one.record else 0] = later.first_shard
        return retried

    def _tasks(self, planning: Planning, shards: Collection[int]) -> Iterator[MediaTask]:
        size, first = planning.settings.recipe.shard_size, planning.first_shard
        held: MediaTask | None = None
        for block in planning.blocks:
            first += block.shards
            if not any(shard in shards for shard in range(first - block.shards, first)):
                continue
            with self._reading(planning_file(planning.number, "tasks")) as name:
                stored = load_json(zlib.decompress(self.store.read_range(name, block.offset, block.size)))
                if isinstance(stored, dict):
                    tasks = tasks_of(**stored)
                else:
                    tasks = [MediaTask.restore(upgrade.task(one, planning.version)) for one in stored]
            for task in tasks:
                samples = [sample for sample in task.items if sample.position // size in shards]
                if held and held.subject == task.subject:
                    held.items.extend(samples)
                elif samples:
                    if held:
                        yield held
                    held = task._replace(items=samples)
        if held:
            yield held

    def rejections(self, planning: Planning) -> Iterator[Rejection]:
        """The rows that were rejected before they reached a shard."""
        with self._reading(planning_file(planning.number, "failures")) as name:
            inflater, rest = zlib.decompressobj(), b""
            for chunk in self.store.chunks(name, 1 << 20):
                *lines, rest = (rest + inflater.decompress(chunk)).split(b"\n")
                for line in lines:
                    yield from map(Rejection.restore, upgrade.rejections(json.loads(line)))
            if not inflater.eof:
                raise ValueError

    def seen(self, planning: Planning) -> np.ndarray:
        """What it noted of its rows, as `upgrade.SEEN`."""
        with self._reading(planning_file(planning.number, "rows")) as name:
            data = self.store.read(name)
            if hashlib.sha256(data).hexdigest() != planning.rows_sha256:
                raise ValueError
        return upgrade.seen(data, planning.version, planning.first_row)

    @contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        try:
            yield name
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, zlib.error):
            raise DatasetError(
                f"{self.store.url(name)} is damaged or missing: restore it, or build into a new folder"
            ) from None
