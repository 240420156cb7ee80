"""Media that a worker cannot reach by itself. The driver fetches it, and it travels with the task."""

import os
import queue
import threading
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

from prep.builder.execution import Execution
from prep.builder.plan.tasks import MediaTask
from prep.builder.runner import Tasks, carried, cost
from prep.engines.engine import Done
from prep.errors import MediaError, Reason
from prep.media.kept import KeptMedia
from prep.media.parquet import CellReader, ParquetCell
from prep.media.ref import MediaRef, resolve

_BYTES_AHEAD = 48 << 20
_LEAST_WEIGHT = 16 << 10  # so that tasks without bytes are bounded in number too
# Starts to fetch a task's media, or gives what fetching would. None leaves it to the worker.
_Fetch = Callable[[MediaTask], Future[Any] | str | MediaError | None]


def refusal(size: int, max_gb: float) -> MediaError | None:
    if size <= max_gb * 2**30:
        return None
    return MediaError(
        Reason.TOO_LARGE, f"it has {size:,} bytes, more than the {max_gb:g} GB of --max-download"
    )


class Fetcher:
    """Large downloads wait in the folder `scratch`, and `given` has the content of `GivenBytes`.

    Remote media that planning has to look at stays there until it is built. `recheck` says that Parquet files
    may have changed since their rows were planned.
    """

    def __init__(
        self,
        execution: Execution,
        workers: int,
        scratch: str = "",
        given: Callable[[str], bytes | None] = lambda _: None,
        recheck: bool = False,
    ) -> None:
        self._execution, self._workers, self._scratch = execution, workers, scratch
        self._given, self._recheck = given, recheck
        self._kept = KeptMedia(scratch) if scratch else None

    def read(self, tasks: Tasks, stack: ExitStack) -> Tasks:
        """The tasks with the bytes of cells and of Python's objects. Members that are too large fail."""
        for task in tasks:
            if isinstance(task, MediaTask) and task.content is None and not task.subject.is_direct:
                yield from stack.enter_context(closing(ReadAhead([self._with_bytes(chain([task], tasks))])))
            else:
                yield self._checked(task)

    def download(self, tasks: Tasks, stack: ExitStack) -> Tasks:
        for task in self._arrivals(tasks, self._starter(stack)):
            if (
                isinstance(task, MediaTask)
                and isinstance(task.content, str)
                and self._execution.engine == "ray"
            ):
                data = Path(task.content).read_bytes()  # other nodes cannot see this machine's files
                self.release(task)
                task = task._replace(content=data)
            yield task

    def release(self, task: MediaTask) -> None:
        """Remove the file that a finished task's media was fetched into, unless it is needed again."""
        path, kept = str(task.content), self._kept if task.items[0].step != "build" else None
        if not (kept and (kept.holds(path) or kept.keep(task.subject, path))):
            os.remove(path)

    def _checked(self, task: MediaTask | Done) -> MediaTask | Done:
        if isinstance(task, Done) or not (member := task.subject.member):
            return task
        error = refusal(carried(task) or member.size, self._execution.max_download)
        return task.failed(error) if error else task

    def _with_bytes(self, tasks: Tasks) -> Tasks:
        with closing(CellReader(self._recheck)) as cells:
            for task in tasks:
                if isinstance(task, Done) or task.content is not None or task.subject.is_direct:
                    yield self._checked(task)
                    continue
                location, member = task.subject
                data = (
                    cells.read(location, member) if isinstance(member, ParquetCell) else self._given(location)
                )
                if isinstance(data, bytes):
                    yield self._checked(task._replace(content=data))
                elif data is None and isinstance(member, ParquetCell) and member.path:
                    yield task._replace(subject=MediaRef(resolve(member.path, location.rpartition("/")[0])))
                else:
                    yield task.failed(data or MediaError(Reason.MISSING, "the source has no bytes for it"))

    def _starter(self, stack: ExitStack) -> _Fetch:
        execution, kept = self._execution, self._kept
        if execution.download:
            from prep.media.download import Downloader

            downloader = Downloader(
                self._scratch,
                connections=execution.connections,
                timeout=execution.timeout,
                max_gb=execution.max_download,
                ignore_noai=execution.ignore_noai,
            )
            stack.callback(downloader.close)
        threads = ThreadPoolExecutor(execution.connections)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)

        def fetch(task: MediaTask) -> Future[Any] | str | MediaError | None:
            media, step = task.subject, task.items[0].step
            if task.content is not None or not media.is_remote:
                return None
            if kept and (path := kept.take(media)):
                return path
            if media.needs_download and not execution.download:
                return MediaError(Reason.NEEDS_DOWNLOAD, "it is a URL: pass --download to fetch it")
            if media.needs_download:
                return downloader.start(media.location, to_file=step != "build")
            # Ray's nodes read a store themselves, which is quicker than all of it passing through here once.
            if kept and step == "cut" and not kept.is_full and execution.engine == "local":
                whole = any(sample.start is None and sample.end is None for sample in task.items)
                return threads.submit(kept.fetch, media, all_of_it=whole, max_gb=execution.max_download)
            return None

        return fetch

    def _arrivals(self, tasks: Tasks, fetch: _Fetch) -> Tasks:
        """The tasks as their media arrives. Those on disk or under way are bounded in number."""
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def arrival() -> MediaTask | Done:
            task, download = done.get()
            return _with_content(task, download.result())

        most, ahead = 4 * max(self._execution.connections, self._workers), 0
        for task in tasks:
            if isinstance(task, Done):
                yield task
            elif isinstance(started := fetch(task), Future):
                started.add_done_callback(lambda download, task=task: done.put((task, download)))  # type: ignore[misc]
                ahead += 1
            else:
                yield _with_content(task, started or task.content)
            if ahead >= most:
                ahead -= 1
                yield arrival()
        arrived: list[MediaTask | Done] = []
        for _ in range(ahead):  # the last ones go largest first, so that all workers finish together
            while not (arrived and done.empty()):
                insort(arrived, arrival(), key=lambda task: cost(task) if isinstance(task, MediaTask) else 0)
            yield arrived.pop()


def _with_content(task: MediaTask, fetched: str | bytes | MediaError | None) -> MediaTask | Done:
    return task.failed(fetched) if isinstance(fetched, MediaError) else task._replace(content=fetched)


class ReadAhead:
    """Tasks from threads that read their media while the workers decode. A limit on bytes holds them back."""

    def __init__(self, sources: Iterable[Tasks], threads: int = 1) -> None:
        self._sources, self._running = deque(sources), threads
        self._ready: deque[MediaTask | Done | Exception] = deque()
        self._weight, self._closed = 0, False
        self._changed = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._read, daemon=True).start()

    def __iter__(self) -> Tasks:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or not self._running)
                if not self._ready:
                    return
                if isinstance(task := self._ready.popleft(), Exception):
                    raise task
                self._weight -= _LEAST_WEIGHT + carried(task)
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
                    self._weight += _LEAST_WEIGHT + carried(task)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._weight < _BYTES_AHEAD or self._closed)
                del task  # or it stays in memory while the next one is read
                if self._closed:
                    break
        except Exception as error:  # noqa: BLE001  raised again in the thread that takes the tasks
            failures.append(error)
        with self._changed:
            self._ready += failures
            self._running -= 1
            self._changed.notify_all()

    def _next_source(self) -> Tasks | None:
        with self._changed:
            return self._sources.popleft() if self._sources else None
