"""The Ray engine. A Ray task hands its work to a local worker process, for the same limits and messages."""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants

from prep.engines.engine import Job, Task, Worker, next_arrival
from prep.engines.pool import LocalEngine, ProcessWorker, open_local
from prep.errors import PrepError, UsageError

_ATTEMPTS = 6
_IN_FLIGHT_PER_SLOT = 2  # one runs while the other's result travels
_STOPPING = 10.0  # seconds
_MANY_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, it counts on Linux too

# In a Ray worker process: the job that it last served, and the process that works for it.
_serving: dict[str, tuple[LocalEngine, ProcessWorker]] = {}


class RayEngine:
    def __init__(self, address: str | None, cores: int) -> None:
        self._address, self._cores = address, cores

    @contextmanager
    def workers(self, job: Job, count: int | None) -> Iterator[Sequence[Worker]]:
        slots = self.slots(job.gpu_share)
        remote = ray.remote(
            num_cpus=1,
            num_gpus=job.gpu_share,
            max_calls=0,
            max_retries=0,
            _generator_backpressure_num_objects=8,
        )(_serve)
        worker = _RayWorker(remote, os.urandom(8).hex(), ray.put(job))
        try:
            yield [worker] * (count or _IN_FLIGHT_PER_SLOT * slots)
        finally:
            worker.close()

    def slots(self, gpu_share: float) -> int:
        """How many tasks the cluster can run at once."""
        self._connect()
        resources = ray.cluster_resources()
        if gpu_share and not resources.get("GPU"):
            raise UsageError("device is 'cuda', but the Ray cluster has no GPU")
        return round(resources["GPU"] / gpu_share if gpu_share else resources.get("CPU", 1))

    def spread(
        self, function: Callable[..., Any], shared: Any, items: Iterator[Any], gpu_share: float, count: int
    ) -> Generator[tuple[Any, Any], None, None]:
        """Each item with `function(shared, item)` or a `PrepError`, from `count` calls at a time.

        The calls run in Ray's own processes, with no limit on their time or memory. No thread waits for them,
        so there can be tens of thousands. Ray sends those of a lost node elsewhere.
        """
        self._connect()
        remote = ray.remote(num_cpus=1, num_gpus=gpu_share, max_calls=0, max_retries=_ATTEMPTS - 1)(_call)
        shared = ray.put(shared)
        running: dict[Any, tuple[Any, Any]] = {}  # by a call's future, its item and Ray's reference
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while True:
                for item in islice(items, count - len(running)):
                    reference = remote.remote(function, shared, item)
                    running[future := reference.future()] = item, reference
                    future.add_done_callback(ended.put)
                if not running:
                    return
                item, _ = running.pop(future := next_arrival(ended))
                error = future.exception()
                yield item, PrepError(f"Ray reports: {_cause(error)}") if error else future.result()
        finally:
            references = [reference for _, reference in running.values()]
            for reference in references:
                ray.cancel(reference, force=True)
            if references:  # the caller tidies up after them, so they must have stopped
                ray.wait(references, num_returns=len(references), timeout=_STOPPING)

    def has_gpu(self) -> bool:
        self._connect()
        return bool(ray.cluster_resources().get("GPU"))

    def close(self) -> None:
        _connection.leave(self)

    def _connect(self) -> None:
        _connection.enter(self, self._address, self._cores)


class _Connection:
    """Ray has one for the whole process, so engines in several threads share it, and the last one ends it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._ours = False  # and not the calling program's
        self._lasting = ThreadPoolExecutor(1)

    def enter(self, user: object, address: str | None, cores: int) -> None:
        with self._lock:
            # Without a connection, any call would start a default cluster, and a thread of ours may still
            # make one after the shutdown. RAY_ENABLE_AUTO_CONNECT sets this, but only before Ray's import.
            auto_init_hook.enable_auto_connect = False
            self._users.add(user)
            if ray.is_initialized():
                return
            self._ours = True
            if threading.current_thread() is threading.main_thread():
                _init(address, cores)
            else:  # Linux kills a cluster's processes when the thread that started them ends
                self._lasting.submit(_init, address, cores).result()

    def leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._ours and not self._users:
                self._ours = False
                ray.shutdown()


_connection = _Connection()


def _init(address: str | None, cores: int) -> None:
    if not address or address == "auto":  # as Ray reads them
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "local":  # to Ray, this means "start one"
        address = None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            ray.init(address=address, **quiet)
        else:
            with kept_to_this_machine():
                # Ray would ask Google's metadata server about any TPU that it found.
                local = {"num_cpus": cores, "resources": {"TPU": 0}, "include_dashboard": False}
                ray.init(address="local", **local, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise PrepError(f"cannot reach Ray at {address or 'this machine'}: {error}") from None


@contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """A cluster that is started meanwhile listens on loopback, and has no API server.

    Ray starts that process even without a dashboard, to run its usage module. The module requests the cloud
    providers' metadata addresses before it looks whether reporting is on, and no setting keeps it from that.
    """
    from ray._private.node import Node

    if not (hasattr(Node, "start_api_server") and hasattr(ray_constants, "ENABLE_RAY_CLUSTER")):
        raise RuntimeError(f"Ray {ray.__version__} cannot be kept from other hosts, so give --address")

    def skip(node: Any, **_: object) -> None:
        node._webui_url = ""

    before = Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(_MANY_NODES)
    # This process read the variable when it imported Ray. Those of the cluster will read it themselves.
    Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER, os.environ[_MANY_NODES] = skip, False, "0"
    try:
        yield
    finally:
        Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER, many_nodes = before
        if many_nodes is None:
            del os.environ[_MANY_NODES]
        else:
            os.environ[_MANY_NODES] = many_nodes


class _RayWorker:
    """Called from many threads. A lost node is not the file's fault, so its task is sent again."""

    def __init__(self, remote: Any, token: str, job: Any) -> None:
        self._remote, self._token, self._job = remote, token, job
        self._running: set[Any] = set()
        self._closed = False

    def __call__(self, task: Task) -> Iterator[tuple[int, Any]]:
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
                cause = _cause(error)
            finally:
                self._running.discard(results)
            if not left:
                return
        raise PrepError(f"Ray lost {task.subject} {_ATTEMPTS} times ({cause}); the same command resumes")

    def close(self) -> None:
        self._closed = True
        for results in list(self._running):
            ray.cancel(results, force=True)


def _cause(error: BaseException) -> str:
    return str(getattr(error, "cause", error)).strip().partition("\n")[0]


def _call(function: Callable[..., Any], shared: Any, item: Any) -> Any:
    """As an argument, the function is imported by its name, and so keeps its module's state."""
    return function(shared, item)


def _serve(task: Task, token: str, job: Job) -> Iterator[tuple[int, Any]]:
    serving = sys.modules[__name__]._serving  # Ray may send this function with a copy of its globals
    if token not in serving:
        while serving:
            serving.popitem()[1][0].close()
        server = open_local(job.module)
        serving[token] = server, ProcessWorker(server, server.add_job(job), job.timeout)
    try:
        yield from serving[token][1](task)
    except BaseException:
        serving.pop(token)[0].close()  # its worker may be in the middle of this task
        raise
