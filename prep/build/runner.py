"""Feeding a build's tasks to an engine: in a good order, and with their downloads done."""

import os
import queue
from bisect import insort
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.build.execution import CUDA_WORKERS, TASK_MODULE, Execution
from prep.build.plan.tasks import MediaTask, PlannedSample
from prep.engines.engine import Engine, Job, run_tasks
from prep.errors import MediaError, Reason

if TYPE_CHECKING:
    from prep.recipe import Recipe
    from prep.text.tokenizer import Tokenizer

_TAIL_PER_WORKER = 16
_MAX_THREADS = 16


class TaskSettings(NamedTuple):
    recipe: "Recipe"
    tokenizer: "Tokenizer"
    decoder: str
    device: str


class Runner:
    """An engine's workers for one recipe. Downloads wait in the folder `scratch`."""

    def __init__(self, engine: Engine, settings: TaskSettings, execution: Execution, scratch: str) -> None:
        gpu_share = 0 if settings.device == "cpu" else 1 / CUDA_WORKERS
        job = Job(TASK_MODULE, settings, execution.timeout, execution.max_memory, gpu_share)
        self._execution, self._scratch, self._stack = execution, scratch, ExitStack()
        self._workers = self._stack.enter_context(engine.workers(job, execution.workers))
        self.size = len(self._workers)

    def run(self, tasks: Iterable[MediaTask]) -> Generator[tuple[MediaTask, PlannedSample, Any], None, None]:
        """Each sample with its task and its result, in any order."""
        tasks = _balanced(tasks, self.size)
        with ExitStack() as stack:
            if self._execution.download:
                tasks = self._downloaded(tasks, stack)
            else:
                refusal = MediaError(Reason.NEEDS_DOWNLOAD, "it is a URL: pass --download to fetch it")
                tasks = (t._replace(fetched=refusal) if t.subject.needs_download else t for t in tasks)
            self._stack.callback(stack.close)
            yield from stack.enter_context(closing(run_tasks(self._workers, tasks, _remove_download)))

    def close(self) -> None:
        self._stack.close()

    def _downloaded(self, tasks: Iterable[MediaTask], stack: ExitStack) -> Iterator[MediaTask]:
        """The tasks as their media arrives. Those on disk or under way are bounded in number."""
        from prep.media.download import Downloader

        execution = self._execution
        limits = {"timeout": execution.timeout, "max_gb": execution.max_download}
        downloader = Downloader(self._scratch, connections=execution.connections, **limits)
        stack.callback(downloader.close)
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def arrival() -> MediaTask:
            task, download = done.get()
            return task._replace(fetched=download.result())

        def arrivals() -> Iterator[MediaTask]:
            most, ahead = 4 * max(execution.connections, self.size), 0
            for task in tasks:
                if task.subject.needs_download and not task.subject.member:
                    download = downloader.start(task.subject.location)
                    download.add_done_callback(lambda download, task=task: done.put((task, download)))  # type: ignore[misc]
                    ahead += 1
                else:
                    yield task
                if ahead >= most:
                    ahead -= 1
                    yield arrival()
            arrived: list[MediaTask] = []
            for _ in range(ahead):  # the last ones go largest first, so that all workers finish together
                while not (arrived and done.empty()):
                    insort(arrived, arrival(), key=_cost)
                yield arrived.pop()

        return arrivals()


def _remove_download(task: MediaTask) -> None:
    if isinstance(task.fetched, str):
        os.remove(task.fetched)


def _balanced(tasks: Iterable[MediaTask], workers: int) -> Iterator[MediaTask]:
    """Tasks in their order, but the last ones largest first, with threads for any that outweighs the rest."""
    tail: deque[MediaTask] = deque()
    for task in tasks:
        tail.append(task)
        if len(tail) > _TAIL_PER_WORKER * workers:
            yield tail.popleft()
    weighed = sorted(((_cost(task), task) for task in tail), key=lambda pair: -pair[0])
    total = sum(weight for weight, _ in weighed)
    for weight, task in weighed:
        yield task._replace(threads=min(max(round(workers * weight / total), 1), _MAX_THREADS))


def _cost(task: MediaTask) -> int:
    """Decoding time grows with the size of the media, which is all that is known without opening it."""
    return 1 + (os.path.getsize(task.fetched) if isinstance(task.fetched, str) else task.subject.known_size())
