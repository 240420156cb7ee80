"""The process that forks workers, and the loop that each of them runs. `pool.py` is the other end.

It imports a job's libraries once, so a new worker costs only a fork. It lives as long as its socket to
the caller, and takes its workers with it.
"""

import gc
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NoReturn, Protocol

from prep.engines.engine import Batch, Job
from prep.errors import MediaError, PrepError, Reason


class Channel(Protocol):
    """Python values between two of our own processes."""

    def send(self, value: object) -> None: ...

    def receive(self) -> Any: ...

    def close(self) -> None: ...


class SocketChannel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, value: object) -> None:
        pickle.dump(value, self, pickle.HIGHEST_PROTOCOL)  # `dumps` would copy the media that a task carries

    def write(self, data: bytes) -> None:
        self.socket.sendall(data)

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


class _PipeChannel:
    """For a worker that is not forked. A thread reads, so that even one that hangs ends with its caller."""

    def __init__(self) -> None:
        self._out = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(2, 1)  # what a library prints must not get among the results
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, value: object) -> None:
        send_through(self._out, value)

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


def send_through(pipe: IO[bytes], value: object) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve(control: socket.socket) -> None:
    channel, jobs = SocketChannel(control), list[Job]()
    while True:
        request, argument = channel.receive()
        if request == "job":
            import_module(argument.module).load(argument.settings)
            gc.freeze()
            channel.send(len(jobs))
            jobs.append(argument)
        elif request == "start":
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                channel.close()
                theirs.close()
                work(SocketChannel(ours), jobs[argument])
            with ours, theirs:
                socket.send_fds(control, [pid.to_bytes(8)], [theirs.fileno()])
        else:
            os.kill(argument, signal.SIGKILL)
            channel.send(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]))


def work(channel: Channel, job: Job) -> NoReturn:
    """Send each result and then None; or an error, which ends the worker."""
    run_task, last_beat = import_module(job.module).run_task, time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > min(job.timeout / 8, 1):
            channel.send(())
            last_beat = time.monotonic()

    try:
        if job.max_memory and not job.gpu_share:  # CUDA reserves far more address space than it uses
            _limit_memory(int(job.max_memory * 2**30))
        while True:
            if isinstance(task := channel.receive(), Batch):
                results = []
                for at, one in enumerate(task.items[0]):
                    results += [(at, *result) for result in run_task(one, job.settings, beat)]
                    beat()
                channel.send((0, results))
            else:
                for result in run_task(task, job.settings, beat):
                    channel.send(result)
            channel.send(None)
    except MemoryError:
        message = f"decoding needs more memory than the {job.max_memory:g} GB of --max-memory"
        channel.send(MediaError(Reason.OUT_OF_MEMORY, message))
    except PrepError as error:
        channel.send(error)
    except Exception as error:  # noqa: BLE001  whatever one file provokes in a decoder costs only that file
        channel.send(MediaError(Reason.CRASHED, f"the decoder raised {type(error).__name__}: {error}"))
    finally:
        os._exit(0)


def _limit_memory(size: int) -> None:
    with suppress(ValueError, ImportError):  # a lower limit is in force already, or the system has none
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def _work_unforked() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches every process of the console
    channel = _PipeChannel()
    job: Job = pickle.load(sys.stdin.buffer)
    import_module(job.module).load(job.settings)
    threading.Thread(target=channel.listen, daemon=True).start()
    channel.send(None)
    work(channel, job)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        _work_unforked()
    gc.disable()  # Imports make many objects and no garbage.
    import_module(sys.argv[2])
    gc.freeze()
    gc.enable()
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)
