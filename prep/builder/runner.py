"""Feeding a build's tasks to an engine's workers, in a good order."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from prep.builder.execution import CUDA_WORKERS, NVDEC_WORKERS, TASK_MODULE, Execution
from prep.builder.plan.tasks import MediaTask, PlannedSample
from prep.engines.engine import Done, Engine, Job, run_tasks, usable_cores
from prep.media.ref import MediaRef
from prep.values import STILL_SUFFIXES

if TYPE_CHECKING:
    from prep.builder.fetching import Fetcher
    from prep.recipe import Recipe
    from prep.text.tokenizer import Tokenizer

Tasks = Iterator[MediaTask | Done]
Outcomes = Generator[tuple[MediaTask, PlannedSample, Any], None, None]

_TAIL_PER_WORKER = 16
_TAIL_BYTES = 64 << 20  # of media that travels with its task
_MAX_THREADS = 16
_STILLS = tuple(STILL_SUFFIXES)
_SMALL = 512 << 10


class TaskSettings(NamedTuple):
    recipe: "Recipe"
    tokenizer: "Tokenizer"
    decoder: str
    device: str

    @property
    def gpu_share(self) -> float:
        return 0 if self.device == "cpu" else 1 / CUDA_WORKERS


class Runner:
    """An engine's workers for one recipe. The keywords are for a `Fetcher`, which plain files do not need."""

    def __init__(self, engine: Engine, settings: TaskSettings, execution: Execution, **fetching: Any) -> None:
        self.execution, self._fetching, self._stack = execution, fetching, ExitStack()
        shares = [(settings, execution.workers)]
        # Only this decoder gives PyAV's very pixels, so that it does not matter which worker takes a file.
        if settings.decoder == "nvdec" and execution.engine == "local":
            count = execution.workers or usable_cores() + NVDEC_WORKERS
            shares = [(settings, min(count, NVDEC_WORKERS))]
            shares += [(settings._replace(decoder="pyav"), count - NVDEC_WORKERS)] * (count > NVDEC_WORKERS)
        self._workers = [
            worker
            for own, count in shares
            for worker in self._stack.enter_context(
                engine.workers(
                    Job(TASK_MODULE, own, execution.timeout, execution.max_memory, own.gpu_share), count
                )
            )
        ]
        self.size = len(self._workers)

    def run(self, tasks: Iterable[MediaTask | Done]) -> Outcomes:
        """Each sample with its task and its result, in any order."""
        with ExitStack() as stack:
            self._stack.callback(stack.close)
            fetching = stack.enter_context(ExitStack())  # closed last, so that no worker waits on it
            ready = _from_first(
                tasks, lambda media: bool(media.member), lambda rest: self._fetcher.read(rest, fetching)
            )
            ready = _from_first(
                _balanced(ready, self.size),
                lambda media: media.is_remote,
                lambda rest: self._fetcher.download(rest, fetching),
            )
            outcomes = run_tasks(self._workers, ready, self._finished, _may_be_quick)
            yield from stack.enter_context(closing(outcomes))

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def _fetcher(self) -> "Fetcher":
        from prep.builder.fetching import Fetcher

        return Fetcher(self.execution, self.size, **self._fetching)

    def _finished(self, task: MediaTask) -> None:
        if isinstance(task.content, str):
            self._fetcher.release(task)


def _from_first(
    tasks: Iterable[MediaTask | Done], needs: Callable[[MediaRef], bool], stage: Callable[[Tasks], Tasks]
) -> Tasks:
    """The tasks as they are, until one needs the stage. From there on they go through it."""
    for task in (rest := iter(tasks)):
        if isinstance(task, MediaTask) and task.content is None and needs(task.subject):
            yield from stage(chain([task], rest))
        else:
            yield task


def _may_be_quick(task: MediaTask) -> bool:
    """A long video must not wait in a batch while other workers have nothing to do."""
    if len(task.items) > 1:
        return False
    if isinstance(task.content, bytes):
        return len(task.content) < _SMALL
    return task.subject.name.lower().endswith(_STILLS)


def _balanced(tasks: Tasks, workers: int) -> Tasks:
    """Tasks in their order, but the last ones largest first, with threads for any that outweighs the rest."""
    tail: deque[MediaTask] = deque()
    held = 0
    for task in tasks:
        if isinstance(task, Done):
            yield task
            continue
        tail.append(task)
        held += carried(task)
        while len(tail) > _TAIL_PER_WORKER * workers or held > _TAIL_BYTES:
            held -= carried(tail[0])
            yield tail.popleft()
    weighed = sorted(((cost(task), task) for task in tail), key=lambda pair: -pair[0])
    total = sum(weight for weight, _ in weighed)
    for weight, task in weighed:
        yield task._replace(threads=min(max(round(workers * weight / total), 1), _MAX_THREADS))


def cost(task: MediaTask) -> int:
    """Decoding time grows with the size of the media, which is all that is known without opening it."""
    if isinstance(task.content, str):
        return 1 + os.path.getsize(task.content)
    return 1 + (carried(task) or task.subject.known_size())


def carried(task: MediaTask | Done) -> int:
    """The bytes that it holds in memory."""
    if isinstance(task, Done):
        return sum(len(getattr(result, "packed", b"")) for *_, result in task)
    return len(task.content) if isinstance(task.content, bytes) else 0
