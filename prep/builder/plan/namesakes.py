"""Rows that have the name, span and caption of one that was built before media had ids.

The name proves nothing once the file has changed or moved. One stored sample of each such file is then made
again, and what the build measured of the two is compared.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prep.builder.plan.digests import as_under
from prep.builder.plan.stored import Plan, Planning, planning_file
from prep.builder.plan.tasks import BuiltSample, MediaTask, PlannedSample
from prep.builder.plan.upgrade import VERSION
from prep.dataset.commit import published_info
from prep.dataset.table import SampleRow, decode_table
from prep.errors import Reason
from prep.manifest.manifest import Manifest
from prep.manifest.rows import Record
from prep.media.identity import Identity
from prep.media.ref import GivenBytes, MediaRef

if TYPE_CHECKING:
    from prep.builder.plan.known import Ask


class Namesakes:
    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self._plan, self._manifest = plan, manifest
        self._rows: dict[MediaRef, list[tuple[Record, int, int]]] = defaultdict(list)
        self._times: dict[int, float] = {}

    def is_unchanged(self, record: Record, twin: int) -> bool:
        """Whether its media is where that of row `twin` was, and older than that row's planning."""
        before, media = self._plan.planning_of(twin), record.media
        if media.needs_download or isinstance(media.member, GivenBytes):
            return True
        if before.source.media_root != self._manifest.media_root:
            return False
        if media.is_remote:  # to compare would be to fetch it all again
            return True
        if media.is_streamed:
            return False
        try:
            return os.stat(media.location).st_ctime <= self._planned_at(before)
        except OSError:
            return False

    def add(self, record: Record, name: int, twin: int) -> None:
        self._rows[record.media].append((record, name, twin))

    def same(self, ask: "Ask") -> Iterator[tuple[Record, int, Identity | None]]:
        """Those added that the dataset has, each with its name, and its media's identity if that was read."""
        stored, trials = self._stored_samples(), dict[MediaRef, SampleRow]()
        for media, rows in self._rows.items():
            if sample := next((stored[twin] for *_, twin in rows if twin in stored), None):
                trials[media] = sample
        same = dict(self._tried(trials, ask)) if trials else {}
        # Rejected and dropped rows have no sample to compare. If no other is the same, this is another batch.
        for media in self._rows.keys() - trials.keys() if same or not trials else ():
            root = self._plan.planning_of(self._rows[media][0][2]).source.media_root
            old = as_under(root, self._manifest.media_root, media.location)
            if not (old and media.differs_from(MediaRef(old))):
                same[media] = None
        for media, identity in same.items():
            yield from ((record, name, identity) for record, name, _ in self._rows[media])

    def _tried(
        self, trials: dict[MediaRef, SampleRow], ask: "Ask"
    ) -> Iterator[tuple[MediaRef, Identity | None]]:
        """The media that gives its sample again, or is missing."""
        media_of = list(trials)  # by position, since fetching may give a task another subject

        def tasks() -> Iterator[MediaTask]:
            for position, (media, row) in enumerate(trials.items()):
                clip = int(row.key.rpartition("_")[2])
                sample = PlannedSample(row.source, row.start, row.end, [row.row], [""], [""], clip, position)
                yield MediaTask(media, [sample._replace(before_ids=True)])

        with ask(tasks) as outcomes:
            for _, sample, built in outcomes:
                media = media_of[sample.position]
                if isinstance(built, BuiltSample) and same_look(built.row, trials[media]):
                    yield media, built.identity
                elif getattr(built, "reason", None) is Reason.MISSING:
                    yield media, None

    def _planned_at(self, planning: Planning) -> float:
        if planning.number not in self._times:
            store = self._plan.store
            is_told = planning.version < VERSION and not store.remote  # a copy's plan is as new as the copy
            file = store.url(planning_file(planning.number, "json"))
            self._times[planning.number] = os.stat(file).st_mtime if is_told else 0
        return self._times[planning.number]

    def _stored_samples(self) -> dict[int, SampleRow]:
        """A sample of each twin that begins one."""
        twins, found = {twin for rows in self._rows.values() for *_, twin in rows}, dict[int, SampleRow]()
        store = self._plan.store
        info = published_info(store) if twins else None
        for data in store.read_many([shard.table_file for shard in info.shards]) if info else ():
            found.update({row.row: row for row in decode_table(data) if row.row in twins})
        return found


def same_look(one: SampleRow, other: SampleRow) -> bool:
    """The margins allow for other versions of the image libraries."""
    bits = int(one.phash, 16) ^ int(other.phash, 16)
    return (
        (one.width, one.height) == (other.width, other.height)
        and math.isclose(one.brightness, other.brightness, abs_tol=5e-4)
        and bits.bit_count() <= 8
    )
