"""Worker processes that can hang, crash or run out of memory at the cost of one file.

`multiprocessing` and the pools on top of it do not fit: they fork a caller that may hold threads and CUDA, or
import its `__main__` again, and they time whole tasks where a long video needs a limit on each result.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, cast

from prep.engines.engine import Job, Task, Worker, usable_cores
from prep.engines.server import Channel, SocketChannel, send_through
from prep.errors import MediaError, PrepError, Reason

_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would hand each freed frame back to the kernel, and fault it in again for the next file.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_CLOSED = (EOFError, OSError, ValueError, pickle.UnpicklingError)
_KILLED = -9  # the exit code after SIGKILL, a name that Windows lacks


class _WorkerChannel(SocketChannel):
    def close(self) -> None:
        with suppress(OSError):  # this wakes a thread that waits for a result
            self.socket.shutdown(socket.SHUT_RDWR)
        super().close()


class LocalEngine(ABC):
    """Workers on this machine. The subclasses differ in how they start one."""

    @contextmanager
    def workers(self, job: Job, count: int | None) -> Iterator[Sequence[Worker]]:
        number = self.add_job(job)
        count = count or (round(1 / job.gpu_share) if job.gpu_share else usable_cores())
        with ExitStack() as stack:
            yield [
                stack.enter_context(closing(ProcessWorker(self, number, job.timeout))) for _ in range(count)
            ]

    @abstractmethod
    def add_job(self, job: Job) -> int:
        """The number by which workers are started for it."""

    @abstractmethod
    def start_worker(self, job: int, timeout: float) -> tuple[int, Channel]:
        """Its pid, and a channel that raises `TimeoutError` after that many seconds of silence."""

    @abstractmethod
    def stop_worker(self, pid: int) -> int:
        """Kill it if it still runs, and give its exit code."""

    @abstractmethod
    def close(self) -> None: ...


def _start_python(*arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Its own process group keeps Ctrl-C from the workers. In its own session, Linux would undo `nice`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "prep.engines.server", *arguments],
        env=_WORKER_ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,
        **options,
    )


class ForkServer(LocalEngine):
    """The caller's end of `server.py`, which imports `preload` while the caller is still getting ready."""

    def __init__(self, preload: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            options = {"pass_fds": [theirs.fileno()], "stdin": subprocess.DEVNULL}
            self._process = _start_python(str(theirs.fileno()), preload, **options)
        self._channel = SocketChannel(ours)
        self._lock = threading.Lock()

    def add_job(self, job: Job) -> int:
        with self._asking("job", job):
            return self._channel.receive()

    def start_worker(self, job: int, timeout: float) -> tuple[int, Channel]:
        with self._asking("start", job):
            pid, descriptors, _, _ = socket.recv_fds(self._channel.socket, 8, 1)
            if not descriptors:
                raise EOFError
        connection = socket.socket(fileno=descriptors[0])
        connection.settimeout(timeout)
        return int.from_bytes(pid), _WorkerChannel(connection)

    def stop_worker(self, pid: int) -> int:
        with self._asking("stop", pid):
            return self._channel.receive()

    def close(self) -> None:
        if self._process.returncode is not None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._lock:
            self._channel.close()

    @contextmanager
    def _asking(self, request: str, argument: object) -> Iterator[None]:
        with self._lock:
            try:
                self._channel.send((request, argument))
                yield
            except _CLOSED:
                raise PrepError(
                    "the process that starts workers has died; the same command resumes"
                ) from None


class Spawner(LocalEngine):
    """Plain subprocesses, for a system that cannot fork. Each imports the job's libraries itself."""

    def __init__(self) -> None:
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._jobs: list[Job] = []

    def add_job(self, job: Job) -> int:
        self._jobs.append(job)
        return len(self._jobs) - 1

    def start_worker(self, job: int, timeout: float) -> tuple[int, "_CallerEnd"]:
        process = _start_python(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._running[process.pid] = process
        channel = _CallerEnd(process)
        try:
            channel.send(self._jobs[job])
            channel.receive()
        except _CLOSED:
            channel.close()
            raise PrepError("a worker died while it was starting; the same command resumes") from None
        channel.timeout = timeout  # its imports are not a file's fault, so they are not timed
        return process.pid, channel

    def stop_worker(self, pid: int) -> int:
        if not (process := self._running.pop(pid, None)):  # the engine was closed meanwhile
            return 0
        process.kill()
        return process.wait()

    def close(self) -> None:
        for pid in list(self._running):
            self.stop_worker(pid)


class _CallerEnd:
    """Windows cannot wait on a pipe with a time limit, so a timer kills the worker, which ends the wait."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.timeout = threading.TIMEOUT_MAX
        self._process = process
        self._out, self._in = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        self._expired = False

    def send(self, value: object) -> None:
        send_through(self._out, value)

    def receive(self) -> Any:
        timer = threading.Timer(self.timeout, self._expire)
        timer.daemon = True
        timer.start()
        try:
            return pickle.load(self._in)
        except _CLOSED:
            if self._expired:
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()

    def close(self) -> None:
        self._process.kill()
        for pipe in (self._out, self._in):
            with suppress(OSError):
                pipe.close()

    def _expire(self) -> None:
        self._expired = True
        self._process.kill()


def open_local(preload: str) -> LocalEngine:
    """Where workers are forked, the module `preload` starts to load for them at once."""
    return ForkServer(preload) if hasattr(os, "fork") else Spawner()


class ProcessWorker:
    """Runs tasks in a process that it starts when needed, and replaces when it fails."""

    def __init__(self, server: LocalEngine, job: int, timeout: float) -> None:
        self._server, self._job = server, job
        self._timeout = timeout
        self._process: tuple[int, Channel] | None = None
        self._closed = False

    def __call__(self, task: Task) -> Iterator[tuple[int, Any]]:
        left = dict(enumerate(task.items))
        # A worker can die for another's fault, so only a second death in a fresh one is the file's.
        for _ in range(2):
            indices = list(left)
            try:
                for index, result in self._run(task._replace(items=list(left.values()))):
                    del left[indices[index]]
                    yield indices[index], result
                return
            except MediaError as error:
                failure = error
            if failure.reason is Reason.TIMEOUT or self._closed or not left:
                break
        yield from ((index, failure) for index in left)

    def close(self) -> None:
        """The process ends when it sees its channel close."""
        self._closed = True
        if process := self._process:  # the thread that waits on it may clear the attribute at any moment
            process[1].close()

    def _run(self, task: Task) -> Iterator[tuple[int, Any]]:
        if self._process is None:
            self._process = self._server.start_worker(self._job, self._timeout)
        pid, channel = self._process
        try:
            channel.send(task)
            while isinstance(message := channel.receive(), tuple):
                if message:  # an empty one is a beat, which only starts the timer again
                    yield message
            if message is None:
                return
        except TimeoutError:
            message = MediaError(Reason.TIMEOUT, f"no result within the {self._timeout:g} s of --timeout")
        except _CLOSED:
            message = None
        self._process = None
        channel.close()
        code = self._server.stop_worker(pid)
        raise message or _death(code)


def _death(code: int) -> MediaError:
    if code == _KILLED:
        return MediaError(
            Reason.OUT_OF_MEMORY, "the system killed the decoder, as it does when memory runs out"
        )
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return MediaError(Reason.CRASHED, f"the decoder crashed: {cause}")
