"""An engine runs any module's tasks. This file is that module too."""

import time
from contextlib import closing

from prep.engines.engine import Job, Task, run_tasks
from prep.engines.pool import ForkServer


def load(settings):
    pass


def run_task(task, factor, beat):
    for index, item in enumerate(task.items):
        for _ in range(15 * (item in (2, 3))):
            time.sleep(0.1)
            if item == 2:
                beat()
        yield index, item * factor


def test_a_beat_keeps_a_long_item_alive_and_silence_costs_the_rest_of_its_task():
    with closing(ForkServer(__name__)) as engine, engine.workers(Job(__name__, 10, timeout=1), 2) as workers:
        tasks = [Task("a", [1, 2]), Task("b", [0, 3, 4]), Task("c", [5])]
        results = {
            item: getattr(result, "reason", result) for _, item, result in run_tasks(workers, iter(tasks))
        }
    assert results == {0: 0, 1: 10, 2: 20, 3: "timeout", 4: "timeout", 5: 50}
