"""An engine runs any module's tasks. This file is that module too."""

import os
import signal
import threading
import time
from contextlib import closing

import pytest

from prep.engines import engine
from prep.engines.engine import Batch, Job, Task, run_tasks
from prep.engines.pool import ForkServer
from prep.errors import MediaError, Reason


def load(settings):
    pass


def run_task(task, factor, beat):
    for index, item in enumerate(task.items):
        for _ in range(60 * (item == 2)):
            time.sleep(0.02)
            beat()
        if item == 3:
            time.sleep(1000)
        if item == 30:
            os._exit(1)
        yield index, item * factor


@pytest.fixture(scope="module")
def local():
    with closing(ForkServer(__name__)) as opened:
        yield opened


def results(*arguments, **options):
    outcomes = run_tasks(*arguments, **options)
    return sorted((item, getattr(result, "reason", result)) for _, item, result in outcomes)


def test_a_beat_keeps_a_long_item_alive_and_silence_costs_the_rest_of_its_task(local):
    with local.workers(Job(__name__, 10, timeout=1), 2) as workers:
        found = results(workers, iter([Task("a", [1, 2]), Task("b", [0, 3, 4]), Task("c", [5])]))
    assert dict(found) == {0: 0, 1: 10, 2: 20, 3: "timeout", 4: "timeout", 5: 50}


def test_a_hang_or_a_crash_in_a_batch_costs_only_its_own_task(local, monkeypatch):
    monkeypatch.setattr(engine, "_BATCH_SECONDS", 1e6)
    tasks = [Task("quick", [item]) for item in [*range(4, 16), 3, *range(16, 41)]]
    tasks[5] = tasks[5]._replace(fetched=MediaError(Reason.MISSING, "no such file"))
    tasks[20] = tasks[20]._replace(subject="slow")
    batched, finished = [], []
    with local.workers(Job(__name__, 10, timeout=1), 1) as (worker,):

        def watched(task):
            batched.extend(one.items[0] for one in (task.items[0] if isinstance(task, Batch) else []))
            return worker(task)

        found = results([watched], iter(tasks), finished.append, lambda task: task.subject == "quick")
    faults = {3: "timeout", 9: "missing", 30: "crashed"}
    assert found == [(item, faults.get(item, 10 * item)) for item in range(3, 41)]
    assert (set(range(3, 41)) - set(batched), finished) == ({4, 9, 23}, tasks)


def test_ctrl_c_that_reaches_another_thread_does_not_wait_for_a_result():
    interrupted, answered = threading.Event(), threading.Event()

    def stalled(task):
        time.sleep(0.2)  # for the caller to fall asleep
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        interrupted.wait(20)
        answered.set()
        yield 0, None

    with pytest.raises(KeyboardInterrupt):
        list(run_tasks([stalled], iter([Task("a", [1])])))
    assert not answered.is_set()
    interrupted.set()
