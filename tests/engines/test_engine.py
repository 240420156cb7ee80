"""An engine runs any module's tasks. This file is that module too."""

import os
import signal
import threading
import time
from contextlib import closing

import pytest

from prep.engines import engine, pool
from prep.engines.engine import Batch, Done, Job, Task, run_tasks
from prep.engines.pool import ForkServer
from prep.errors import MediaError, Reason


def load(settings):
    pass


def run_task(task, factor, beat):
    for index, item in enumerate(task.items):
        for _ in range(10 * (item == 2)):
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


def test_a_long_item_sends_beats_several_times_within_its_limit(local):
    pid, channel = local.start_worker(local.add_job(Job(__name__, 10, timeout=0.1)), 600)
    with closing(channel):
        channel.send(Task("a", [2]))
        *beats, result = iter(channel.receive, None)
    local.stop_worker(pid)
    assert (len(beats) >= 9, set(beats), result) == (True, {()}, (0, 20))


def test_silence_costs_the_rest_of_its_task_and_no_other(local, monkeypatch):
    def receive(channel, real=pool._WorkerChannel.receive):
        if (message := real(channel)) == (0, 0):  # the next item hangs, so only that one meets a short limit
            channel.socket.settimeout(0.1)
        return message

    monkeypatch.setattr(pool._WorkerChannel, "receive", receive)
    with local.workers(Job(__name__, 10, timeout=600), 1) as workers:
        found = results(workers, iter([Task("a", [1, 2]), Task("b", [0, 3, 4]), Task("c", [5])]))
    assert dict(found) == {0: 0, 1: 10, 2: 20, 3: "timeout", 4: "timeout", 5: 50}


def test_a_crash_in_a_batch_costs_only_its_own_task(local, monkeypatch):
    monkeypatch.setattr(engine, "_BATCH_SECONDS", 1e6)
    tasks = [Task("quick", [item]) for item in range(4, 41)]
    tasks[5] = Done([(tasks[5], 9, MediaError(Reason.MISSING, "no such file"))])
    tasks[20] = tasks[20]._replace(subject="slow")
    batched, finished = [], []
    with local.workers(Job(__name__, 10, timeout=600), 1) as (worker,):

        def watched(task):
            batched.extend(one.items[0] for one in (task.items[0] if isinstance(task, Batch) else []))
            return worker(task)

        found = results([watched], iter(tasks), finished.append, lambda task: task.subject == "quick")
    faults = {9: "missing", 30: "crashed"}
    assert found == [(item, faults.get(item, 10 * item)) for item in range(4, 41)]
    assert (set(range(4, 41)) - set(batched), finished) == ({4, 9, 24}, tasks[:5] + tasks[6:])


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
