"""Samples arrive in any order, and go into their shards in the planned one."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from prep import __version__
from prep.builder.plan.inherited import fence_of
from prep.builder.plan.stored import Plan
from prep.builder.plan.tasks import BuiltSample, PlannedSample
from prep.builder.receipts import MEDIA, Receipt, damage_note, media_key, receipt_file, write_receipt
from prep.builder.repair import OldShard
from prep.dataset.info import shard_files
from prep.dataset.table import SampleRow, load_table_library
from prep.dataset.writer import ShardWriter
from prep.manifest.rows import Rejection
from prep.media.disk import temporary_file
from prep.media.store import Store
from prep.video.decode import decoder_versions

_EARLY_IN_MEMORY = 16 << 20  # of each shard; more early samples wait on disk
_FINISHING = 4


class Assembler:
    """`sizes` gives each shard's planned samples. Shards are synced or uploaded beside the decoding."""

    def __init__(self, plan: Plan, sizes: Mapping[int, int], decoder: str) -> None:
        self._store, self._sizes = plan.store, sizes
        self._shard_size, self._planning = plan.settings.recipe.shard_size, len(plan.plannings) - 1
        self._plan, self._fence = plan, fence_of(plan)
        self.replacing: dict[int, OldShard] = {}  # each stays unless its replacement has all its samples
        self.refusals: dict[int, str] = {}  # why some stayed
        self._open: dict[int, _OpenShard] = {}
        self._finishing: deque[tuple[Future[None], _OpenShard]] = deque()
        self._threads = ThreadPoolExecutor(_FINISHING)
        # Both import libraries, which would otherwise hold up the first shard, and the end of a short build.
        self._threads.submit(load_table_library)
        self._versions = self._threads.submit(decoder_versions, decoder)

    def add(self, sample: PlannedSample, outcome: BuiltSample | list[Rejection]) -> bool:
        """Whether a sample goes into its place. A list leaves that empty."""
        number, place = divmod(sample.position, self._shard_size)
        if number not in self._open:
            self._open[number] = _OpenShard(self._store, number)
        shard = self._open[number]
        if isinstance(outcome, BuiltSample):
            if outcome.row.media_id and (identity := outcome.identity):
                shard.media.update(dict.fromkeys(sample.rows, (identity.stamp, media_key(identity.media_id))))
            if not self.admits(outcome):
                shard.counts["unselected"] += len(sample.rows)
                outcome = []
        shard.add(place, outcome)
        if shard.next_place == self._sizes[number]:
            self._finishing.append((self._threads.submit(self._finish, shard), self._open.pop(number)))
        while self._finishing and (len(self._finishing) > _FINISHING or self._finishing[0][0].done()):
            self._finishing.popleft()[0].result()
        return isinstance(outcome, BuiltSample)

    def admits(self, built: BuiltSample) -> bool:
        """False for what belongs to the other side of a split, or was kept out of this selection."""
        if not self._fence or not (row := built.row).media_id:
            return True
        root = self._plan.planning_of(row.row).source.media_root
        return self._fence.admits(built.packed, row, root)

    def wait(self) -> None:
        while self._finishing:
            self._finishing.popleft()[0].result()

    def unrecorded_rejections(self) -> Iterator[Rejection]:
        """Those of shards that have no receipt yet."""
        self.wait()
        for shard in self._open.values():
            yield from shard.rejections()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for shard in [*self._open.values(), *(shard for _, shard in self._finishing)]:
            shard.close()

    def _finish(self, shard: "_OpenShard") -> None:
        store, number, rejections = self._store, shard.number, shard.rejections()
        try:
            if old := self.replacing.pop(number, None):
                if why := old.refusal(shard.keys, rejections, shard.writer):
                    self.refusals[number] = why
                    return
                store.remove(receipt_file(number))  # it must not vouch for files that are half replaced
            info = shard.writer.finish() if shard.writer else None
        finally:
            shard.close()
        if info is None:
            for name in shard_files(number)[1:]:  # a killed build may have written them before the tar
                store.remove(name)
        counts, versions = dict(sorted(shard.counts.items())), {"prep": __version__} | self._versions.result()
        media = np.array([(row, *found) for row, found in sorted(shard.media.items())], MEDIA).tobytes()
        write_receipt(store, number, Receipt(info, counts, versions, rejections, self._planning, media))
        if old:
            store.remove(damage_note(number))


class _Spooled(NamedTuple):
    offset: int
    size: int
    row: SampleRow


class _OpenShard:
    def __init__(self, store: Store, number: int) -> None:
        self.number = number
        self.next_place = 0
        self.writer: ShardWriter | None = None
        self.keys: list[str] = []
        self.counts: Counter[str] = Counter()
        self.media: dict[int, tuple[int, int]] = {}  # by row, a stamp and a key
        self._store = store
        self._rejected: dict[int, list[Rejection]] = {}
        # A sample that came before its turn, or where the spool has it. None is an empty place.
        self._early: dict[int, BuiltSample | _Spooled | None] = {}
        self._spool: IO[bytes] | None = None
        self._in_memory = self._on_disk = 0

    def add(self, place: int, outcome: BuiltSample | list[Rejection]) -> None:
        if isinstance(outcome, list):
            self._rejected[place], self._early[place] = outcome, None
        else:
            for name, count in outcome.counts.items():
                self.counts[name] += count
            self._early[place] = self._hold(outcome, place == self.next_place)
        while self.next_place in self._early:
            waiting = self._early.pop(self.next_place)
            if isinstance(waiting, BuiltSample):
                self._in_memory -= len(waiting.packed)
                self._write(waiting.packed, waiting.row)
            elif waiting and self._spool:
                self._spool.seek(waiting.offset)
                self._write(self._spool.read(waiting.size), waiting.row)
            self.next_place += 1
        if not self._early:
            self._on_disk = 0

    def rejections(self) -> list[Rejection]:
        return [rejection for _, group in sorted(self._rejected.items()) for rejection in group]

    def close(self) -> None:
        if self.writer:
            self.writer.discard()
        if self._spool:
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                self._spool.close()

    def _hold(self, sample: BuiltSample, is_next: bool) -> BuiltSample | _Spooled:
        size = len(sample.packed)
        if is_next or self._in_memory + size <= _EARLY_IN_MEMORY:
            self._in_memory += size
            return sample
        self._spool = self._spool or temporary_file()
        offset, self._on_disk = self._spool.seek(self._on_disk), self._on_disk + size
        return _Spooled(offset, self._spool.write(sample.packed), sample.row)

    def _write(self, packed: bytes, row: SampleRow) -> None:
        self.writer = self.writer or ShardWriter(self._store, self.number)
        self.writer.add(packed, row)
        self.keys.append(row.key)
