"""What an engine is asked to run, and the loop that keeps its workers busy."""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from prep.errors import MediaError

_Subject = TypeVar("_Subject")
_Item = TypeVar("_Item")
_BATCH_SECONDS = 0.1
_LARGEST_BATCH = 64
_WAKE_SECONDS = 0.2
_WAITING_PER_WORKER = 3  # results or batches of them; a slow disk must hold the workers back


class Job(NamedTuple):
    """What all the tasks of one piece of work share. A worker gets it once.

    `module` is named and not imported, so that its libraries load in the workers alone. It has
    `load(settings)`, which runs before workers are forked, and `run_task(task, settings, beat)`, which yields
    each item's index with its result. Calling `beat` tells the timer that a long item is getting on.
    """

    module: str
    settings: Any
    timeout: float  # seconds without a result or a beat, after which the worker is killed
    max_memory: float | None = None  # GB for each worker
    gpu_share: float = 0  # the part of a GPU that each worker needs


class Task(NamedTuple, Generic[_Subject, _Item]):
    """Items that are done together. When a worker fails, those without a result get a `MediaError`.

    Any named tuple with these two fields will do.
    """

    subject: _Subject
    items: list[_Item]


class Batch(Task[str, list[Task]]):
    """Quick tasks that share a trip to a worker. They are its one item, whose result lists all of theirs."""


# Runs one task somewhere, and yields the index of each item once, with its result.
Worker = Callable[[Any], Iterator[tuple[int, Any]]]
Outcome = tuple[Any, Any, Any]  # a task, one of its items, and that item's result


class Done(list[Outcome]):
    """Outcomes that need no worker. Among the tasks, they come out in their turn."""


class Engine(Protocol):
    def workers(self, job: Job, count: int | None) -> AbstractContextManager[Sequence[Worker]]:
        """`count` workers, or as many as there is room for."""

    def close(self) -> None: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def next_arrival(arrivals: "queue.SimpleQueue[_Item]") -> _Item:
    """Wait for an item, and stay open to Ctrl-C and SIGTERM meanwhile.

    The system may give a signal to any thread, and often does when a stopped process continues. Python runs
    the handler in the main thread alone, and only once that thread wakes.
    """
    while True:
        with suppress(queue.Empty):
            return arrivals.get(timeout=_WAKE_SECONDS)


def run_tasks(
    workers: Sequence[Worker],
    tasks: Iterator[Any],
    finished: Callable[[Any], None] = lambda task: None,
    may_batch: Callable[[Any], bool] = lambda task: False,
) -> Generator[Outcome, None, None]:
    """Every item's outcome, as it comes. A thread waits on each worker, and gives it one task at a time.

    Tasks that `may_batch` go several at a time, when they turn out to be quick.
    """
    arrived: queue.SimpleQueue[tuple[list[Outcome], threading.Semaphore] | Exception | None]
    arrived, taking, stopped = queue.SimpleQueue(), threading.Lock(), threading.Event()
    rooms = [threading.Semaphore(_WAITING_PER_WORKER) for _ in workers]

    def take(most: int) -> list[list[Task]]:
        """What makes the next trips: tasks to batch, and then any other one that came up."""
        batch: list[Task] = []
        with taking:
            enough = time.monotonic() + _BATCH_SECONDS  # the tasks may be waiting for downloads
            while not stopped.is_set() and (task := next(tasks, None)) is not None:
                if not (isinstance(task, Done) or may_batch(task)):
                    return [batch, [task]] if batch else [[task]]
                batch.append(task)
                if len(batch) >= most or time.monotonic() > enough:
                    break
        return [batch] if batch else []

    def attend(worker: Worker, room: threading.Semaphore) -> None:
        most = 1
        try:
            while trips := take(most):
                for trip in trips:
                    started = time.monotonic()
                    for outcomes in _outcomes(worker, trip):
                        room.acquire()
                        if stopped.is_set():
                            return
                        arrived.put((outcomes, room))
                    fitting = len(trip) * _BATCH_SECONDS / max(time.monotonic() - started, 1e-6)
                    most = int(min(fitting, 2 * most, _LARGEST_BATCH)) or 1
                    for task in trip:
                        if not isinstance(task, Done):
                            finished(task)
            arrived.put(None)
        except Exception as error:  # noqa: BLE001  raised again below, in the caller's thread
            arrived.put(error)

    try:
        for pair in zip(workers, rooms, strict=True):
            threading.Thread(target=attend, args=pair, daemon=True).start()
        for _ in workers:
            while (arrival := next_arrival(arrived)) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                arrival[1].release()
                yield from arrival[0]
    finally:
        stopped.set()
        for room in rooms:
            room.release()


def _outcomes(worker: Worker, tasks: list[Any]) -> Iterator[list[Outcome]]:
    """When a batch fails, its tasks are run one by one, so that only the one at fault is blamed."""
    known: list[Outcome] = [outcome for task in tasks if isinstance(task, Done) for outcome in task]
    if known:
        yield known
    tasks = [task for task in tasks if not isinstance(task, Done)]
    if len(tasks) > 1:
        for _, results in worker(Batch(f"{len(tasks)} files", [tasks])):
            if not isinstance(results, MediaError):
                yield [(tasks[at], tasks[at].items[index], result) for at, index, result in results]
                tasks = []
    for task in tasks:
        for index, result in worker(task):
            yield [(task, task.items[index], result)]
