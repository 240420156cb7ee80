"""What an engine is asked to run, and the loop that keeps its workers busy."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from prep.errors import MediaError, UsageError

if TYPE_CHECKING:
    from prep.engines.pool import ForkServer
    from prep.engines.ray import RayEngine

_Subject = TypeVar("_Subject")
_Item = TypeVar("_Item")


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
    """Items that are done together. When a worker fails, those without a result get a `MediaError`."""

    subject: _Subject
    items: list[_Item]
    threads: int = 1
    # What fetching the subject gave: a file on the caller's machine, its content, or the failure.
    fetched: str | bytes | MediaError | None = None


# Runs one task somewhere, and yields the index of each item once, with its result.
Worker = Callable[[Task], Iterator[tuple[int, Any]]]
Outcome = tuple[Task, Any, Any]  # with one of its items, and that item's result


class Engine(Protocol):
    def workers(self, job: Job, count: int | None) -> AbstractContextManager[Sequence[Worker]]:
        """`count` workers, or as many as there is room for."""

    def close(self) -> None: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_engine(name: str, address: str | None, local: "ForkServer", cores: int | None = None) -> Engine:
    return local if name == "local" else open_ray(address, cores)


def open_ray(address: str | None, cores: int | None = None) -> "RayEngine":
    """Without an address, Ray starts a cluster of `cores` on this machine."""
    if find_spec("ray") is None:
        raise UsageError("the Ray engine needs Ray: pip install 'clip-prep[ray]'")
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        # On any system, this keeps a cluster of our own on loopback. Ray reads it when it is imported.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from prep.engines.ray import RayEngine

    return RayEngine(address, cores or usable_cores())


def run_tasks(
    workers: Sequence[Worker], tasks: Iterator[Task], finished: Callable[[Task], None] = lambda task: None
) -> Generator[Outcome, None, None]:
    """Every item's outcome, as it comes. A thread waits on each worker, and gives it one task at a time."""
    outcomes: queue.SimpleQueue[Outcome | Exception | None] = queue.SimpleQueue()
    room = threading.Semaphore(2 * len(workers) + 16)  # a slow disk must hold the workers back
    taking, stopped = threading.Lock(), threading.Event()

    def take() -> Task | None:
        with taking:
            return None if stopped.is_set() else next(tasks, None)

    def attend(worker: Worker) -> None:
        try:
            for task in iter(take, None):
                failed = isinstance(task.fetched, MediaError)
                for index, result in enumerate([task.fetched] * len(task.items)) if failed else worker(task):
                    room.acquire()
                    if stopped.is_set():
                        return
                    outcomes.put((task, task.items[index], result))
                finished(task)
            outcomes.put(None)
        except Exception as error:  # noqa: BLE001  raised again below, in the caller's thread
            outcomes.put(error)

    try:
        for worker in workers:
            threading.Thread(target=attend, args=(worker,), daemon=True).start()
        for _ in workers:
            while (outcome := outcomes.get()) is not None:
                if isinstance(outcome, Exception):
                    raise outcome
                room.release()
                yield outcome
    finally:
        stopped.set()
        room.release(len(workers))
