"""Media that a worker cannot reach by itself. The driver reads it, and the bytes travel with the task."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.builder.runner import Runner
from prep.errors import MediaError, Reason
from prep.media.parquet import CellReader, ParquetCell
from prep.media.ref import GivenBytes, MediaRef, resolve
from prep.media.zip import ZipMember

Outcomes = Generator[tuple[MediaTask, PlannedSample, Any], None, None]

_BYTES_AHEAD = 48 << 20
_LEAST_WEIGHT = 16 << 10  # so that tasks without bytes are bounded in number too


class Feeder:
    """A runner for media of every kind. `given` has the content of `GivenBytes`.

    `recheck` says that Parquet files may have changed since their rows were planned.
    """

    def __init__(
        self, runner: Runner, given: Callable[[str], bytes | None], max_gb: float, recheck: bool = False
    ) -> None:
        self._runner, self._given, self._max_gb = runner, given, max_gb
        self.size, self._recheck = runner.size, recheck

    def run(self, tasks: Iterable[MediaTask]) -> Outcomes:
        with ExitStack() as stack:
            yield from self._runner.run(self._fed(iter(tasks), stack))

    def close(self) -> None:
        self._runner.close()

    def refusal(self, size: int) -> MediaError | None:
        if size <= self._max_gb * 2**30:
            return None
        return MediaError(
            Reason.TOO_LARGE, f"it has {size:,} bytes, more than the {self._max_gb:g} GB of --max-download"
        )

    def _fed(self, tasks: Iterator[MediaTask], stack: ExitStack) -> Iterator[MediaTask]:
        for task in tasks:
            if task.fetched is None and isinstance(task.subject.member, ParquetCell | GivenBytes):
                yield from stack.enter_context(closing(ReadAhead([self._with_bytes(chain([task], tasks))])))
            else:
                yield self._checked(task)

    def _checked(self, task: MediaTask) -> MediaTask:
        member = task.subject.member
        refusal = self.refusal(member.size) if isinstance(member, ZipMember) else None
        return task._replace(fetched=refusal) if refusal else task

    def _with_bytes(self, tasks: Iterable[MediaTask]) -> Iterator[MediaTask]:
        with closing(CellReader(self._recheck)) as cells:
            for task in tasks:
                location, member = task.subject
                if task.fetched is not None or not isinstance(member, ParquetCell | GivenBytes):
                    yield self._checked(task)
                    continue
                data = (
                    cells.read(location, member) if isinstance(member, ParquetCell) else self._given(location)
                )
                if isinstance(data, bytes):
                    yield task._replace(fetched=self.refusal(len(data)) or data)
                elif data is None and isinstance(member, ParquetCell) and member.path:
                    yield task._replace(subject=MediaRef(resolve(member.path, location.rpartition("/")[0])))
                else:
                    yield task._replace(
                        fetched=data or MediaError(Reason.MISSING, "the source has no bytes for it")
                    )


class ReadAhead:
    """Tasks from threads that read their media while the workers decode. A limit on bytes holds them back."""

    def __init__(self, sources: Iterable[Iterator[MediaTask]], threads: int = 1) -> None:
        self._sources, self._running = deque(sources), threads
        self._ready: deque[MediaTask | Exception] = deque()
        self._weight, self._closed = 0, False
        self._changed = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._read, daemon=True).start()

    def __iter__(self) -> Iterator[MediaTask]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or not self._running)
                if not self._ready:
                    return
                if isinstance(task := self._ready.popleft(), Exception):
                    raise task
                self._weight -= _weight(task)
                self._changed.notify_all()
            yield task

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _read(self) -> None:
        failures = []
        try:
            for task in chain.from_iterable(iter(self._next_source, None)):
                with self._changed:
                    self._ready.append(task)
                    self._weight += _weight(task)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._weight < _BYTES_AHEAD or self._closed)
                if self._closed:
                    break
        except Exception as error:  # noqa: BLE001  raised again in the thread that takes the tasks
            failures.append(error)
        with self._changed:
            self._ready += failures
            self._running -= 1
            self._changed.notify_all()

    def _next_source(self) -> Iterator[MediaTask] | None:
        with self._changed:
            return self._sources.popleft() if self._sources else None


def _weight(task: MediaTask) -> int:
    return _LEAST_WEIGHT + (len(task.fetched) if isinstance(task.fetched, bytes) else 0)
