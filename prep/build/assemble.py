"""Samples arrive in any order, and go into their shards in the planned one."""

import tempfile
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from prep import __version__
from prep.build.plan.stored import Plan
from prep.build.plan.tasks import BuiltSample
from prep.build.receipts import Receipt, damage_note, receipt_file, write_receipt
from prep.build.repair import OldShard
from prep.dataset.info import shard_files
from prep.dataset.table import SampleRow, load_table_library
from prep.dataset.writer import ShardWriter
from prep.manifest.rows import Rejection
from prep.media.disk import naming
from prep.media.store import Store
from prep.video.decode import decoder_versions

_EARLY_IN_MEMORY = 16 << 20  # of each shard; more early samples wait on disk
_FINISHING = 4


class Assembler:
    """`sizes` gives each shard's planned samples. Shards are synced or uploaded beside the decoding."""

    def __init__(self, plan: Plan, sizes: Mapping[int, int], decoder: str) -> None:
        self._store, self._sizes = plan.store, sizes
        self._shard_size, self._planning = plan.settings.recipe.shard_size, len(plan.plannings) - 1
        self.replacing: dict[int, OldShard] = {}  # each stays unless its replacement has all its samples
        self.refusals: dict[int, str] = {}  # why some stayed
        self._open: dict[int, _OpenShard] = {}
        self._finishing: deque[tuple[Future[None], _OpenShard]] = deque()
        self._threads = ThreadPoolExecutor(_FINISHING)
        # Both import libraries, which would otherwise hold up the first shard, and the end of a short build.
        self._threads.submit(load_table_library)
        self._versions = self._threads.submit(decoder_versions, decoder)

    def add(self, position: int, outcome: BuiltSample | list[Rejection]) -> None:
        """A list leaves the place empty."""
        number, place = divmod(position, self._shard_size)
        if number not in self._open:
            self._open[number] = _OpenShard(self._store, number)
        shard = self._open[number]
        with naming(tempfile.gettempdir()):  # early samples wait there
            shard.add(place, outcome)
        if shard.next_place == self._sizes[number]:
            self._finishing.append((self._threads.submit(self._finish, shard), self._open.pop(number)))
        while self._finishing and (len(self._finishing) > _FINISHING or self._finishing[0][0].done()):
            self._finishing.popleft()[0].result()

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
                if lost := old.would_lose(shard.keys):
                    cause = f" ({rejections[0].message})" if rejections else ""
                    self.refusals[number] = f"{lost:,} of its samples cannot be made again{cause}"
                    return
                store.remove(receipt_file(number))  # it must not vouch for files that are half replaced
            info = shard.writer.finish() if shard.writer else None
        finally:
            shard.close()
        if info is None:
            for name in shard_files(number)[1:]:  # a killed build may have written them before the tar
                store.remove(name)
        counts, versions = dict(sorted(shard.counts.items())), {"prep": __version__} | self._versions.result()
        write_receipt(store, number, Receipt(info, counts, versions, rejections, self._planning))
        if old:
            store.remove(damage_note(number))


class _OpenShard:
    def __init__(self, store: Store, number: int) -> None:
        self.number = number
        self.next_place = 0
        self.writer: ShardWriter | None = None
        self.keys: list[str] = []
        self.counts: Counter[str] = Counter()
        self._store = store
        self._rejected: dict[int, list[Rejection]] = {}
        self._early: dict[int, tuple[int, int, SampleRow] | None] = {}
        self._spool = tempfile.SpooledTemporaryFile(_EARLY_IN_MEMORY)  # noqa: SIM115
        self._spooled = 0

    def add(self, place: int, outcome: BuiltSample | list[Rejection]) -> None:
        self._early[place] = None
        if isinstance(outcome, list):
            self._rejected[place] = outcome
        else:
            self.counts.update(outcome.counts)
            if place == self.next_place:
                self._write(outcome.packed, outcome.row)
            else:
                self._spool.seek(self._spooled)
                self._early[place] = self._spooled, self._spool.write(outcome.packed), outcome.row
                self._spooled += len(outcome.packed)
        while self.next_place in self._early:
            if waiting := self._early.pop(self.next_place):
                offset, size, row = waiting
                self._spool.seek(offset)
                self._write(self._spool.read(size), row)
            self.next_place += 1
        if not self._early:
            self._spooled = 0

    def rejections(self) -> list[Rejection]:
        return [rejection for _, group in sorted(self._rejected.items()) for rejection in group]

    def close(self) -> None:
        if self.writer:
            self.writer.discard()
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._spool.close()

    def _write(self, packed: bytes, row: SampleRow) -> None:
        self.writer = self.writer or ShardWriter(self._store, self.number)
        self.writer.add(packed, row)
        self.keys.append(row.key)
