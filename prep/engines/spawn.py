"""Workers as plain subprocesses, for a system that cannot fork. Each imports the job's libraries itself."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NoReturn, cast

from prep.engines.engine import Job
from prep.engines.pool import CLOSED, LocalEngine, start_python
from prep.engines.server import work
from prep.errors import PrepError


class Spawner(LocalEngine):
    def __init__(self) -> None:
        self._running: dict[int, subprocess.Popen[bytes]] = {}

    def set_job(self, job: Job) -> None:
        self._job = job

    def start_worker(self, timeout: float) -> tuple[int, "_CallerEnd"]:
        process = start_python(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._running[process.pid] = process
        channel = _CallerEnd(process)
        try:
            channel.send(self._job)
            channel.receive()
        except CLOSED:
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
        _send(self._out, value)

    def receive(self) -> Any:
        timer = threading.Timer(self.timeout, self._expire)
        timer.daemon = True
        timer.start()
        try:
            return pickle.load(self._in)
        except CLOSED:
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


class _WorkerEnd:
    """A thread does the reading, so that even a worker that hangs ends with its caller."""

    def __init__(self) -> None:
        self._out = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(2, 1)  # what a library prints must not get among the results
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, value: object) -> None:
        _send(self._out, value)

    def receive(self) -> Any:
        return self._tasks.get()

    def listen(self) -> NoReturn:
        try:
            while True:
                self._tasks.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    def close(self) -> None:
        self._out.close()


def _send(pipe: IO[bytes], value: object) -> None:
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches every process of the console
    end = _WorkerEnd()
    job: Job = pickle.load(sys.stdin.buffer)
    import_module(job.module).load(job.settings)
    threading.Thread(target=end.listen, daemon=True).start()
    end.send(None)
    work(end, job)
