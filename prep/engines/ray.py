"""The Ray engine. A Ray task hands its work to a local worker process, for the same limits and messages."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from prep.engines.engine import Job, Task, Worker
from prep.engines.pool import ForkServer, ProcessWorker
from prep.errors import PrepError, UsageError

_ATTEMPTS = 6
_IN_FLIGHT_PER_SLOT = 2  # one runs while the other's result travels

# In a Ray worker process: the job that it last served, and the process that works for it.
_serving: dict[str, tuple[ForkServer, ProcessWorker]] = {}


class RayEngine:
    def __init__(self, address: str | None, cores: int) -> None:
        self._address, self._cores = address, cores
        self._connected = False

    @contextmanager
    def workers(self, job: Job, count: int | None) -> Iterator[Sequence[Worker]]:
        self._connect()
        resources = ray.cluster_resources()
        if job.gpu_share and not resources.get("GPU"):
            raise UsageError("device is 'cuda', but the Ray cluster has no GPU")
        slots = resources["GPU"] / job.gpu_share if job.gpu_share else resources.get("CPU", 1)
        remote = ray.remote(
            num_cpus=1,
            num_gpus=job.gpu_share,
            max_calls=0,
            max_retries=0,
            _generator_backpressure_num_objects=8,
        )(_serve)
        worker = _RayWorker(remote, os.urandom(8).hex(), ray.put(job))
        try:
            yield [worker] * (count or _IN_FLIGHT_PER_SLOT * round(slots))
        finally:
            worker.close()

    def has_gpu(self) -> bool:
        self._connect()
        return bool(ray.cluster_resources().get("GPU"))

    def close(self) -> None:
        if self._connected:
            ray.shutdown()

    def _connect(self) -> None:
        if ray.is_initialized():
            return
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if self._address:
                ray.init(address=self._address, **quiet)
            else:
                with without_api_server():
                    # Ray would ask Google's metadata server about any TPU that it found.
                    local = {"num_cpus": self._cores, "resources": {"TPU": 0}, "include_dashboard": False}
                    ray.init(address="local", **local, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise PrepError(f"cannot reach Ray at {self._address or 'this machine'}: {error}") from None
        self._connected = True


@contextmanager
def without_api_server() -> Iterator[None]:
    """A cluster that is started meanwhile has no API server, which tasks do not need.

    Ray starts that process even without a dashboard, to run its usage module. The module requests the cloud
    providers' metadata addresses before it looks whether reporting is on, and no setting keeps it from that.
    """
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError(f"Ray {ray.__version__} cannot be kept from other hosts, so give --address")

    def skip(node: Any, **_: object) -> None:
        node._webui_url = ""

    start, Node.start_api_server = Node.start_api_server, skip
    try:
        yield
    finally:
        Node.start_api_server = start


class _RayWorker:
    """Called from many threads. A lost node is not the file's fault, so its task is sent again."""

    def __init__(self, remote: Any, token: str, job: Any) -> None:
        self._remote, self._token, self._job = remote, token, job
        self._running: set[Any] = set()
        self._closed = False

    def __call__(self, task: Task) -> Iterator[tuple[int, Any]]:
        if isinstance(task.fetched, str):  # other nodes cannot see this machine's downloads
            task = task._replace(fetched=Path(task.fetched).read_bytes())
        left = dict(enumerate(task.items))
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt)
            if self._closed:
                return
            indices = list(left)
            results = self._remote.remote(task._replace(items=list(left.values())), self._token, self._job)
            self._running.add(results)
            try:
                for reference in results:
                    index, result = ray.get(reference)
                    del left[indices[index]]
                    yield indices[index], result
            except ray.exceptions.RayTaskError as error:
                raise PrepError(f"a Ray node failed on {task.subject}: {error.cause}") from None
            except ray.exceptions.RayError as error:
                cause = str(error).strip().partition("\n")[0]
            finally:
                self._running.discard(results)
            if not left:
                return
        raise PrepError(f"Ray lost {task.subject} {_ATTEMPTS} times ({cause}); the same command resumes")

    def close(self) -> None:
        self._closed = True
        for results in list(self._running):
            ray.cancel(results, force=True)


def _serve(task: Task, token: str, job: Job) -> Iterator[tuple[int, Any]]:
    serving = sys.modules[__name__]._serving  # Ray may send this function with a copy of its globals
    if token not in serving:
        while serving:
            serving.popitem()[1][0].close()
        server = ForkServer(job.module)
        server.set_job(job)
        serving[token] = server, ProcessWorker(server, job.timeout)
    try:
        yield from serving[token][1](task)
    except BaseException:
        serving.pop(token)[0].close()  # its worker may be in the middle of this task
        raise
