"""Samples arrive in any order, and go into their shards in the planned one."""

import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from prep.build.receipts import Receipt, write_receipt
from prep.build.work import Built, Failure
from prep.dataset.info import shard_files
from prep.dataset.store import Store
from prep.dataset.table import SampleRow, load_table_library
from prep.dataset.writer import ShardWriter

_EARLY_IN_MEMORY = 16 << 20  # of each shard; more early samples wait on disk
_FINISHING = 4


class Assembler:
    """`sizes` gives each shard's planned samples. Shards are synced or uploaded beside the decoding."""

    def __init__(
        self, store: Store, sizes: Mapping[int, int], shard_size: int, versions: Callable[[], dict[str, str]]
    ) -> None:
        self._store, self._sizes, self._shard_size, self._versions = store, sizes, shard_size, versions
        self._open: dict[int, _OpenShard] = {}
        self._finishing: deque[tuple[Future[None], _OpenShard]] = deque()
        self._threads = ThreadPoolExecutor(_FINISHING)
        # Both import libraries, which would otherwise hold up the first shard, and the end of a short build.
        self._threads.submit(load_table_library)
        self._threads.submit(versions)

    def add(self, position: int, outcome: Built | Failure | None) -> None:
        """None leaves the place empty."""
        number, place = divmod(position, self._shard_size)
        if number not in self._open:
            self._open[number] = _OpenShard(self._store, number)
        shard = self._open[number]
        shard.add(place, outcome)
        if shard.next_place == self._sizes[number]:
            self._finishing.append((self._threads.submit(self._finish, shard), self._open.pop(number)))
        while self._finishing and (len(self._finishing) > _FINISHING or self._finishing[0][0].done()):
            self._finishing.popleft()[0].result()

    def wait(self) -> None:
        while self._finishing:
            self._finishing.popleft()[0].result()

    def unrecorded_failures(self) -> Iterator[Failure]:
        """Those of shards that have no receipt yet."""
        self.wait()
        for shard in self._open.values():
            yield from shard.failures.values()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for shard in [*self._open.values(), *(shard for _, shard in self._finishing)]:
            shard.close()

    def _finish(self, shard: "_OpenShard") -> None:
        try:
            info = shard.writer.finish() if shard.writer else None
        finally:
            shard.close()
        if info is None:
            for name in shard_files(shard.number):  # of a damaged shard that could not be built again
                self._store.remove(name)
        failures = [failure for _, failure in sorted(shard.failures.items())]
        counts = dict(sorted(shard.counts.items()))
        write_receipt(self._store, shard.number, Receipt(info, counts, self._versions(), failures))


class _OpenShard:
    def __init__(self, store: Store, number: int) -> None:
        self.number = number
        self.next_place = 0
        self.writer: ShardWriter | None = None
        self.failures: dict[int, Failure] = {}
        self.counts: Counter[str] = Counter()
        self._store = store
        self._early: dict[int, tuple[int, int, SampleRow] | None] = {}
        self._spool = tempfile.SpooledTemporaryFile(_EARLY_IN_MEMORY)  # noqa: SIM115
        self._spooled = 0

    def add(self, place: int, outcome: Built | Failure | None) -> None:
        self._early[place] = None
        if isinstance(outcome, Failure):
            self.failures[place] = outcome
        elif outcome:
            self.counts.update(outcome.counts)
            if place == self.next_place:
                self._write(outcome.sample, outcome.row)
            else:
                self._spool.seek(self._spooled)
                self._early[place] = self._spooled, self._spool.write(outcome.sample), outcome.row
                self._spooled += len(outcome.sample)
        while self.next_place in self._early:
            if waiting := self._early.pop(self.next_place):
                offset, size, row = waiting
                self._spool.seek(offset)
                self._write(self._spool.read(size), row)
            self.next_place += 1
        if not self._early:
            self._spooled = 0

    def close(self) -> None:
        if self.writer:
            self.writer.discard()
        self._spool.close()

    def _write(self, sample: bytes, row: SampleRow) -> None:
        self.writer = self.writer or ShardWriter(self._store, self.number)
        self.writer.add(sample, row)
