"""Engines supply workers; `run_tasks` keeps them busy."""

import os
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Protocol

from prep.build.execution import Execution
from prep.build.pool import ForkServer, ProcessWorker
from prep.build.work import Job, Planned, Result, Task, Worker

Outcome = tuple[Task, Planned, Result]


class Engine(Protocol):
    def workers(self, job: Job) -> AbstractContextManager[Sequence[Worker]]: ...

    def close(self) -> None: ...


class LocalEngine:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._server = ForkServer()

    @contextmanager
    def workers(self, job: Job) -> Iterator[Sequence[Worker]]:
        self._server.set_job(job)
        with ExitStack() as stack:
            count = self._execution.local_workers(job.device)
            yield [stack.enter_context(closing(ProcessWorker(self._server, job.timeout))) for _ in range(count)]

    def close(self) -> None:
        self._server.close()


def run_tasks(workers: Sequence[Worker], tasks: Iterator[Task]) -> Generator[Outcome, None, None]:
    """Every sample's outcome, as it comes. A thread waits on each worker, and gives it one task at a time."""
    outcomes: queue.SimpleQueue[Outcome | Exception | None] = queue.SimpleQueue()
    room = threading.Semaphore(2 * len(workers) + 16)  # a slow disk must hold the workers back
    taking, stopped = threading.Lock(), threading.Event()

    def take() -> Task | None:
        with taking:
            return None if stopped.is_set() else next(tasks, None)

    def attend(worker: Worker) -> None:
        try:
            for task in iter(take, None):
                for index, result in worker(task):
                    room.acquire()
                    if stopped.is_set():
                        return
                    outcomes.put((task, task.samples[index], result))
                if isinstance(task.fetched, str):
                    os.remove(task.fetched)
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
