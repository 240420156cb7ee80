"""The process that forks workers, and the loop that each of them runs. `pool.py` is the other end.

It imports the decoders once, while the driver is still planning, so a new worker costs only a fork. It
lives as long as its socket to the driver, and takes its workers with it.
"""

import gc
import os
import pickle
import resource
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from prep.build.pool import Channel
from prep.build.task import run_task
from prep.build.work import Job
from prep.errors import MediaError, PrepError, Reason
from prep.video.decode import decoder_versions


def serve_driver(control: socket.socket) -> None:
    channel = Channel(control)
    while True:
        request, argument = channel.receive()
        if request == "job":
            job: Job = argument
            decoder_versions(job.decoder)  # loads its libraries, for all workers to share
            gc.freeze()
            channel.send(None)
        elif request == "start":
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                channel.close()
                theirs.close()
                _work(Channel(ours), job)
            with ours, theirs:
                socket.send_fds(control, [pid.to_bytes(8)], [theirs.fileno()])
        else:
            os.kill(argument, signal.SIGKILL)
            channel.send(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]))


def _work(channel: Channel, job: Job) -> NoReturn:
    """Send each result and then None; or an error, which ends the worker."""
    try:
        if job.device == "cpu":  # CUDA reserves far more address space than it uses
            _limit_memory(int(job.max_memory * 2**30))
        while True:
            for result in run_task(channel.receive(), job):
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
    with suppress(ValueError):  # a lower limit is in force already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        serve_driver(socket.socket(fileno=int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)
