"""The Ray engine. A Ray task hands its file to a local worker process, for the same limits and messages."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from prep.build.execution import CUDA_WORKERS, Execution
from prep.build.pool import ForkServer, ProcessWorker
from prep.build.work import Job, Result, Task, Worker
from prep.errors import PrepError, UsageError
from prep.video.decode import choose_decoder, decoder_for

_ATTEMPTS = 6
_IN_FLIGHT_PER_SLOT = 2  # one runs while the other's result travels

# In a Ray worker process: the job that it last served, and the process that decodes for it.
_serving: dict[str, tuple[ForkServer, ProcessWorker]] = {}


class RayEngine:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._connected = False

    def choose_decoder(self, decoder: str | None, device: str) -> str:
        if device == "cpu":
            return choose_decoder(decoder, device)
        if device != "cuda":
            raise UsageError(f"device is {device!r}; Ray assigns the GPUs, so it must be cpu or cuda")
        return decoder_for(decoder, device)  # the GPUs may all be on other nodes

    @contextmanager
    def workers(self, job: Job) -> Iterator[Sequence[Worker]]:
        self._connect()
        resources, on_gpu = ray.cluster_resources(), job.device != "cpu"
        if on_gpu and not resources.get("GPU"):
            raise UsageError("device is 'cuda', but the Ray cluster has no GPU")
        slots = resources["GPU"] * CUDA_WORKERS if on_gpu else resources.get("CPU", 1)
        remote = ray.remote(
            num_cpus=1,
            num_gpus=1 / CUDA_WORKERS if on_gpu else 0,
            max_calls=0,
            max_retries=0,
            _generator_backpressure_num_objects=8,
        )(_serve)
        worker = _RayWorker(remote, os.urandom(8).hex(), ray.put(job))
        try:
            yield [worker] * (self._execution.workers or _IN_FLIGHT_PER_SLOT * int(slots))
        finally:
            worker.close()

    def close(self) -> None:
        if self._connected:
            ray.shutdown()

    def _connect(self) -> None:
        if ray.is_initialized():
            return
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        address = self._execution.address or os.environ.get("RAY_ADDRESS")
        cores = self._execution.local_workers("cpu")
        local = {"address": "local", "include_dashboard": False, "num_cpus": cores}
        try:
            ray.init(
                **{"address": address} if address else local, logging_level=logging.ERROR, log_to_driver=False
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise PrepError(f"cannot reach Ray at {address or 'this machine'}: {error}") from None
        self._connected = True


class _RayWorker:
    """Called from many threads. A lost node is not the file's fault, so its task is sent again."""

    def __init__(self, remote: Any, token: str, job: Any) -> None:
        self._remote, self._token, self._job = remote, token, job
        self._running: set[Any] = set()
        self._closed = False

    def __call__(self, task: Task) -> Iterator[tuple[int, Result]]:
        if isinstance(task.fetched, str):  # other nodes cannot see this machine's downloads
            task = task._replace(fetched=Path(task.fetched).read_bytes())
        left = dict(enumerate(task.samples))
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt)
            if self._closed:
                return
            indices = list(left)
            results = self._remote.remote(task._replace(samples=list(left.values())), self._token, self._job)
            self._running.add(results)
            try:
                for reference in results:
                    index, result = ray.get(reference)
                    del left[indices[index]]
                    yield indices[index], result
            except ray.exceptions.RayTaskError as error:
                raise PrepError(f"a Ray node failed on {task.path}: {error.cause}") from None
            except ray.exceptions.RayError as error:
                cause = str(error).strip().partition("\n")[0]
            finally:
                self._running.discard(results)
            if not left:
                return
        raise PrepError(f"Ray lost {task.path} {_ATTEMPTS} times ({cause}); the same command resumes")

    def close(self) -> None:
        self._closed = True
        for results in list(self._running):
            ray.cancel(results, force=True)


def _serve(task: Task, token: str, job: Job) -> Iterator[tuple[int, Result]]:
    serving = sys.modules[__name__]._serving  # Ray may send this function with a copy of its globals
    if token not in serving:
        while serving:
            serving.popitem()[1][0].close()
        server = ForkServer()
        server.set_job(job)
        serving[token] = server, ProcessWorker(server, job.timeout)
    try:
        yield from serving[token][1](task)
    except BaseException:
        serving.pop(token)[0].close()  # its worker may be in the middle of this task
        raise
