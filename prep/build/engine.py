"""Engines supply workers; a `Runner` keeps them busy."""

import os
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import Protocol

from prep.build.execution import Execution
from prep.build.pool import ForkServer, ProcessWorker
from prep.build.schedule import schedule
from prep.build.work import Job, Planned, Result, Task, Worker
from prep.errors import UsageError
from prep.video.decode import choose_decoder

Outcome = tuple[Task, Planned, Result]


class Engine(Protocol):
    def choose_decoder(self, decoder: str | None, device: str) -> str: ...

    def workers(self, job: Job) -> AbstractContextManager[Sequence[Worker]]: ...

    def close(self) -> None: ...


class LocalEngine:
    choose_decoder = staticmethod(choose_decoder)

    def __init__(self, execution: Execution, server: ForkServer) -> None:
        self._execution = execution
        self._server = server

    @contextmanager
    def workers(self, job: Job) -> Iterator[Sequence[Worker]]:
        self._server.set_job(job)
        with ExitStack() as stack:
            count = self._execution.local_workers(job.device)
            yield [
                stack.enter_context(closing(ProcessWorker(self._server, job.timeout))) for _ in range(count)
            ]

    def close(self) -> None:
        """The server belongs to whoever started it."""


def open_engine(execution: Execution, server: ForkServer) -> Engine:
    if execution.engine == "local":
        return LocalEngine(execution, server)
    if find_spec("ray") is None:
        raise UsageError("the Ray engine needs Ray: pip install 'clip-prep[ray]'")
    if not (execution.address or os.environ.get("RAY_ADDRESS")):
        # On any system, this keeps a cluster of our own on loopback. Ray reads it when it is imported.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from prep.build.ray import RayEngine

    return RayEngine(execution)


class Runner:
    """An engine's workers for one job, with downloads into `scratch` ahead of them."""

    def __init__(self, engine: Engine, job: Job, execution: Execution, scratch: str) -> None:
        self._stack = ExitStack()
        self._workers = self._stack.enter_context(engine.workers(job))
        self.size = len(self._workers)
        self._downloader = None
        self._outcomes: Generator[Outcome, None, None] | None = None
        if job.download:
            from prep.build.download import Downloader

            self._downloader = self._stack.enter_context(closing(Downloader(execution, scratch)))

    def run(self, tasks: Iterator[Task]) -> Iterator[Outcome]:
        tasks = schedule(tasks, self.size)
        if self._downloader:
            tasks = self._downloader.fetch(tasks, self.size)
        self._outcomes = _run_tasks(self._workers, tasks)
        return self._outcomes

    def close(self) -> None:
        with self._stack:
            if self._outcomes:
                self._outcomes.close()


def _run_tasks(workers: Sequence[Worker], tasks: Iterator[Task]) -> Generator[Outcome, None, None]:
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
