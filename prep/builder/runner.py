"""Feeding a build's tasks to an engine: in a good order, and with their downloads done."""

import os
import queue
from bisect import insort
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.builder.execution import CUDA_WORKERS, NVDEC_WORKERS, TASK_MODULE, Execution
from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.engines.engine import Batch, Engine, Job, Task, Worker, run_tasks, usable_cores
from prep.errors import MediaError, Reason
from prep.media.kept import KeptMedia
from prep.values import STILL_SUFFIXES

if TYPE_CHECKING:
    from prep.recipe import Recipe
    from prep.text.tokenizer import Tokenizer

_TAIL_PER_WORKER = 16
_TAIL_BYTES = 64 << 20  # of media that travels with its task
_MAX_THREADS = 16
_STILLS = tuple(STILL_SUFFIXES)
_SMALL = 512 << 10
# Starts to fetch a task's media, or gives the file that has it already. None leaves it to the worker.
_Fetch = Callable[[MediaTask], Future[Any] | str | None]


class TaskSettings(NamedTuple):
    recipe: "Recipe"
    tokenizer: "Tokenizer"
    decoder: str
    device: str

    @property
    def gpu_share(self) -> float:
        return 0 if self.device == "cpu" else 1 / CUDA_WORKERS


class Runner:
    """An engine's workers for one recipe. Large downloads wait in the folder `scratch`.

    With `keep`, remote media that is cut stays there for the runner that builds its clips.
    """

    def __init__(
        self,
        engine: Engine,
        settings: TaskSettings,
        execution: Execution,
        scratch: str,
        *,
        keep: bool = False,
    ) -> None:
        job = Job(TASK_MODULE, settings, execution.timeout, execution.max_memory, settings.gpu_share)
        self._execution, self._scratch, self._stack = execution, scratch, ExitStack()
        self._kept = KeptMedia(scratch) if keep and settings.recipe.cut != "none" else None
        # Only this decoder gives PyAV's very pixels, so that it does not matter which worker takes a file.
        shared = settings.decoder == "nvdec" and execution.engine == "local"
        count = execution.workers or (usable_cores() + NVDEC_WORKERS if shared else None)
        self._workers = list(self._stack.enter_context(engine.workers(job, count)))
        if shared:
            self._workers[NVDEC_WORKERS:] = map(_beside_gpu, self._workers[NVDEC_WORKERS:])
        self.size = len(self._workers)

    def run(self, tasks: Iterable[MediaTask]) -> Generator[tuple[MediaTask, PlannedSample, Any], None, None]:
        """Each sample with its task and its result, in any order."""
        tasks = _balanced(tasks, self.size)
        with ExitStack() as stack:
            if not self._execution.download:
                refusal = MediaError(Reason.NEEDS_DOWNLOAD, "it is a URL: pass --download to fetch it")
                tasks = (t._replace(fetched=refusal) if t.subject.needs_download else t for t in tasks)
            if self._execution.download or self._kept:
                tasks = self._fetched(tasks, self._fetcher(stack))
            self._stack.callback(stack.close)
            yield from stack.enter_context(
                closing(run_tasks(self._workers, tasks, self._finished, _may_be_quick))
            )

    def close(self) -> None:
        self._stack.close()

    def _fetcher(self, stack: ExitStack) -> _Fetch:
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

        def fetch(task: MediaTask) -> Future[Any] | str | None:
            media = task.subject
            if task.fetched is not None or not media.is_remote:
                return None
            if kept and not _is_cutting(task) and (path := kept.take(media)):
                return path
            if media.needs_download:
                return downloader.start(media.location, to_file=bool(kept) and _is_cutting(task))
            # Ray's nodes read a store themselves, which is quicker than all of it passing through here once.
            if kept and _is_cutting(task) and not kept.is_full and execution.engine == "local":
                whole = any(sample.start is None and sample.end is None for sample in task.items)
                return threads.submit(kept.fetch, media, all_of_it=whole, max_gb=execution.max_download)
            return None

        return fetch

    def _fetched(self, tasks: Iterable[MediaTask], fetch: _Fetch) -> Iterator[MediaTask]:
        """The tasks as their media arrives. Those on disk or under way are bounded in number."""
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def arrival() -> MediaTask:
            task, download = done.get()
            return task._replace(fetched=download.result())

        most, ahead = 4 * max(self._execution.connections, self.size), 0
        for task in tasks:
            if isinstance(started := fetch(task), Future):
                started.add_done_callback(lambda download, task=task: done.put((task, download)))  # type: ignore[misc]
                ahead += 1
            else:
                yield task._replace(fetched=started or task.fetched)
            if ahead >= most:
                ahead -= 1
                yield arrival()
        arrived: list[MediaTask] = []
        for _ in range(ahead):  # the last ones go largest first, so that all workers finish together
            while not (arrived and done.empty()):
                insort(arrived, arrival(), key=_cost)
            yield arrived.pop()

    def _finished(self, task: MediaTask) -> None:
        path, kept = task.fetched, self._kept if _is_cutting(task) else None
        if isinstance(path, str) and not (kept and (kept.holds(path) or kept.keep(task.subject, path))):
            os.remove(path)


def _beside_gpu(worker: Worker) -> Worker:
    def marked(task: Task) -> Task:
        if isinstance(task, Batch):
            return task._replace(items=[list(map(marked, task.items[0]))])
        return task._replace(beside_gpu=True)

    return lambda task: worker(marked(task))


def _is_cutting(task: MediaTask) -> bool:
    return task.items[0].clip is None


def _may_be_quick(task: MediaTask) -> bool:
    """A long video must not wait in a batch while other workers have nothing to do."""
    if len(task.items) > 1:
        return False
    if isinstance(task.fetched, bytes):
        return len(task.fetched) < _SMALL
    return isinstance(task.fetched, MediaError) or task.subject.name.lower().endswith(_STILLS)


def _balanced(tasks: Iterable[MediaTask], workers: int) -> Iterator[MediaTask]:
    """Tasks in their order, but the last ones largest first, with threads for any that outweighs the rest."""
    tail: deque[MediaTask] = deque()
    carried = 0
    for task in tasks:
        tail.append(task)
        carried += _carried(task)
        while len(tail) > _TAIL_PER_WORKER * workers or carried > _TAIL_BYTES:
            carried -= _carried(tail[0])
            yield tail.popleft()
    weighed = sorted(((_cost(task), task) for task in tail), key=lambda pair: -pair[0])
    total = sum(weight for weight, _ in weighed)
    for weight, task in weighed:
        yield task._replace(threads=min(max(round(workers * weight / total), 1), _MAX_THREADS))


def _cost(task: MediaTask) -> int:
    """Decoding time grows with the size of the media, which is all that is known without opening it."""
    if isinstance(task.fetched, str):
        return 1 + os.path.getsize(task.fetched)
    return 1 + (_carried(task) or task.subject.known_size())


def _carried(task: MediaTask) -> int:
    return len(task.fetched) if isinstance(task.fetched, bytes) else 0
